"""Turns many small reads that lie close together into a few large requests."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

BLOCK_BYTES = 4 << 20
MOST_BLOCKS = 72  # a shard of the usual size, since one of many buckets is read in many places at once
SINGLE_READS = 4  # A block is downloaded only after so many reads within it, so that sparse reading stays cheap.
BLOCKS_AHEAD = 3
DENSE_READS = 16  # After so many in a row from blocks, the next shard is taken to be read the same way.


ReadRange = Callable[[int, int], bytes]


class Blocks:
    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Hashable, int], Future[bytes]] = OrderedDict()
        self._reads: Counter[tuple[Hashable, int]] = Counter()
        self._lock, self._in_a_row = threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, ()

    def read(self, file: Hashable, offset: int, size: int, read: ReadRange, read_block: ReadRange) -> bytes:
        first, start = divmod(offset, BLOCK_BYTES)
        if size < BLOCK_BYTES and (blocks := self._downloads(file, first, read_block)):
            data = blocks[0].result()[start : start + size]
            if start + size > BLOCK_BYTES and len(data) == BLOCK_BYTES - start:
                data += blocks[1].result()[: start + size - BLOCK_BYTES]
            if len(data) == size:
                return data
        return read(offset, size)

    def forget(self, file: Hashable) -> None:
        with self._lock:
            for place in [place for place in self._blocks if place[0] == file]:
                del self._blocks[place]

    def _downloads(self, file: Hashable, first: int, read_block: ReadRange) -> list[Future[bytes]]:
        """Of this block and the next few, once it is worth it."""
        with self._lock:
            if (file, first) not in self._blocks:
                if len(self._reads) > 64 * MOST_BLOCKS:
                    self._reads.clear()
                self._reads[file, first] += 1
                dense, self._in_a_row = self._in_a_row >= DENSE_READS, 0
                if self._reads[file, first] <= SINGLE_READS and not dense:
                    return []
                del self._reads[file, first]
            self._in_a_row += 1
            places = [(file, number) for number in range(first, first + 1 + BLOCKS_AHEAD)]
            for place in places:
                if place not in self._blocks:
                    self._blocks[place] = download = Future[bytes]()
                    threading.Thread(target=_download, args=(read_block, place[1], download), daemon=True).start()
                self._blocks.move_to_end(place)
            while len(self._blocks) > MOST_BLOCKS:
                self._blocks.popitem(last=False)
            return [self._blocks[place] for place in places]


def _download(read_block: ReadRange, number: int, download: Future[bytes]) -> None:
    data = b""
    with suppress(Exception):  # the small read meets the same fault next, and reports it
        data = read_block(number * BLOCK_BYTES, BLOCK_BYTES)
    download.set_result(data)
