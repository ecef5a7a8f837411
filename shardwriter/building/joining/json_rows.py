"""Finds the rows of a JSON table: one on each line, or in one document as people and pandas lay them out."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.format.json_values import parse_json
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.sources.tables.json_tables import json_values_in

# A list of paths may start with a bracket too, as in "[2019] trip/a.jpg".
_START = re.compile(r"""\s*(\{\s*["'}]|\{\s*\w+\s*:|\[\s*["'{[\]]|\[\s*-?[\d.]+\s*(,|\]\s*$)|[{[]\s*(//|/\*|$))""")

FindIds = Callable[[Iterable[str]], str | None]  # which of these names is that of the ids


def is_json(start: str) -> bool:
    return _START.match(start) is not None


def json_rows(
    lines: Callable[[], Iterator[str]], name: str, id_column: str, find_ids: FindIds
) -> Iterator[Mapping[str, Any]]:
    values = (
        _json_lines(lines(), name) if _has_a_value_on_each_line(lines()) else _whole(lines(), name, id_column, find_ids)
    )
    for value in values:
        if isinstance(value, list):
            raise OptionError(f"{name} has {value!r:.60} for a row: write each row as an object, with named values")
        yield value if isinstance(value, dict) else {id_column: value}


def _has_a_value_on_each_line(lines: Iterable[str]) -> bool:
    filled = (line for line in lines if not line.isspace())
    first = next(filled)
    if next(filled, None) is None:
        return False
    try:
        parse_json(first)
    except ValueError:
        return False
    return True


def _json_lines(lines: Iterable[str], name: str) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            yield parse_json(line)
        except json.JSONDecodeError as error:
            raise OptionError(f"line {number} of {name} is not valid JSON: {error.msg}") from None


def _whole(lines: Iterable[str], name: str, id_column: str, find_ids: FindIds) -> Iterable[Any]:
    """The rows of one document, or of several objects that take more than a line each, as jq writes them."""
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        size += len(line)
        if size > MAX_FILE_BYTES:
            raise OptionError(
                f"{name} has more than {MAX_FILE_BYTES:,} bytes, which is the limit for one JSON document: "
                "write it as JSON Lines, with a row on each line"
            )
    values = list(json_values_in("".join(kept), name))
    if len(values) > 1:
        return values
    if isinstance(values[0], list):
        return values[0]
    try:
        return _rows_of_object(values[0], id_column, find_ids)
    except (AttributeError, TypeError, ValueError):
        raise OptionError(f"{name} is not laid out as rows: write a list of objects, or JSON Lines") from None


def _rows_of_object(whole: dict[str, Any], id_column: str, find_ids: FindIds) -> list[Any]:
    if found := find_ids(whole):
        ids = whole[found]
        if isinstance(ids, list):  # a list for each column
            return [dict(zip(whole, row)) for row in zip(*whole.values(), strict=True)]
        if isinstance(ids, dict):  # pandas' default: each column by the numbers of the rows
            return [{column: by_row.get(row) for column, by_row in whole.items()} for row in ids]
        return [whole]
    if isinstance(whole.get("columns"), list) and "data" in whole:  # pandas' orient="split"
        return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]

    lists_of_rows = [
        value for value in whole.values() if isinstance(value, list) and value and _is_row(value[0], find_ids)
    ]
    if len(lists_of_rows) == 1:  # as in {"info": ..., "data": [rows]}
        return list(lists_of_rows[0])
    if all(_is_row(value, find_ids) for value in whole.values()):  # pandas' orient="index"
        return list(whole.values())
    # A key for each sample, as kohya writes it. A bare value is its caption.
    return [(about if isinstance(about, dict) else {"caption": about}) | {id_column: id} for id, about in whole.items()]


def _is_row(value: Any, find_ids: FindIds) -> bool:
    return isinstance(value, dict) and find_ids(value) is not None
