"""The command line. It parses the arguments, calls the function of the command's name in `api`, and prints.

A flag of `build` is made from the option's declaration, and a flag of another command from its function's docstring.
Whatever takes long to import is imported by the command that needs it, so that --help is quick.
"""

from __future__ import annotations

import argparse
import gc
import io
import logging
import os
import sys
import warnings
from argparse import SUPPRESS
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from shardwriter import __version__, memory, values
from shardwriter.api import commands, docstrings
from shardwriter.api.add import add
from shardwriter.api.build import build
from shardwriter.api.clean import clean
from shardwriter.api.remove import remove
from shardwriter.declarations import Declaration, flag_of
from shardwriter.errors import OptionError, ShardwriterError
from shardwriter.messages import counted, printable, shown_on_stderr, silence
from shardwriter.options import GROUPS, AddOptions, BuildOptions

if TYPE_CHECKING:
    from shardwriter.format.manifest import Manifest

# Exit statuses. The last two are what a shell reports for SIGINT and SIGPIPE.
_OK, _FAILED, _WRONG_OPTION, _INTERRUPTED, _PIPE_CLOSED = 0, 1, 2, 130, 141

_BUILD_USAGE = """%(prog)s SOURCE... DEST [options]
       %(prog)s DATASET --update [options]"""

_BUILD_EXAMPLES = """examples:
  shardwriter build photos/ out/ --size 256
  shardwriter build photos/ s3://bucket/photos --buckets 512 --clip ViT-B-32:openai \\
      --vae stabilityai/sd-vae-ft-mse --flip
  shardwriter build train2017.zip out/ --captions captions_train2017.json --size 256
  shardwriter build 'shards/{00000..00099}.tar' out/ --buckets 512 --ray
  shardwriter build out/ --update

An interrupted build continues when you run the same command again."""

_ADD_EXAMPLES = """examples:
  shardwriter add out/ --clip ViT-B-32:openai
  shardwriter add s3://bucket/shards --vae stabilityai/sd-vae-ft-mse --size 256 --flip --ray
  shardwriter add out/ --drop clip_text

--size and --buckets are for indexed shards. They say how the VAE sees the images, and change no image."""


def run() -> NoReturn:
    """Runs the whole process. The settings here take a fifth off the time of a small job."""
    # Without this, numpy's idle threads spin on every core at first.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    _hush_model_libraries()
    gc.set_threshold(50_000)
    memory.allow_tuning()
    status = main()
    # Without this, leaving starts with a search for garbage among everything that was imported.
    gc.freeze()
    sys.exit(status)


def _hush_model_libraries() -> None:
    """Their remarks about a model's files are for programmers. What matters to a user becomes one of our errors."""
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("open_clip").setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module="diffusers|huggingface_hub|open_clip|timm|torch|transformers")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. An error that a user can act on is printed as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name must not fail in an ASCII locale.
    try:
        arguments = _parse(sys.argv[1:] if argv is None else list(argv))
        run_command: Callable[..., int] = arguments.pop("run")
        with shown_on_stderr():
            status = run_command(**arguments)
        sys.stdout.flush()
    except ShardwriterError as error:
        _complain(f"error: {printable(str(error))}")
        return _WRONG_OPTION if isinstance(error, OptionError) else _FAILED
    except MemoryError:
        _complain("error: out of memory; very large files need more of it, or fewer --workers")
        return _FAILED
    except KeyboardInterrupt:
        _complain("interrupted; run the same command to continue")
        return _INTERRUPTED
    except BrokenPipeError:
        # As in `shardwriter info out | head`. Python flushes stdout once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status


def _complain(message: str) -> None:
    print(f"shardwriter: {message}", file=sys.stderr)


def _build(paths: list[str], **options: Any) -> int:
    from shardwriter.config import with_config
    from shardwriter.format.manifest import Manifest

    options = with_config(options)  # The file may hold `quiet` and `storage_options`, which printing needs too.
    if options.get("quiet"):
        silence()
    *sources, dest = paths
    result = build(sources, dest, **options) if sources else build(dest, **options)
    if isinstance(result, Manifest):
        _print_summary(result, dest, storage_options=options.get("storage_options"))
    else:
        print(result)
    return _OK


def _add(dataset: str, **options: Any) -> int:
    if options.get("quiet"):
        silence()
    print(add(dataset, **options))
    return _OK


def _info(dataset: str, json: bool = False, **access: Any) -> int:
    manifest = commands.info(dataset, **access)
    if json:
        print(_as_json(manifest))
    else:
        _print_summary(manifest, dataset, with_versions=True, **access)
    return _OK


def _as_json(manifest: Manifest) -> str:
    import json

    # A manifest of format 1 does not store its version.
    return json.dumps(json.loads(manifest.to_text()) | {"dataset_version": manifest.dataset_version}, indent=1)


