"""The end of the pipeline: one encoder's parts for one shard, filled with lent rows and with encoded ones.

A part is named by what it is made from. So the work of a killed run is found again, and a part that an earlier version
needs is never written twice.

A sample that could not be encoded gets a row with its input and no value. That keeps it from being tried at every
change, and no reader takes it for a value.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardwriter.building.adding.encoders import AddedEncoder
from shardwriter.building.adding.source import LEFT_OUT
from shardwriter.encoders.protocol import Fields, type_of
from shardwriter.errors import BuildError, Rejected
from shardwriter.format import parts as part_files
from shardwriter.format.columns import Column, Part, array_member
from shardwriter.format.fields import field_of
from shardwriter.format.index import Index
from shardwriter.format.npy import to_npy
from shardwriter.format.rejects import Reject
from shardwriter.storage import Store

Parts = Mapping[str, Part]
"""One encoder's parts for one shard, by the name of their column."""

_FAILED_EARLIER = Rejected("not encoded", "an earlier run of this command could not encode it")


def recorded_inputs(store: Store, encoder: AddedEncoder, parts: Parts) -> np.ndarray:
    column = encoder.columns()[0]
    if column.kind == "arrays":
        return part_files.read_part_index(store, parts[column.name]).rows[part_files.INPUT]
    return np.array(part_files.read_values_part(store, column, parts[column.name]).inputs, np.uint64)


