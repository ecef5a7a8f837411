"""The samples that `ls` and `export` go through: all of a dataset's, or those that pass a filter, in stored order.

Those that were removed after the version that is read are never among them.
"""

from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.opened_version import OpenedVersion
from shardwriter.format.stored_samples import Row, StoredShard
from shardwriter.format.values import ShardValues
from shardwriter.format.where import Filter

T = TypeVar("T")


class SelectedRows(NamedTuple):
    """Those of one shard."""

    shard: int
    values: ShardValues
    positions: list[int]

    def of(self, name: str) -> list[object]:
        """Their values under this name."""
        values = self.values[name]
        return values if len(self.positions) == len(values) else [values[position] for position in self.positions]


class Selected:
    def __init__(self, version: OpenedVersion, where: str | None) -> None:
        self.dataset = version.dataset
        self.takes_all = where is None and version.removals is None
        self._version = version
        self._filter = None if where is None else Filter.parse(where, self.dataset)

    @cached_property
    def count(self) -> int:
        if self.takes_all:
            return self.dataset.manifest.samples
        return sum(self.map(lambda rows: len(rows.positions)))

    def for_reading_samples(self) -> StoredDataset:
        """Reading ahead in a remote shard pays only if most of its samples are wanted."""
        takes_most = 2 * self.count > self.dataset.manifest.samples
        return self.dataset.for_scanning() if takes_most else self.dataset

    def map(self, function: Callable[[SelectedRows], T], many: bool = False) -> Generator[T]:
        """Calls it for each shard that has any. `many` says that it will read many names."""

        def of_shard(shard: int) -> list[T]:
            values = self.dataset.shard_values(shard, many=many)
            passes = np.ones(len(values), bool) if self._filter is None else self._filter.mask(values)
            if self._version.removals is not None:
                passes = passes & self._version.kept_rows(values.index)
            positions = np.flatnonzero(passes).tolist()
            return [function(SelectedRows(shard, values, positions))] if positions else []

        for results in self.dataset.map_shards(of_shard):
            yield from results

    def shards(self) -> Generator[tuple[StoredShard, list[int]]]:
        """Each shard that has any, with their positions."""
        return self.map(lambda rows: (StoredShard.read(self.dataset, rows.shard, rows.values.index), rows.positions))

    def rows(self) -> Iterator[Row]:
        for shard, positions in self.shards():
            for position in positions:
                yield Row(shard, position)