def _verify(dataset: str, **access: Any) -> int:
    result = commands.verify(dataset, on_fault=lambda fault: print(printable(fault), flush=True), **access)
    shards, _ = commands.open_folders(dataset, None, access.get("storage_options"))
    if result.faults_in_history:
        print(f"{shards}: {counted(len(result.faults_in_history), 'fault')} in older versions")
    if result.faults:
        print(f"{shards}: {counted(len(result.faults), 'fault')}")
        return _FAILED
    if result.samples == 1:
        print(f"{shards}: its one sample is as it was written")
    else:
        print(f"{shards}: all {result.samples:,} samples are as they were written")
    return _OK


def _clean(dataset: str, **options: Any) -> int:
    print(clean(dataset, **options))
    return _OK


def _preview(dataset: str, page: str, **options: Any) -> int:
    from shardwriter.storage import redact

    commands.preview(dataset, page, **options)
    print(f"Wrote {redact(page)}")
    return _OK


def _index(dataset: str, index: str | None = None, storage_options: str | None = None, **options: Any) -> int:
    manifest = commands.index(dataset, index=index, storage_options=storage_options, **options)
    _print_summary(manifest, dataset, index, storage_options, may_name_files=True)
    return _OK


def _export(dataset: str, dest: str, **options: Any) -> int:
    print(commands.export(dataset, dest, **options))
    return _OK


def _ls(dataset: str, count: bool = False, json: bool = False, **options: Any) -> int:
    from shardwriter.commands.ls import json_line, text_line

    if count and "fields" in options:
        raise OptionError("pass --count or --fields, not both")
    if count:
        print(commands.select(dataset, **options).count)
        return _OK
    lines = map(json_line if json else text_line, commands.ls(dataset, **options))
    sys.stdout.writelines(line + "\n" for line in lines)
    return _OK


def _remove(dataset: str, **options: Any) -> int:
    print(remove(dataset, **options))
    return _OK


def _print_summary(
    manifest: Manifest,
    dataset: str,
    index: str | None = None,
    storage_options: values.StorageOptions | None = None,
    may_name_files: bool = False,
    with_versions: bool = False,
) -> None:
    """`may_name_files` is for `index`, which takes a glob or one shard as well as a folder."""
    from shardwriter.format.names import FOREIGN_FOLDER
    from shardwriter.summary import summarise

    shards, indexes = commands.open_folders(dataset, index, storage_options)
    if may_name_files:
        from shardwriter.sources.patterns import locate

        shards, _ = locate(shards)
    if manifest.foreign and indexes is None:
        indexes = shards.below(FOREIGN_FOLDER)
    print(summarise(shards, manifest, indexes, with_versions))


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second one that differs. argparse would silently keep the last."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        is_switch = self.nargs == 0
        if is_switch:
            value = self.const
        if option_string:
            first_flag, first_value = parser.first_given.setdefault(self.dest, (option_string, value))
            if value != first_value and is_switch:
                raise OptionError(f"pass {first_flag} or {option_string}, not both")
            if value != first_value:
                raise _given_twice(option_string, first_value, value)
        setattr(namespace, self.dest, value)


def _given_twice(flag: str, first: object, second: object) -> OptionError:
    from shardwriter.storage import redact

    if values.holds_secrets(flag):
        return OptionError(f"{flag} takes one value and was given two")
    return OptionError(f"{flag} takes one value and was given two, {redact(str(first))} and {redact(str(second))}")


class Parser(argparse.ArgumentParser):
    """Leaves out the flags that were not given, so that defaults stand only in the functions and declarations."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(
            allow_abbrev=False,
            argument_default=SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **settings,
        )
        self.register("action", None, _StoreOnce)
        self.first_given: dict[str, tuple[str, Any]] = {}  # the flag and the value, by option
        self.commands: dict[str, Parser] = {}  # the parser of each command, by name
        self.arguments: list[argparse.Action] = []  # those of a command other than `build`
        self.function: Callable[..., object] | None = None  # what a command calls

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see {self.prog} --help)")

    def add(self, name: str, **settings: Any) -> None:
        """Adds a path or a flag. Its help is what the function's docstring says of the keyword of that name."""
        keyword = name.removeprefix("--").replace("-", "_")
        if "help" not in settings:
            settings["help"] = _as_phrase(docstrings.entries(self.function).get(keyword, ""))
        if "default" in settings:
            settings["help"] += " (default: %(default)s)"
        self.arguments.append(self.add_argument(name, **settings))


def _as_phrase(sentence: str) -> str:
    """A docstring's sentence in the style of argparse's own help."""
    return sentence[:1].lower() + sentence[1:].removesuffix(".")


def _parse(argv: list[str]) -> dict[str, Any]:
    parser = make_parser()
    if argv and argv[0] in parser.commands:
        # argparse lets flags stand between the paths only for a parser without commands of its own.
        return vars(parser.commands[argv[0]].parse_intermixed_args(argv[1:]))
    return vars(parser.parse_args(argv))


