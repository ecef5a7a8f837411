"""A disk cache of remote bytes with a size cap, shared by every process that names its folder.

A shard's cache file is named by the shard's checksum. It is sparse, with each downloaded range at
its own offset. Whatever is read back is checked against the index, so a hole, a torn write and a
damaged byte are all simply misses, and reading needs no lock.
"""

import fcntl
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shardwriter.errors import OptionError

_DISK_BLOCK = 4096
_LOCK = "shardwriter-cache.lock"  # it also holds the count of bytes in use


class Cache:
    def __init__(self, folder: str | os.PathLike[str], cap: int, in_use: Collection[int]) -> None:
        """Files whose checksums are `in_use` are never evicted. An epoch reads each byte once, so
        swapping some of them for others would only lose the hits."""
        self._folder, self._cap, self._in_use = Path(folder).expanduser(), cap, in_use
        self._full = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _LOCK).touch()
        except OSError as error:
            raise OptionError(f"cannot use cache_dir={folder}: {error.strerror}") from error
        self._store(None, 0, b"")

    def get(self, checksum: int, offset: int = 0, size: int | None = None) -> bytes:
        """What the cache has there, unchecked."""
        try:
            with open(self._path(checksum), "rb", buffering=0) as file:
                return file.readall() if size is None else os.pread(file.fileno(), size, offset)
        except OSError:
            return b""

    def put(self, checksum: int, offset: int, data: bytes) -> None:
        if not self._full:
            with suppress(OSError):  # a full disk costs the hit, not the run
                self._store(checksum, offset, data)

    def _store(self, checksum: int | None, offset: int, data: bytes) -> None:
        with open(self._folder / _LOCK, "r+b", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            needed = len(data) + 4 * _DISK_BLOCK if data else 0
            used = int.from_bytes(lock.read(8))
            if checksum is None or used + needed > self._cap:
                used = self._make_room(needed)
                self._full = used + needed > self._cap
            # The count is raised first, so a kill can only leave it too high, which a recount mends.
            os.pwrite(lock.fileno(), (used + needed * (not self._full)).to_bytes(8), 0)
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
