"""A finished dataset, opened for reading."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from shardwriter.errors import DatasetError, NotFoundError, ShardwriterError
from shardwriter.format.catalog import Catalog, stamp_of
from shardwriter.format.columns import Column, Part, columns_of, read_part_table, without_column
from shardwriter.format.index import Index, read_index_bytes
from shardwriter.format.manifest import Cleaned, Manifest, cleaned_error, find_manifest, read_version
from shardwriter.format.names import catalog_name, moved_to
from shardwriter.format.parts import files_of_part, read_part_index, values_part_from_bytes
from shardwriter.format.table import ShardTable
from shardwriter.format.values import ShardValues
from shardwriter.storage import Location, Store, open_store

T = TypeVar("T")

_REMOTE_THREADS = 8
_REBUILD = "; `shardwriter index` rebuilds it"


@dataclass(frozen=True)
class StoredDataset:
    shards: Store
    indexes: Store  # the same folder, unless the shards are someone else's
    manifest: Manifest
    table: ShardTable

    @classmethod
    def open(
        cls,
        location: Location,
        options: Mapping[str, Any] | None = None,
        index: Location | None = None,
        version: int | None = None,
    ) -> "StoredDataset":
        """The newest version, or the one with this number."""
        shards = open_store(location, options)
        return cls.at(shards, None if index is None else open_store(index, options), version)

    @classmethod
    def at(cls, shards: Store, indexes: Store | None = None, version: int | None = None) -> "StoredDataset":
        if shards.root.endswith(".tar"):
            raise DatasetError(f"{shards} names shards: pass their folder, once `shardwriter index` has indexed them")
        indexes, newest = find_manifest(shards, indexes)
        manifest = newest.at_version(indexes, version)
        try:
            return cls.of(shards, indexes, manifest)
        except NotFoundError as error:
            raise _if_cleaned(indexes, manifest) or error from None

    @classmethod
    def of(cls, shards: Store, indexes: Store, manifest: Manifest) -> "StoredDataset":
        """The version that this manifest describes. Its `shards` finds a tar that a later version has replaced."""
        if not manifest.foreign:
            shards = shards.following(moved_to)
        return cls(shards, indexes, manifest, ShardTable.read(indexes, manifest))

    def for_scanning(self) -> "StoredDataset":
        return replace(self, shards=self.shards.for_scanning())

    def index(self, shard: int) -> Index:
        return Index.from_bytes(self.table.name(shard), self.index_bytes(shard))

    def index_bytes(self, shard: int) -> bytes:
        return self.read_file(self.table.index_name(shard), self.table.index_checksum(shard))

    def read_file(self, name: str, expected: int) -> bytes:
        """A whole index or part of values, which must have this checksum. A loader puts its disk cache in front."""
        return read_index_bytes(self.indexes, name, expected)

    def map_shards(self, function: Callable[[int], T]) -> Generator[T]:
        """Calls it with each shard's number, and gives the results in order. Remote shards are read ahead."""
        return self.map_reads(function, range(self.manifest.shards))

    def map_reads(self, function: Callable[[Any], T], items: Iterable[Any]) -> Generator[T]:
        """Like `map`, for a function that reads a few of this dataset's small files."""
        slower = self.indexes if self.indexes.remote else self.shards
        return slower.map_requests(function, items, _REMOTE_THREADS)

    def catalog(self, shard: int, whole: bool = False) -> Catalog | None:
        return Catalog.open(self.indexes, self.catalog_name(shard), self.catalog_stamp(shard), whole)

    def catalog_name(self, shard: int) -> str:
        return catalog_name(self.table.index_name(shard))

    def catalog_stamp(self, shard: int) -> int:
        return stamp_of(self.table.index_checksum(shard), self.manifest.settings.get("reading"))

    def shard_values(self, shard: int, index: Index | None = None, many: bool = False) -> ShardValues:
        """It reads only what it is asked for. A caller that has the shard's index saves it that read.

        A caller that will ask for `many` names has the catalog read in one request.
        """
        return ShardValues(self, shard, index, many)

    def values(self, shard: int, names: Iterable[str]) -> dict[str, list[Any]]:
        """For each of these names, a list with a value or None for each of the shard's rows."""
        values = self.shard_values(shard)
        return {name: values[name] for name in names}

    @cached_property
    def columns(self) -> dict[str, Column]:
        return columns_of(self.manifest)

    @cached_property
    def added_fields(self) -> dict[str, Column]:
        """The column that holds each added value. Replaced captions are one."""
        of_values = [column for column in self.columns.values() if column.kind == "values"]
        return {field: column for column in of_values for field in column.fields}

    @cached_property
    def added_members(self) -> dict[str, Column]:
        """The column that holds each added member."""
        return {member: column for column in self.columns.values() for member in column.members}

    def without_columns(self) -> "StoredDataset":
        """Only what the shards themselves hold."""
        manifest = self.manifest
        for name in self.columns:
            manifest = without_column(manifest, name)
        return replace(self, manifest=manifest)

    @cached_property
    def _parts(self) -> dict[str, dict[int, Part]]:
        """The part tables that have been read, by the column's name."""
        return {}

    def parts(self, column: str) -> Mapping[int, Part]:
        """A column's parts for this version's shards, by the checksum of each shard's index."""
        if column not in self._parts:
            live = set(self.table.shards["index_checksum"].tolist())
            listed = read_part_table(self.indexes, self.columns[column])
            self._parts[column] = {shard: part for shard, part in listed.items() if shard in live}
        return self._parts[column]

    def part(self, column: str, shard: int) -> Part | None:
        return self.parts(column).get(self.table.index_checksum(shard))

    def column_files(self) -> list[str]:
        """Every file that the columns need, in `indexes`."""
        files = []
        for name, column in self.columns.items():
            files.append(column.part_table)
            for part in self.parts(name).values():
                files += files_of_part(part)
        return list(dict.fromkeys(files))

    def part_indexes(self, shard: int, members: Iterable[str]) -> dict[str, Index]:
        """Where a column holds these members for this shard. A member without an entry lies in the shard, or nowhere.

        So does that of a row whose size is 0.
        """
        wanted = [member for member in members if member in self.added_members]
        found: dict[str, Index] = {}
        for name in dict.fromkeys(self.added_members[member].name for member in wanted):
            if part := self.part(name, shard):
                found |= dict.fromkeys(self.columns[name].members, read_part_index(self.indexes, part))
        return {member: found[member] for member in wanted if member in found}

    def added_values(self, shard: int, fields: Iterable[str]) -> dict[str, list[Any]]:
        """What columns hold of these fields, with None for an absent row. A field without a part has no entry."""
        wanted = [field for field in fields if field in self.added_fields]
        found: dict[str, list[Any]] = {}
        for name in dict.fromkeys(self.added_fields[field].name for field in wanted):
            if part := self.part(name, shard):
                found |= values_part_from_bytes(self.columns[name], self.read_file(part.name, part.checksum)).values
        return {field: found[field] for field in wanted if field in found}

    def explain(self, error: NotFoundError) -> ShardwriterError:
        """A file that has gone may have been cleaned away."""
        if cleaned := _if_cleaned(self.indexes, self.manifest):
            return cleaned
        if ".index: " in str(error) and not str(error).endswith(_REBUILD):  # It may have been explained before.
            return NotFoundError(f"{error}{_REBUILD}")
        return error


def _if_cleaned(store: Store, manifest: Manifest) -> DatasetError | None:
    """The error that says so, if this version has been cleaned away since it was opened."""
    with suppress(ShardwriterError):
        if isinstance(read_version(store, manifest.dataset_version), Cleaned):
            return cleaned_error(store, manifest.dataset_version)
    return None
