"""Looks up the index rows of planned samples, and keeps those of the shards that were used last.

The shuffle works through one group of shards at a time, so holding two groups means that each index is read about
once an epoch. What is held is not the stored index. It has a row for each occurrence that the selection takes, in the
order of their positions, and only the members that are read.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from shardwriter.errors import NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, member_columns, row_type
from shardwriter.format.sample import Facts
from shardwriter.loaders.forks import PerProcess
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.plan.order import GROUP_SAMPLES
from shardwriter.loaders.plan.selection import Selection

GROUPS_HELD = 2


def read_index(dataset: StoredDataset, shard: int, disk_cache: DiskCache | None) -> Index:
    """A shard's stored index. A remote one goes through the disk cache."""
    name, expected = dataset.table.name(shard), dataset.table.index_checksum(shard)
    if not dataset.indexes.remote:
        disk_cache = None
    if disk_cache:
        data = disk_cache.get(expected)
        if checksum(data) == expected:
            return Index.from_bytes(name, data)
    try:
        data = dataset.index_bytes(shard)
    except NotFoundError as error:
        raise dataset.explain(error) from error
    if disk_cache:
        disk_cache.put(expected, 0, data)
    return Index.from_bytes(name, data)


class IndexCache(PerProcess):
    """`members` says, for each dataset, which of its members each field is read from.

    The rows name a member's columns after its field. So `jpg` in one dataset and `png` in another are both `image`,
    and their rows can stand in one array.
    """

    _per_process = ("_held", "_held_rows", "_lock")

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        mix: Mix,
        selection: Selection,
        members: Sequence[Mapping[str, str]],
        disk_cache: DiskCache | None,
    ) -> None:
        super().__init__()
        self._mix = mix
        self._selection = selection
        self._members = members
        self._disk_cache = disk_cache
        longest_key = max(dataset.manifest.longest_key for dataset in datasets)
        self._row_type = row_type(list(members[0]), longest_key, metadata=())
        # numpy moves rows of plain bytes much faster, since it need not visit each column.
        self._row_as_bytes = np.dtype((np.void, self._row_type.itemsize))
        largest_group = mix.shuffle_sizes.group_shards * int(mix.counts.sum(axis=1).max())
        self._most_rows = GROUPS_HELD * max(GROUP_SAMPLES, largest_group)

    def _start_afresh(self) -> None:
        self._held: OrderedDict[int, np.ndarray] = OrderedDict()  # by stored shard; the last used is last
        self._held_rows = 0
        self._lock = threading.Lock()

    def rows(
        self, datasets: Sequence[StoredDataset], stored_shards: np.ndarray, positions: np.ndarray, pool: Executor | None
    ) -> np.ndarray:
        """The row at each of these shards and positions. With a pool, missing indexes are read at the same time."""
        by_shard = np.argsort(stored_shards, kind="stable")
        distinct, starts = np.unique(stored_shards[by_shard], return_index=True)
        shards = distinct.tolist()
        rows_of_shard = partial(self._rows_of_shard, datasets)
        if pool is None or all(shard in self._held for shard in shards):
            rows_of_shards: Iterator[np.ndarray] = map(rows_of_shard, shards)
        else:
            rows_of_shards = pool.map(rows_of_shard, shards)

        found = np.empty(len(stored_shards), self._row_as_bytes)
        for its_rows, its_samples in zip(rows_of_shards, np.split(by_shard, starts[1:])):
            found[its_samples] = its_rows.view(self._row_as_bytes)[positions[its_samples]]
        return found.view(self._row_type)

    def _rows_of_shard(self, datasets: Sequence[StoredDataset], stored_shard: int) -> np.ndarray:
        with self._lock:
            if stored_shard in self._held:
                self._held.move_to_end(stored_shard)
                return self._held[stored_shard]
        rows = self._read(datasets, stored_shard)
        with self._lock:
            if stored_shard not in self._held:  # Another thread may have read it meanwhile.
                self._held[stored_shard] = rows
                self._held_rows += len(rows)
            while self._held_rows > self._most_rows and len(self._held) > 1:
                _, oldest = self._held.popitem(last=False)
                self._held_rows -= len(oldest)
        return rows

    def _read(self, datasets: Sequence[StoredDataset], stored_shard: int) -> np.ndarray:
        dataset_number, shard = self._mix.locate(stored_shard)
        dataset = datasets[dataset_number]
        index = read_index(dataset, shard, self._disk_cache)
        stored = index.rows
        if self._selection.needs_indexes(dataset.manifest):
            stored = stored[self._selection.apply(stored, dataset.manifest).rows]

        rows = np.zeros(len(stored), self._row_type)
        for column in ("key", *Facts._fields):
            rows[column] = stored[column]
        for field, member in self._members[dataset_number].items():
            if member in index.members:
                for column, stored_column in zip(member_columns(field), member_columns(member)):
                    rows[column] = stored[stored_column]
            else:  # A shard that another tool wrote may lack a member, which then reads as empty.
                rows[member_columns(field).checksum] = checksum(b"")
        return rows
