"""CSV and TSV, as programs write them and as spreadsheets save them.

Nothing says which delimiter a file has, whether it has a header, or whether titles stand above that. So its first rows
are split by every delimiter, and the layout is the one in which a column of images shows up.
"""

import csv
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import ModuleType
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.format import headers
from shardwriter.sources.tables.entries import entries_of
from shardwriter.sources.tables.table import MAX_CELL, Entry, NoFileColumnError, Table, names_an_image, numbered_header

_DELIMITERS = ",;\t|"
_RARE_IN_TEXT = "\t|"  # so files with these often do without quoting
_FIRST_ROWS = 20  # the header is looked for in these

FirstRows = Mapping[str, list[list[str]]]  # as each delimiter splits them
Lines = Callable[[], Iterable[str]]  # Each call goes through the text from its start. Its lines end with "\n".


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    first_row: int  # the first below the header


class _StrayQuoteError(OptionError):
    pass


def _csv_with_own_limit() -> ModuleType:
    """A second instance of the module behind `csv.reader`, which takes cells of up to MAX_CELL characters.

    `csv.field_size_limit` would set the limit for the whole program. Each instance has a limit of its own."""
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CELL)
    return module


_own_csv = _csv_with_own_limit()


def read_delimited(text: str, table: Table) -> Iterator[Entry]:
    text = re.sub(r"\r\n?", "\n", text)
    layout = _find_layout(text, table)
    # Parsing the rows again costs little, and keeping them costs five times the text.
    rows = DelimitedRows(partial(_lines_in, text), layout, table.name)
    yield from entries_of(rows, table, "csv", layout.header)
    if rows.short_rows:
        name = table.name.rpartition("/")[2]
        note = f"table rows that lack their last cells, such as line {rows.first_short_line} of {name}"
        table.notes[note] += rows.short_rows


class DelimitedRows:
    """Each call goes through the rows below the header, from the start."""

    def __init__(self, lines: Lines, layout: Layout, name: str) -> None:
        self._lines, self._layout, self._name = lines, layout, name
        self._quoting = _uses_quotes(lines, layout.delimiter, name)
        for column in layout.header:
            if column and layout.header.count(column) > 1:
                raise OptionError(f"{name} has two columns named {column!r}: rename one")
        self.short_rows = 0  # how many rows of the last pass lacked their last cells
        self.first_short_line = 0

    def __call__(self) -> Iterator[dict[str, str]]:
        (delimiter, header, first_row), name = self._layout, self._name
        nameless = [at for at in range(1, len(header)) if not header[at]]  # the first may be pandas' row numbers
        width = max(at + 1 for at, column in enumerate(header) if column)
        self.short_rows = 0
        for number, (line, cells) in enumerate(_parse(self._lines(), delimiter, name, quoting=self._quoting)):
            # Above the header are titles, or rows that sorting has put there.
            is_title = number < first_row and not _is_about_an_image(cells, header)
            if is_title or not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise OptionError(
                    f"line {line} of {name} has {len(cells)} cells and the table has {len(header)} columns: "
                    f"put quotes around text that holds a {delimiter!r}"
                )
            if len(cells) < width:
                self.short_rows += 1
                self.first_short_line = self.first_short_line or line
            cells += [""] * (len(header) - len(cells))
            for at in nameless:
                if cells[at]:
                    raise OptionError(f"column {at + 1} of {name} has values and no name: give it one")
            row = dict(zip(header, cells))
            row.pop("", None)
            yield row


def _lines_in(text: str) -> Iterator[str]:
    return map(re.Match.group, re.finditer(r".*\n|.+", text))


