"""A disk cache of remote bytes with a size cap, shared by every process that names its folder.

A shard's cache file is named by the shard's checksum. It is sparse, with each downloaded range at
its own offset. Whatever is read back is checked against the index, so a hole, a torn write and a
damaged byte are all simply misses, and reading needs no lock.
"""

import errno
import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Collection, Generator
from contextlib import contextmanager
from pathlib import Path

from shardwriter.errors import OptionError
from shardwriter.loaders.forks import PerProcess
from shardwriter.storage import redact

LOCK_WAIT_S = 2.0
PAUSE_S = 30.0  # for which nothing is written after a write has failed

_DISK_BLOCK = 4096
_LOCK = "shardwriter-cache.lock"  # it also holds the count of bytes in use
_MAY_PASS = (errno.ENOSPC, errno.EDQUOT, errno.ETIMEDOUT)

_log = logging.getLogger(__name__)


class Cache(PerProcess):
    _unshared = ("_writing", "_paused_until")

    def __init__(self, folder: str | os.PathLike[str], cap: int, in_use: Collection[int]) -> None:
        """Files whose checksums are `in_use` are never evicted. An epoch reads each byte once, so
        swapping some of them for others would only lose the hits."""
        super().__init__()
        if "://" in str(folder):
            raise OptionError(f"cache_dir= takes the path of a local folder, not {redact(str(folder))}")
        self._folder, self._cap, self._in_use = Path(folder).expanduser(), cap, in_use
        self._full = self._warned = False
        try:
            self._store(None, 0, b"")
        except OSError as error:
            if error.errno not in _MAY_PASS:
                raise OptionError(f"cannot use cache_dir={folder}: {error.strerror}") from error
            self._pause(error)

    def _start_afresh(self) -> None:
        self._writing = threading.Lock()
        self._paused_until = 0.0

    def get(self, checksum: int, offset: int = 0, size: int | None = None) -> bytes:
        """What the cache has there, unchecked."""
        try:
            with open(self._path(checksum), "rb", buffering=0) as file:
                return file.readall() if size is None else os.pread(file.fileno(), size, offset)
        except OSError:
            return b""

    def put(self, checksum: int, offset: int, data: bytes) -> None:
        with self._writing:
            if self._full or time.monotonic() < self._paused_until:
                return
            try:
                self._store(checksum, offset, data)
            except OSError as error:
                self._pause(error)

    def _pause(self, error: OSError) -> None:
        """A full disk costs the hits, not the run."""
        self._paused_until = time.monotonic() + PAUSE_S
        if not self._warned:
            self._warned = True
            _log.warning(
                "cannot write to cache_dir=%s: %s; what it lacks is downloaded each time", self._folder, error.strerror
            )

    @contextmanager
    def _locked(self) -> Generator[int]:
        """The wait has an end, since the holder may be a job that was suspended."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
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

    def _store(self, checksum: int | None, offset: int, data: bytes) -> None:
        with self._locked() as lock:
            needed = len(data) + 4 * _DISK_BLOCK if data else 0
            used = int.from_bytes(os.pread(lock, 8, 0))
            if checksum is None or used + needed > self._cap:
                used = self._make_room(needed)
                self._full = used + needed > self._cap
            # The count is raised first, so a kill can only leave it too high, which a recount mends.
            os.pwrite(lock, (used if self._full else used + needed).to_bytes(8), 0)
            if checksum is not None and not self._full:
                descriptor = os.open(self._path(checksum), os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    os.pwrite(descriptor, data, offset)
                finally:
                    os.close(descriptor)

    def _make_room(self, needed: int) -> int:
        """Count the bytes on disk, and evict other datasets' files, oldest first."""
        entries = [entry for entry in os.scandir(self._folder) if re.fullmatch(r"[0-9a-f]{16}\.cache", entry.name)]
        entries.sort(key=lambda entry: (int(entry.name[:16], 16) in self._in_use, entry.stat().st_mtime))
        used = _DISK_BLOCK + sum(entry.stat().st_blocks * 512 for entry in entries)
        for entry in entries:
            ours = int(entry.name[:16], 16) in self._in_use
            if used + (0 if ours else needed) <= self._cap:  # ours go only when the cap was lowered
                break
            used -= entry.stat().st_blocks * 512
            os.unlink(entry.path)
        return used

    def _path(self, checksum: int) -> Path:
        return self._folder / f"{checksum:016x}.cache"


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
