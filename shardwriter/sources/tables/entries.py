"""From rows to entries: which column is the file, the caption and the label, and what is metadata."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from shardwriter.errors import OptionError, Rejected
from shardwriter.format import cells, headers
from shardwriter.format.json_values import compile_path, lookup
from shardwriter.format.sample import COMPANIONS
from shardwriter.sources.tables.column_types import column_types
from shardwriter.sources.tables.labels import class_in
from shardwriter.sources.tables.table import MAX_CELL, Entry, NoFileColumnError, Rows, Table, names_an_image

_SPEAKER_KEYS = ("from", "role")  # of a turn in a conversation
_OFFERED = 6  # columns, in a message


def entries_of(rows: Rows, table: Table, kind: str, header: Sequence[str] = ()) -> Iterator[Entry]:
    """`kind` is "csv", "json" or "parquet". Column numbers count in the `header`, which may have gaps."""
    types = column_types(rows(), kind)
    names = list(types)
    if not names:
        raise OptionError(f"{table.name} has no rows")
    file, caption, label = _roles(rows, names, header or names, table)
    # In kohya's tables, which name their images under image_path, the text is the caption and the tags together.
    tags = None
    if "tags" in names and (file == "image_path" or not caption) and not table.options.caption_column:
        tags = "tags"
    convert = {name: types[name].converter(name, table.name) for name in names if name not in (file, caption, tags)}
    file_in, caption_in, label_in = (_getter(column, names) for column in (file, caption, label))
    as_typed = convert.get(label or "", lambda cell: cell)

    def class_of(row: Mapping[str, Any]) -> int | str | None:
        return class_in(as_typed(label_in(row))) if label else None

    if label and not table.options.label_column and table.option != "labels":
        try:
            for row in rows():
                class_of(row)
        except Rejected:
            label = None  # several labels to an image, or a score: that is metadata
    # img2dataset's tables hold each photo's EXIF, which may say where it was taken.
    others = {name: parse for name, parse in convert.items() if name != label and name.lower() != "exif"}
    if table.option == "captions" and not (caption or tags or label or table.options.caption_column):
        _refuse_unclaimed_text(next(iter(rows())), others, table)

    for number, row in enumerate(rows(), 1):
        try:
            captions = captions_in(caption_in(row), caption or "")
            if tags:
                captions = _with_tags(captions, captions_in(row.get(tags), tags))
            metadata = {}
            for name, parse in others.items():
                value = parse(row.get(name))
                if value is not None:
                    metadata[name] = cells.metadata(value)
            yield Entry(_file_name(file_in(row)), captions, class_of(row), metadata)
        except Rejected as rejected:
            raise OptionError(f"row {number} of {table.name}: {rejected.detail}") from None


def _with_tags(captions: list[str], tags: list[str]) -> list[str]:
    if tags and not captions:
        return [", ".join(tags)]
    return [", ".join([caption, *tags]) for caption in captions]


def is_companion_column(column: str, given: str | None) -> bool:
    """Whether --mask or a like option names it. Hugging Face calls the column mask_file_name `mask`."""
    return given is not None and headers.plain(column) in (headers.plain(given), headers.plain(given) + "filename")


def _roles(rows: Rows, names: list[str], numbered: Sequence[str], table: Table) -> tuple[str, str | None, str | None]:
    """The columns of the file, the caption and the label. Each is one of the `names`, or a JMESPath."""

    def choose(usual: Sequence[str], given: str | None, flag: str) -> str | None:
        if given is None or given == "none" or headers.plain(given) in map(headers.plain, names):
            return headers.pick(names, usual, given, flag, table.name)
        if given.isdecimal():
            if not 1 <= int(given) <= len(numbered) or not numbered[int(given) - 1]:
                raise OptionError(f"{flag} {given}: the columns of {table.name} are numbered 1 to {len(numbered)}")
            return numbered[int(given) - 1]
        if re.search(r"[.[(|]", given) and compile_path(given):
            if all(lookup(row, given) in (None, []) for row in rows()):
                paths = ", ".join(path for path, _ in islice(_texts(next(iter(rows()))), _OFFERED))
                raise OptionError(f"{flag} {given} gives nothing in any row of {table.name}; its first has {paths}")
            return given
        return headers.pick(names, usual, given, flag, table.name)

    options = table.options
    file = choose(headers.FILE, options.file_column, "--file-column")
    if file is None:
        paths = [path for path, text in _texts(next(iter(rows()))) if names_an_image(text)]
        raise NoFileColumnError(
            f"{table.name} has no file_name column: pass --file-column with one of {', '.join(paths or names)}"
        )
    caption = choose(headers.CAPTION, options.caption_column, "--caption-column")
    return file, caption, choose(headers.LABEL, options.label_column, "--label-column")


def _getter(column: str | None, names: Sequence[str]) -> Callable[[Mapping[str, Any]], Any]:
    if column is None:
        return lambda row: None
    if column in names:
        return lambda row: row.get(column)
    return lambda row: lookup(row, column)


def _file_name(value: Any) -> str:
    if isinstance(value, dict):  # Hugging Face's image type
        value = value.get("path")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "" if value is None else str(value)


def captions_in(value: Any, column: str) -> list[str]:
    if type(value) is str and value.isascii() and len(value) <= MAX_CELL:  # The usual case needs none of the checks.
        caption = value.strip()
        return [caption] if caption else []
    try:
        captions = cells.captions(value)
    except Rejected as rejected:
        path = column if compile_path(column) else _key(column)
        if paths := _offer(list(_texts(value, path))):
            raise Rejected(
                rejected.reason, f"{column} is not text: pass --caption-column with one of {paths}"
            ) from None
        raise
    if any(len(caption) > MAX_CELL for caption in captions):
        raise Rejected("too large", f"its caption has more than {MAX_CELL:,} characters")
    return captions


def _refuse_unclaimed_text(first: Mapping[str, Any], others: Mapping[str, Callable[[Any], Any]], table: Table) -> None:
    """A table that was passed for its captions, and has text under no usual name, must not give none."""
    of_pictures = [*(getattr(table.options, option) for option in COMPANIONS), *(table.options.reference or ())]
    texts = []
    for name, parse in others.items():
        value = parse(first.get(name))
        if any(is_companion_column(name, given) for given in of_pictures):
            continue
        if isinstance(value, str):
            texts.append((name, value))
        else:
            texts += [(path, text) for path, text in _texts(value, _key(name)) if " " in text]
    if texts:
        raise OptionError(
            f"{table.name} has no caption column: pass --caption-column with one of {_offer(texts)}, or none"
        )


def _offer(texts: list[tuple[str, str]]) -> str:
    """Paths that may hold captions. Where some hold several words, those with one word hold ids."""
    prose = [(path, text) for path, text in texts if " " in text]
    return ", ".join(list(dict.fromkeys(path for path, _ in prose or texts))[:_OFFERED])


def _texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each text inside a value, with a JMESPath that leads to it and to its like."""
    if isinstance(value, str) and path:
        yield path, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts(inner, f"{path}.{_key(key)}" if path else _key(key))
    elif isinstance(value, list):
        for inner in reversed(value[:_OFFERED]):  # an answer comes after its question
            yield from _texts(inner, f"{path}[{_speaker_filter(inner)}]")


def _speaker_filter(turn: Any) -> str:
    """The JMESPath filter for the turns of a conversation that have this one's speaker, or "" if it is no turn."""
    if not isinstance(turn, Mapping):
        return ""
    for key in _SPEAKER_KEYS:
        if isinstance(turn.get(key), str) and turn[key].isalnum():
            return f"?{key}=='{turn[key]}'"
    return ""


def _key(name: str) -> str:
    """As a JMESPath writes it."""
    return name if name.isascii() and name.isidentifier() else json.dumps(name, ensure_ascii=False)
