"""Gets the bytes of a stretch's members: straight from local files, or ahead of time in merged ranges."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from shardwriter.errors import StorageError
from shardwriter.format.checksum import checksum
from shardwriter.loaders.io.descriptors import Descriptor, kept_open
from shardwriter.loaders.io.disk_cache import Cache
from shardwriter.loaders.io.downloader import Link
from shardwriter.storage import LocalStore, Store
from shardwriter.storage.coalesce import Ranges, coalesce

_CACHE_PROBES = 16
OVERDRAFT = 1.1  # a rank downloads at most this many times the stored size of its samples


class ShardFile(NamedTuple):
    store: Store
    name: str
    checksum: int


class Spans(NamedTuple):
    """Arrays with an entry per member, sample after sample."""

    files: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray


def _merged(spans: Spans | Ranges, stored_bytes: float, widest_gap: int) -> Ranges:
    waste = OVERDRAFT * stored_bytes - spans.sizes.sum()
    return coalesce(spans.files, spans.offsets, spans.sizes, widest_gap, waste)


class Fetch(Protocol):
    def read(self, members: slice) -> list[bytes]:
        """Unchecked. The caller reads what fails its checksum again, and reports what stays wrong."""


class LocalFetch:
    def __init__(self, files: Sequence[ShardFile], spans: Spans) -> None:
        self._files, self._spans = files, spans
        self._kept = [kept_open(_local(file), file.name, file.checksum) for file in files]
        self._all_kept = all(self._kept)
        self._descriptors = np.array([kept.number if kept else -1 for kept in self._kept], int)[spans.files].tolist()
        self._offsets, self._sizes = spans.offsets.tolist(), spans.sizes.tolist()

    def read_ahead(self, stored_bytes: float, widest_gap: int) -> None:
        """Unless the members are in the page cache, have the kernel fetch them in large reads. One at a
        time, a disk gives a tenth of its speed."""
        if len(self._offsets) < _CACHE_PROBES**2 or not hasattr(os, "RWF_NOWAIT"):
            return
        with suppress(OSError, StorageError):  # it is only a hint, and not every file system takes it
            if self._cached():
                return
            ranges = _merged(self._spans, stored_bytes, widest_gap)
            for file, offset, size in zip(*(column.tolist() for column in ranges[:3])):
                descriptor = self._open(file)
                os.posix_fadvise(descriptor.number, offset, size, os.POSIX_FADV_WILLNEED)

    def _cached(self) -> bool:
        step = len(self._offsets) // _CACHE_PROBES
        try:
            for file, offset in zip(self._spans.files[::step].tolist(), self._offsets[::step]):
                descriptor = self._open(file)
                os.preadv(descriptor.number, [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError:
            return False
        return True

    def read(self, members: slice) -> list[bytes]:
        try:
            if self._all_kept:
                return list(map(os.pread, self._descriptors[members], self._sizes[members], self._offsets[members]))
            return self._read_file_by_file(members)
        except (OSError, StorageError):
            return [b""] * len(self._sizes[members])

    def _read_file_by_file(self, members: slice) -> list[bytes]:
        files, sizes, offsets = self._spans.files[members].tolist(), self._sizes[members], self._offsets[members]
        data = [b""] * len(files)
        for file, places in groupby(sorted(range(len(files)), key=files.__getitem__), files.__getitem__):
            descriptor = self._open(file)
            for at in places:
                data[at] = os.pread(descriptor.number, sizes[at], offsets[at])
        return data

    def _open(self, number: int) -> Descriptor:
        file = self._files[number]
        return self._kept[number] or Descriptor(_local(file).open_descriptor(file.name))


def _local(file: ShardFile) -> LocalStore:
    assert isinstance(file.store, LocalStore)
    return file.store


class RangeFetch:
    """Members merge into ranges, which are kept. Ranges merge into runs, which the link may read in one go."""

    def __init__(
        self,
        files: Sequence[ShardFile],
        spans: Spans,
        stored_bytes: float,
        link: Link,
        pool: Executor,
        cache: Cache | None,
    ) -> None:
        self._files, self._spans, self._link, self._cache = files, spans, link, cache
        ranges = self._ranges = _merged(spans, stored_bytes, link.always)
        self._within = spans.offsets - ranges.offsets[ranges.of_part]
        self._by_range = np.argsort(ranges.of_part, kind="stable")
        self._bounds = np.searchsorted(ranges.of_part[self._by_range], np.arange(len(ranges.sizes) + 1))
        run_of_range = _merged(ranges, stored_bytes, link.at_most).of_part
        self._run_of = run_of_range[ranges.of_part]
        runs, first_needed = np.unique(self._run_of, return_index=True)
        starts = np.searchsorted(run_of_range, np.arange(len(runs) + 1)).tolist()
        self._downloads: dict[int, Future[dict[int, bytes]]] = {
            run: pool.submit(self._download, range(*starts[run : run + 2])) for run in np.argsort(first_needed).tolist()
        }

    def read(self, members: slice) -> list[bytes]:
        held: dict[int, bytes] = {}
        for download in map(self._downloads.__getitem__, dict.fromkeys(self._run_of[members].tolist())):
            if not download.done():
                self._link.note_wait()
            held |= download.result()
        spans = (array[members].tolist() for array in (self._ranges.of_part, self._within, self._spans.sizes))
        return [held[number][start : start + size] for number, start, size in zip(*spans)]

    def _download(self, numbers: range) -> dict[int, bytes]:
        file = self._files[self._ranges.files[numbers[0]]]
        parts = {number: (int(self._ranges.offsets[number]), int(self._ranges.sizes[number])) for number in numbers}
        cache = self._cache if file.store.remote else None
        found = {n: data for n in numbers if cache and self._sound(n, data := cache.get(file.checksum, *parts[n]))}
        missing = [number for number in numbers if number not in found]
        for number, data in zip(missing, self._link.read(file.store, file.name, [parts[n] for n in missing])):
            found[number] = data
            if cache and self._sound(number, data):
                cache.put(file.checksum, parts[number][0], data)
        return found

    def _sound(self, number: int, data: bytes) -> bool:
        members = self._by_range[self._bounds[number] : self._bounds[number + 1]]
        spans = (array[members].tolist() for array in (self._within, self._spans.sizes, self._spans.checksums))
        view = memoryview(data)
        return all(checksum(view[start : start + size]) == expected for start, size, expected in zip(*spans))
