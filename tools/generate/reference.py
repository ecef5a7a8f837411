"""Makes docs/reference.md from the declarations of the options, and from signatures and Google-style docstrings.

What the packages export decides what is listed. A keyword that its docstring does not describe stops the generator.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import signatures

import shardwriter
from shardwriter import encoders, errors, loaders, sources, values
from shardwriter.api import docstrings
from shardwriter.cli import Parser, make_parser
from shardwriter.declarations import Declaration, Options, flag_of
from shardwriter.options import GROUPS, BuildOptions, SourceOptions

_INTRODUCTION = """\
# Reference

<!-- `python tools/generate` writes this page from the options' declarations and from docstrings. Edit those. -->

Every command, flag and keyword, with its type, its default and its meaning. The other pages show how they are used.

{contents}

These names stand for several types:

| Type | Is |
| --- | --- |
| `Location` | A path or an fsspec URL, as a `str` or a `Path` |
| `SourceLike` | A `Location`, a `Source`, an iterable of dicts, a Hugging Face dataset, or a list of those |
| `StorageOptions` | A dict of settings for fsspec, or the same as JSON text |
| `Data` | A `Location`, a list of them, or a dict with a weight for each |
| `AnyTransform` | A `Transform`, a torchvision transform, or a function from a sample's dict to a dict |"""

_ABOUT_COMMANDS = """\
Each command is a function of the same name in `shardwriter`, whose keywords are the flags with underscores. Where the
function raises a `ShardwriterError`, the command prints one line and exits with 2 for an `OptionError`, or else with 1.
`shardwriter --version` prints the version, and `--help` after a command lists its flags."""

_ABOUT_OPTIONS = """\
Each option is a flag, a keyword of `build`, and a key in a `--config` file. A flag whose type is a sequence may be
repeated. Each switch has an opposite, such as `--no-flip` or `--upscale`, to turn off what a config file or the dataset
has turned on. In Python, None restores an option's default. A dataset stores all options but those of this run."""


class Keyword(NamedTuple):
    name: str
    type: str
    default: str
    meaning: str


def page() -> str:
    exported = [getattr(loaders, name) for name in loaders.__all__]
    transforms = [one for one in exported if one is not loaders.Transform and issubclass(one, loaders.Transform)]
    listed_elsewhere = (loaders.Loader, loaders.Dataset, loaders.Transform, *transforms)
    for_transforms = [one for one in exported if one not in listed_elsewhere]
    results = [shardwriter.Manifest, shardwriter.Changes, shardwriter.DryRun, shardwriter.Verification]
    results += [shardwriter.Change, shardwriter.Addition, shardwriter.Cleanup]
    for_sources = [sources.Source, sources.Record, sources.Content, sources.LazyRecords, sources.Rejected]
    chapters = {
        "Commands": [_ABOUT_COMMANDS, *map(_command, make_parser().commands.values())],
        "Build options": [_ABOUT_OPTIONS, *map(_option_group, GROUPS)],
        "Results": [_imported_from(shardwriter), *map(_entry, results)],
        "Loading": [
            "Import `Loader` and `Dataset` from `shardwriter.loaders`, and `webdataset` from `shardwriter`.",
            *map(_entry, [loaders.Loader, loaders.Dataset, shardwriter.webdataset]),
        ],
        "Transforms": [_imported_from(loaders), *(_entry(one, with_methods=False) for one in transforms)],
        "Writing a transform": [_imported_from(loaders), *map(_entry, [loaders.Transform, *for_transforms])],
        "Sources": [_imported_from(sources), _open_source(), *map(_entry, for_sources)],
        "Encoders": [_imported_from(encoders), *(_entry(getattr(encoders, name)) for name in encoders.__all__)],
        "Errors": ["Import these from `shardwriter.errors`.", _errors()],
    }
    contents = "\n".join(f"- [{title}](#{title.lower().replace(' ', '-')})" for title in chapters)
    blocks = [_INTRODUCTION.format(contents=contents)]
    for title, parts in chapters.items():
        blocks += [f"## {title}", *parts]
    return _joined(blocks) + "\n"


def _imported_from(package: Any) -> str:
    return f"Import these from `{package.__name__}`."


