"""Says which field each column of a user's table becomes, and with which type.

One column may hold captions. Each of the others becomes a field of its own name, and its type follows from all of its
matched cells. So `TableFields` sees the cells as they go by, and `converters` can be asked only after the last.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwriter.building.joining.ids import LARGEST_EXACT_FLOAT
from shardwriter.errors import OptionError, Rejected, did_you_mean
from shardwriter.format import cells, headers
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import KNOWN_FIELDS, field_of
from shardwriter.format.value_names import name_of
from shardwriter.options import TableOptions
from shardwriter.sources.tables.column_types import ColumnType

_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|")
# `ls` and the Parquet export write the first two. img2dataset's EXIF may say where a photo was taken.
_NEVER_FIELDS = ("key", "source", "exif")
_LARGEST_INTEGER = 2**63 - 1
_TYPES_IN_WORDS = {"number": "numbers", "integer": "numbers", "boolean": "booleans", "string": "text", "json": "JSON"}


class Converter(NamedTuple):
    type: str  # as `Column.fields` has it
    convert: Callable[[Any], Any]  # from a cell to its value, or to None if it has none


class TableFields:
    def __init__(self, dataset: StoredDataset, options: TableOptions, id_field: str, table: str) -> None:
        self._dataset, self._options, self._id_field, self._table = dataset, options, id_field, table
        self._names: dict[str, None] = {}  # of the table's columns so far
        self._values: dict[str, _Values] = {}
        self._has_captions = False
        self.caption_column: str | None = None

    def may_need(self, column: str) -> bool:
        """False for a column that need not be read at all."""
        if self._options.fields is None:
            return column.lower() != "exif"
        is_caption_column = headers.plain(column) == headers.plain(self._options.caption_column or "none")
        return is_caption_column or column in self._options.fields

    def choose(self, names: Sequence[str]) -> dict[str, str]:
        """The field of each of these columns that is taken. The rows of a JSON table need not all have the same."""
        self._names |= dict.fromkeys(names)
        wanted = [name for name in names if self.may_need(name)]
        if self.caption_column is None:
            given = self._options.caption_column
            offered = wanted if given is None else list(self._names)
            self.caption_column = headers.pick(offered, headers.CAPTION, given, "--caption-column", self._table)
        chosen = {name: name for name in wanted if name != self.caption_column and not self._is_left_out(name)}
        self._refuse_taken(list(chosen))
        if self.caption_column in names:
            chosen[str(self.caption_column)] = CAPTIONS
        return chosen

    def _is_left_out(self, name: str) -> bool:
        is_other_caption = self._options.caption_column is not None and name in ("caption", "captions")
        is_id = name == self._id_field
        return is_other_caption or is_id or name.lower() in _NEVER_FIELDS or bool(_PANDAS_INDEX.fullmatch(name))

    def _refuse_taken(self, names: Sequence[str]) -> None:
        manifest = self._dataset.manifest
        taken = {*KNOWN_FIELDS, *map(field_of, manifest.members), *manifest.encoders}
        taken.update(field for encoder in manifest.encoders.values() for field in encoder["fields"])
        if clashing := [name for name in names if name in taken or name_of(name) != name]:
            others = [name for name in (*names, self.caption_column) if name and name not in clashing]
            remedy = f", or take only some columns, as with --fields {','.join(others)}" if others else ""
            raise OptionError(
                f"{self._table} has columns whose names mean something else in a dataset ({', '.join(clashing)}): "
                f"rename them{remedy}"
            )

    def checked(self, field: str, column: list[Any], kind: str, ids: Sequence[str]) -> list[Any]:
        """The cells as JSON could hold them. `ids` are those of their rows, and `kind` is the table's."""
        if field == CAPTIONS:
            checked = self._each(_captions, column, ids, str(self.caption_column))
            self._has_captions = self._has_captions or any(checked)
            return checked
        checked = column if kind == "csv" else self._each(_storable, column, ids, field)  # CSV has only sound text.
        self._values.setdefault(field, _Values(field, kind, self._table)).add(checked)
        return checked

    def _each(self, check: Callable[[Any], Any], column: Sequence[Any], ids: Sequence[str], name: str) -> list[Any]:
        checked = []
        for cell, id in zip(column, ids):
            try:
                checked.append(check(cell))
            except Rejected as rejected:
                raise OptionError(
                    f"the {name} of {id!r} in {self._table}: {rejected.detail}; --fields says which columns to take"
                ) from None
        return checked

    def converters(self) -> dict[str, Converter]:
        """By field, for those in which a matched row has a value."""
        for name in self._options.fields or ():
            if name not in self._names:
                known = f"{did_you_mean(name, self._names)}; beside the ids it has {', '.join(self._names)}"
                raise OptionError(f"{self._table} has no column {name!r}{known}")
        if self._options.replace_captions and self.caption_column is None:
            raise OptionError(
                f"--replace-captions needs captions, and none are taken from {self._table}: "
                f"pass --caption-column with one of {', '.join(self._names)}"
            )
        found = {field: values.converter(self._earlier_type(field, values)) for field, values in self._values.items()}
        converters = {field: converter for field, converter in found.items() if converter}
        if self._has_captions:
            converters[CAPTIONS] = Converter("strings", lambda captions: captions)
        if not converters:
            raise OptionError(f"{self._table} has nothing to add: the rows that match have no value beside their ids")
        return converters

    def odd_cells(self) -> Mapping[str, str]:
        """For each column that began with numbers or booleans, the first cell that made it text."""
        return {field: cell for field, values in self._values.items() if (cell := values.odd_cell())}

    def _earlier_type(self, field: str, values: "_Values") -> str | None:
        if column := self._dataset.added_fields.get(field):
            return column.fields[field]
        json_type = self._dataset.manifest.metadata.get(field)
        # JSON has one type for all numbers, and keeps every digit of a long id.
        return "integer" if json_type == "number" and values.has_long_whole_numbers() else json_type


