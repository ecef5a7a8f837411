"""One Parquet file with a row for each sample, for DuckDB, pandas and the like.

It takes two passes. The first reads the catalogs and the indexes, to settle each field's type. The second writes row
groups of a bounded size, so memory does not grow with the dataset.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardwriter.commands.export.parquet_members import MemberType
from shardwriter.commands.export.parquet_types import arrow_array, kinds_of, pandas_metadata, type_of
from shardwriter.commands.selected import Selected, SelectedRows
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Kind, Origin, stored_fields
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed, is_place, without_place
from shardwriter.format.metadata_keys import check_names, every_key
from shardwriter.format.references import sizes_in_row
from shardwriter.format.sample import Facts
from shardwriter.format.stored_samples import StoredShard, read_member_of_rows
from shardwriter.format.value_names import metadata_key, name_of, subscript
from shardwriter.messages import counted, printable
from shardwriter.progress import Progress
from shardwriter.storage import Store

FILE_IN_FOLDER = "samples.parquet"

_GROUP_BYTES = 32 << 20
_BUILT_IN_TYPES = {
    **dict.fromkeys(("key", "source", "caption", "label_name"), pa.string()),
    **dict.fromkeys((*Facts._fields, "short_side"), pa.int64()),
    "aspect": pa.float64(),
    "captions": pa.list_(pa.string()),
    "metadata": None,  # as JSON text
}


def export_parquet(selected: Selected, dest: Store, names: Sequence[str] | None) -> str:
    """`dest` is the file if its name ends in .parquet, and otherwise a folder for it. Returns a summary."""
    dataset = selected.dataset
    members = _members_by_field(dataset)
    chosen = _default_names(dataset) if names is None else list(dict.fromkeys(["key", *names]))
    value_names = [name for name in chosen if name not in members]
    check_names(dataset, value_names if names else ())
    export = _Export(selected, value_names, {name: members[name] for name in chosen if name in members})

    folder, file_name = (dest.parent, dest.name) if dest.name.lower().endswith(".parquet") else (dest, FILE_IN_FOLDER)
    folder.write_with(file_name, export.write, exclusive=True)
    lines = [
        f"Wrote {counted(selected.count, 'sample')} to {folder.describe(file_name)}",
        f"Fields: {', '.join(export.headers)}",
    ]
    if left_out := [name for name in members if name not in chosen]:
        lines.append(f"Left out, unless --fields names them: {', '.join(left_out)}")
    if "resolutions" in dataset.manifest.needs:
        lines.append("Left out: all but the largest resolution of each sample")
    return "\n".join(printable(line) for line in lines)


def _members_by_field(dataset: StoredDataset) -> dict[str, str]:
    fields = stored_fields(dataset.manifest).values()
    return {
        field.name: field.member
        for field in fields
        if field.member and field.origin is Origin.MEMBER and field.member not in DESCRIBING_MEMBERS
    }


def _default_names(dataset: StoredDataset) -> list[str]:
    """Everything but pictures and other files."""
    names = ["key", "source", "caption", "captions", *Facts._fields]
    if dataset.manifest.class_names:
        names.append("label_name")
    fields = stored_fields(dataset.manifest).values()
    members = _members_by_field(dataset)
    keys = every_key(dataset)
    if dataset.manifest.foreign:  # As in a build, other people's JSON loses what may say where the photo was taken.
        keys = [key for key in keys if key in dataset.added_fields or not is_place(key)]
    names += [subscript(key) if key in members else name_of(key) for key in keys]
    return names + [field.name for field in fields if field.kind is Kind.ARRAY]


class _Export:
    def __init__(self, selected: Selected, value_names: Sequence[str], members: dict[str, str]) -> None:
        self._selected = selected
        self._dataset = selected.dataset
        self._indexed = Indexed(self._dataset.manifest) if self._dataset.manifest.foreign else None
        kinds = self._kinds_of_values(value_names)
        self._value_types = {
            name: type_of(kinds[name]) if name in kinds else _BUILT_IN_TYPES[name] for name in value_names
        }
        self._long_integers = [name for name in kinds if "long integer" in kinds[name] and self._value_types[name]]
        self._member_types = self._settle_members(members) if members else []
        self._has_references = any(stored_fields(self._dataset.manifest)[name].per_reference for name in members)
        self.headers: list[str] = []  # known once it is written

    def write(self, file: IO[bytes]) -> None:
        groups = self._groups()
        with closing(groups):
            first = next(groups)
            self.headers = first.column_names
            header_of = dict(zip(self._value_types, self.headers))
            schema = first.schema.with_metadata(pandas_metadata([header_of[name] for name in self._long_integers]))
            # A dictionary would be tried on the numbers of every feature, which takes longer than all the rest.
            with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer:
                for group in chain([first], groups):
                    writer.write_table(group)

    def _kinds_of_values(self, names: Sequence[str]) -> dict[str, set[str]]:
        kinds: dict[str, set[str]] = {name: set() for name in names if name not in _BUILT_IN_TYPES}
        for found in self._selected.map(lambda rows: [kinds_of(rows.of(name)) for name in kinds], many=len(kinds) > 1):
            for known, more in zip(kinds.values(), found):
                known.update(more)
        return kinds

    def _settle_members(self, members: dict[str, str]) -> list[MemberType]:
        firsts = dict.fromkeys(members.values(), b"")
        same_size = dict.fromkeys(members.values(), True)
        for shard, positions in self._selected.shards():
            for member in members.values():
                sizes = shard.sizes(member)[positions]
                if not firsts[member] and sizes.any():
                    (firsts[member],) = self._read(shard, member, [positions[int(np.flatnonzero(sizes)[0])]])
                same_size[member] &= bool((sizes == len(firsts[member])).all() and sizes.all())
        fields = stored_fields(self._dataset.manifest)
        return [
            MemberType.of(name, member, firsts[member], same_size[member], fields[name].bfloat16)
            for name, member in members.items()
        ]

    def _groups(self) -> Generator[Any]:
        """Tables of about `_GROUP_BYTES`, however large the shards are."""
        pieces: list[Any] = []
        size = 0
        with closing(Progress(self._selected.count, quiet=False)) as progress:
            for rows, values in self._selected.map(lambda rows: (rows, self._values(rows)), many=True):
                for piece in self._pieces(rows, values):
                    pieces.append(piece)
                    size += piece.nbytes
                    progress.advance(len(piece))
                    if size >= _GROUP_BYTES:
                        yield pa.Table.from_batches(pieces)
                        pieces, size = [], 0
        if pieces:
            yield pa.Table.from_batches(pieces)

    def _values(self, rows: SelectedRows) -> dict[str, Any]:
        arrays = {}
        for name, arrow_type in self._value_types.items():
            values = rows.of(name)
            if self._indexed and arrow_type is None:  # A place may lie deep in other people's JSON.
                values = list(map(without_place, values))
            arrays[name] = arrow_array(values, arrow_type)
        return arrays

    def _pieces(self, rows: SelectedRows, values: dict[str, Any]) -> Iterator[Any]:
        """One shard's rows with their members, a bounded number of bytes at a time."""
        if not self._member_types:
            yield _batch(values, {})
            return
        shard = StoredShard.read(self._dataset, rows.shard, rows.values.index)
        largest = sum(int(shard.sizes(one.member).max()) for one in self._member_types)
        step = max(1, _GROUP_BYTES // max(1, largest))
        for start in range(0, len(rows.positions), step):
            members: dict[str, Any] = {}
            for one in self._member_types:
                members |= one.arrow_arrays(self._read(shard, one.member, rows.positions[start : start + step]))
            if self._has_references:  # Their latents stand end to end, and cannot be told apart without these.
                members["reference_sizes"] = _reference_sizes(shard.index.rows[rows.positions[start : start + step]])
            yield _batch({name: array[start : start + step] for name, array in values.items()}, members)

    def _read(self, shard: StoredShard, member: str, positions: Sequence[int]) -> list[bytes]:
        files = read_member_of_rows(self._dataset, shard, member, positions)
        return [self._indexed.unpacked(member, data) for data in files] if self._indexed else files


def _reference_sizes(index_rows: np.ndarray) -> Any:
    """Each sample's list of (width, height)."""
    return pa.array(list(map(sizes_in_row, index_rows)), pa.list_(pa.list_(pa.int32())))


def _batch(values: dict[str, Any], members: dict[str, Any]) -> Any:
    return pa.RecordBatch.from_arrays([*values.values(), *members.values()], _headers(tuple(values), tuple(members)))


@lru_cache(maxsize=4)
def _headers(value_names: tuple[str, ...], member_headers: tuple[str, ...]) -> list[str]:
    """A metadata key whose name is taken becomes metadata_KEY. DuckDB compares names without their case."""
    built_in = [name for name in value_names if metadata_key(name) is None]
    taken = {name.lower() for name in (*built_in, *member_headers)}
    headers = []
    for name in value_names:
        header = metadata_key(name)
        if header is None:
            headers.append(name)
            continue
        if header != name:
            header = f"metadata_{header}"
        while not header or header.lower() in taken:
            header = f"metadata_{header}"
        taken.add(header.lower())
        headers.append(header.encode(errors="backslashreplace").decode())
    return [*headers, *member_headers]
