"""Turns what is stored about a shard into what a loader holds of it: a row for each selected occurrence.

A row has the sample's key and facts, and the place of each member that is read. It names a member after its field. So
`jpg` in one dataset and `png` in another are both `image`, and their rows can stand in one array.

Resolutions are applied here: a row has the facts and the members of its occurrence's resolution.

Columns are applied here too. Where a part has a member for a row, the row points into that part and not into the shard.
Added numbers, texts and captions are read with the indexes, and held beside the rows.
"""

import marshal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from shardwriter.errors import NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Field
from shardwriter.format.index import Index, member_columns, row_type
from shardwriter.format.needs import has_references
from shardwriter.format.packing import narrowed
from shardwriter.format.parts import part_index_from_bytes, part_index_name
from shardwriter.format.references import SIZE_FACTS
from shardwriter.format.removals import Removals
from shardwriter.format.resolutions import RESOLUTION, rows_at
from shardwriter.format.sample import Facts, fact_column
from shardwriter.format.value_names import name_of
from shardwriter.loaders.decode.added import AddedFields
from shardwriter.loaders.io.outline import Outline
from shardwriter.loaders.plan.arithmetic import running_totals
from shardwriter.loaders.plan.selection import Selection

IN_SHARD = 0  # the place of a member that lies in no part. Place n is the part of `RowMaker.columns[n - 1]`.


def place_column(field: str) -> str:
    """The name under which rows have the place of a field's member. They have it only if a column stores the field."""
    return f"place:{field}"


class PackedValues(NamedTuple):
    """A tuple of added values for each row. Packed, they take a fraction of the memory of Python's objects."""

    data: bytes
    bounds: np.ndarray

    @classmethod
    def of(cls, fields: Sequence[Sequence[Any]]) -> Self:
        packed = list(map(marshal.dumps, zip(*fields, strict=True)))
        bounds = running_totals(np.fromiter(map(len, packed), np.int64, len(packed)))
        return cls(b"".join(packed), narrowed(bounds))

    def at(self, rows: np.ndarray) -> list[tuple[Any, ...]]:
        starts, stops = self.bounds[rows].tolist(), self.bounds[rows + 1].tolist()
        return [marshal.loads(self.data[start:stop]) for start, stop in zip(starts, stops)]


