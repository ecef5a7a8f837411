"""The command line. It parses and prints, and imports only what the chosen command needs."""

import argparse
import gc
import io
import os
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from shardwriter import __version__, memory, values
from shardwriter.declarations import Declaration
from shardwriter.errors import OptionError, ShardwriterError
from shardwriter.format.manifest import Manifest, find_manifest
from shardwriter.messages import printable, shown_on_stderr, silence
from shardwriter.options import GROUPS, BuildOptions, flag_of
from shardwriter.storage import Store, open_store, redact
from shardwriter.summary import summarise

if TYPE_CHECKING:
    from shardwriter.format.dataset import StoredDataset

_KINDS: dict[Any, dict[str, Any]] = {
    values.texts: {"action": "append"},
    values.paths: {"action": "append"},
    values.address: {"nargs": "?", "const": "local"},
}
_INDEX_OPTIONS = ("split", "image_column", "caption_column", "caption_per", "caption_encoding", "label_column")
_BUILD_EXAMPLES = """examples:
  shardwriter build photos/ out/ --size 256
  shardwriter build photos/ s3://bucket/photos --buckets 512 --clip ViT-B-32:openai \\
      --vae stabilityai/sd-vae-ft-mse --flip
  shardwriter build train2017.zip out/ --captions captions_train2017.json --size 256
  shardwriter build 'shards/{00000..00099}.tar' out/ --buckets 512 --ray
  shardwriter build photos/ out/ --update

An interrupted build continues when you run the same command again."""


class _Once(argparse.Action):
    """Stores a value. argparse would keep the last of two, and drop the first unsaid."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        value = self.const if self.nargs == 0 else value
        if option_string:
            first_flag, first = parser.given.setdefault(self.dest, (option_string, value))
            if first != value and self.nargs == 0:
                raise OptionError(f"pass {first_flag} or {option_string}, not both")
            if first != value:
                shown = (
                    "" if self.dest.endswith("storage_options") else f", {redact(str(first))} and {redact(str(value))}"
                )
                raise OptionError(f"{option_string} takes one value and was given two{shown}")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        self.register("action", None, _Once)
        self.given: dict[str, tuple[str, Any]] = {}  # the flag and value by option

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")


def run() -> NoReturn:
    """The whole process. These settings take a fifth off the time of a small job."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or numpy's idle threads spin on every core at first
    gc.set_threshold(50_000)
    memory.allow_tuning()
    status = main()
    gc.freeze()  # or leaving starts with a search for garbage among everything imported
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name must not fail in an ASCII locale
    try:
        command, arguments = _parse(sys.argv[1:] if argv is None else list(argv))
        with shown_on_stderr():
            status: int | None = command(**arguments)
        sys.stdout.flush()
    except ShardwriterError as error:
        print(f"shardwriter: error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except MemoryError:
        print(
            "shardwriter: error: out of memory; very large files need more of it, or fewer --workers", file=sys.stderr
        )
        return 1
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
    build.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a folder, archive, set of shards or dataset: a path or an fsspec URL",
    )
    build.add_argument("dest", metavar="DEST", help="a new or empty folder: a path or an fsspec URL")
    _add_build_options(build)

    info = add(_info, "info", "describe a dataset")
    _add_dataset(info)
    info.add_argument("--json", dest="as_json", action="store_true", help="print the whole manifest as JSON")

    verify = add(_verify, "verify", "check that every byte of a dataset is as it was written")
    _add_dataset(verify)

    preview = add(_preview, "preview", "write one HTML page that shows a dataset")
    _add_dataset(preview)
    preview.add_argument("page", metavar="OUT.html")
    preview.add_argument("--samples", type=int, default=240, metavar="N", help="how many to show (default: 240)")
    preview.add_argument(
        "--latents", nargs="?", const="", metavar="VAE", help="decode a few latents, with the dataset's VAE or this one"
    )
    preview.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier preview")

    index = add(_index, "index", "make other people's tars loadable, or rebuild lost indexes")
    _add_dataset(index, "FOLDER")
    index.add_argument("--update", action="store_true", help="follow shards that have changed, or other options")
    for name, option in BuildOptions.declarations().items():
        if name in _INDEX_OPTIONS:
            index.add_argument(flag_of(name), default=SUPPRESS, **_described(option))
    index.add_argument("--workers", type=int, metavar="N", help="shards at a time (default: by cores)")

    export = add(_export, "export", "write a dataset in another tool's layout")
    _add_dataset(export)
    export.add_argument("dest", metavar="DEST", help="a new or empty folder, or for stylegan a .zip")
    export.add_argument("--to", required=True, choices=("stylegan", "kohya"))

    # argparse lets options stand between the paths only for a parser without commands of its own.
    chosen = commands.choices.get(argv[0]) if argv else None
    arguments = vars(chosen.parse_intermixed_args(argv[1:]) if chosen else parser.parse_args(argv))
    return arguments.pop("run"), arguments


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    groups = {name: parser.add_argument_group(name) for name in GROUPS}
    for name, option in BuildOptions.declarations().items():
        flag = flag_of(name)
        if option.parse is values.encoders:
            continue
        if option.parse is values.flag:
            opposite = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]  # to override a file
            parser.add_argument(opposite, dest=name, nargs=0, const=False, default=SUPPRESS, help=SUPPRESS)
        groups[option.group].add_argument(flag, default=SUPPRESS, **_described(option))


