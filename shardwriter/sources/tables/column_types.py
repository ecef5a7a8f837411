"""Which columns of text hold numbers or booleans."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from shardwriter.errors import OptionError

_MISSING = re.compile(r"|-|n/?a|nan|null|none|[-+]?inf(inity)?|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
_TO_SHAPE = bytes.maketrans(b"23456789", b"11111111")

Notation = tuple[re.Pattern[str], dict[int, str]]  # what a number looks like, and how to make it Python's


def _notation(point: str, thousands: str = "", digits: int = 18) -> Notation:
    """Numbers with this decimal point, and any of these separators of thousands. 007 and 12e345 are codes instead."""
    whole = rf"0|[1-9]\d{{0,{digits - 1}}}"
    if thousands:
        whole += rf"|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}}){{1,5}}"
    pattern = rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE](?:\+?\d{{1,2}}|-\d{{1,3}}))?"
    to_python = {ord(point): "."} | {ord(separator): "" for separator in thousands}
    return re.compile(pattern, re.ASCII), to_python


# How a table writes numbers as text. In JSON, "10,20" is more likely a pair, and Parquet declares its types.
# An id is written as text in JSON so that no reader rounds it, as an index would past 15 digits.
_NOTATIONS = {"csv": [_notation(".", ", '"), _notation(",", ". '")], "json": [_notation(".", digits=15)], "parquet": []}


class ColumnType:
    """Whether a column is numbers or booleans, which it is if all of its text is. It sees the cells one by one.

    Whether a cell fits a notation does not depend on which digits from 1 to 9 it has. So one cell of each *shape* is
    enough to keep, and a column of any length takes little memory.
    """

    def __init__(self, kind: str) -> None:
        """`kind` is that of the table: "csv", "json" or "parquet"."""
        self._kind, self._notations = kind, _NOTATIONS[kind]
        self._cells: dict[bytes, str] = {}  # by shape
        self.text: str | None = None  # a cell that makes it a column of text

    def add(self, cell: Any) -> None:
        if self.text is not None or not self._notations or not isinstance(cell, str):
            return
        shape = cell.encode(errors="surrogatepass").translate(_TO_SHAPE)
        if shape in self._cells or _MISSING.fullmatch(cell.strip()):
            return
        self._cells[shape] = cell
        plain = _plain(cell)
        if plain.lower() not in _BOOLEANS and not any(pattern.fullmatch(plain) for pattern, _ in self._notations):
            self.text = cell

    def examples(self) -> Collection[str]:
        """One cell of each shape that has been seen."""
        return self._cells.values()

    def has_only_blanks(self) -> bool:
        """Whether every cell of text so far is a way to write a missing value, such as "N/A"."""
        return bool(self._notations) and not self._cells

    def converter(self, column: str, table: str) -> Callable[[Any], Any]:
        """A function from a cell of this column to its value, which is None for a missing one."""
        parse = self._parser(column, table)
        if parse is None:
            return self.as_text

        def convert(cell: Any) -> Any:
            if not isinstance(cell, str):
                return cell
            return None if _MISSING.fullmatch(cell.strip()) else parse(_plain(cell))

        return convert

    def as_text(self, cell: Any) -> Any:
        """The converter for a column of text."""
        return (cell or None) if self._kind == "csv" else cell

    def _parser(self, column: str, table: str) -> Callable[[str], Any] | None:
        """What turns a cell's plain spelling into its value. None for a column of text."""
        if self.text is not None or not self._cells:
            return None
        spellings = {cell: _plain(cell) for cell in self._cells.values()}
        if all(plain.lower() in _BOOLEANS for plain in spellings.values()):
            return lambda plain: _BOOLEANS[plain.lower()]
        parsers = []
        for pattern, marks in self._notations:
            if all(map(pattern.fullmatch, spellings.values())):
                parsers.append(partial(_number, marks))
                if not _may_group_by_points(spellings.values()):
                    break
        if len(parsers) > 1:
            in_doubt = [cell for cell, plain in spellings.items() if parsers[0](plain) != parsers[1](plain)]
            if in_doubt:
                raise OptionError(
                    f"{min(in_doubt)!r} in the column {column} of {table} has a decimal comma or a thousands "
                    "separator: write numbers with a decimal point and no separators"
                )
        return parsers[0] if parsers else None


def column_types(rows: Iterable[Mapping[str, Any]], kind: str) -> dict[str, ColumnType]:
    """One pass serves all columns."""
    types: dict[str, ColumnType] = {}
    for row in rows:
        for column, cell in row.items():
            if column not in types:
                types[column] = ColumnType(kind)
            types[column].add(cell)
    return types


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()


def _may_group_by_points(numbers: Collection[str]) -> bool:
    """Whether a point may separate thousands in this column.

    Without a comma anywhere, 1.234 is usually what it seems. But someone who writes both 3 and 1.200 does not mean 1.2.
    """
    padded = any("." in number and number.endswith("0") for number in numbers)
    return any("," in number for number in numbers) or (padded and not all("." in number for number in numbers))


def _number(marks: Mapping[int, str], plain: str) -> int | float:
    text = plain.translate(marks)
    return int(text) if text.lstrip("+-").isdigit() else float(text)
