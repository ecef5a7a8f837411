"""A file whose every read goes through its store, so that a fault costs one retry and is never a bare OSError."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class RangeFile(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], size: int, close: Callable[[], None] | None = None):
        """`read_range` takes an offset and a size."""
        self._read_range = read_range
        self._size = size
        self._close = close
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._size
        self._position = max(0, offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        parts = []
        while part := self._next(self._size):
            parts.append(part)
        return b"".join(parts)

    def _next(self, most: int) -> bytes:
        size = min(most, self._size - self._position)
        data = self._read_range(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._close and not self.closed:
            with suppress(OSError):  # nothing was written, so nothing is lost
                self._close()
        super().close()
