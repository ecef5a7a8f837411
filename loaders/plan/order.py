"""The batches of an epoch, before they are assigned to ranks. Arithmetic on counts, with no I/O.

1. The shards are shuffled and gathered into groups, as `blocks` describes.
2. A group is cut into blocks of neighbouring samples, which are shuffled and gathered into windows.
   A window is small enough to hold in memory and draws on every shard of its group.
3. Each bucket has a stream: its samples window after window, shuffled within each. The stream is
   cut into batches, and a batch belongs to the window in which it ends.
4. A window's batches are shuffled and numbered.

Sums of counts say which group and window hold any batch, so only those are ever worked out.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.arithmetic import ceil_div, joined_ranges, part_holding, running_totals
from shardwriter.loaders.plan.blocks import Blocks, Groups, Shuffle, ShuffleSizes, samples_in_streams

BatchSizes = int | np.ndarray
"""The number of samples in a full batch: one for all buckets, or one for each."""


class Window(NamedTuple):
    """A window's batches in their shuffled order. Each array has an entry per batch."""

    first_batch: int
    buckets: np.ndarray
    starts: np.ndarray  # where the batch begins in its bucket's stream
    sizes: np.ndarray


class _Group(NamedTuple):
    """A group's blocks, sorted into cells. A cell is one bucket's share of one window."""

    blocks: Blocks
    cells: np.ndarray  # for each block, window × the number of buckets + bucket
    stream_lengths: np.ndarray  # of each bucket's stream before each window, and after the last


def batch_counts(totals: np.ndarray, batch_sizes: BatchSizes, drop_last: bool) -> np.ndarray:
    """How many batches each bucket has in an epoch, given the number of samples in each."""
    return totals // batch_sizes if drop_last else ceil_div(totals, batch_sizes)


def batch_count(totals: np.ndarray, batch_sizes: BatchSizes, drop_last: bool) -> int:
    """How many batches an epoch has in all."""
    return int(batch_counts(totals, batch_sizes, drop_last).sum())


class EpochOrder:
    """Says which samples each numbered batch has. `seed` is (seed, epoch), or None for the stored order."""

    def __init__(
        self,
        counts: np.ndarray,
        sizes: ShuffleSizes,
        batch_sizes: BatchSizes,
        drop_last: bool,
        seed: tuple[int, int] | None,
    ) -> None:
        self.bucket_count = counts.shape[1]
        self._window_samples = sizes.window_samples
        self._batch_sizes = np.broadcast_to(batch_sizes, self.bucket_count)
        self._drop_last = drop_last
        self._shuffled = Shuffle(seed)

        self._groups = Groups(counts, self._shuffled(len(counts), "shards"), sizes, self._shuffled)
        self._stream_lengths = self._groups.stream_lengths
        self._totals = self._groups.totals
        ended = self._batches_ended(self._stream_lengths)
        self._first_batches = ended.sum(axis=1)  # of each group
        self._may_split = np.diff(ended[:, self._batch_sizes > 1].sum(axis=1)) > 0  # for each group
        self.batch_count = batch_count(self._totals, batch_sizes, drop_last)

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

    def splittable(self, batches: range) -> Iterator[int]:
        """Those of these batches that have more than one sample, from the last to the first."""
        stop = batches.stop
        while stop > batches.start:
            group = part_holding(self._first_batches, stop - 1)
            if not self._may_split[group]:
                stop = int(self._first_batches[group])
                continue
            window = self.window_of(stop - 1)
            numbers = window.first_batch + np.flatnonzero(window.sizes > 1)
            yield from (number for number in numbers[::-1].tolist() if number in batches)
            stop = window.first_batch

    def samples(self, buckets: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the position of every sample in these parts of the buckets' streams."""
        return samples_in_streams(buckets, starts, sizes, self._find)

    def _find(self, bucket: int, in_stream: np.ndarray) -> np.ndarray:
        first, last = int(in_stream.min()), int(in_stream.max())
        return self._stream(bucket, first, last + 1)[:, in_stream - first]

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
        blocks = self._groups.shuffled_blocks(group)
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

    def _make_window(self, group: int, window: int) -> Window:
        stream_lengths = self._group(group).stream_lengths
        ended_before = self._batches_ended(stream_lengths[window])
        ending_here = self._batches_ended(stream_lengths[window + 1]) - ended_before  # for each bucket
        order = self._shuffled(int(ending_here.sum()), "batches", group, window)
        buckets = np.repeat(np.arange(self.bucket_count), ending_here)[order]
        starts = joined_ranges(ended_before, ending_here)[order] * self._batch_sizes[buckets]
        sizes = np.minimum(self._batch_sizes[buckets], self._totals[buckets] - starts)
        return Window(int(ended_before.sum()), buckets, starts, sizes)

    def _batches_ended(self, stream_lengths: np.ndarray) -> np.ndarray:
        """How many batches of each bucket have ended when the streams have these lengths."""
        full: np.ndarray = stream_lengths // self._batch_sizes
        if self._drop_last:
            return full
        # A bucket's short last batch ends where its stream does.
        return np.where(stream_lengths == self._totals, ceil_div(stream_lengths, self._batch_sizes), full)
