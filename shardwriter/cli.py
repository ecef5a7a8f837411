"""The command line. It parses and prints, and imports only what the chosen command needs."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from shardwriter import __version__, values
from shardwriter.errors import OptionError, ShardwriterError
from shardwriter.format.manifest import Manifest
from shardwriter.options import GROUPS, BuildOptions, flag_of
from shardwriter.storage import Store, open_store
from shardwriter.summary import printable, summarise

_BUILD_EXAMPLES = """examples:
  shardwriter build photos/ out/ --size 256
  shardwriter build photos/ s3://bucket/photos --buckets 512 --clip ViT-B-32:openai \\
      --vae stabilityai/sd-vae-ft-mse --flip
  shardwriter build photos/ out/ --update

An interrupted build continues when you run the same command again."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, arguments = _parse(sys.argv[1:] if argv is None else list(argv))
        status: int | None = command(**arguments)
        sys.stdout.flush()
    except ShardwriterError as error:
        print(f"shardwriter: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        print("shardwriter: interrupted; run the same command to continue", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `shardwriter info out | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0


def _parse(argv: list[str]) -> tuple[Any, dict[str, Any]]:
    parser = _Parser(prog="shardwriter", description="Stream images into WebDataset shards for training.")
    parser.add_argument("--version", action="version", version=f"shardwriter {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(run: Any, name: str, about: str, **settings: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about.capitalize() + ".", **settings)
        command.set_defaults(run=run)
        return command

    build = add(
        _build,
        "build",
        "write images to a dataset",
        epilog=_BUILD_EXAMPLES,
        usage="%(prog)s SOURCE... DEST [options]",
    )
    build.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder of images: a path or an fsspec URL")
    build.add_argument("dest", metavar="DEST", help="a new or empty folder: a path or an fsspec URL")
    _add_build_options(build)

    info = add(_info, "info", "describe a dataset")
    _add_dataset(info)
    info.add_argument("--json", dest="as_json", action="store_true", help="print the whole manifest as JSON")

    # argparse lets options stand between the paths only for a parser without commands of its own.
    chosen = commands.choices.get(argv[0]) if argv else None
    arguments = vars(chosen.parse_intermixed_args(argv[1:]) if chosen else parser.parse_args(argv))
    return arguments.pop("run"), arguments


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    for option in fields(BuildOptions):
        about = option.metadata
        described = option.default not in (None, False) and "(default" not in about["help"]
        help = about["help"] + f" (default: {option.default})" * described
        kind: dict[str, Any] = {"metavar": about["metavar"]} if about["metavar"] else {"action": "store_true"}
        groups[about["group"]].add_argument(flag_of(option.name), default=argparse.SUPPRESS, help=help, **kind)


def _add_dataset(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a path or an fsspec URL")
    parser.add_argument("--storage-options", metavar="JSON", help="passed to fsspec")


def _open(location: str, storage_options: str | None) -> Store:
    try:
        return open_store(location, values.mapping(storage_options or {}))
    except ValueError as error:
        raise OptionError(f"--storage-options takes {error}") from None


def _build(sources: list[str], dest: str, **options: Any) -> None:
    from shardwriter.building.run import build

    manifest = build(sources, dest, **options)
    print(summarise(_open(dest, options.get("storage_options")), manifest))


def _info(dataset: str, storage_options: str | None, as_json: bool) -> None:
    store = _open(dataset, storage_options)
    manifest = Manifest.read(store)
    print(manifest.to_text().rstrip() if as_json else summarise(store, manifest))
