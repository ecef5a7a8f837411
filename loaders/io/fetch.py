"""Gets the bytes of a chunk's members: straight from local files, or downloaded ahead of time in coalesced ranges.

Nothing here reports damage. The reader checks what it gets, reads a bad member again on its own, and reports what
stays wrong.
"""

import os
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from shardwriter.errors import StorageError
from shardwriter.format.checksum import checksum
from shardwriter.loaders.io.descriptors import Descriptor, kept_open, spared_descriptors
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.io.downloader import Downloader
from shardwriter.storage import LocalStore, Store
from shardwriter.storage.coalesce import Part, Ranges, coalesce

MOST_AMPLIFICATION = 1.1  # A rank reads at most this many times the stored size of its samples.
LEAST_MEMBERS_TO_READ_AHEAD = 16
PAGE_CACHE_PROBES = 16


class ShardFile(NamedTuple):
    store: Store
    name: str
    checksum: int


class Members(NamedTuple):
    """Where members lie. Each array has an entry per member."""

    files: np.ndarray  # its number in a list of ShardFile
    offsets: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray

    @staticmethod
    def joined(several: Sequence["Members"]) -> "Members":
        return Members(*map(np.concatenate, zip(*several)))


class Fetch(Protocol):
    def read(self, members: slice) -> list[bytes]:
        """The bytes of these members, unchecked."""


def _coalesced(parts: Members | Ranges, stored_bytes: float, widest_gap: int) -> Ranges:
    """`stored_bytes` is the size of the whole samples, with the members that nobody asked for."""
    most_waste = MOST_AMPLIFICATION * stored_bytes - parts.sizes.sum()
    return coalesce(parts.files, parts.offsets, parts.sizes, widest_gap, most_waste)


