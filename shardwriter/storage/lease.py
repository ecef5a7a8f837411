"""One writer at a time on a store without locks.

The holder rewrites a small file every few seconds. A newcomer that sees it change gives up. If it
stays the same, or its holder was a process on this machine that is gone, the newcomer takes over.
"""

import os
import socket
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from shardwriter.errors import NotFoundError, StorageError
from shardwriter.storage.store import LEASE, Store

BEAT_S = 3.0
STALE_S = 15.0


class Lease:
    def __init__(self, store: Store, put: Callable[[bytes, bool], bool]) -> None:
        """`put(content, only_if_absent)` writes the lease, and says whether it did."""
        self._store, self._put = store, put
        self._machine = b"%x" % zlib.crc32(socket.gethostname().encode())
        self._token = b"%b %d %b" % (self._machine, os.getpid(), os.urandom(8).hex().encode())
        self._ended = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="shardwriter-lease", daemon=True)

    def __enter__(self) -> None:
        if not self._put(self._token, True):
            seen, until = self._read(), time.monotonic() + STALE_S
            while seen and not self._holder_is_gone(seen) and time.monotonic() < until:
                time.sleep(BEAT_S / 6)
                if (now := self._read()) != seen and now:
                    raise self._taken()
                seen = now
            self._put(self._token, False)
            time.sleep(BEAT_S / 10)  # of two newcomers, the later write wins, and the other sees that
        self.check()
        self._beating.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._beating.join()
        with suppress(StorageError):
            self.check()
            self._store.delete(LEASE)

    def check(self) -> None:
        if not self._read().startswith(self._token):
            raise self._taken()

    def _taken(self) -> StorageError:
        return StorageError(f"another build is writing to {self._store}; wait for it to end")

    def _read(self) -> bytes:
        try:
            return self._store.read(LEASE)
        except NotFoundError:
            return b""

    def _holder_is_gone(self, content: bytes) -> bool:
        machine, process, *_ = [*content.split(), b"", b""]
        try:
            if machine == self._machine:
                os.kill(int(process), 0)
        except (OSError, ValueError) as error:
            return isinstance(error, ProcessLookupError)
        return False

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_S):
            with suppress(StorageError):  # the build's next write finds out for itself
                self.check()
                self._put(b"%b %d" % (self._token, time.monotonic_ns()), False)