def _described(option: Declaration) -> dict[str, Any]:
    """What argparse needs to know of a build option."""
    help = option.help
    has_default = isinstance(option.default, str | float) or (option.default and option.default is not True)
    if option.shown_default or has_default:
        help += f" (default: {option.shown_default or option.default})"
    if option.parse is values.flag:
        kind: dict[str, Any] = {"nargs": 0, "const": True}
    else:
        kind = {"metavar": option.metavar} | _KINDS.get(option.parse, {})
    return kind | {"help": help.replace("%", "%%")}


def _add_dataset(parser: argparse.ArgumentParser, metavar: str = "DATASET") -> None:
    parser.add_argument("dataset", metavar=metavar, help="a path or an fsspec URL")
    parser.add_argument("--index", metavar="FOLDER", help="where the index of read-only shards is kept")
    parser.add_argument("--storage-options", metavar="JSON", help="passed to fsspec")


def _open(location: str, storage_options: str | None) -> Store:
    try:
        return open_store(location, values.mapping(storage_options or {}))
    except ValueError as error:
        raise OptionError(f"--storage-options takes {error}") from None


def _open_index(location: str | None, storage_options: str | None) -> Store | None:
    return None if location is None else _open(location, storage_options)


def _dataset(location: str, index: str | None, storage_options: str | None) -> "StoredDataset":
    from shardwriter.format.dataset import StoredDataset

    return StoredDataset.at(_open(location, storage_options), _open_index(index, storage_options))


def _build(sources: list[str], dest: str, **options: Any) -> None:
    from shardwriter.building.build import Build
    from shardwriter.building.settings.request import Request

    if options.get("quiet"):
        silence()
    request = Request(sources, dest, options)
    if request.options.quiet:  # from a config file
        silence()
    result = Build(request).run()
    print(summarise(request.store, result) if isinstance(result, Manifest) else result)


def _info(dataset: str, index: str | None, storage_options: str | None, as_json: bool) -> None:
    store = _open(dataset, storage_options)
    indexes, manifest = find_manifest(store, _open_index(index, storage_options))
    print(manifest.to_text().rstrip() if as_json else summarise(store, manifest, indexes))


def _verify(dataset: str, index: str | None, storage_options: str | None) -> int:
    from shardwriter.commands.verify import verify

    opened = _dataset(dataset, index, storage_options)
    faults = 0
    for faults, fault in enumerate(verify(opened), 1):  # noqa: B007
        print(printable(fault), flush=True)
    sound = f"all {opened.manifest.samples:,} samples are as they were written"
    print(f"{opened.shards}: " + (f"{faults:,} fault{'s' * (faults > 1)}" if faults else sound))
    return int(faults > 0)


def _preview(dataset: str, index: str | None, storage_options: str | None, page: str, **settings: Any) -> None:
    from shardwriter.commands.preview import preview

    preview(_dataset(dataset, index, storage_options), _open(page, storage_options), **settings)
    print(f"Wrote {redact(page)}")


def _index(dataset: str, index: str | None, storage_options: str | None, **settings: Any) -> None:
    from shardwriter.commands.index import index_folder

    shards = _open(dataset, storage_options)
    shards, indexes, manifest = index_folder(shards, _open_index(index, storage_options), **settings)
    print(summarise(shards, manifest, indexes))


def _export(dataset: str, index: str | None, storage_options: str | None, dest: str, to: str) -> None:
    from shardwriter.commands.export import export

    opened = _dataset(dataset, index, storage_options)
    print(export(opened, _open(dest, storage_options), to))
