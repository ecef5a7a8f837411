"""The batches of an epoch, before they are dealt to ranks. Arithmetic on counts, with no I/O.

The input is a count per shard and bucket, where a shard's samples are numbered bucket by bucket.

1. The shards are shuffled and gathered into groups.
2. A group is cut into blocks of neighbouring samples, which are shuffled and gathered into windows.
   A window is small enough to hold in memory and draws on every shard of its group.
3. Each bucket has a stream: its samples window after window, shuffled within each. The stream is
   cut into batches, and a batch belongs to the window in which it ends.
4. A window's batches are shuffled and numbered.

Sums of counts say which group and window hold any batch, so only those are ever worked out.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.rng import permutation

BLOCK_BYTES = 1 << 20  # large enough for a request to be worth making
WINDOW_BLOCKS = 256
MOST_BLOCK_SAMPLES = 128
MOST_GROUP_SHARDS = 128  # each is an open file and an index in memory
GROUP_SAMPLES = 1 << 20
BLOCKS_PER_BUCKET = 16  # a rare bucket gets shorter blocks, or its batches would hardly ever change


@dataclass(frozen=True)
class Grain:
    """How finely an epoch is shuffled: samples per block and per window, and shards per group."""

    block: int
    window: int
    group: int

    @classmethod
    def suited_to(cls, sample_bytes: float, shard_samples: float) -> "Grain":
        block = min(MOST_BLOCK_SAMPLES, max(1, round(BLOCK_BYTES / sample_bytes)))
        window = min(block * WINDOW_BLOCKS, max(16, round(BLOCK_BYTES * WINDOW_BLOCKS / sample_bytes)))
        return cls(block, window, min(MOST_GROUP_SHARDS, max(16, round(GROUP_SAMPLES / shard_samples))))


class Window(NamedTuple):
    """Its batches, as spans of their buckets' streams."""

    first: int  # the number of the first
    buckets: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray


class _Group(NamedTuple):
    shards: np.ndarray  # these three describe its blocks, sorted by window and then by bucket
    starts: np.ndarray
    sizes: np.ndarray
    cells: np.ndarray  # window × buckets + bucket, of each block
    before: np.ndarray  # each stream's length before each window, and after the last


def batch_count(totals: np.ndarray, batch_size: int, drop_last: bool) -> int:
    return int((totals // batch_size if drop_last else -(-totals // batch_size)).sum())


def spread(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges of these starts and sizes, end to end."""
    numbers: np.ndarray = np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
    return numbers


class Order:
    def __init__(
        self, counts: np.ndarray, grain: Grain, batch_size: int, drop_last: bool, seed: tuple[int, int] | None
    ) -> None:
        """`seed` is (seed, epoch), or None for the stored order."""
        self._counts, self._grain, self._seed = counts, grain, seed
        self._batch_size, self._drop_last = batch_size, drop_last
        shards = self._shuffled(len(counts), "shards")
        self._members = np.array_split(shards, -(-len(shards) // grain.group))
        self._before = _running([counts[members].sum(axis=0, dtype=np.int64) for members in self._members])
        self._totals = self._before[-1]
        self._firsts = self._ended(self._before).sum(axis=1)
        share = self._totals * (WINDOW_BLOCKS // BLOCKS_PER_BUCKET) * grain.block // max(1, self._totals.sum())
        self._block_sizes = share.clip(1, grain.block)
        self.bucket_count = counts.shape[1]
        self.batches = batch_count(self._totals, batch_size, drop_last)
        self._group = lru_cache(maxsize=4)(self._make_group)
        self._window = lru_cache(maxsize=4)(self._make_window)

    def window_of(self, batch: int) -> Window:
        group = int(np.searchsorted(self._firsts, batch, "right")) - 1
        firsts = self._ended(self._group(group).before).sum(axis=1)
        return self._window(group, int(np.searchsorted(firsts, batch, "right")) - 1)

    def samples(self, buckets: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard, and the position in it, of every sample in these spans of the streams."""
        places, of_bucket = spread(starts, sizes), np.repeat(buckets, sizes)
        found = np.empty((2, len(places)), np.int64)
        for bucket in np.unique(buckets).tolist():
            wanted = of_bucket == bucket
            first, last = int(places[wanted].min()), int(places[wanted].max())
            found[:, wanted] = self._stream(bucket, first, last + 1)[:, places[wanted] - first]
        return found[0], found[1]

    def _stream(self, bucket: int, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            number = int(np.searchsorted(self._before[:, bucket], start, "right")) - 1
            group = self._group(number)
            window = int(np.searchsorted(group.before[:, bucket], start, "right")) - 1
            cell = window * self.bucket_count + bucket
            blocks = slice(*np.searchsorted(group.cells, [cell, cell + 1]))
            sizes = group.sizes[blocks]
            samples = np.stack([np.repeat(group.shards[blocks], sizes), spread(group.starts[blocks], sizes)])
            skipped = start - int(group.before[window, bucket])
            order = self._shuffled(samples.shape[1], "samples", number, window, bucket)
            parts.append(samples[:, order[skipped : skipped + stop - start]])
            start += parts[-1].shape[1]
        return np.concatenate(parts, axis=1)

    def _make_group(self, number: int) -> _Group:
        members = self._members[number]
        counts = self._counts[members].astype(np.int64)
        # A run is the samples of one bucket in one shard.
        run_starts, run_sizes = (np.cumsum(counts, axis=1) - counts).ravel(), counts.ravel()
        block_sizes = np.tile(self._block_sizes, len(members))
        blocks = -(-run_sizes // block_sizes)
        order = self._shuffled(int(blocks.sum()), "blocks", number)
        runs = np.repeat(np.arange(len(blocks)), blocks)[order]
        within = spread(np.zeros_like(blocks), blocks)[order] * block_sizes[runs]
        sizes = np.minimum(block_sizes[runs], run_sizes[runs] - within)

        total = int(run_sizes.sum())
        windows = max(1, -(-total // self._grain.window))
        cells = (np.cumsum(sizes) - sizes) * windows // max(1, total) * self.bucket_count + runs % self.bucket_count
        filled = np.bincount(cells, sizes, windows * self.bucket_count).astype(np.int64).reshape(windows, -1)
        by_cell = np.argsort(cells, kind="stable")
        shards, starts = members[runs // self.bucket_count], run_starts[runs] + within
        before = self._before[number] + _running(filled)
        return _Group(shards[by_cell], starts[by_cell], sizes[by_cell], cells[by_cell], before)

    def _make_window(self, group: int, window: int) -> Window:
        before, after = self._ended(self._group(group).before[window : window + 2])
        order = self._shuffled(int((after - before).sum()), "batches", group, window)
        buckets = np.repeat(np.arange(self.bucket_count), after - before)[order]
        starts = spread(before, after - before)[order] * self._batch_size
        return Window(int(before.sum()), buckets, starts, np.minimum(self._batch_size, self._totals[buckets] - starts))

    def _ended(self, lengths: np.ndarray) -> np.ndarray:
        """How many batches have ended when the streams have these lengths."""
        full: np.ndarray = lengths // self._batch_size
        return full if self._drop_last else np.where(lengths == self._totals, -(-lengths // self._batch_size), full)

    def _shuffled(self, count: int, *name: int | str) -> np.ndarray:
        return np.arange(count) if self._seed is None else permutation(count, *self._seed, *name)


def _running(rows: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """Sums of the first 0, 1, ... rows."""
    return np.concatenate([np.zeros_like(rows[0])[None], np.cumsum(rows, axis=0)])
