"""The references that a table's columns name. They are images of the same tree, and go by their positions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwriter.errors import Rejected
from shardwriter.sources.references import BAD_REFERENCE, NO_REFERENCE, values_in
from shardwriter.sources.tables.entries import is_companion_column

_Cell = tuple[int | str, ...]  # for each name in a cell its image, or the name itself if there is no such image


class NamedReferences:
    def __init__(self, options: Sequence[str]) -> None:
        """`options` are the values of --reference. Those that turn out to be columns come into `cells`."""
        self._options = options
        self.cells: dict[str, dict[int, _Cell]] = {}  # by the option's value, and then by image
        self.images: set[int] = set()  # those that are named
        self._pending: dict[str, dict[int, _Cell]] = {}  # the same as `cells`, of the table that is being read
        self._columns_seen: set[str] = set()  # in that table
        self._contradicted: set[int] = set()

    def take(self, metadata: dict[str, Any], images: Sequence[int], find: Callable[[str], Sequence[int]]) -> None:
        """Moves the columns out of the `metadata` of one row, which is about these `images`."""
        for given in self._options:
            names: list[str] = []
            for column in [one for one in metadata if is_companion_column(one, given)]:
                self._columns_seen.add(given)
                names += map(str, values_in(metadata.pop(column)))
            cell = tuple(next(iter(find(name)), name) for name in names)
            self.images.update(one for one in cell if isinstance(one, int))
            self._add(self._pending.setdefault(given, {}), dict.fromkeys(images, cell))

    def end_table(self) -> None:
        """A row without a value is an empty cell only if another row shows that the table has the column."""
        for given in self._columns_seen:
            self._add(self.cells.setdefault(given, {}), self._pending[given])
        self._pending, self._columns_seen = {}, set()

    def _add(self, known: dict[int, _Cell], new: Mapping[int, _Cell]) -> None:
        self._contradicted.update(at for at, cell in new.items() if known.setdefault(at, cell) != cell)

    def has_row(self, at: int) -> bool:
        return any(at in cells for cells in self.cells.values())

    def of(self, given: str, at: int) -> list[int] | None:
        """What this column names for an image, or None if the image has no row. Raises Rejected for a bad cell."""
        cell = self.cells[given].get(at)
        if cell is None:
            return None
        if at in self._contradicted:
            raise Rejected(BAD_REFERENCE, "it has several rows with different references: copy the image for each row")
        images = []
        for one in cell:
            if isinstance(one, str):
                raise Rejected(NO_REFERENCE, f"the column {given} names {one!r}, and the source has no such image")
            images.append(one)
        return images
