"""Puts other samples in the places of those that were removed after the version that a loader reads.

The plan still counts a removed sample, so that the order and the number of steps stay what they were. Its substitute is
a sample of the same bucket from the same shard, or else from the next shard that has one left. That keeps the reads
close together. The removed sample's own seed decides which, so a run that is repeated gets the same substitute.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from shardwriter.errors import DatasetError
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders.io.index_cache import IndexCache, by_shard
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.rng import Draws


def buckets_in_turn(resolutions: np.ndarray, wanted: int) -> list[int]:
    """The wanted bucket, and then those that can fill its batches. `resolutions` has that of each bucket.

    A higher resolution is the last resort, since the batch's size may be too large for it.
    """
    in_turn = np.roll(np.arange(len(resolutions)), -wanted)
    above = resolutions[in_turn] - resolutions[wanted]
    return list(in_turn[np.lexsort((abs(above), above > 0))].tolist())


class Substitutes:
    def __init__(self, mix: Mix, index_cache: IndexCache) -> None:
        self._counts = mix.stored_counts
        self._resolutions = mix.resolutions
        self._index_cache = index_cache
        self._exhausted = np.zeros(self._counts.shape, bool)  # where a shard has turned out to have none of a bucket

    def put_in(
        self,
        datasets: Sequence[StoredDataset],
        stored_shards: np.ndarray,
        positions: np.ndarray,
        seeds: np.ndarray,
        pool: Executor | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The shards and positions with substitutes for the removed samples, and which samples those are."""
        shards, samples_of_shards = by_shard(stored_shards)
        stored_shards, positions = stored_shards.copy(), positions.copy()
        substituted = np.zeros(len(positions), bool)
        for shard, held, samples in zip(shards, self._index_cache.shards(datasets, shards, pool), samples_of_shards):
            if held.removed is None:
                continue
            removed = samples[held.removed[positions[samples]]]
            substituted[removed] = True
            buckets = np.cumsum(self._counts[shard]).searchsorted(positions[removed], "right")
            for bucket in np.unique(buckets).tolist():
                of_bucket = removed[buckets == bucket]
                other_shard, left = self._samples_left(datasets, shard, bucket)
                stored_shards[of_bucket] = other_shard
                positions[of_bucket] = left[Draws(seeds[of_bucket]).fork("removed").below(len(left))]
        return stored_shards, positions, substituted

    def _samples_left(self, datasets: Sequence[StoredDataset], first: int, wanted: int) -> tuple[int, np.ndarray]:
        """The first shard from this one on that has samples of the wanted bucket left, and their positions.

        If all of that bucket is removed, so is all of each of its batches. Those can then take another bucket's shape.
        """
        for bucket in buckets_in_turn(self._resolutions, wanted):
            shards = np.flatnonzero((self._counts[:, bucket] > 0) & ~self._exhausted[:, bucket])
            for shard in np.roll(shards, -shards.searchsorted(first)).tolist():
                start = int(self._counts[shard, :bucket].sum())
                left = np.arange(start, start + int(self._counts[shard, bucket]))
                removed = self._index_cache.shard(datasets, shard).removed
                if removed is not None:
                    left = left[~removed[left]]
                if len(left):
                    return shard, left
                self._exhausted[shard, bucket] = True
        raise DatasetError(
            f"every sample that was selected from {datasets[0].shards} has been removed since that version: "
            "read the newest version"
        )
