"""A finished dataset, opened for reading."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.errors import DatasetError, NotFoundError, ShardwriterError
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest, find_manifest
from shardwriter.format.table import ShardTable
from shardwriter.storage import Location, Store, open_store


@dataclass(frozen=True)
class StoredDataset:
    shards: Store
    indexes: Store  # the same folder, unless the shards are someone else's
    manifest: Manifest
    table: ShardTable

    @classmethod
    def open(
        cls, location: Location, options: Mapping[str, Any] | None = None, index: Location | None = None
    ) -> "StoredDataset":
        shards = open_store(location, options)
        return cls.at(shards, None if index is None else open_store(index, options))

    @classmethod
    def at(cls, shards: Store, indexes: Store | None = None) -> "StoredDataset":
        if shards.root.endswith(".tar"):
            raise DatasetError(f"{shards} names shards: pass their folder, once `shardwriter index` has indexed them")
        indexes, manifest = find_manifest(shards, indexes)
        return cls(shards, indexes, manifest, ShardTable.read(indexes, manifest))

    def for_scanning(self) -> "StoredDataset":
        return replace(self, shards=self.shards.for_scanning())

    def index(self, shard: int) -> Index:
        return Index.read(self.indexes, self.table.name(shard), self.table.index_checksum(shard))

    def explain(self, error: NotFoundError) -> ShardwriterError:
        """A file that has gone may have been replaced by an update."""
        try:
            updated = Manifest.read(self.indexes).table != self.manifest.table
        except ShardwriterError:
            updated = False
        if updated:
            return DatasetError(f"{self.shards} was updated while it was being read: open it again ({error})")
        if ".index: " in str(error):
            return NotFoundError(f"{error}; `shardwriter index` rebuilds it")
        return error
