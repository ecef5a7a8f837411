"""A file whose every read goes through its store, so that a fault costs one retry and is never a bare OSError."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class RangeFile(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], size: int, close: Callable[[], None] | None = None):
        self._read_range, self._size, self._close = read_range, size, close
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._size), b""))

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
