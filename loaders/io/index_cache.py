"""Reads indexes, keeps the recent ones, and looks up the rows of planned samples."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np

from shardwriter.errors import NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, member_columns, read_index_bytes, row_type
from shardwriter.loaders.forks import PerProcess
from shardwriter.loaders.io.disk_cache import Cache
from shardwriter.loaders.plan.mix import View
from shardwriter.loaders.plan.order import GROUP_SAMPLES
from shardwriter.loaders.plan.selection import Selection

_EMPTY = checksum(b"")


def read_index(dataset: StoredDataset, shard: int, cache: Cache | None) -> Index:
    name, expected = dataset.table.name(shard), dataset.table.index_checksum(shard)
    cache = cache if dataset.indexes.remote else None
    if not cache or checksum(data := cache.get(expected)) != expected:
        try:
            data = read_index_bytes(dataset.indexes, name, expected)
        except NotFoundError as error:
            raise dataset.explain(error) from error
        if cache:
            cache.put(expected, 0, data)
    return Index.from_bytes(name, data)


class Rows(PerProcess):
    """Rows keep only the members that are read, under their fields' names, so that datasets mix."""

    _unshared = ("_held", "_held_rows", "_lock")

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        view: View,
        selection: Selection,
        members: Sequence[Mapping[str, str]],
        cache: Cache | None,
    ) -> None:
        super().__init__()
        self._view, self._selection = view, selection
        self._members, self._cache = members, cache
        self._type = row_type(list(members[0]), max(dataset.manifest.longest_key for dataset in datasets), ())
        self._raw_type = np.dtype((np.void, self._type.itemsize))  # numpy moves these without visiting columns
        self._most_rows = max(2 * GROUP_SAMPLES, 2 * view.grain.group * int(view.counts.sum(axis=1).max()))

    def _start_afresh(self) -> None:
        self._held: OrderedDict[int, np.ndarray] = OrderedDict()
        self._held_rows = 0
        self._lock = threading.Lock()

    def take(
        self, datasets: Sequence[StoredDataset], shards: np.ndarray, places: np.ndarray, pool: Executor | None
    ) -> np.ndarray:
        order = np.argsort(shards, kind="stable")
        distinct, starts = np.unique(shards[order], return_index=True)
        rows = np.empty(len(shards), self._raw_type)
        waiting = pool is not None and not self._held.keys() >= set(distinct.tolist())
        for held, samples in zip(
            (pool.map if pool and waiting else map)(partial(self._of, datasets), distinct.tolist()),
            np.split(order, starts[1:]),
        ):
            rows[samples] = held.view(self._raw_type)[places[samples]]
        return rows.view(self._type)

    def _of(self, datasets: Sequence[StoredDataset], shard: int) -> np.ndarray:
        """A row for each occurrence that the selection takes from a stored shard."""
        with self._lock:
            if shard in self._held:
                self._held.move_to_end(shard)
                return self._held[shard]
        rows = self._read(datasets, shard)
        with self._lock:
            self._held_rows += 0 if shard in self._held else len(rows)
            self._held[shard] = rows
            while self._held_rows > self._most_rows and len(self._held) > 1:
                self._held_rows -= len(self._held.popitem(last=False)[1])
        return rows

    def _read(self, datasets: Sequence[StoredDataset], shard: int) -> np.ndarray:
        which = int(self._view.dataset_of(np.array(shard)))
        dataset = datasets[which]
        stored = read_index(dataset, shard - int(self._view.first_shards[which]), self._cache).rows
        if self._selection.needs_indexes(dataset.manifest):
            stored = stored[self._selection.apply(stored, dataset.manifest)[0]]
        renamed = {
            column: source
            for field, member in self._members[which].items()
            for column, source in zip(member_columns(field), member_columns(member))
        }
        rows = np.empty(len(stored), self._type)
        for column in self._type.names or ():
            if (source := renamed.get(column, column)) in (stored.dtype.names or ()):
                rows[column] = stored[source]
            else:  # a shard of someone else's may lack a member, which then reads as empty
                rows[column] = _EMPTY if column.startswith("checksum:") else 0
        return rows