def first_matches(offered: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of `wanted` is among `offered`, and for those that are, the first place where."""
    distinct, first = np.unique(offered, return_index=True)
    is_found = np.isin(wanted, distinct)
    return is_found, first[distinct.searchsorted(wanted[is_found])]


class OpenParts:
    """`rows_to_encode` says what `add` must be called for before `commit`."""

    def __init__(self, store: Store, encoder: AddedEncoder, shard: Index, known_as: int, inputs: np.ndarray) -> None:
        """`known_as` is the checksum of the shard's index."""
        self.encoder = encoder
        self.rejects: list[Reject] = []
        self._store = store
        self._shard = shard
        self._inputs = inputs
        self._is_open = inputs != LEFT_OUT

        self._columns = encoder.columns()
        self._names = {column.name: part_files.part_name(column, known_as, inputs.tolist()) for column in self._columns}
        found = {name: part_files.find_part(store, file) for name, file in self._names.items()}
        self._finished = {name: part for name, part in found.items() if part}

        self._arrays: part_files.ArraysPartWriter | None = None
        self._values: dict[str, list[Any]] = {}
        for column in self._columns:
            if column.name in self._finished:
                continue
            if column.kind == "arrays":
                self._arrays = part_files.ArraysPartWriter(store, self._names[column.name], shard, column.members)
            else:
                self._values[column.name] = [None] * len(inputs)
        if len(self._finished) == len(self._columns):
            self._recall_rejects()
            self._is_open[:] = False

    @property
    def rows_to_encode(self) -> np.ndarray:
        return np.flatnonzero(self._is_open)

    def borrow(self, lenders: Sequence[Parts]) -> None:
        """Copies the rows that these parts have for any of the shard's inputs."""
        for lender in lenders:
            rows = self.rows_to_encode
            if not len(rows):
                return
            is_lent, positions = first_matches(recorded_inputs(self._store, self.encoder, lender), self._inputs[rows])
            order = positions.argsort()  # A lender is read from its start to its end.
            for row, cells in zip(rows[is_lent][order].tolist(), self._rows_of(lender, positions[order].tolist())):
                self._put(row, cells)

    def _rows_of(self, lender: Parts, positions: list[int]) -> Iterator[dict[str, Any]]:
        values: dict[str, list[Any]] = {}
        index, members = None, []
        for column in self._columns:
            if column.kind == "arrays":
                index, members = part_files.read_part_index(self._store, lender[column.name]), column.members
            else:
                values |= part_files.read_values_part(self._store, column, lender[column.name]).values
        scanning = self._store.for_scanning()
        for position in positions:
            arrays = index.read_sample(scanning, position, members).members if index else {}
            yield {**arrays, **{field: cells[position] for field, cells in values.items()}}

    def add(self, row: int, output: Fields | Rejected) -> None:
        if isinstance(output, Rejected):
            self._reject(row, output)
            self._put(row, {})
            return
        cells: dict[str, Any] = {}
        for field, kind in self.encoder.types.items():
            value = output[field]
            self._check_type(row, field, kind, value)
            if isinstance(value, np.ndarray):
                cells[array_member(field)] = to_npy(value)
            else:
                cells[field] = float(value) if kind == "number" else value
        for member in self._columns[0].repeated_members:
            if field_of(member) in output:  # It is not if the sample skips that resolution.
                cells[member] = to_npy(output[field_of(member)])
        self._put(row, cells)

    def _put(self, row: int, cells: Mapping[str, Any]) -> None:
        """`cells` has the arrays by their members and the values by their fields."""
        self._is_open[row] = False
        for field, values in self._values.items():
            values[row] = cells.get(field)
        if self._arrays:
            members = {member: cells.get(member, b"") for member in self._columns[0].members}
            ordinary = list(map(array_member, self._columns[0].fields))
            if not all(members[member] for member in ordinary):
                self._refuse_to_uncover(row, ordinary)
            self._arrays.add(row, members, int(self._inputs[row]))

    def _check_type(self, row: int, field: str, kind: str, value: Any) -> None:
        if type_of(value) == kind or (kind == "number" and type_of(value) == "integer"):
            return
        advice = "; float() makes any number of the one type" if kind == "integer" else ""
        raise BuildError(
            f"the encoder {self.encoder.name} gave {field!r} the type {kind} at first, and {type_of(value)} for the "
            f"sample {self._key(row)}: a field has one type{advice}"
        )

    def _refuse_to_uncover(self, row: int, members: Sequence[str]) -> None:
        """Where a column has no value, the shard's holds. That came from another model, or from another caption."""
        if not any(member in self._shard.members and self._shard.sizes(member)[row] for member in members):
            return
        key = self._key(row)
        reason = next((f" ({one.reason}: {one.detail})" for one in self.rejects if one.key == key), "")
        raise BuildError(
            f"the sample {key} cannot be encoded{reason}, and the {self.encoder.name} that its shard holds would be "
            "taken for the new one: take the sample out with `shardwriter remove`, and run this command again"
        )

    def _reject(self, row: int, rejected: Rejected) -> None:
        self.rejects.append(
            Reject(self.encoder.name, self._shard.shard, rejected.reason, rejected.detail, self._key(row))
        )

    def _recall_rejects(self) -> None:
        column = self._columns[0]
        has_value = _has_values(self._store, column, self._finished[column.name])
        for row in np.flatnonzero(self._is_open & ~has_value).tolist():
            self._reject(row, _FAILED_EARLIER)

    def _key(self, row: int) -> str:
        return str(self._shard.rows["key"][row].decode())

    def commit(self) -> Parts:
        parts = dict(self._finished)
        for column in self._columns:
            if column.name in self._values:
                values, name = {column.name: self._values[column.name]}, self._names[column.name]
                parts[column.name] = part_files.write_values_part(
                    self._store, column, values, self._inputs.tolist(), name
                )
            elif self._arrays and column.kind == "arrays":
                parts[column.name] = self._arrays.commit()
        return parts

    def close(self) -> None:
        if self._arrays:
            self._arrays.close()


def _has_values(store: Store, column: Column, part: Part) -> np.ndarray:
    if column.kind == "arrays":
        return part_files.read_part_index(store, part).sizes(column.members[0]) > 0
    cells = part_files.read_values_part(store, column, part).values[column.name]
    return np.array([cell is not None for cell in cells])
