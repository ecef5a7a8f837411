"""Which samples each bucket's batches have when ranks are aligned. Arithmetic on counts, with no I/O.

A bucket's stream is its shuffled blocks, end to end. It is cut into *cells* of a fixed number of batches, which is
about the bucket's share of a window, and the samples are shuffled within each cell. A rank that takes a whole cell
therefore reads whole blocks, in large requests.

The plain order's windows would not do. A bucket has a few batches more in one window than in the next, so ranks that
keep in step would have to cut across them.
"""

from functools import lru_cache

import numpy as np

from shardwriter.loaders.plan.arithmetic import ceil_div, parts_holding, running_totals
from shardwriter.loaders.plan.blocks import Blocks, Groups, Shuffle, ShuffleSizes, samples_in_streams
from shardwriter.loaders.plan.order import BatchSizes

GROUPS_HELD = 2  # for each bucket
SHARDS_AT_A_TIME = 4096  # Floats for all the counts at once would take twice their memory.


class AlignedOrder:
    """`seed` is (seed, epoch), or None for the stored order.

    Attributes:
        totals: The number of samples in each bucket.
        batch_sizes: The number of samples in each bucket's full batches.
        cell_batches: The number of batches in each bucket's cells.
    """

    def __init__(
        self, counts: np.ndarray, sizes: ShuffleSizes, batch_sizes: BatchSizes, seed: tuple[int, int] | None
    ) -> None:
        self.shuffle = Shuffle(seed)
        self.window_samples = sizes.window_samples
        shards = np.arange(len(counts)) if seed is None else _evenly_shuffled_shards(counts, self.shuffle)
        self._groups = Groups(counts, shards, sizes, self.shuffle)
        self.totals = self._groups.totals
        self.batch_sizes = np.broadcast_to(batch_sizes, len(self.totals))

        in_window = self.totals / self.totals.sum() * sizes.window_samples
        self.cell_batches = np.ceil(in_window / self.batch_sizes).astype(np.int64).clip(min=1)
        self._blocks = lru_cache(maxsize=GROUPS_HELD * len(self.totals))(self._make_blocks)

    def samples(self, buckets: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard and the position of every sample in these parts of the buckets' streams."""
        return samples_in_streams(buckets, starts, sizes, self._find)

    def _find(self, bucket: int, in_stream: np.ndarray) -> np.ndarray:
        return self._in_blocks(bucket, self._unshuffled(bucket, in_stream))

    def _unshuffled(self, bucket: int, in_stream: np.ndarray) -> np.ndarray:
        """Where these samples of a stream stood before each cell was shuffled."""
        cell_samples = int(self.cell_batches[bucket] * self.batch_sizes[bucket])
        cells, in_cell = np.divmod(in_stream, cell_samples)
        for cell in np.unique(cells).tolist():
            size = min(cell_samples, int(self.totals[bucket]) - cell * cell_samples)  # The last cell may be short.
            of_this_cell = cells == cell
            in_cell[of_this_cell] = self.shuffle(size, "samples", bucket, cell)[in_cell[of_this_cell]]
        return np.asarray(cells * cell_samples + in_cell)

    def _in_blocks(self, bucket: int, numbers: np.ndarray) -> np.ndarray:
        """The samples with these numbers among a bucket's blocks, as a row of shards and a row of positions."""
        found = np.empty((2, len(numbers)), np.int64)
        groups = parts_holding(self._groups.stream_lengths[:, bucket], numbers)
        for group in np.unique(groups).tolist():
            of_this_group = groups == group
            blocks, block_starts = self._blocks(group, bucket)
            which = parts_holding(block_starts, numbers[of_this_group])
            in_block = numbers[of_this_group] - block_starts[which]
            found[:, of_this_group] = blocks.shards[which], blocks.positions[which] + in_block
        return found

    def _make_blocks(self, group: int, bucket: int) -> tuple[Blocks, np.ndarray]:
        """A bucket's blocks in a group, and where each begins in its stream."""
        blocks = self._groups.shuffled_blocks(group, bucket)
        return blocks, self._groups.stream_lengths[group, bucket] + running_totals(blocks.sizes)


def _evenly_shuffled_shards(counts: np.ndarray, shuffle: Shuffle) -> np.ndarray:
    """A random order in which the shards of each kind are spread evenly.

    A rank is equally far into every bucket's stream. If some groups had much more of a bucket than others, as in a mix
    of portraits and landscapes, that would be another group for each bucket, and too many indexes to hold.
    """
    shards = shuffle(len(counts), "shards")
    kinds = _kinds(counts)[shards]
    offsets = shuffle.fractions(counts.shape[1], "kinds")
    places = np.empty(len(shards))  # from 0 to 1
    for kind in np.unique(kinds).tolist():
        of_this_kind = np.flatnonzero(kinds == kind)
        places[of_this_kind] = (np.arange(len(of_this_kind)) + offsets[kind]) / len(of_this_kind)
    return np.asarray(shards[np.argsort(places, kind="stable")])


def _kinds(counts: np.ndarray) -> np.ndarray:
    """For each shard, the bucket that stands out in it. A rare bucket needs fewer samples for that."""
    scales = np.sqrt(counts.sum(axis=0) + 1)
    slices = np.array_split(counts, ceil_div(len(counts), SHARDS_AT_A_TIME))
    return np.concatenate([(some / scales).argmax(axis=1) for some in slices])
