"""Reads single rows of an index, once it has been read whole.

Only the whole file has a stored checksum. So the first read takes it all, and an `Outline` then notes a checksum for
every few rows. That is a hundredth of the index's size or less, and lets later reads take and check those rows alone.
"""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from shardwriter.errors import NotFoundError
from shardwriter.format.checksum import checksum
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.storage import Store

BLOCK_ROWS = 16  # that are read and checked together


class Outline(NamedTuple):
    """Where the rows of an index lie in its file, and the checksum of each block of them."""

    name: str
    checksum: int  # of the whole file
    row_type: np.dtype
    start: int
    stop: int
    block_checksums: np.ndarray

    @classmethod
    def of(cls, name: str, expected: int, data: bytes, rows: np.ndarray) -> Self:
        """`data` is the whole file, which has the checksum `expected`, and `rows` is what it holds."""
        start = data.index(rows[:BLOCK_ROWS].tobytes())
        block_bytes = BLOCK_ROWS * rows.itemsize
        view = memoryview(rows.view(np.uint8).data)
        checksums = [checksum(view[at : at + block_bytes]) for at in range(0, rows.nbytes, block_bytes)]
        return cls(name, expected, _shared(rows.dtype), start, start + rows.nbytes, np.array(checksums, np.uint64))

    def read_row(self, store: Store, row: int, disk_cache: DiskCache | None) -> bytes | None:
        """None if the file is damaged or gone. Reading it whole then tries again, and says what is wrong."""
        block, row_in_block = divmod(row, BLOCK_ROWS)
        row_bytes = self.row_type.itemsize
        offset = self.start + block * BLOCK_ROWS * row_bytes
        size = min(BLOCK_ROWS * row_bytes, self.stop - offset)
        expected = self.block_checksums.item(block)
        data = disk_cache.get(self.checksum, offset, size) if disk_cache and store.remote else b""
        if checksum(data) != expected:
            with suppress(NotFoundError):
                data = store.read_range(self.name, offset, size)
            if checksum(data) != expected:
                return None
        return data[row_in_block * row_bytes : (row_in_block + 1) * row_bytes]


@lru_cache(maxsize=256)
def _shared(row_type: np.dtype) -> np.dtype:
    """One object for all equal types, since each takes more memory than the rest of a small shard's outline."""
    return row_type
