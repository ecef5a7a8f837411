"""The files under keys/, which say where a key may be, so that looking one up need not read every index.

A file has a 32-bit hash of each key in a *run* of neighbouring shards, in the order of their rows. A shard's own
checksum decides whether a run ends with it, and a file is named after the shards of its run. So a change to some
shards leaves the other runs as they were, and no manifest has to list the files: the shard table gives their names.

The files are optional. Format 1 has none, and where one is missing or damaged, the indexes of its run are read.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwriter.errors import AccessError, NotFoundError
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.table import ShardTable
from shardwriter.storage import Store

FOLDER = "keys/"
RUN_SAMPLES = 1 << 15  # on average
RUN_SHARDS = 64  # on average, where shards are too small to make up so many samples
LEAST_SAMPLES = 256  # A shorter run has no file, since its indexes are read just as quickly.
SCANS_BEFORE_SORTING = 40  # Together they take about as long as the sort.

_PIECE_SAMPLES = 1 << 18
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
    """The hashes of all keys of a dataset.

    They take 4 bytes a sample, and the first look-ups scan them all. Then they are sorted, and take 8.
    """

    def __init__(self, dataset: StoredDataset) -> None:
        store, runs = dataset.indexes, _runs(dataset.table)
        self._shard_starts = dataset.table.shard_starts()
        self._scans = 0
        hashes = np.empty(self._shard_starts[-1], _HASH)
        stored = store.map_requests(partial(_from_file, store), runs)
        for run, some in zip(runs, stored, strict=True):
            start = self._shard_starts[run.shards.start]
            hashes[start : start + run.samples] = _from_indexes(dataset, run) if some is None else some
        self._hashes: _InStoredOrder | _Sorted = _InStoredOrder(hashes)

    def candidates(self, key: bytes) -> list[tuple[int, int]]:
        """The shard and the row of every sample whose key has the same hash, in stored order."""
        found = []
        for sample in self._samples_with([key]):
            shard = int(self._shard_starts.searchsorted(sample, "right")) - 1
            found.append((shard, sample - int(self._shard_starts[shard])))
        return found

    def shards_with(self, keys: Iterable[bytes]) -> set[int]:
        """The shards that may have one of these keys."""
        return set((self._shard_starts.searchsorted(self._samples_with(keys), "right") - 1).tolist())

    def _samples_with(self, keys: Iterable[bytes]) -> list[int]:
        hashes = self._hashes
        if isinstance(hashes, _InStoredOrder):
            self._scans += 1
            if self._scans > SCANS_BEFORE_SORTING:
                hashes = self._hashes = hashes.sorted()
        return hashes.samples_with([checksum(key) & _LOW_BITS for key in keys])


class _InStoredOrder(NamedTuple):
    hashes: np.ndarray

    def samples_with(self, wanted: list[int]) -> list[int]:
        samples = []
        for start, some in self._pieces():
            samples += (start + np.flatnonzero(np.isin(some, np.array(wanted, _HASH)))).tolist()
        return samples

    def sorted(self) -> "_Sorted":
        entries = np.arange(len(self.hashes), dtype=np.uint64)
        for start, some in self._pieces():
            entries[start : start + len(some)] |= some.astype(np.uint64) << np.uint64(_HASH_BITS)
        entries.sort()
        return _Sorted(entries)

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each with the number of its first sample. They keep numpy's temporary arrays small."""
        for start in range(0, len(self.hashes), _PIECE_SAMPLES):
            yield start, self.hashes[start : start + _PIECE_SAMPLES]


class _Sorted(NamedTuple):
    entries: np.ndarray  # Each has a hash in its upper half, and the number of the sample in its lower half.

    def samples_with(self, wanted: list[int]) -> list[int]:
        samples = []
        for one in wanted:
            least = one << _HASH_BITS
            first = self.entries.searchsorted(np.uint64(least))
            stop = self.entries.searchsorted(np.uint64(least | _LOW_BITS), "right")
            samples += [entry & _LOW_BITS for entry in self.entries[first:stop].tolist()]
        return samples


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

    return np.concatenate(list(dataset.indexes.map_requests(hashes_of, run.shards)))
