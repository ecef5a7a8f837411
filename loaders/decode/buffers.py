"""Large arrays whose memory is used again once the last tensor that views it is gone.

The C library hands a large block back to the kernel as soon as it is freed, and faulting its pages in again costs as
much as filling them. So the loader keeps a few such blocks for the next batches.
"""

import math
import weakref
from collections import deque

import numpy as np

LEAST_BYTES = 8 << 20  # Smaller arrays are left to the C library, which reuses their memory by itself.
MOST_IDLE = 4
# Buckets differ a little in area. So a new block has room to spare, and a somewhat larger one serves too.
_SPARE_SHARE = 0.25
_LARGEST_FIT = 1.5


class Buffers:
    """A pool of idle blocks that any thread may take from. It needs no lock, because a deque's ends are atomic."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=MOST_IDLE)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker process starts with an empty pool."""
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
        """Like `np.empty`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < LEAST_BYTES:
            return np.empty(shape, dtype)
        block = self._take(size)
        # A numpy view refers to the array that owns the memory. Going through a memoryview hides that owner, so every
        # later view refers to `array`, and `array` dies only with the last of them.
        array: np.ndarray = np.frombuffer(block.data[:size], dtype)
        give_back = weakref.finalize(array, self._idle.append, block)
        give_back.atexit = False
        return array.reshape(shape)

    def clear(self) -> None:
        self._idle.clear()

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:  # Another thread took the last one.
                break
            if size <= len(block) <= _LARGEST_FIT * size:
                return block
            self._idle.append(block)
        return np.empty(size + int(_SPARE_SHARE * size), np.uint8)
