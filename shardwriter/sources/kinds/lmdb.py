"""An LMDB whose values are encoded images, such as LSUN."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwriter.errors import BuildError, OptionError, import_extra
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.storage import File, Store

MAGIC = b"\xde\xc0\xef\xbe"  # at byte 16

# A process may have a database open only once.
_open: dict[str, tuple[str, Any]] = {}
_opening = threading.Lock()


class LmdbSource(Source):
    kind = "LMDB"

    def __init__(self, name: str, store: Store, file: File) -> None:
        super().__init__(name)
        if store.remote:
            raise OptionError(f"{store} is an LMDB, which can only be read from a local path: copy it here first")
        self._path, self._file = f"{store.root}/{file.name}", file

    def records(self) -> Sequence[Record]:
        database = _database(self._path, self._file.stamp)
        joined, ends = bytearray(), np.zeros(database.stat()["entries"] + 1, np.int64)
        with database.begin() as reading:
            for at, key in enumerate(reading.cursor().iternext(values=False), 1):
                joined += key
                ends[at] = len(joined)

        def record(at: int) -> Record:
            key = bytes(joined[ends[at] : ends[at + 1]])
            path = key.decode() if key.isascii() and key.decode().isprintable() else "0x" + key.hex()
            return Record(
                path, self._file.stamp, partial(_load, self._path, self._file.stamp, key), self._file.size // len(ends)
            )

        return LazyRecords(len(ends) - 1, record)


def _database(path: str, stamp: str) -> Any:
    with _opening:
        if path in _open and _open[path][0] != stamp:
            _open.pop(path)[1].close()
        if path not in _open:
            lmdb = import_extra("lmdb", "lmdb", "an LMDB")
            try:
                _open[path] = stamp, lmdb.open(path, subdir=False, readonly=True, lock=False)
            except lmdb.Error as error:
                raise BuildError(f"cannot open the LMDB: {error}") from error
        return _open[path][1]


def _load(path: str, stamp: str, key: bytes) -> Content:
    with _database(path, stamp).begin() as reading:
        return Content(reading.get(key))
