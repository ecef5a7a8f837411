"""The coarse part of the shuffle, which decides what is read together. Arithmetic on counts, with no I/O.

The input is a count per shard and bucket, where a shard's samples are numbered bucket by bucket. A sample's number
in its shard is its *position*.

The shuffled shards are gathered into *groups*, and a group is cut into *blocks* of neighbouring samples of one bucket,
which are shuffled too. A bucket's *stream* is its samples, group after group. `order` and `aligned.order` each shuffle
the samples of a few blocks at a time, and cut the streams into batches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shardwriter.loaders.plan.arithmetic import ceil_div, joined_ranges, numbered_within, running_totals
from shardwriter.loaders.rng import Draws, permutation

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


@dataclass(frozen=True)
class Shuffle:
    """An epoch's random orders. `seed` is (seed, epoch), or None to leave everything in the stored order."""

    seed: tuple[int, int] | None

    def __call__(self, count: int, *name: int | str) -> np.ndarray:
        """The numbers below `count`, in an order of their own for each name."""
        if self.seed is None:
            return np.arange(count)
        return permutation(count, *self.seed, *name)

    def fractions(self, count: int, *name: int | str) -> np.ndarray:
        """So many random numbers in [0, 1), which are all 0 without a seed."""
        if self.seed is None:
            return np.zeros(count)
        return Draws(np.arange(count)).fork(*self.seed, *name).uniform()


class Blocks(NamedTuple):
    """Each array has an entry per block."""

    shards: np.ndarray
    buckets: np.ndarray
    positions: np.ndarray  # of its first sample
    sizes: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Blocks":
        return Blocks(self.shards[which], self.buckets[which], self.positions[which], self.sizes[which])


class Groups:
    """Gathers `shards` into groups in the order given.

    Attributes:
        stream_lengths: The length of each bucket's stream before each group, and after the last.
        totals: The number of samples in each bucket.
    """

    def __init__(self, counts: np.ndarray, shards: np.ndarray, sizes: ShuffleSizes, shuffle: Shuffle) -> None:
        self._counts = counts
        self._shuffle = shuffle
        self._shards = np.array_split(shards, ceil_div(len(shards), sizes.group_shards))
        group_counts = np.array([counts[some].sum(axis=0, dtype=np.int64) for some in self._shards])
        self.stream_lengths = running_totals(group_counts)
        self.totals: np.ndarray = self.stream_lengths[-1]

        # For each bucket, the block size that cuts its share of a window into BLOCKS_PER_BUCKET blocks.
        share = self.totals * (WINDOW_BLOCKS // BLOCKS_PER_BUCKET) * sizes.block_samples // max(1, self.totals.sum())
        self._block_sizes = share.clip(1, sizes.block_samples)

    def shuffled_blocks(self, group: int, only_bucket: int | None = None) -> Blocks:
        shards = self._shards[group]
        buckets = np.arange(len(self.totals)) if only_bucket is None else np.array([only_bucket])
        counts = self._counts[shards].astype(np.int64)
        # A run is the samples of one bucket in one shard. These four arrays have an entry per run.
        run_sizes = counts[:, buckets].ravel()
        run_positions = (np.cumsum(counts, axis=1) - counts)[:, buckets].ravel()
        block_sizes = np.tile(self._block_sizes[buckets], len(shards))
        block_counts = ceil_div(run_sizes, block_sizes)

        name = [group] if only_bucket is None else [group, only_bucket]
        order = self._shuffle(int(block_counts.sum()), "blocks", *name)
        runs = np.repeat(np.arange(len(run_sizes)), block_counts)[order]
        start_in_run = numbered_within(block_counts)[order] * block_sizes[runs]
        return Blocks(
            shards=shards[runs // len(buckets)],
            buckets=buckets[runs % len(buckets)],
            positions=run_positions[runs] + start_in_run,
            sizes=np.minimum(block_sizes[runs], run_sizes[runs] - start_in_run),  # A run's last block may be short.
        )


def samples_in_streams(
    buckets: np.ndarray, starts: np.ndarray, sizes: np.ndarray, find: Callable[[int, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The shard and the position of every sample in these parts of the buckets' streams.

    `find` takes a bucket and some numbers in its stream, and gives a row of shards and a row of positions.
    """
    in_stream = joined_ranges(starts, sizes)
    bucket_of_sample = np.repeat(buckets, sizes)
    found = np.empty((2, len(in_stream)), np.int64)
    for bucket in np.unique(buckets).tolist():
        of_this_bucket = bucket_of_sample == bucket
        found[:, of_this_bucket] = find(bucket, in_stream[of_this_bucket])
    shards, positions = found
    return shards, positions
