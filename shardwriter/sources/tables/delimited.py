"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.format import columns
from shardwriter.imaging.formats import is_image_name

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_MISSING = re.compile(r"|-|n/?a|nan|null|none|[-+]?inf(inity)?|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}


def _notation(point: str, thousands: str) -> tuple[re.Pattern[str], dict[int, str]]:
    """007 and 12e345 are codes, not numbers."""
    whole = rf"0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}}){{1,5}}"
    pattern = rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d{{1,2}})?"
    return re.compile(pattern, re.ASCII), {ord(point): "."} | dict.fromkeys(map(ord, thousands), "")


_NOTATIONS = _notation(".", ", '"), _notation(",", ". '")

csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


def read_rows(text: str, name: str, file_column: str | None) -> tuple[list[str], Callable[[], Iterator[list[str]]]]:
    """The header, and a way to go through the rows that are not empty, padded to its length. Parsing them
    again costs little, and keeping them costs five times the text."""
    text = re.sub(r"\r\n?", "\n", text)
    delimiter, skipped, header = _find_header(text, name, file_column)
    quoting = True
    try:
        deque(_parse(text, delimiter, name), 0)
    except OptionError:
        if delimiter != "\t":
            raise
        quoting = False  # plain TSV has no quoting: a quote is text
    for column in header:
        if column and header.count(column) > 1:
            raise OptionError(f"{name} has two columns named {column!r}: rename one")
    named = [at for at, column in enumerate(header) if column]
    nameless = [at for at in range(1, len(header)) if not header[at]]  # the first may be pandas' row numbers

    def rows() -> Iterator[list[str]]:
        for line, cells in islice(_parse(text, delimiter, name, quoting=quoting), skipped, None):
            if any(cells[len(header) :]):
                raise OptionError(
                    f"line {line} of {name} has {len(cells)} cells and the header has {len(header)}: "
                    f"put quotes around text that holds a {delimiter!r}"
                )
            if any(cells) and cells != header:
                cells += [""] * (len(header) - len(cells))
                for at in filter(cells.__getitem__, nameless):
                    raise OptionError(f"column {at + 1} of {name} has values and no name: give it one")
                yield [cells[at] for at in named]

    return [header[at] for at in named], rows


def converters(
    rows: Iterable[list[str]], header: Sequence[str], kept_as_text: Container[str | None], name: str
) -> list[Callable[[str], Any]]:
    """A column is numbers or booleans if all of its values are, and text otherwise. One pass serves them all."""
    undecided: dict[int, dict[str, str]] = {at: {} for at, column in enumerate(header) if column not in kept_as_text}
    for row in rows:
        if not undecided:
            break
        for at, values in list(undecided.items()):
            if (cell := row[at]) not in values and not _MISSING.fullmatch(cell):
                value = values[cell] = unicodedata.normalize("NFKC", cell).replace("−", "-")
                if value.lower() not in _BOOLEANS and not any(pattern.fullmatch(value) for pattern, _ in _NOTATIONS):
                    del undecided[at]
    return [
        str if column in kept_as_text else _converter(undecided.get(at, {}), column, name)
        for at, column in enumerate(header)
    ]


def _converter(values: dict[str, str], column: str, name: str) -> Callable[[str], Any]:
    """`values` are the column's distinct cells, each with its plain spelling. With none, it is text."""
    if values and all(value.lower() in _BOOLEANS for value in values.values()):
        return {cell: _BOOLEANS[value.lower()] for cell, value in values.items()}.get
    readings = []
    for pattern, marks in _NOTATIONS:
        if values and all(map(pattern.fullmatch, values.values())):
            readings.append({cell: _number(value.translate(marks)) for cell, value in values.items()})
            if not any("," in value for value in values.values()):
                break  # without a comma anywhere, 1.234 is what it seems
    if len(readings) > 1 and readings[0] != readings[1]:
        example = min(cell for cell in values if readings[0][cell] != readings[1][cell])
        raise OptionError(
            f"{example!r} in the column {column} of {name} has a decimal comma or a thousands separator: "
            "write numbers with a decimal point and no separators"
        )
    return readings[0].get if readings else lambda cell: cell or None


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _find_header(text: str, name: str, file_column: str | None) -> tuple[str, int, list[str]]:
    """The delimiter, the rows up to the first with data, and the header. It is the first row that names the file."""
    wanted = [columns.plain(file_column)] if file_column else columns.FILE
    tops = {
        one: list(islice(_parse(text[: 1 << 16], one, name, strict=False), _ROWS_ABOVE_HEADER)) for one in _DELIMITERS
    }
    for row in range(_ROWS_ABOVE_HEADER):
        for delimiter, top in tops.items():
            cells = top[row][1] if row < len(top) else []
            if sum(map(bool, cells)) > 1 and any(columns.plain(cell) in wanted for cell in cells):
                return delimiter, row + 1, cells
    for delimiter, top in tops.items():  # two columns need no header
        if top and len(top[0][1]) == 2 and is_image_name(top[0][1][0]) and not file_column:
            return delimiter, 0, ["file_name", "caption"]
    first = text.lstrip().partition("\n")[0].strip()[:100]
    raise OptionError(
        f"{name} has no header with a column {file_column or 'file_name'!r} and another beside it (it starts "
        f"{first!r}): name the column that holds the images' paths with --file-column"
    )


def _parse(
    text: str, delimiter: str, name: str, strict: bool = True, quoting: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (line[0] for line in re.finditer(r".*\n|.+", text)),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if (
                strict
                and reader.line_num > line
                and any(map(is_image_name, re.findall(rf"\n([^\n]*?)[{delimiter}]", "".join(cells))))
            ):
                raise csv.Error("it runs on into another image's row")
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise OptionError(
            f"line {line} of {name} has a stray quote ({error}): double a quote inside quoted text"
        ) from None
