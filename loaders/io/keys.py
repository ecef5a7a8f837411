"""Finds the sample that has a key, for a `Dataset`.

A dataset's key hashes name the few rows that may have the key. Each is then checked against its shard's index, and
turned into a planned sample, if the selection takes it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.key_hashes import KeyHashes
from shardwriter.loaders.io.index_cache import IndexCache
from shardwriter.loaders.plan.mix import Mix


class KeyFinder:
    def __init__(self, mix: Mix, index_cache: IndexCache) -> None:
        self._mix = mix
        self._index_cache = index_cache
        self._hashes: dict[int, KeyHashes] = {}  # of each dataset that a look-up has reached

    def find(self, key: str, epoch: int, datasets: Sequence[StoredDataset]) -> tuple[int, int] | None:
        """The planned shard and the position of the first sample with this key. A removed sample has none."""
        wanted = key.encode(errors="backslashreplace")
        for stored_shard, row in self._candidates(wanted, datasets):
            held = self._index_cache.shard(datasets, stored_shard)
            positions = np.array([row]) if held.selected is None else np.flatnonzero(held.selected == row)
            if not len(positions) or (held.removed is not None and held.removed[positions[0]]):
                continue
            found = self._index_cache.find(datasets, np.array([stored_shard]), positions[:1], None)
            if found.rows["key"][0] == wanted:
                return self._mix.first_planned(stored_shard, positions, epoch)
        return None

    def _candidates(self, key: bytes, datasets: Sequence[StoredDataset]) -> Iterator[tuple[int, int]]:
        for number, dataset in enumerate(datasets):
            if number not in self._hashes:
                self._hashes[number] = KeyHashes(dataset)
            for shard, row in self._hashes[number].candidates(key):
                yield self._mix.stored_shard(number, shard), row
