"""A disk cache of remote bytes with a size cap, shared by every process that names its folder.

A shard's cache file is named by the shard's checksum. It is sparse, with each downloaded range at
its own offset. Whatever is read back is checked against the index, so a hole, a torn write and a
damaged byte are all simply misses, and reading needs no lock.

Writers take turns through a lock file. That file also holds an estimate of the bytes in use, so that the folder is
only counted when the estimate reaches the cap.
"""

import errno
import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.loaders.forks import PerProcess
from shardwriter.storage import Location, redact

LOCK_WAIT_S = 2.0
PAUSE_S = 30.0  # for which nothing is written after a write has failed

_LOCK_NAME = "shardwriter-cache.lock"
_CACHE_NAME = re.compile(r"([0-9a-f]{16})\.cache")
_ESTIMATE_BYTES = 8  # the width of the number in the lock file
_DISK_BLOCK = 4096
_WRITE_OVERHEAD = 4 * _DISK_BLOCK  # A range takes up whole blocks at both ends, and the file system's own records.
_STAT_BLOCK = 512  # the unit of st_blocks
_TRANSIENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ETIMEDOUT)

_log = logging.getLogger(__name__)


class _CacheFile(NamedTuple):
    in_use: bool
    modified_at: float
    disk_bytes: int
    path: str


class DiskCache(PerProcess):
    """Files whose checksums are `in_use` are not evicted to make room.

    An epoch reads each byte once, so swapping some of a dataset's bytes for others would only lose the hits.
    """

    _per_process = ("_writing", "_paused_until")

    def __init__(self, folder: Location, cap_bytes: int, in_use: Collection[int]) -> None:
        super().__init__()
        if "://" in str(folder):
            raise OptionError(f"cache_dir= takes the path of a local folder, not {redact(str(folder))}")
        self._folder = Path(folder).expanduser()
        self._cap_bytes = cap_bytes
        self._in_use = set(in_use)
        self._full = False
        self._warned = False
        try:  # Counting now shows at once whether the folder can be used, and applies a cap that was lowered.
            with self._locked() as lock:
                self._reserve(lock, 0, recount=True)
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRNOS:
                raise OptionError(f"cannot use cache_dir={folder}: {error.strerror}") from error
            self._pause(error)

    def _start_afresh(self) -> None:
        self._writing = threading.Lock()
        self._paused_until = 0.0

    def keep(self, checksums: Iterable[int]) -> None:
        """Counts these files as in use too."""
        self._in_use.update(checksums)

    def get(self, checksum: int, offset: int = 0, size: int | None = None) -> bytes:
        """What the cache has there, unchecked. Without a size, that is the whole file."""
        try:
            with open(self._path(checksum), "rb", buffering=0) as file:
                if size is None:
                    return file.readall()
                return os.pread(file.fileno(), size, offset)
        except OSError:
            return b""

    def put(self, checksum: int, offset: int, data: bytes) -> None:
        """Keeps these bytes of the file with this checksum, if there is room. It never fails."""
        with self._writing:
            if not data or self._full or time.monotonic() < self._paused_until:
                return
            try:
                with self._locked() as lock:
                    if self._reserve(lock, len(data) + _WRITE_OVERHEAD):
                        self._write(checksum, offset, data)
            except OSError as error:
                self._pause(error)

    def _pause(self, error: OSError) -> None:
        """Stops writing for a while, so that a full disk costs the hits and not the run."""
        self._paused_until = time.monotonic() + PAUSE_S
        if not self._warned:
            self._warned = True
            _log.warning(
                "cannot write to cache_dir=%s: %s; what it lacks is downloaded each time", self._folder, error.strerror
            )

    @contextmanager
    def _locked(self) -> Generator[int]:
        """Gives the descriptor of the lock file. The wait has an end, since the holder may be a suspended job."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            give_up_at = time.monotonic() + LOCK_WAIT_S
            while not _try_lock(lock):
                if time.monotonic() > give_up_at:
                    raise OSError(errno.ETIMEDOUT, "another process keeps it locked")
                time.sleep(0.001)
            try:
                yield lock
            finally:
                # Closing would not do: a child that was forked meanwhile has the file open too, and with it the lock.
                fcntl.flock(lock, fcntl.LOCK_UN)
        finally:
            os.close(lock)

    def _reserve(self, lock: int, needed: int, recount: bool = False) -> bool:
        """Adds so many bytes to the estimate, and says whether they fit.

        The estimate is raised before the bytes are written, so a kill can only leave it too high, which a count mends.
        """
        used = int.from_bytes(os.pread(lock, _ESTIMATE_BYTES, 0))
        if recount or used + needed > self._cap_bytes:
            used = self._make_room(needed)
            self._full = used + needed > self._cap_bytes
        if not self._full:
            used += needed
        os.pwrite(lock, used.to_bytes(_ESTIMATE_BYTES), 0)
        return not self._full

    def _write(self, checksum: int, offset: int, data: bytes) -> None:
        descriptor = os.open(self._path(checksum), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, data, offset)
        finally:
            os.close(descriptor)

    def _make_room(self, needed: int) -> int:
        """Evicts other datasets' files, oldest first, and returns the bytes that are then on disk."""
        files = sorted(self._files(), key=lambda file: (file.in_use, file.modified_at))
        used = _DISK_BLOCK + sum(file.disk_bytes for file in files)  # The one block is the lock file's.
        for file in files:
            # A file that is in use goes only if the folder is over the cap already, because the cap was lowered.
            most_bytes = self._cap_bytes if file.in_use else self._cap_bytes - needed
            if used <= most_bytes:
                break
            os.unlink(file.path)
            used -= file.disk_bytes
        return used

    def _files(self) -> list[_CacheFile]:
        files = []
        for entry in os.scandir(self._folder):
            name = _CACHE_NAME.fullmatch(entry.name)
            if name:
                status = entry.stat()
                in_use = int(name[1], 16) in self._in_use
                files.append(_CacheFile(in_use, status.st_mtime, status.st_blocks * _STAT_BLOCK, entry.path))
        return files

    def _path(self, checksum: int) -> Path:
        return self._folder / f"{checksum:016x}.cache"


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
