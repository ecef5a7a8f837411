"""The files under keys/, which say where a key may be, so that looking one up need not read every index.

A file has a 32-bit hash of each key in a *run* of neighbouring shards, in the order of their rows. A shard's own
checksum decides whether a run ends with it, and a file is named after the shards of its run. So a change to some
shards leaves the other runs as they were, and no manifest has to list the files: the shard table gives their names.

The files are optional. Format 1 has none, and where one is missing or damaged, the indexes of its run are read.
"""

from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwriter.errors import AccessError, NotFoundError
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.table import ShardTable
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

FOLDER = "keys/"
RUN_SAMPLES = 1 << 15  # on average
RUN_SHARDS = 64  # on average, where shards are too small to make up so many samples
LEAST_SAMPLES = 256  # A shorter run has no file, since its indexes are read just as quickly.
REMOTE_THREADS = 16

_HASH = np.dtype("<u4")
_HASH_BITS = 32
_LOW_BITS = (1 << _HASH_BITS) - 1


class Run(NamedTuple):
    shards: range
    samples: int
    file: str | None


def key_files(table: ShardTable) -> list[str]:
    """The names of the files that a version with this shard table may have."""
    return [run.file for run in _runs(table) if run.file]


def write_key_files(new: StoredDataset, old: StoredDataset | None) -> None:
    """Writes the files of a new version from its indexes, except for the runs that the old version has too."""
    unchanged = set(key_files(old.table)) if old else set()
    for run in _runs(new.table):
        if run.file and run.file not in unchanged:
            new.indexes.write(run.file, sealed(_from_indexes(new, run).tobytes()))


class KeyHashes:
    """The hashes of all keys of a dataset, which take 8 bytes a sample in memory."""

    def __init__(self, dataset: StoredDataset) -> None:
        store, table = dataset.indexes, dataset.table
        samples = table.counts.sum(axis=1, dtype=np.int64)
        self._shard_ends = np.cumsum(samples)
        self._shard_starts = self._shard_ends - samples
        # Each entry has a hash in its upper half, and the number of the sample in its lower half.
        self._entries = np.arange(self._shard_ends[-1], dtype=np.uint64)
        runs = _runs(table)
        stored = map_on_threads(partial(_from_file, store), runs, _threads(store))
        for run, hashes in zip(runs, stored, strict=True):
            if hashes is None:
                hashes = _from_indexes(dataset, run)
            start = self._shard_starts[run.shards.start]
            self._entries[start : start + run.samples] |= hashes.astype(np.uint64) << np.uint64(_HASH_BITS)
        self._entries.sort()

    def candidates(self, key: bytes) -> list[tuple[int, int]]:
        """The shard and the row of every sample whose key has the same hash, in stored order."""
        least = (checksum(key) & _LOW_BITS) << _HASH_BITS
        first = self._entries.searchsorted(np.uint64(least))
        stop = self._entries.searchsorted(np.uint64(least | _LOW_BITS), "right")
        found = []
        for entry in self._entries[first:stop].tolist():
            sample = entry & _LOW_BITS
            shard = int(self._shard_ends.searchsorted(sample, "right"))
            found.append((shard, sample - int(self._shard_starts[shard])))
        return found


def _runs(table: ShardTable) -> list[Run]:
    samples = table.counts.sum(axis=1, dtype=np.uint64)
    index_checksums = table.shards["index_checksum"]
    # A checksum is as good as a random number, so a shard ends a run with a chance in proportion to its samples.
    ends_run = index_checksums % RUN_SAMPLES < np.maximum(samples, RUN_SAMPLES // RUN_SHARDS)
    ends_run[-1] = True
    runs = []
    for first, stop in pairwise([0, *(np.flatnonzero(ends_run) + 1).tolist()]):
        its_samples = int(samples[first:stop].sum())
        name = f"{FOLDER}{checksum(index_checksums[first:stop].tobytes()):016x}.keys"
        runs.append(Run(range(first, stop), its_samples, name if its_samples >= LEAST_SAMPLES else None))
    return runs


def _from_file(store: Store, run: Run) -> np.ndarray | None:
    if run.file is None:
        return None
    with suppress(NotFoundError, AccessError):  # A bucket that may not be listed answers 403 for a missing file.
        data = unsealed(store.read(run.file))
        if data is not None and len(data) == run.samples * _HASH.itemsize:
            return np.frombuffer(data, _HASH)
    return None


def _from_indexes(dataset: StoredDataset, run: Run) -> np.ndarray:
    def hashes_of(shard: int) -> np.ndarray:
        keys = dataset.index(shard).rows["key"].tolist()
        return np.fromiter(map(checksum, keys), np.uint64, len(keys)).astype(_HASH)

    return np.concatenate(list(map_on_threads(hashes_of, run.shards, _threads(dataset.indexes))))


def _threads(store: Store) -> int:
    return REMOTE_THREADS if store.remote else 1
