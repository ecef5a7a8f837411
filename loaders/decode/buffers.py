"""Large arrays whose memory is used again once the last tensor that views it is gone.

The C library hands anything this large back to the kernel, and faulting the pages in again costs as
much as filling them.
"""

import math
import weakref
from collections import deque

import numpy as np

LEAST_BYTES = 8 << 20
MOST_IDLE = 4


class Buffers:
    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=MOST_IDLE)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < LEAST_BYTES:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, so that every later view keeps this array alive and not just the memory.
        array: np.ndarray = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(array, self._idle.append, memory).atexit = False
        return array.reshape(shape)

    def clear(self) -> None:
        self._idle.clear()

    def _take(self, size: int) -> np.ndarray:
        """Buckets differ a little in area, so a new buffer has room to spare."""
        for _ in range(len(self._idle)):
            try:
                memory = self._idle.popleft()
            except IndexError:  # another thread was first
                break
            if size <= len(memory) <= 1.5 * size:
                return memory
            self._idle.append(memory)
        return np.empty(size + size // 4, np.uint8)