def _command(command: Parser) -> str:
    function: Any = command.function
    name = function.__name__
    actions = {action.dest: action for action in command.arguments}
    if function is shardwriter.build:
        keywords = keywords_of(function, also_described=BuildOptions.declarations())
        shown = {"source": "`SOURCE...`", "dest": "`DEST`"}
        usage = command.usage.replace("%(prog)s", command.prog).replace("\n       ", "\n")
        del actions["paths"]
    else:
        keywords = keywords_of(function)
        shown = {keyword: _code(_as_typed(action)) for keyword, action in actions.items()}
        required = [_as_typed(action) for action in actions.values() if action.required]
        usage = " ".join([command.prog, *required, "[options]"])

    rows = [[shown.get(one.name, ""), *_cells(one)] for one in keywords]
    for keyword, action in actions.items():
        if keyword not in {one.name for one in keywords}:  # It only changes what is printed.
            rows.append([shown[keyword], "", "", "", signatures.as_sentence(action.help)])
    table = _table(["Command line", "Keyword", "Type", "Default", "Meaning"], rows)
    more = "The other keywords are the [build options](#build-options)." if function is shardwriter.build else ""
    return _joined([f"### {name}", f"```text\n{usage}\n```", _prose(function), table, more, *_outcomes(function)])


def _as_typed(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or ())
    if action.nargs == "?":
        value = f"[{value}]"
    return " ".join([*action.option_strings, value]).strip()


def _option_group(group: str) -> str:
    options = {name: option for name, option in BuildOptions.declarations().items() if option.group == group}
    rows = [_option_row(name, option) for name, option in options.items()]
    return _joined([f"### {group.capitalize()}", _table(["Flag", "Keyword", "Type", "Default", "Meaning"], rows)])


def _option_row(name: str, option: Declaration) -> list[str]:
    value = f"[{option.metavar}]" if option.parse is values.address else option.metavar
    flag = "" if option.parse is values.encoders else _code(f"{flag_of(name)} {value}".strip())
    default = option.shown_default or _code(signatures.literal(option.default))
    meaning = signatures.as_sentence(option.help)
    if option.needs:
        meaning += f" It needs {' or '.join(map(flag_of, option.needs))}."
    return [flag, _code(name), _code(signatures.accepted(option)), _flags_as_code(default), _flags_as_code(meaning)]


def _flags_as_code(text: str) -> str:
    return re.sub(r"--[a-z-]+", lambda flag: _code(flag[0]), text)


def _open_source() -> str:
    function = sources.open_source
    own = [one for one in keywords_of(function) if one.name not in SourceOptions.declarations()]
    return _joined(
        ["### open_source", _prose(function), _keyword_table(own), _takes_options(SourceOptions), *_outcomes(function)]
    )


def _takes_options(options: type[Options]) -> str:
    names = ", ".join(_code(name) for name in BuildOptions.declarations() if name in options.declarations())
    return f"It takes these [build options](#build-options) as keywords: {names}."


def _entry(documented: Any, with_methods: bool = True) -> str:
    """The section of one exported function or class."""
    blocks = [f"### {documented.__name__}", _prose(documented)]
    if inspect.isclass(documented) and issubclass(documented, Options):
        return _joined([*blocks, _takes_options(documented)])

    # A user calls these. Other classes are handed to a user, or describe their fields under `Attributes:`.
    is_called = inspect.isfunction(documented) or not with_methods or docstrings.entries(documented)
    if is_called:
        blocks.append(_keyword_table(keywords_of(documented)))
    attributes = [[_code(name), meaning] for name, meaning in docstrings.entries(documented, "Attributes").items()]
    blocks.append(_table(["Attribute", "Meaning"], attributes))
    if inspect.isclass(documented) and with_methods:
        blocks.append(_methods(documented))
    return _joined([*blocks, *_outcomes(documented)])


def _methods(owner: type) -> str:
    """The public methods and properties that have a docstring."""
    rows = []
    for name, member in vars(owner).items():
        member = getattr(member, "__func__", member)  # A classmethod wraps its function.
        is_public = not name.startswith("_") or name in ("__len__", "__iter__", "__getitem__")
        if not is_public or not (isinstance(member, property) or inspect.isfunction(member)) or not member.__doc__:
            continue
        meaning = docstrings.summary(member)
        if inspect.isfunction(member):
            parameters = [one for one in inspect.signature(member).parameters if one not in ("self", "cls")]
            name += f"({', '.join(parameters)})"
            meaning += "".join(f" `{keyword}`: {text}" for keyword, text in docstrings.entries(member).items())
        rows.append([_code(name), meaning])
    return _table(["Method or property", "Meaning"], rows)