def _is_about_an_image(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and any(map(names_an_image, cells))


def _uses_quotes(lines: Lines, delimiter: str, name: str) -> bool:
    """False for a file of tabs or bars whose quotes make sense only as part of the text."""
    if delimiter not in _RARE_IN_TEXT:
        return True
    try:
        for _ in _parse(lines(), delimiter, name):
            pass
    except _StrayQuoteError:
        return False
    return True


def first_rows_of(start: str, name: str) -> FirstRows:
    """`start` is the beginning of the table's text."""
    first_rows = {}
    for delimiter in _DELIMITERS:
        rows = _parse(_lines_in(start), delimiter, name, strict=False)
        first_rows[delimiter] = [cells for _, cells in islice(rows, _FIRST_ROWS)]
    return first_rows


def _find_layout(text: str, table: Table) -> Layout:
    start = text[: 1 << 16]
    first_rows = first_rows_of(start, table.name)
    given = table.options.file_column
    if given and given.isdecimal():
        layout = _by_number(first_rows, int(given) - 1, table)
    elif given:  # a name, or a path with names in it
        layout = layout_by_header(first_rows, [headers.plain(given)])
        if not layout and "(" in given:
            layout = layout_by_header(first_rows, [headers.plain(word) for word in re.findall(r"\w+", given)])
    else:
        layout = layout_by_header(first_rows, list(headers.FILE)) or _by_image_names(first_rows, table)
    if layout:
        return layout

    first = start.lstrip().partition("\n")[0].strip()[:100]
    if not any(_filled(cells) > 1 for top in first_rows.values() for cells in top):
        raise NoFileColumnError(
            f"{table.name} has no columns (it starts {first!r}): "
            "put a tab or a comma after each image's name, and then its caption or label"
        )
    raise NoFileColumnError(
        f"{table.name} has no header with a column {given or 'file_name'!r} and another beside it (it starts "
        f"{first!r}): pass --file-column with the name of the column that holds the images' paths, or its number from 1"
    )


def layout_by_header(first_rows: FirstRows, wanted: list[str]) -> Layout | None:
    """The header is the first row that has one of these names."""
    for row in range(_FIRST_ROWS):
        for delimiter, top in first_rows.items():
            cells = top[row] if row < len(top) else []
            is_header = _filled(cells) > 1 and not any(map(names_an_image, cells))
            if is_header and any(headers.plain(cell) in wanted for cell in cells):
                return Layout(delimiter, cells, row + 1)
    return None


def _by_image_names(first_rows: FirstRows, table: Table) -> Layout | None:
    """A table has no header if its first row names an image."""
    found = []
    for delimiter, top in first_rows.items():
        row = _first_full_row(top)
        if row is None:
            continue
        for at, cell in enumerate(top[row]):
            if names_an_image(cell) and not set(cell) & set(_RARE_IN_TEXT):
                found.append((row, at, len(cell), delimiter))
    if not found:
        return None
    # The first such cell wins. Of two in one place, the longer has been split by the wrong delimiter.
    row, at, _, delimiter = min(found)
    return _without_header(delimiter, first_rows[delimiter], row, at, table)


def _by_number(first_rows: FirstRows, at: int, table: Table) -> Layout | None:
    """The user has said that the column `at` names the images. There may be a header or not."""
    found = []
    for delimiter in reversed(_DELIMITERS):  # on a tie, commas are the likeliest to be part of the text
        top = first_rows[delimiter]
        row = _first_full_row(top)
        if row is not None and at < len(top[row]):
            naming_rows = sum(at < len(cells) and names_an_image(cells[at]) for cells in top)
            even_rows = sum(len(cells) == len(top[row]) for cells in top)
            found.append(((naming_rows, even_rows), delimiter, row))
    if not found:
        return None
    (naming_rows, _), delimiter, row = max(found, key=lambda candidate: candidate[0])
    cells = first_rows[delimiter][row]
    # pandas writes the columns' numbers where they have no names.
    is_pandas_header = cells[-2:] == [str(len(cells) - 2), str(len(cells) - 1)] and cells[0] == "0"
    is_usual_header = any(headers.plain(cell) in headers.FILE for cell in cells)
    if not any(map(names_an_image, cells)) and (naming_rows or is_pandas_header or is_usual_header):
        return Layout(delimiter, cells, row + 1)
    return _without_header(delimiter, first_rows[delimiter], row, at, table)


def _without_header(delimiter: str, top: list[list[str]], row: int, file_at: int, table: Table) -> Layout:
    width = len(top[row])
    while width > max(2, file_at + 1) and not any(any(cells[width - 1 : width]) for cells in top):
        width -= 1  # each line ends with a delimiter
    return Layout(delimiter, numbered_header(width, file_at, table), row)


def _first_full_row(top: list[list[str]]) -> int | None:
    """The first that has several cells, as a title does not."""
    return next((row for row, cells in enumerate(top) if _filled(cells) > 1), None)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _parse(
    lines: Iterable[str], delimiter: str, name: str, strict: bool = True, quoting: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells."""
    reader = _own_csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and _holds_a_row(cells, delimiter):
                raise _own_csv.Error("it runs on into another image's row")
            yield line, list(map(str.strip, cells))
            line = reader.line_num + 1
    except _own_csv.Error as error:
        too_long = "field limit" in str(error)  # csv has one class for all its errors
        if too_long and reader.line_num == line:
            raise OptionError(f"line {line} of {name} has a cell of more than {MAX_CELL:,} characters") from None
        if too_long:
            raise _StrayQuoteError(
                f"line {line} of {name} has a cell of more than {MAX_CELL:,} characters, or a quote that is not closed"
            ) from None
        raise _StrayQuoteError(
            f"line {line} of {name} has a stray quote ({error}): double a quote inside quoted text"
        ) from None


def _holds_a_row(cells: list[str], delimiter: str) -> bool:
    """Whether a quoted cell has swallowed the lines up to the next quote."""
    text = "".join(cells)
    delimiters_of_a_row = max(1, len(cells) - 1)
    if delimiter in _RARE_IN_TEXT and text.count(delimiter) >= text.count("\n") * delimiters_of_a_row:
        return True
    first_cells = re.findall(rf"\n([^\n]*?)[{delimiter}]", text)
    return any(map(names_an_image, first_cells))
