"""A stored dataset as a loader reads it: with the disk cache in front of its indexes and its parts of values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from shardwriter.errors import NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import Part
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders.io.disk_cache import DiskCache


@dataclass(frozen=True)
class CachedDataset(StoredDataset):
    disk_cache: DiskCache | None
    # Every pass reads through a copy of the dataset. This is a field so that the copies share it.
    part_tables: dict[str, Mapping[int, Part]] = field(default_factory=dict)

    @classmethod
    def around(cls, dataset: StoredDataset, disk_cache: DiskCache | None) -> Self:
        return cls(dataset.shards, dataset.indexes, dataset.manifest, dataset.table, disk_cache)

    def read_file(self, name: str, expected: int) -> bytes:
        disk_cache = self.disk_cache if self.indexes.remote else None
        if disk_cache:
            data = disk_cache.get(expected)
            if checksum(data) == expected:
                return data
        try:
            data = super().read_file(name, expected)
        except NotFoundError as error:
            raise self.explain(error) from error
        if disk_cache:
            disk_cache.put(expected, 0, data)
        return data

    def parts(self, column: str) -> Mapping[int, Part]:
        if column not in self.part_tables:
            parts = self.part_tables[column] = super().parts(column)
            if self.disk_cache:
                self.disk_cache.keep(part.checksum for part in parts.values())
                self.disk_cache.keep(part.index_checksum for part in parts.values())
        return self.part_tables[column]