def _errors() -> str:
    kinds = [one for one in vars(errors).values() if inspect.isclass(one) and issubclass(one, errors.ShardwriterError)]
    rows = [
        [_code(kind.__name__), ", ".join(_code(base.__name__) for base in kind.__bases__), docstrings.summary(kind)]
        for kind in kinds
    ]
    return _table(["Error", "Is a", "Meaning"], rows)


def keywords_of(documented: Any, also_described: Iterable[str] = ()) -> list[Keyword]:
    """The parameters of a function or class. `also_described` are names that its `**options` stand for."""
    meanings = docstrings.entries(documented)
    annotations = _annotations_of(documented)
    parameters = inspect.signature(documented).parameters
    keywords = []
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD and also_described:
            continue
        if name not in meanings:
            raise SystemExit(
                f"{documented.__name__} has the keyword {name}, and its docstring does not: "
                "describe it under `Args:`, and then run `python tools/generate`"
            )
        default = "required" if parameter.default is parameter.empty else _code(signatures.literal(parameter.default))
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords.append(Keyword(f"**{name}", annotations[name], "", meanings[name]))
        else:
            keywords.append(Keyword(name, annotations[name], default, meanings[name]))

    strays = meanings.keys() - {*parameters, *also_described}
    if strays:
        raise SystemExit(
            f"the docstring of {documented.__name__} describes {min(strays)}, which is no keyword of it: "
            "remove that, and then run `python tools/generate`"
        )
    return keywords


def _annotations_of(documented: Any) -> dict[str, str]:
    """As the source code spells them, which is shorter than what Python prints, and the same in all its versions."""
    if dataclasses.is_dataclass(documented) and documented.__init__.__code__.co_filename == "<string>":
        classes = [base for base in reversed(documented.__mro__) if dataclasses.is_dataclass(base)]
        fields = [node for base in classes for node in _syntax_of(base).body if isinstance(node, ast.AnnAssign)]
        return {field.target.id: _spelt(field.annotation) for field in fields}
    function = documented.__init__ if inspect.isclass(documented) else documented
    if not inspect.isfunction(function):
        return {}
    parameters = [node for node in ast.walk(_syntax_of(function).args) if isinstance(node, ast.arg)]
    return {parameter.arg: _spelt(parameter.annotation) for parameter in parameters if parameter.annotation}


def _syntax_of(defined: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(defined))).body[0]


def _spelt(annotation: ast.expr) -> str:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation).replace("'", '"')


def _prose(documented: Any) -> str:
    """A docstring up to its first section. The tests run `python` blocks as whole scripts, which these are not."""
    text = inspect.cleandoc(documented.__doc__ or "")
    if not text or text.startswith(f"{documented.__name__}("):  # A dataclass makes itself such a docstring.
        raise SystemExit(f"{documented.__name__} has no docstring: write one, and then run `python tools/generate`")
    before_sections = re.split(r"^(?:Args|Attributes|Returns|Raises):$", text, flags=re.MULTILINE)[0]
    return before_sections.strip().replace("```python", "```py")


def _outcomes(documented: Any) -> list[str]:
    returns = " ".join(docstrings.section(documented, "Returns").split())
    raises = [[_code(name), when] for name, when in docstrings.entries(documented, "Raises").items()]
    return [f"Returns: {returns}" if returns else "", _table(["Raises", "When"], raises)]


def _keyword_table(keywords: Sequence[Keyword]) -> str:
    return _table(["Keyword", "Type", "Default", "Meaning"], [_cells(keyword) for keyword in keywords])


def _cells(keyword: Keyword) -> list[str]:
    return [_code(keyword.name), _code(keyword.type), keyword.default, keyword.meaning]


def _table(header: list[str], rows: Sequence[list[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(text: str) -> str:
    return f"`{text}`"


def _joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block)
