"""The batches of an epoch, before they are assigned to ranks. Arithmetic on counts, with no I/O.

The input is a count per shard and bucket, where a shard's samples are numbered bucket by bucket. A sample's number
in its shard is its *position*.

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
from typing import NamedTuple, Self

import numpy as np

from shardwriter.loaders.plan.arithmetic import ceil_div, joined_ranges, numbered_within, part_holding, running_totals
from shardwriter.loaders.rng import permutation

BLOCK_BYTES = 1 << 20  # large enough for a request to be worth making
MOST_BLOCK_SAMPLES = 128
BLOCKS_PER_BUCKET = 16  # in a window. A rare bucket gets shorter blocks, or its batches would hardly ever change.
WINDOW_BLOCKS = 256
WINDOW_BYTES = BLOCK_BYTES * WINDOW_BLOCKS
LEAST_WINDOW_SAMPLES = 16
GROUP_SAMPLES = 1 << 20
LEAST_GROUP_SHARDS = 16
MOST_GROUP_SHARDS = 128  # Each is an open file and an index in memory.


@dataclass(frozen=True)
class ShuffleSizes:
    """How finely an epoch is shuffled."""

    block_samples: int
    window_samples: int
    group_shards: int

    @classmethod
    def suited_to(cls, sample_bytes: float, shard_samples: float) -> Self:
        """The sizes for samples of about so many bytes, in shards of about so many samples."""
        block = _clamped(BLOCK_BYTES / sample_bytes, 1, MOST_BLOCK_SAMPLES)
        window = _clamped(WINDOW_BYTES / sample_bytes, LEAST_WINDOW_SAMPLES, block * WINDOW_BLOCKS)
        group = _clamped(GROUP_SAMPLES / shard_samples, LEAST_GROUP_SHARDS, MOST_GROUP_SHARDS)
        return cls(block, window, group)


def _clamped(number: float, least: int, most: int) -> int:
    return min(most, max(least, round(number)))


class Window(NamedTuple):
    """A window's batches in their shuffled order. Each array has an entry per batch."""

    first_batch: int
    buckets: np.ndarray
    starts: np.ndarray  # where the batch begins in its bucket's stream
    sizes: np.ndarray


class _Blocks(NamedTuple):
    """Each array has an entry per block."""

    shards: np.ndarray
    buckets: np.ndarray
    positions: np.ndarray  # of its first sample
    sizes: np.ndarray

    def take(self, which: np.ndarray | slice) -> "_Blocks":
        return _Blocks(self.shards[which], self.buckets[which], self.positions[which], self.sizes[which])


class _Group(NamedTuple):
    """A group's blocks, sorted into cells. A cell is one bucket's share of one window."""

    blocks: _Blocks
    cells: np.ndarray  # for each block, window × the number of buckets + bucket
    stream_lengths: np.ndarray  # of each bucket's stream before each window, and after the last


def batch_count(totals: np.ndarray, batch_size: int, drop_last: bool) -> int:
    """How many batches an epoch has, given the number of samples in each bucket."""
    batches = totals // batch_size if drop_last else ceil_div(totals, batch_size)
    return int(batches.sum())


