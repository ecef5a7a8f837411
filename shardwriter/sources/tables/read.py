"""Reads any kind of table as entries: a file's name, with its captions, label and metadata."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from shardwriter.errors import OptionError, Rejected
from shardwriter.format.captions import decode_text, lines_of
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.options import SourceOptions
from shardwriter.sources.tables.delimited import read_delimited
from shardwriter.sources.tables.entries import entries_of
from shardwriter.sources.tables.json_tables import read_json, rows_at_path
from shardwriter.sources.tables.labels import read_label_lines
from shardwriter.sources.tables.table import MAX_CELL, Entry, Rows, Table
from shardwriter.storage import Store

PARQUET_START = b"PAR1"
# In bytes, JSON starts with a bracket, after any byte order mark, blanks, or the NULs of UTF-16.
_JSON = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{[]")
_JSON_BEHIND_A_COMMENT = re.compile(r"\s*(```|//|#).*\s+(\{\s*\"|\[\s*[{[])")
_ZIP, _OLD_EXCEL, _GZIP = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"
_LONGEST_LINE = 4 * MAX_CELL  # in bytes, of which a character takes up to four


def read_bytes(store: Store, name: str = "") -> bytes:
    """A table's or a list's bytes. A line that is too long is refused before it fills the memory."""
    file = store.stat(name)
    if file is None and not name and not store.remote and os.path.isdir(store.root):
        raise OptionError(f"{store} is a folder: pass the file in it that has the list")
    if file is None or file.size <= _LONGEST_LINE:
        return store.read(name)
    with store.open(name) as stored, io.BytesIO() as data:
        start = stored.read(4096)
        data.write(start)
        # One line may be a whole JSON document.
        lines_may_be_long = start.startswith(PARQUET_START) or (_JSON.match(start) and file.size <= MAX_FILE_BYTES)
        while chunk := stored.read(_LONGEST_LINE):
            if len(chunk) == _LONGEST_LINE and not lines_may_be_long and b"\n" not in chunk and b"\r" not in chunk:
                if _JSON.match(start):
                    raise OptionError(
                        f"{store.describe(name)} has more than {MAX_FILE_BYTES:,} bytes, which is the limit for one "
                        "JSON document: write it as JSON Lines, with a row on each line"
                    )
                raise OptionError(
                    f"{store.describe(name)} has a line of more than {_LONGEST_LINE:,} bytes, "
                    f"and the limit for a cell is {MAX_CELL:,} characters"
                )
            data.write(chunk)
        return data.getvalue()


def text_of(data: bytes, name: str, options: SourceOptions) -> str:
    try:
        return decode_text(data, name, options.caption_encoding)
    except Rejected as rejected:
        raise OptionError(rejected.detail) from None


def read_table(
    data: bytes, name: str, options: SourceOptions, named_by_user: bool, notes: Counter[str] | None = None
) -> Iterator[Entry]:
    option: Literal["captions"] | None = "captions" if named_by_user else None
    return _read(data, Table(name, option, options, Counter() if notes is None else notes))


def read_labels(data: bytes, name: str, options: SourceOptions, notes: Counter[str] | None = None) -> list[Entry]:
    table = Table(name, "labels", replace(options, caption_column="none"), Counter() if notes is None else notes)
    entries = [Entry(entry.file, label=entry.label) for entry in _read(data, table)]
    if all(entry.label is None for entry in entries):
        raise OptionError(
            f"--labels {table.name} has no labels: write lines of 'file class', "
            "or pass --label-column with a column's name or its number from 1"
        )
    return entries


def _read(data: bytes, table: Table) -> Iterator[Entry]:
    """The content decides the kind: Parquet, JSON, JSON Lines, or delimited text."""
    if data.startswith(PARQUET_START):
        rows: Rows = partial(_parquet_rows, data, table.name)
        if table.option and table.options.rows:
            rows = rows_at_path(rows, table)
        return entries_of(rows, table, "parquet")
    refuse_packed(data, table.name)
    text = text_of(data, table.name, table.options)
    refuse_blank_or_commented(text, table.name)
    if re.match(r"\s*[{[]", text):
        return read_json(text, table)
    if table.option == "captions" and table.options.rows and len(table.options.captions or ()) == 1:
        raise OptionError(f"--rows goes with JSON and Parquet, and {table.name} is neither: leave it out")
    entries = read_label_lines(lines_of(text), table) if table.option == "labels" else None
    return iter(entries) if entries else read_delimited(text, table)


def refuse_packed(start: bytes, name: str) -> None:
    if start.startswith((_ZIP, _OLD_EXCEL)):
        raise OptionError(f"{name} is a zip or a spreadsheet's own file: unpack it, or save it as CSV UTF-8")
    if start.startswith(_GZIP):
        raise OptionError(f"{name} is compressed: unpack it with gunzip")


def refuse_blank_or_commented(start: str, name: str) -> None:
    if not start or start.isspace():
        raise OptionError(f"{name} has no rows")
    if _JSON_BEHIND_A_COMMENT.match(start):
        raise OptionError(f"{name} is not valid JSON, which has no comments or fences: remove those lines")


def _parquet_rows(data: bytes, name: str) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    try:
        for batch in parquet.ParquetFile(io.BytesIO(data)).iter_batches(1024):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        raise OptionError(f"{name} is damaged: {error}") from error