def make_parser() -> Parser:
    parser = Parser(prog="shardwriter", description="Stream images into WebDataset shards for training.")
    parser.add_argument("--version", action="version", version=f"shardwriter {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(function: Callable[..., object], run_command: Callable[..., int], **settings: Any) -> Parser:
        about = docstrings.summary(function)
        command = subparsers.add_parser(function.__name__, help=_as_phrase(about), description=about, **settings)
        command.function = function
        command.set_defaults(run=run_command)
        parser.commands[function.__name__] = command
        return command

    _add_build_arguments(add_command(build, _build, usage=_BUILD_USAGE, epilog=_BUILD_EXAMPLES))

    adding = add_command(add, _add, epilog=_ADD_EXAMPLES)
    adding.add("dataset", metavar="DATASET")
    for name, option in AddOptions.declarations().items():
        if option.parse is not values.encoders:
            adding.add(flag_of(name), help=_help_of(option), **_how_given(option))

    removing = add_command(remove, _remove)
    _add_dataset(removing)
    removing.add("samples", metavar="FILE", nargs="?")
    removing.add("--on", metavar="FIELD")
    removing.add("--where", metavar="FILTER")
    removing.add("--caption-encoding", metavar="NAME")
    for flag in ("--allow-unmatched", "--dry-run", "--quiet"):
        removing.add(flag, action="store_true")

    info = add_command(commands.info, _info)
    _add_dataset(info)
    info.add("--json", action="store_true", help="print the whole manifest as JSON")

    _add_dataset(add_command(commands.verify, _verify))

    cleaning = add_command(clean, _clean)
    _add_dataset(cleaning)
    cleaning.add("--keep", metavar="N", type=int, default=1)
    cleaning.add("--dry-run", action="store_true")

    preview = add_command(commands.preview, _preview)
    _add_dataset(preview)
    preview.add("page", metavar="OUT.html")
    preview.add("--samples", metavar="N", type=int, default=commands.PREVIEW_SAMPLES)
    preview.add("--latents", metavar="VAE", nargs="?", const=True)
    preview.add("--overwrite", action="store_true")
    preview.add("--version", metavar="N", type=int)

    index = add_command(commands.index, _index)
    _add_dataset(index, metavar="FOLDER")
    index.add("--update", action="store_true")
    for name in ("split", "image_column", "caption_column", "caption_per", "caption_encoding", "label_column"):
        index.add(flag_of(name), metavar=BuildOptions.declarations()[name].metavar)
    index.add("--workers", metavar="N", type=int)

    export = add_command(commands.export, _export)
    _add_dataset(export)
    export.add("dest", metavar="DEST")
    export.add("--to", required=True, choices=commands.EXPORT_LAYOUTS)
    export.add("--where", metavar="FILTER")
    export.add("--fields", metavar="A,B")
    export.add("--version", metavar="N", type=int)

    ls = add_command(commands.ls, _ls)
    _add_dataset(ls)
    ls.add("--where", metavar="FILTER")
    ls.add("--fields", metavar="A,B")
    ls.add("--version", metavar="N", type=int)
    ls.add("--count", action="store_true", help="print only the number of samples")
    ls.add("--json", action="store_true", help="print each sample as one line of JSON")
    return parser


def _add_dataset(command: Parser, metavar: str = "DATASET") -> None:
    command.add("dataset", metavar=metavar)
    command.add("--index", metavar="FOLDER")
    command.add("--storage-options", metavar="JSON")


def _add_build_arguments(command: Parser) -> None:
    command.add(
        "paths",
        nargs="+",
        metavar="SOURCE... DEST",
        help="the folders, archives, sets of shards or datasets to read, and then the folder to write; "
        "each is a path or an fsspec URL",
    )
    groups = {name: command.add_argument_group(name) for name in GROUPS}
    for name, option in BuildOptions.declarations().items():
        if option.parse is values.encoders:
            continue  # Objects can be passed from Python only.
        groups[option.group].add_argument(flag_of(name), help=_help_of(option), **_how_given(option))
        if option.parse is values.flag:
            # This hidden flag turns off a switch that a config file or the dataset has turned on.
            opposite = name.removeprefix("no_") if name.startswith("no_") else f"no_{name}"
            command.add_argument(flag_of(opposite), dest=name, nargs=0, const=False, help=SUPPRESS)


def _help_of(option: Declaration) -> str:
    help = option.help
    if option.default_in_words:
        help += f" (default: {option.default_in_words})"
    return help.replace("%", "%%")


def _how_given(option: Declaration) -> dict[str, Any]:
    """Tells argparse whether the flag takes a value, and whether it may be repeated."""
    if option.parse is values.flag:
        return {"nargs": 0, "const": True}
    if option.parse in (values.texts, values.paths, values.repeats):
        return {"metavar": option.metavar, "action": "append"}
    if option.parse is values.address:
        return {"metavar": option.metavar, "nargs": "?", "const": "local"}
    return {"metavar": option.metavar}
