"""Any kind of table as entries: a file's name, with its captions, label and metadata."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardwriter.errors import OptionError, Rejected, import_extra
from shardwriter.format import cells, columns
from shardwriter.format.captions import decode_text, lines_of
from shardwriter.imaging.formats import EXTENSIONS
from shardwriter.options import BuildOptions
from shardwriter.sources.tables import delimited

_IMAGE_AND_CLASS = re.compile(rf"(.+?\.(?:{'|'.join(EXTENSIONS)})|[^\s,;]+(?= n?\d+$))[\s,;]+([^,;\t]+)", re.IGNORECASE)


class Entry(NamedTuple):
    file: str
    captions: Sequence[str] = ()
    label: int | str | None = None
    metadata: Mapping[str, Any] = {}


Rows = Callable[[], Iterable[Any]]
"""Goes through a table from its start, so that its rows need not be kept."""


def text_of(data: bytes, name: str, options: BuildOptions) -> str:
    try:
        return decode_text(data, name, options.caption_encoding)
    except Rejected as rejected:
        raise OptionError(rejected.detail) from None


def read_table(data: bytes, name: str, options: BuildOptions, named_by_user: bool) -> Iterable[Entry]:
    """The content decides the kind: Parquet, JSON, JSON Lines, or delimited text."""
    if data.startswith(b"PAR1"):
        return _entries(lambda: _parquet_rows(data, name), name, options, named_by_user)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise OptionError(f"{name} is a spreadsheet's own file: save it as CSV UTF-8")
    text = text_of(data, name, options)
    if re.match(r"\s*[{[]", text):
        return _json_entries(lambda: _json_values(text, name), name, options, named_by_user)
    header, lines = delimited.read_rows(text, name, options.file_column)
    convert = delimited.converters(lines(), header, _roles(header, name, options)[:2], name)

    def rows() -> Iterator[dict[str, Any]]:
        return ({column: parse(cell) for column, parse, cell in zip(header, convert, line)} for line in lines())

    return _entries(rows, name, options, named_by_user)


def read_labels(data: bytes, name: str, options: BuildOptions) -> list[Entry]:
    """Lines of a file and its class, as in ImageNet's validation list, or any table with a label column."""
    lines = [line for line in lines_of(text_of(data, name, options)) if line] if data[:4] != b"PAR1" else []
    pairs = [_IMAGE_AND_CLASS.fullmatch(line) for line in lines]
    if pairs and all(pairs):
        return [Entry(pair[1], label=int(pair[2]) if pair[2].isdecimal() else pair[2]) for pair in pairs if pair]
    entries = [Entry(entry.file, label=entry.label) for entry in read_table(data, name, options, False)]
    if all(entry.label is None for entry in entries):
        raise OptionError(f"--labels {name} has no labels: write lines of 'file class', or name --label-column")
    return entries


def is_stylegans(data: bytes) -> bool:
    """Other tools write a dataset.json too."""
    return bool(re.search(rb'"labels"\s*:\s*(null|\[\s*\[\s*")', data))


def _parquet_rows(data: bytes, name: str) -> Iterator[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"the table {name}")
    try:
        for batch in parquet.ParquetFile(io.BytesIO(data)).iter_batches(1024):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        raise OptionError(f"{name} is damaged: {error}") from error


def _json_values(text: str, name: str) -> Iterator[Any]:
    """One value for JSON, and one for each line of JSON Lines."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)
    at, blank = 0, json.decoder.WHITESPACE  # type: ignore[attr-defined]
    try:
        while (at := blank.match(text, at).end()) < len(text):
            value, at = decoder.raw_decode(text, at)
            yield value
    except json.JSONDecodeError as error:
        raise OptionError(f"line {error.lineno} of {name} is not valid JSON: {error.msg}") from None


def _json_entries(values: Rows, name: str, options: BuildOptions, named_by_user: bool) -> Iterator[Entry]:
    whole, *more = islice(values(), 2)
    alone = isinstance(whole, dict) and not more
    try:
        if alone and {"images", "annotations"} <= whole.keys():
            yield from _coco(whole, name)
        elif alone and "labels" in whole and isinstance(whole["labels"], list | None):  # StyleGAN's
            for file, label in whole["labels"] or ():
                yield Entry(file, label=label) if isinstance(label, int) else Entry(file, metadata={"labels": label})
        elif alone and not any(columns.plain(key) in columns.FILE for key in whole):
            yield from _entries(lambda: _kohya(whole), name, options, named_by_user)
        else:
            yield from _entries(values if alone or more else lambda: whole, name, options, named_by_user)
    except OptionError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OptionError(
            f"{name} is not laid out as rows, or as COCO's, kohya's or StyleGAN's JSON ({error!r})"
        ) from None


def _kohya(whole: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return ((one if isinstance(one, dict) else {"caption": one}) | {"image_path": file} for file, one in whole.items())


def _coco(whole: Mapping[str, Any], name: str) -> list[Entry]:
    captions: dict[Any, list[str]] = {}
    for annotation in whole["annotations"]:
        if "caption" not in annotation:
            raise OptionError(f"{name} has COCO annotations without captions: pass the captions_*.json file")
        captions.setdefault(annotation["image_id"], []).append(annotation["caption"])
    return [
        Entry(
            one["file_name"],
            cells.captions(captions.get(one["id"])),
            None,
            {k: v for k, v in one.items() if k in ("id", "license")},
        )
        for one in whole["images"]
    ]


def _roles(names: Sequence[str], table: str, options: BuildOptions) -> tuple[str, str | None, str | None]:
    file = columns.pick(names, columns.FILE, options.file_column, "--file-column", table)
    if file is None:
        raise OptionError(f"{table} has no file_name column, only {', '.join(names)}: name it with --file-column")
    caption = columns.pick(names, columns.CAPTION, options.caption_column, "--caption-column", table)
    return file, caption, columns.pick(names, columns.LABEL, options.label_column, "--label-column", table)


def _entries(rows: Rows, name: str, options: BuildOptions, named_by_user: bool) -> Iterator[Entry]:
    if not (top := list(islice(rows(), 1))):
        raise OptionError(f"{name} has no rows")
    names = list(dict.fromkeys(column for row in rows() for column in row))
    file, caption, label = _roles(names, name, options)
    if label and not options.label_column and not all(cells.is_label(row.get(label)) for row in rows()):
        label = None  # several labels to an image, or a score: that is metadata
    # kohya's text is the caption and the tags together.
    tags = "tags" if "tags" in names and (file == "image_path" or not caption) and not options.caption_column else None
    others = [column for column in names if column not in (file, caption, label, tags)]
    texts = [column for column in others if isinstance(top[0].get(column), str)]
    if named_by_user and texts and not (caption or tags or label or options.caption_column):
        raise OptionError(
            f"{name} has no caption column: pass --caption-column with one of {', '.join(texts)}, or none"
        )
    for number, row in enumerate(rows(), 1):
        try:
            captions = cells.captions(row.get(caption)) if caption else []
            if tags and (tagged := cells.captions(row.get(tags))):
                captions = [", ".join([one, *tagged]) for one in captions] or [", ".join(tagged)]
            metadata = {column: cells.metadata(row[column]) for column in others if row.get(column) is not None}
            yield Entry(str(row.get(file) or ""), captions, cells.label(row.get(label)) if label else None, metadata)
        except Rejected as rejected:
            raise OptionError(f"row {number} of {name}: {rejected.detail}") from None
