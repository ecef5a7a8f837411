"""Read-ahead for a reader that goes through remote files in many small reads, such as an export or a copy.

A file is seen as a row of blocks. The first few reads within a block go to the store one by one, so that sparse
reading stays cheap. Once more come, the block and the next few are downloaded in the background, and later reads are
served from memory. The blocks that were used longest ago make room for new ones.

This guesses what will be read. A reader that knows, as the loader does, uses `coalesce.py`.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress

BLOCK_BYTES = 4 << 20
MOST_BLOCKS = 72  # A shard of the usual size fits, since one with many buckets is read in many places at once.
SINGLE_READS = 4  # how many reads within a block go to the store before the block is downloaded
BLOCKS_AHEAD = 3
DENSE_READS = 16  # After so many reads in a row from blocks, the next block is downloaded at its first read.
_MOST_COUNTED_BLOCKS = 64 * MOST_BLOCKS

ReadRange = Callable[[int, int], bytes]
"""Takes an offset and a size."""

_BlockId = tuple[Hashable, int]  # a file, and the number of a block in it


class Blocks:
    """The blocks that are held or being downloaded. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._downloads: OrderedDict[_BlockId, Future[bytes]] = OrderedDict()  # the last used is last
        self._single_reads: Counter[_BlockId] = Counter()
        self._hits_in_a_row = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Blocks, ()  # Another process starts with no blocks.

    def read(self, file: Hashable, offset: int, size: int, read: ReadRange, read_block: ReadRange) -> bytes:
        """The bytes from a block if that is worth it, or else from `read`. `read_block` may be asked past the end."""
        if size < BLOCK_BYTES:
            number, start = divmod(offset, BLOCK_BYTES)
            downloads = self._read_ahead(file, number, read_block)
            if downloads:
                data = downloads[0].result()[start : start + size]
                reached_end_of_block = len(data) == BLOCK_BYTES - start
                if reached_end_of_block and len(data) < size:
                    data += downloads[1].result()[: size - len(data)]
                if len(data) == size:
                    return data
        return read(offset, size)

    def forget(self, file: Hashable) -> None:
        """Drops a file's blocks, which have turned out to be damaged."""
        with self._lock:
            for its_file, number in list(self._downloads):
                if its_file == file:
                    del self._downloads[file, number]

    def _read_ahead(self, file: Hashable, first: int, read_block: ReadRange) -> list[Future[bytes]]:
        """The downloads of this block and the next few, or none while a single read is cheaper."""
        with self._lock:
            if (file, first) not in self._downloads and not self._worth_downloading((file, first)):
                return []
            self._hits_in_a_row += 1
            numbers = range(first, first + 1 + BLOCKS_AHEAD)
            for number in numbers:
                if (file, number) not in self._downloads:
                    self._downloads[file, number] = _start_download(read_block, number)
                self._downloads.move_to_end((file, number))
            while len(self._downloads) > MOST_BLOCKS:
                self._downloads.popitem(last=False)
            return [self._downloads[file, number] for number in numbers]

    def _worth_downloading(self, block: _BlockId) -> bool:
        """Counts a read within a block that is not held."""
        if len(self._single_reads) > _MOST_COUNTED_BLOCKS:
            self._single_reads.clear()
        self._single_reads[block] += 1
        reading_densely = self._hits_in_a_row >= DENSE_READS
        self._hits_in_a_row = 0
        if self._single_reads[block] <= SINGLE_READS and not reading_densely:
            return False
        del self._single_reads[block]
        return True


def _start_download(read_block: ReadRange, number: int) -> Future[bytes]:
    download: Future[bytes] = Future()

    def run() -> None:
        data = b""
        with suppress(Exception):  # The single read that follows meets the same fault, and reports it.
            data = read_block(number * BLOCK_BYTES, BLOCK_BYTES)
        download.set_result(data)

    threading.Thread(target=run, daemon=True).start()
    return download