class ShardRows(NamedTuple):
    """What is held of one shard."""

    rows: np.ndarray | None  # for each position. Without them, the outlines serve to read single ones.
    selected: np.ndarray | None  # the number in the index of each position's row, unless that is the position itself
    resolutions: np.ndarray | None  # for each position, if the dataset's are delivered
    removed: np.ndarray | None  # for each position, whether a later version has removed its sample
    added: PackedValues | None
    outlines: Mapping[int, Outline]  # by place

    def index_rows(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.selected is None else self.selected[positions].astype(np.int64)

    @property
    def bytes_beside_rows(self) -> int:
        arrays = [
            self.selected,
            self.resolutions,
            self.removed,
            *(outline.block_checksums for outline in self.outlines.values()),
        ]
        added_bytes = len(self.added.data) + self.added.bounds.nbytes if self.added else 0
        return added_bytes + sum(array.nbytes for array in arrays if array is not None)


class _IndexFile(NamedTuple):
    name: str
    checksum: int
    data: bytes
    content: Index

    def outline(self) -> Outline:
        return Outline.of(self.name, self.checksum, self.data, self.content.rows)


class RowMaker:
    """Reads the indexes and the added values of a shard.

    Attributes:
        columns: The names of the columns that members are read from, in any of the datasets.
        added_names: The fields of values columns that are read.
        row_type: The type of the rows.
    """

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        removals: Sequence[Removals | None],
        selection: Selection,
        members: Sequence[Mapping[str, Field]],
        added: AddedFields,
    ) -> None:
        """`members` has, for each dataset, the fields whose members are read."""
        self._removals = removals
        self._selection = selection
        self._members = members
        self.added_names = added.names
        self._without_json = added.without_json

        in_columns = [field for fields in members for field in fields.values() if field.column]
        self.columns = sorted({field.column for field in in_columns if field.column})
        longest_key = max(dataset.manifest.longest_key for dataset in datasets)
        decodes_references = any(field.per_reference for field in members[0].values())
        facts = [name for pair in SIZE_FACTS for name in pair] if decodes_references else []
        self._reference_facts = [facts if has_references(dataset.manifest) else [] for dataset in datasets]
        plain = row_type(list(members[0]), longest_key, (), facts)
        places = sorted({place_column(field.name) for field in in_columns})
        has_resolutions = any(selection.resolutions_of(dataset.manifest) for dataset in datasets)
        resolution = [(RESOLUTION, "<i4")] if has_resolutions else []
        self.row_type = np.dtype([*plain.descr, *resolution, *((name, "u1") for name in places)])

    def read(self, dataset: StoredDataset, dataset_number: int, shard: int, outlined: bool) -> ShardRows:
        try:
            stored = self._read_indexes(dataset, dataset_number, shard)
            index = stored[IN_SHARD].content
            selected, resolutions = self._selected(dataset, shard, index)
            added = self._added(dataset, shard, index)
        except NotFoundError as error:
            raise dataset.explain(error) from error
        outlines = {place: file.outline() for place, file in stored.items()} if outlined else {}
        taken = slice(None) if selected is None else selected
        removals = self._removals[dataset_number]
        removed = removals.removed_rows(index)[taken] if removals else None
        rows = self.combine(
            dataset_number, {place: one.content.rows[taken] for place, one in stored.items()}, resolutions
        )
        return ShardRows(rows, selected, resolutions, removed, added, outlines)

    def combine(
        self, dataset_number: int, stored: Mapping[int, np.ndarray], resolutions: np.ndarray | None
    ) -> np.ndarray:
        """Our rows, from the same samples' rows in the indexes of their shard and its parts, by place."""
        rows = np.zeros(len(stored[IN_SHARD]), self.row_type)
        if resolutions is not None:
            rows[RESOLUTION] = resolutions
            stored = self._at_resolutions(stored, resolutions)
        in_shard = stored[IN_SHARD]
        for column in ("key", *Facts._fields, *map(fact_column, self._reference_facts[dataset_number])):
            rows[column] = in_shard[column]
        for name, field in self._members[dataset_number].items():
            ours, theirs = member_columns(name), member_columns(field.member or name)
            if theirs.size in (in_shard.dtype.names or ()):
                for column, stored_column in zip(ours, theirs):
                    rows[column] = in_shard[stored_column]
            else:  # A shard that another tool wrote may lack a member, which then reads as empty.
                rows[ours.checksum] = checksum(b"")

            if field.column and (place := self._place(field.column)) in stored:
                in_part = stored[place]
                overridden = in_part[theirs.size] > 0
                rows[place_column(name)][overridden] = place
                for column, stored_column in zip(ours, theirs):
                    rows[column][overridden] = in_part[stored_column][overridden]
        return rows

    def _at_resolutions(self, stored: Mapping[int, np.ndarray], wanted: np.ndarray) -> dict[int, np.ndarray]:
        if geometry := self._selection.geometry:  # They were added, and every sample has them all.
            largest = np.full(len(wanted), geometry.resolutions[-1])
            return {
                place: rows if place == IN_SHARD else rows_at(rows, wanted, largest) for place, rows in stored.items()
            }
        largest = stored[IN_SHARD][fact_column(RESOLUTION)]
        return {place: rows_at(rows, wanted, largest) for place, rows in stored.items()}

    def _place(self, column: str) -> int:
        return self.columns.index(column) + 1

    def _read_indexes(self, dataset: StoredDataset, dataset_number: int, shard: int) -> dict[int, _IndexFile]:
        """Those of the shard and of the parts that are read, by place."""
        table = dataset.table
        data = dataset.index_bytes(shard)
        index = Index.from_bytes(table.name(shard), data)
        files = {IN_SHARD: _IndexFile(table.index_name(shard), table.index_checksum(shard), data, index)}
        for column in dict.fromkeys(field.column for field in self._members[dataset_number].values()):
            if column and (part := dataset.part(column, shard)):
                name = part_index_name(part.name)
                data = dataset.read_file(name, part.index_checksum)
                files[self._place(column)] = _IndexFile(
                    name, part.index_checksum, data, part_index_from_bytes(part, data)
                )
        return files

    def _selected(
        self, dataset: StoredDataset, shard: int, index: Index
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The row and the resolution of each position, as `ShardRows` holds them."""
        if not self._selection.needs_counting(dataset.manifest):
            return None, None
        rows, buckets, counts = self._selection.apply(dataset, shard, index)
        if not self._selection.resolutions_of(dataset.manifest):
            return narrowed(rows), None
        resolutions = np.array([bucket.resolution for bucket in buckets], np.int64)
        return narrowed(rows), narrowed(resolutions.repeat(counts))

    def _added(self, dataset: StoredDataset, shard: int, index: Index) -> PackedValues | None:
        found = dataset.added_values(shard, [name for name in self.added_names if name not in self._without_json])
        values = dataset.shard_values(shard, index)
        found |= {name: values[name_of(name)] for name in self._without_json}
        if not found:
            return None
        return PackedValues.of([found.get(name) or [None] * len(index.rows) for name in self.added_names])
