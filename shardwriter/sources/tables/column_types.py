"""Which columns of text hold numbers or booleans."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from shardwriter.errors import OptionError

_MISSING = re.compile(r"|-|n/?a|nan|null|none|[-+]?inf(inity)?|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}

Notation = tuple[re.Pattern[str], dict[int, str]]  # what a number looks like, and how to make it Python's


def _notation(point: str, thousands: str = "", digits: int = 18) -> Notation:
    """Numbers with this decimal point, and any of these separators of thousands. 007 and 12e345 are codes instead."""
    whole = rf"0|[1-9]\d{{0,{digits - 1}}}"
    if thousands:
        whole += rf"|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}}){{1,5}}"
    pattern = rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d{{1,2}})?"
    to_python = {ord(point): "."} | {ord(separator): "" for separator in thousands}
    return re.compile(pattern, re.ASCII), to_python


# How a table writes numbers as text. In JSON, "10,20" is more likely a pair, and Parquet declares its types.
# An id is written as text in JSON so that no reader rounds it, as an index would past 15 digits.
_NOTATIONS = {"csv": [_notation(".", ", '"), _notation(",", ". '")], "json": [_notation(".", digits=15)], "parquet": []}


class ColumnTypes:
    """A column is numbers or booleans if all of its text is, and text otherwise. One pass serves all columns."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], kind: str) -> None:
        self._kind, self._notations = kind, _NOTATIONS[kind]
        # For each column, its distinct cells with their plain spellings, or None once it is known to be text.
        self._spellings: dict[str, dict[str, str] | None] = {}
        for row in rows:
            for column, cell in row.items():
                if column not in self._spellings:
                    self._spellings[column] = {} if self._notations else None
                seen = self._spellings[column]
                if seen is not None and isinstance(cell, str) and cell not in seen:
                    self._add(column, cell, seen)

    @property
    def names(self) -> list[str]:
        return list(self._spellings)

    def converter(self, column: str, table: str) -> Callable[[Any], Any]:
        """A function from a cell of this column to its value, which is None for a missing one."""
        values = self._values(column, table)
        if values:
            return lambda cell: values.get(cell) if isinstance(cell, str) else cell
        if self._kind == "csv":
            return lambda cell: cell or None
        return lambda cell: cell

    def _add(self, column: str, cell: str, seen: dict[str, str]) -> None:
        if _MISSING.fullmatch(cell.strip()):
            return
        plain = unicodedata.normalize("NFKC", cell).replace("−", "-").strip()
        seen[cell] = plain
        if plain.lower() not in _BOOLEANS and not any(pattern.fullmatch(plain) for pattern, _ in self._notations):
            self._spellings[column] = None

    def _values(self, column: str, table: str) -> Mapping[str, Any]:
        """What each cell stands for. Empty for a column of text."""
        spellings = self._spellings[column] or {}
        if all(plain.lower() in _BOOLEANS for plain in spellings.values()):
            return {cell: _BOOLEANS[plain.lower()] for cell, plain in spellings.items()}
        readings = []
        for pattern, marks in self._notations:
            if all(map(pattern.fullmatch, spellings.values())):
                readings.append({cell: _number(plain.translate(marks)) for cell, plain in spellings.items()})
                if not _may_group_by_points(spellings.values()):
                    break
        if len(readings) > 1 and readings[0] != readings[1]:
            example = min(cell for cell in spellings if readings[0][cell] != readings[1][cell])
            raise OptionError(
                f"{example!r} in the column {column} of {table} has a decimal comma or a thousands separator: "
                "write numbers with a decimal point and no separators"
            )
        return readings[0] if readings else {}


def _may_group_by_points(numbers: Collection[str]) -> bool:
    """Whether a point may separate thousands in this column.

    Without a comma anywhere, 1.234 is usually what it seems. But someone who writes both 3 and 1.200 does not mean 1.2.
    """
    padded = any("." in number and number.endswith("0") for number in numbers)
    return any("," in number for number in numbers) or (padded and not all("." in number for number in numbers))


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)