class EpochOrder:
    """Says which samples each numbered batch has. `seed` is (seed, epoch), or None for the stored order."""

    def __init__(
        self, counts: np.ndarray, sizes: ShuffleSizes, batch_size: int, drop_last: bool, seed: tuple[int, int] | None
    ) -> None:
        self._counts = counts
        self._window_samples = sizes.window_samples
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._seed = seed
        self.bucket_count = counts.shape[1]

        shards = self._shuffled(len(counts), "shards")
        self._group_shards = np.array_split(shards, ceil_div(len(shards), sizes.group_shards))
        group_counts = np.array([counts[some].sum(axis=0, dtype=np.int64) for some in self._group_shards])
        self._stream_lengths = running_totals(group_counts)  # before each group, and after the last
        self._totals = self._stream_lengths[-1]
        self._first_batches = self._batches_ended(self._stream_lengths).sum(axis=1)  # of each group
        self.batch_count = batch_count(self._totals, batch_size, drop_last)

        # For each bucket, the block size that cuts its share of a window into BLOCKS_PER_BUCKET blocks.
        share = self._totals * (WINDOW_BLOCKS // BLOCKS_PER_BUCKET) * sizes.block_samples // max(1, self._totals.sum())
        self._block_sizes = share.clip(1, sizes.block_samples)

        self._group = lru_cache(maxsize=4)(self._make_group)
        self._window = lru_cache(maxsize=4)(self._make_window)
        self._last_window: Window | None = None

    def window_of(self, batch: int) -> Window:
        """The window that holds this batch. Callers mostly ask for neighbours, so the last one is tried first."""
        window = self._last_window
        if window is None or not 0 <= batch - window.first_batch < len(window.sizes):
            group = part_holding(self._first_batches, batch)
            first_batches = self._batches_ended(self._group(group).stream_lengths).sum(axis=1)
            window = self._last_window = self._window(group, part_holding(first_batches, batch))
        return window

    def size_of(self, batch: int) -> int:
        window = self.window_of(batch)
        return int(window.sizes[batch - window.first_batch])

    def samples(self, buckets: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the position of every sample in these parts of the buckets' streams."""
        in_stream = joined_ranges(starts, sizes)
        bucket_of_sample = np.repeat(buckets, sizes)
        found = np.empty((2, len(in_stream)), np.int64)
        for bucket in np.unique(buckets).tolist():
            of_this_bucket = bucket_of_sample == bucket
            wanted = in_stream[of_this_bucket]
            first, last = int(wanted.min()), int(wanted.max())
            found[:, of_this_bucket] = self._stream(bucket, first, last + 1)[:, wanted - first]
        shards, positions = found
        return shards, positions

    def _stream(self, bucket: int, start: int, stop: int) -> np.ndarray:
        """A part of a bucket's stream, as a row of shards and a row of positions."""
        parts = []
        while start < stop:
            group = part_holding(self._stream_lengths[:, bucket], start)
            window_starts = self._group(group).stream_lengths[:, bucket]
            window = part_holding(window_starts, start)
            samples = self._samples_in_cell(group, window, bucket)
            order = self._shuffled(samples.shape[1], "samples", group, window, bucket)
            window_start = int(window_starts[window])
            taken = order[start - window_start : stop - window_start]
            parts.append(samples[:, taken])
            start += len(taken)
        return np.concatenate(parts, axis=1)

    def _samples_in_cell(self, group: int, window: int, bucket: int) -> np.ndarray:
        """Block after block, as a row of shards and a row of positions."""
        all_blocks, cells, _ = self._group(group)
        cell = window * self.bucket_count + bucket
        first, stop = np.searchsorted(cells, [cell, cell + 1])
        blocks = all_blocks.take(slice(first, stop))
        return np.stack([np.repeat(blocks.shards, blocks.sizes), joined_ranges(blocks.positions, blocks.sizes)])

    def _make_group(self, group: int) -> _Group:
        blocks = self._shuffled_blocks(group)
        # The blocks fill windows of about equal size in turn. A block goes where its first sample falls.
        total = int(blocks.sizes.sum())
        window_count = max(1, ceil_div(total, self._window_samples))
        samples_before = np.cumsum(blocks.sizes) - blocks.sizes
        windows = samples_before * window_count // max(1, total)

        cells = windows * self.bucket_count + blocks.buckets
        cell_sizes = np.bincount(cells, weights=blocks.sizes, minlength=window_count * self.bucket_count)
        window_counts = cell_sizes.astype(np.int64).reshape(window_count, self.bucket_count)
        stream_lengths = self._stream_lengths[group] + running_totals(window_counts)
        by_cell = np.argsort(cells, kind="stable")
        return _Group(blocks.take(by_cell), cells[by_cell], stream_lengths)

    def _shuffled_blocks(self, group: int) -> _Blocks:
        shards = self._group_shards[group]
        counts = self._counts[shards].astype(np.int64)
        # A run is the samples of one bucket in one shard. These four arrays have an entry per run.
        run_sizes = counts.ravel()
        run_positions = (np.cumsum(counts, axis=1) - counts).ravel()
        block_sizes = np.tile(self._block_sizes, len(shards))
        block_counts = ceil_div(run_sizes, block_sizes)

        order = self._shuffled(int(block_counts.sum()), "blocks", group)
        runs = np.repeat(np.arange(len(run_sizes)), block_counts)[order]
        start_in_run = numbered_within(block_counts)[order] * block_sizes[runs]
        return _Blocks(
            shards=shards[runs // self.bucket_count],
            buckets=runs % self.bucket_count,
            positions=run_positions[runs] + start_in_run,
            sizes=np.minimum(block_sizes[runs], run_sizes[runs] - start_in_run),  # A run's last block may be short.
        )

    def _make_window(self, group: int, window: int) -> Window:
        stream_lengths = self._group(group).stream_lengths
        ended_before = self._batches_ended(stream_lengths[window])
        ending_here = self._batches_ended(stream_lengths[window + 1]) - ended_before  # for each bucket
        order = self._shuffled(int(ending_here.sum()), "batches", group, window)
        buckets = np.repeat(np.arange(self.bucket_count), ending_here)[order]
        starts = joined_ranges(ended_before, ending_here)[order] * self._batch_size
        sizes = np.minimum(self._batch_size, self._totals[buckets] - starts)
        return Window(int(ended_before.sum()), buckets, starts, sizes)

    def _batches_ended(self, stream_lengths: np.ndarray) -> np.ndarray:
        """How many batches of each bucket have ended when the streams have these lengths."""
        full: np.ndarray = stream_lengths // self._batch_size
        if self._drop_last:
            return full
        # A bucket's short last batch ends where its stream does.
        return np.where(stream_lengths == self._totals, ceil_div(stream_lengths, self._batch_size), full)

    def _shuffled(self, count: int, *name: int | str) -> np.ndarray:
        """The numbers below `count`, in an order of their own for each name."""
        if self._seed is None:
            return np.arange(count)
        return permutation(count, *self._seed, *name)
