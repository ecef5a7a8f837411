"""Some HTTP servers answer a request for a range with the whole file. Each is then downloaded once."""

import os
import tempfile
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable

MOST_FILES = 256  # the shards of two groups of an epoch's plan


class _Copy:
    """A file without a name, which goes when its last reader does."""

    def __init__(self, data: bytes) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        file.write(data)
        file.flush()
        self.descriptor = file.fileno()


class WholeFiles:
    def __init__(self) -> None:
        self._honours_ranges = False
        self._copies: OrderedDict[str, _Copy] = OrderedDict()
        self._downloading: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._few = threading.Semaphore(4)  # each holds a whole file in memory for a moment

    def read(self, path: str, offset: int, size: int, get: Callable[[], bytes]) -> bytes:
        if self._honours_ranges:
            return get()
        with self._downloading[path]:
            if (copy := self._copies.get(path)) is None and not self._honours_ranges:
                with self._few:
                    data = get()
                    if len(data) <= size:
                        self._honours_ranges = offset > 0 and len(data) == size
                        return data
                    copy = self._copies[path] = _Copy(data)
                while len(self._copies) > MOST_FILES:
                    self._copies.popitem(last=False)
        return get() if copy is None else os.pread(copy.descriptor, size, offset)

    def forget(self, path: str) -> None:
        self._copies.pop(path, None)