class _Values:
    """What is known of one column's cells."""

    def __init__(self, name: str, kind: str, table: str) -> None:
        self._name, self._table = name, table
        self._texts = ColumnType(kind)
        self._examples: dict[type, Any] = {}  # a cell of each Python type
        self._largest = 0  # of the whole numbers, without their signs
        self._largest_float = 0.0

    def add(self, column: Sequence[Any]) -> None:
        for cell in column:
            if isinstance(cell, str):
                self._texts.add(cell)
                if not cell:
                    continue
            elif isinstance(cell, int):
                self._largest = max(self._largest, abs(cell))
            elif isinstance(cell, float):
                self._largest_float = max(self._largest_float, abs(cell))
            if cell is not None:
                self._examples[type(cell)] = cell

    def has_long_whole_numbers(self) -> bool:
        return self._largest_whole(self._example_values(self._choose_conversion("integer"))) > LARGEST_EXACT_FLOAT

    def odd_cell(self) -> str | None:
        return self._texts.text if len(self._texts.examples()) > 1 else None

    def converter(self, earlier_type: str | None) -> Converter | None:
        """None for a column without any value. `earlier_type` is that of the dataset's field of this name."""
        convert = self._choose_conversion(earlier_type)
        values = self._example_values(convert)
        if not values:
            return None
        largest = self._largest_whole(values)
        own_type = _type_of({type(value) for value in values}, largest)
        if earlier_type in (None, own_type):
            return Converter(own_type, convert)
        if earlier_type == "json":
            return Converter("json", convert)
        if {earlier_type, own_type} == {"number", "integer"}:
            self._refuse_rounding(max([largest, self._largest_float, *map(abs, values)]))
            return Converter("number", convert)
        assert earlier_type
        raise OptionError(
            f"the dataset's {self._name} holds {_TYPES_IN_WORDS[earlier_type]}, and {self._table} has "
            f"{self._texts.text or values[-1]!r:.60} for it: mend that, or give the column another name"
        )

    def _example_values(self, convert: Callable[[Any], Any]) -> list[Any]:
        values = map(convert, (*self._texts.examples(), *self._examples.values()))
        return [value for value in values if value is not None]

    def _largest_whole(self, values: Sequence[Any]) -> int:
        return max([self._largest, *(abs(value) for value in values if isinstance(value, int))])

    def _refuse_rounding(self, largest: float) -> None:
        """For whole numbers on one side and floating-point numbers on the other, which together are floating-point."""
        if largest > LARGEST_EXACT_FLOAT:
            raise OptionError(
                f"{self._name} is floating-point in the dataset or in {self._table}, and {largest!r} has more digits "
                "than that can hold: give the column another name, or leave it out with --fields"
            )

    def _choose_conversion(self, earlier_type: str | None) -> Callable[[Any], Any]:
        if earlier_type == "string":
            return self._texts.as_text
        holds_no_text = earlier_type in ("number", "integer", "boolean") or not self._examples.keys() <= {str}
        if holds_no_text and self._texts.has_only_blanks():
            return lambda cell: None if isinstance(cell, str) else cell
        return self._texts.converter(self._name, self._table)


def _type_of(types: set[type], largest: int) -> str:
    if types == {int} and largest <= _LARGEST_INTEGER:
        return "integer"
    if types <= {int, float} and largest <= LARGEST_EXACT_FLOAT:
        return "number"
    if types == {bool}:
        return "boolean"
    return "string" if types == {str} else "json"


def _captions(cell: Any) -> list[str] | None:
    return cells.captions(cell) or None


def _storable(cell: Any) -> Any:
    if cell is None or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if isinstance(cell, str) and cells.has_lone_surrogates(cell):
        raise Rejected("bad record", f"{cell!r:.100} is not text")
    return cells.metadata(cell)
