"""Looks up the rows of planned samples, and keeps those of the shards that were used last.

The shuffle works through one group of shards at a time, so holding two groups means that each index is read about
once an epoch. With `align_ranks`, some buckets are a group or two ahead of others, so more groups are held.

A `Dataset` jumps between all shards. If their rows are too many to hold, it keeps the outlines of a shard's indexes
when it lets go of the rows. A later look-up then reads a few rows from the file, and not the whole index again.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders.forks import PerProcess
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.io.outline import BLOCK_ROWS
from shardwriter.loaders.io.shard_rows import RowMaker, ShardRows
from shardwriter.loaders.plan.blocks import GROUP_SAMPLES
from shardwriter.loaders.plan.mix import Mix

GROUPS_HELD = 2
GROUPS_HELD_IF_ALIGNED = 4
OUTLINED_BYTES = 256 << 20  # for all that is kept of shards whose rows are not
OUTLINE_OVERHEAD_BYTES = 1024  # Python's objects for one such shard


class Found(NamedTuple):
    """Each has an entry per sample."""

    rows: np.ndarray
    added: dict[str, list[Any]]  # the values of each added field, with None where its column has none


class _SingleRow(NamedTuple):
    sample: int  # among those that are looked up
    stored_shard: int
    held: ShardRows
    position: int


class _LastUsed:
    """Shards by their numbers. Those that were used longest ago go when the weights add up to more than `limit`."""

    def __init__(self, limit: int, weigh: Callable[[ShardRows], int]) -> None:
        self._shards: OrderedDict[int, ShardRows] = OrderedDict()
        self._limit = limit
        self._weigh = weigh
        self._weight = 0

    def __contains__(self, shard: int) -> bool:
        return shard in self._shards

    def get(self, shard: int) -> ShardRows | None:
        held = self._shards.get(shard)
        if held:
            self._shards.move_to_end(shard)
        return held

    def put(self, shard: int, held: ShardRows) -> None:
        if shard not in self._shards:  # Another thread may have read it meanwhile.
            self._shards[shard] = held
            self._weight += self._weigh(held)
        while self._weight > self._limit and len(self._shards) > 1:
            _, oldest = self._shards.popitem(last=False)
            self._weight -= self._weigh(oldest)


class IndexCache(PerProcess):
    _per_process = ("_whole", "_outlined", "_lock")

    def __init__(
        self, mix: Mix, maker: RowMaker, disk_cache: DiskCache | None, random_access: bool, aligned: bool
    ) -> None:
        self._mix = mix
        self._maker = maker
        self._disk_cache = disk_cache
        # numpy moves rows of plain bytes much faster, since it need not visit each column.
        self._row_as_bytes = np.dtype((np.void, maker.row_type.itemsize))
        largest_group = mix.shuffle_sizes.group_shards * int(mix.counts.sum(axis=1).max())
        groups_held = GROUPS_HELD_IF_ALIGNED if aligned else GROUPS_HELD
        self._most_rows = groups_held * max(GROUP_SAMPLES, largest_group)
        self._keeps_outlines = random_access and int(mix.stored_counts.sum(dtype=np.int64)) > self._most_rows
        super().__init__()

    def _start_afresh(self) -> None:
        self._whole = _LastUsed(self._most_rows, lambda held: 0 if held.rows is None else len(held.rows))
        self._outlined = _LastUsed(OUTLINED_BYTES, lambda held: held.bytes_beside_rows + OUTLINE_OVERHEAD_BYTES)
        self._lock = threading.Lock()

    def shard(self, datasets: Sequence[StoredDataset], stored_shard: int) -> ShardRows:
        """What is held of a shard, which may be without its rows. It is read if nothing is held."""
        with self._lock:
            held = self._whole.get(stored_shard) or self._outlined.get(stored_shard)
        return held or self._read(datasets, stored_shard)

    def shards(
        self, datasets: Sequence[StoredDataset], stored_shards: list[int], pool: Executor | None
    ) -> Iterator[ShardRows]:
        """The same for several. With a pool, missing ones are read at the same time."""
        if pool is None or all(shard in self._whole or shard in self._outlined for shard in stored_shards):
            return map(partial(self.shard, datasets), stored_shards)
        return pool.map(partial(self.shard, datasets), stored_shards)

    def find(
        self, datasets: Sequence[StoredDataset], stored_shards: np.ndarray, positions: np.ndarray, pool: Executor | None
    ) -> Found:
        """The samples at these shards and positions."""
        shards, samples_of_shards = by_shard(stored_shards)
        rows = np.empty(len(stored_shards), self._row_as_bytes)
        added_names = self._maker.added_names
        added = [(None,) * len(added_names)] * len(rows) if added_names else []
        single_rows: list[_SingleRow] = []
        for shard, held, samples in zip(shards, self.shards(datasets, shards, pool), samples_of_shards):
            its_positions = positions[samples]
            if held.rows is None and len(samples) > BLOCK_ROWS:  # The whole index costs less than so many reads.
                held = self._read(datasets, shard)
            if held.rows is None:
                pairs = zip(samples.tolist(), its_positions.tolist())
                single_rows += [_SingleRow(sample, shard, held, position) for sample, position in pairs]
            else:
                rows[samples] = held.rows.view(self._row_as_bytes)[its_positions]
            if held.added:
                for sample, values in zip(samples.tolist(), held.added.at(held.index_rows(its_positions))):
                    added[sample] = values
        if single_rows:
            self._fill_in(rows, datasets, single_rows, pool)

        found = Found(rows.view(self._maker.row_type), dict(zip(added_names, map(list, zip(*added)))))
        _count_replaced_captions(found)
        return found

    def _read(self, datasets: Sequence[StoredDataset], stored_shard: int) -> ShardRows:
        dataset_number, shard = self._mix.locate(stored_shard)
        held = self._maker.read(datasets[dataset_number], dataset_number, shard, self._keeps_outlines)
        with self._lock:
            self._whole.put(stored_shard, held)
            if self._keeps_outlines:
                self._outlined.put(stored_shard, held._replace(rows=None))
        return held

    def _fill_in(
        self, rows: np.ndarray, datasets: Sequence[StoredDataset], wanted: list[_SingleRow], pool: Executor | None
    ) -> None:
        """Reads single rows from the index files. Those of one type are then converted together, which costs less."""
        dataset_numbers = self._mix.datasets_of(np.array([one.stored_shard for one in wanted])).tolist()
        its_datasets = [datasets[number] for number in dataset_numbers]
        stored_rows: Iterable[list[bytes] | None] = (pool.map if pool else map)(self._read_row, its_datasets, wanted)

        alike: dict[tuple[Any, ...], list[tuple[_SingleRow, list[bytes]]]] = defaultdict(list)
        for one, dataset_number, stored in zip(wanted, dataset_numbers, stored_rows):
            if stored is None:
                whole = self._read(datasets, one.stored_shard).rows
                assert whole is not None
                rows[one.sample] = whole.view(self._row_as_bytes)[one.position]
                continue
            types = tuple((place, outline.row_type) for place, outline in one.held.outlines.items())
            alike[dataset_number, types].append((one, stored))

        for (dataset_number, types), group in alike.items():
            singles, of_samples = zip(*group)
            by_place = {
                place: np.frombuffer(b"".join(data), row_type)
                for (place, row_type), data in zip(types, zip(*of_samples))
            }
            resolutions = [one.held.resolutions[one.position] for one in singles if one.held.resolutions is not None]
            combined = self._maker.combine(dataset_number, by_place, np.array(resolutions) if resolutions else None)
            rows[[one.sample for one in singles]] = combined.view(self._row_as_bytes)

    def _read_row(self, dataset: StoredDataset, wanted: _SingleRow) -> list[bytes] | None:
        """The sample's row in each index of its shard, or None if one of them cannot be read soundly."""
        selected = wanted.held.selected
        row = wanted.position if selected is None else selected.item(wanted.position)
        stored = []
        for outline in wanted.held.outlines.values():
            data = outline.read_row(dataset.indexes, row, self._disk_cache)
            if data is None:
                return None
            stored.append(data)
        return stored


def by_shard(shards: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """The distinct shards in this array, and for each the places at which it stands there."""
    order = np.argsort(shards, kind="stable")
    distinct, starts = np.unique(shards[order], return_index=True)
    bounds = [*starts.tolist(), len(shards)]
    return distinct.tolist(), [order[start:stop] for start, stop in pairwise(bounds)]


def _count_replaced_captions(found: Found) -> None:
    """An index counts the captions that its shard holds."""
    counts = found.rows["caption_count"]
    for sample, captions in enumerate(found.added.get(CAPTIONS, ())):
        if captions is not None:
            counts[sample] = max(1, len(captions))