class LocalFetch:
    """Reads each member with one `pread`, on the thread that decodes it."""

    def __init__(self, files: Sequence[ShardFile], members: Members) -> None:
        self._files = files
        self._members = members
        spared = spared_descriptors()
        self._kept = [kept_open(_local_store(file), file.name, file.checksum, spared) for file in files]
        # Lists with an entry per member, so that a step's reads are one `map` with no Python code between them.
        self._offsets = members.offsets.tolist()
        self._sizes = members.sizes.tolist()
        self._descriptors: list[int] | None = None
        numbers = [descriptor.number for descriptor in self._kept if descriptor]
        if len(numbers) == len(files):
            self._descriptors = np.array(numbers, int)[members.files].tolist()

    def read(self, members: slice) -> list[bytes]:
        try:
            if self._descriptors is None:
                return self._read_file_by_file(members)
            return list(map(os.pread, self._descriptors[members], self._sizes[members], self._offsets[members]))
        except (OSError, StorageError):
            # These fail their checksums, so the reader asks the store, which retries and names the fault.
            return [b""] * len(self._sizes[members])

    def read_ahead(self, stored_bytes: float, widest_gap: int) -> None:
        """Has the kernel fetch the members in large reads, unless they are in the page cache.

        A disk that is asked for one member at a time gives a tenth of its speed. So it helps even where the members lie
        far apart, as those of a `Dataset`'s batch do: the disk then works on all of them at once.
        """
        if len(self._offsets) < LEAST_MEMBERS_TO_READ_AHEAD or not hasattr(os, "RWF_NOWAIT"):
            return
        with suppress(OSError, StorageError):  # It is only a hint, and not every file system takes it.
            if self._in_page_cache():
                return
            ranges = _coalesced(self._members, stored_bytes, widest_gap)
            for file, offset, size in zip(ranges.files.tolist(), ranges.offsets.tolist(), ranges.sizes.tolist()):
                descriptor = self._open(file)
                os.posix_fadvise(descriptor.number, offset, size, os.POSIX_FADV_WILLNEED)

    def _in_page_cache(self) -> bool:
        """Tries a byte of a few members. With RWF_NOWAIT, a read fails where it would have to wait for the disk."""
        spacing = len(self._offsets) // PAGE_CACHE_PROBES
        try:
            for file, offset in zip(self._members.files[::spacing].tolist(), self._offsets[::spacing]):
                descriptor = self._open(file)
                os.preadv(descriptor.number, [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError:
            return False
        return True

    def _read_file_by_file(self, members: slice) -> list[bytes]:
        """Where descriptors are scarce, this opens each file once for the step, and closes it again."""
        files, sizes, offsets = self._members.files[members].tolist(), self._sizes[members], self._offsets[members]
        data = [b""] * len(files)
        by_file = sorted(range(len(files)), key=files.__getitem__)
        for file, its_members in groupby(by_file, key=files.__getitem__):
            descriptor = self._open(file)
            for at in its_members:
                data[at] = os.pread(descriptor.number, sizes[at], offsets[at])
        return data

    def _open(self, file_number: int) -> Descriptor:
        """Hold the result while its number is in use, since it closes with its last reference."""
        file = self._files[file_number]
        return self._kept[file_number] or Descriptor(_local_store(file).open_descriptor(file.name))


def _local_store(file: ShardFile) -> LocalStore:
    assert isinstance(file.store, LocalStore)
    return file.store


class RemoteFetch:
    """Starts all of a chunk's downloads at once, in the order in which its steps need them.

    Members are coalesced twice. Those with narrow gaps between them form *ranges*, which are what is held in memory
    and in the disk cache. Ranges with wider gaps between them form a *download*, for which the downloader decides
    between a request for each range and one request that reads through the gaps.
    """

    def __init__(
        self,
        files: Sequence[ShardFile],
        members: Members,
        stored_bytes: float,
        downloader: Downloader,
        pool: Executor,
        disk_cache: DiskCache | None,
    ) -> None:
        self._files = files
        self._members = members
        self._downloader = downloader
        self._disk_cache = disk_cache

        self._ranges = ranges = _coalesced(members, stored_bytes, downloader.least_gap_limit)
        self._range_of_member = ranges.of_part
        self._offsets_in_range = members.offsets - ranges.offsets[ranges.of_part]
        self._members_by_range = np.argsort(ranges.of_part, kind="stable")
        self._range_bounds = _bounds(ranges.of_part[self._members_by_range], len(ranges.sizes))

        downloads = _coalesced(ranges, stored_bytes, downloader.most_gap_limit)
        self._download_of_member = downloads.of_part[ranges.of_part]
        download_bounds = _bounds(downloads.of_part, len(downloads.sizes))
        _, first_members = np.unique(self._download_of_member, return_index=True)
        self._downloads: dict[int, Future[dict[int, bytes]]] = {}
        for number in np.argsort(first_members).tolist():
            its_ranges = range(download_bounds[number], download_bounds[number + 1])
            self._downloads[number] = pool.submit(self._download, its_ranges)

    def read(self, members: slice) -> list[bytes]:
        """Waits for the downloads that hold these members."""
        data_of_range: dict[int, bytes] = {}
        for number in dict.fromkeys(self._download_of_member[members].tolist()):
            download = self._downloads[number]
            if not download.done():
                self._downloader.note_wait()
            data_of_range |= download.result()
        range_numbers = self._range_of_member[members].tolist()
        starts, sizes = self._offsets_in_range[members].tolist(), self._members.sizes[members].tolist()
        return [
            data_of_range[number][start : start + size] for number, start, size in zip(range_numbers, starts, sizes)
        ]

    def _download(self, range_numbers: range) -> dict[int, bytes]:
        """The bytes of these ranges of one file, by their numbers."""
        file = self._files[self._ranges.files[range_numbers[0]]]
        disk_cache = self._disk_cache if file.store.remote else None  # A mix may have local datasets too.
        data_of_range = {}
        if disk_cache:
            for number in range_numbers:
                data = disk_cache.get(file.checksum, *self._part(number))
                if self._is_sound(number, data):
                    data_of_range[number] = data

        missing = [number for number in range_numbers if number not in data_of_range]
        parts = [self._part(number) for number in missing]
        for number, (offset, _), data in zip(missing, parts, self._downloader.read(file.store, file.name, parts)):
            data_of_range[number] = data
            if disk_cache and self._is_sound(number, data):
                disk_cache.put(file.checksum, offset, data)
        return data_of_range

    def _part(self, range_number: int) -> Part:
        return int(self._ranges.offsets[range_number]), int(self._ranges.sizes[range_number])

    def _is_sound(self, range_number: int, data: bytes) -> bool:
        """Whether every member in this range has its checksum."""
        members = self._members_by_range[self._range_bounds[range_number] : self._range_bounds[range_number + 1]]
        starts, sizes = self._offsets_in_range[members].tolist(), self._members.sizes[members].tolist()
        view = memoryview(data)
        return all(
            checksum(view[start : start + size]) == expected
            for start, size, expected in zip(starts, sizes, self._members.checksums[members].tolist())
        )


def _bounds(ascending: np.ndarray, count: int) -> list[int]:
    """Where each of the numbers below `count` begins in this array, and then the array's end."""
    bounds: list[int] = np.searchsorted(ascending, np.arange(count + 1)).tolist()
    return bounds
