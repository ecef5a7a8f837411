"""Turns many small reads that lie close together into a few large requests."""

import threading
from collections import Counter, OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from typing import Any

from shardwriter.storage.store import Store

BLOCK_BYTES = 4 << 20
MOST_BLOCKS = 72  # a shard of the usual size, since one of many buckets is read in many places at once
SINGLE_READS = 4  # A block is downloaded only after so many reads within it, so that sparse reading stays cheap.
BLOCKS_AHEAD = 3
DENSE_READS = 16  # After so many in a row from blocks, the next shard is taken to be read the same way.


class Blocks:
    def __init__(self, store: Store) -> None:
        self.store, self._stat = store, lru_cache(MOST_BLOCKS)(store.stat)
        self._blocks: OrderedDict[tuple[str, int], Future[bytes]] = OrderedDict()
        self._reads: Counter[tuple[str, int]] = Counter()
        self._lock, self._in_a_row = threading.Lock(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self.store,)

    def read(self, name: str, offset: int, size: int) -> bytes:
        first, start = divmod(offset, BLOCK_BYTES)
        if size < BLOCK_BYTES and (blocks := self._downloads(name, first)):
            data = blocks[0].result()[start : start + size]
            if start + size > BLOCK_BYTES:
                data += blocks[1].result()[: start + size - BLOCK_BYTES]
            if len(data) == size:
                return data
        return self.store.read_range(name, offset, size)

    def forget(self, name: str) -> None:
        self.store.forget(name)
        with self._lock:
            for place in [place for place in self._blocks if place[0] == name]:
                del self._blocks[place]

    def _downloads(self, name: str, first: int) -> list[Future[bytes]]:
        """Of this block and the next few, once it is worth it."""
        with self._lock:
            if (name, first) not in self._blocks:
                if len(self._reads) > 64 * MOST_BLOCKS:
                    self._reads.clear()
                self._reads[name, first] += 1
                dense, self._in_a_row = self._in_a_row >= DENSE_READS, 0
                if self._reads[name, first] <= SINGLE_READS and not dense:
                    return []
                del self._reads[name, first]
            self._in_a_row += 1
            places = [(name, number) for number in range(first, first + 1 + BLOCKS_AHEAD)]
            for place in places:
                if place not in self._blocks:
                    self._blocks[place] = download = Future[bytes]()
                    threading.Thread(target=self._download, args=(*place, download), daemon=True).start()
                self._blocks.move_to_end(place)
            while len(self._blocks) > MOST_BLOCKS:
                self._blocks.popitem(last=False)
            return [self._blocks[place] for place in places]

    def _download(self, name: str, number: int, download: Future[bytes]) -> None:
        data, start = b"", number * BLOCK_BYTES
        with suppress(Exception):  # the small read meets the same fault next, and reports it
            if file := self._stat(name):
                data = self.store.read_range(name, start, max(0, min(BLOCK_BYTES, file.size - start)))
        download.set_result(data)
