"""An LMDB whose values are encoded images, such as LSUN."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwriter.errors import BuildError, OptionError, import_extra
from shardwriter.format.names import is_sample_number
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds import FileKind, archive_stem
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.storage import File, Store

_MAGIC, _MAGIC_OFFSET = b"\xde\xc0\xef\xbe", 16

# LMDB lets a process open a database only once. This holds each open one and its file's stamp, by path.
_open_databases: dict[str, tuple[str, Any]] = {}
_opening = threading.Lock()


class LmdbSource(Source):
    kind = "LMDB"
    may_bring_keys = False

    def __init__(self, name: str, store: Store, file: File) -> None:
        super().__init__(name)
        if store.remote:
            raise OptionError(f"{store} is an LMDB, which can only be read from a local path: copy it here first")
        self._path = f"{store.root}/{file.name}"
        self._file = file

    def also_reads(self, path: str) -> bool:
        return path.endswith("lock.mdb")

    def records(self) -> Sequence[Record]:
        stamp = self._file.stamp
        database = _database(self._path, stamp)
        count = database.stat()["entries"]
        # LSUN has millions of keys, so they lie end to end in one buffer.
        keys, offsets = bytearray(), np.zeros(count + 1, np.int64)
        with database.begin() as transaction:
            for at, key in enumerate(transaction.cursor().iternext(values=False)):
                keys += key
                offsets[at + 1] = len(keys)
        mean_size = self._file.size // len(offsets)

        def record(at: int) -> Record:
            key = bytes(keys[offsets[at] : offsets[at + 1]])
            path, load = _path_of(key), partial(_load, self._path, stamp, key)
            return Record(path, stamp, load, mean_size, is_position=is_sample_number(path))

        return LazyRecords(count, record)


def _path_of(key: bytes) -> str:
    if key.isascii() and key.decode().isprintable():
        return key.decode()
    return "0x" + key.hex()


def _database(path: str, stamp: str) -> Any:
    with _opening:
        if path in _open_databases:
            opened_stamp, database = _open_databases[path]
            if opened_stamp == stamp:
                return database
            del _open_databases[path]
            database.close()
        lmdb = import_extra("lmdb", "lmdb", "an LMDB")
        try:
            database = lmdb.open(path, subdir=False, readonly=True, lock=False)
        except lmdb.Error as error:
            raise BuildError(f"cannot open the LMDB: {error}") from error
        _open_databases[path] = stamp, database
        return database


def _load(path: str, stamp: str, key: bytes) -> Content:
    with _database(path, stamp).begin() as transaction:
        return Content(transaction.get(key))


def _open(store: Store, files: Sequence[File], options: SourceOptions) -> Source:
    # A database is usually a folder with a data.mdb, and then goes by the folder's name.
    stem = archive_stem(files[0].name)
    name = store.name if stem == "data" else stem.removesuffix("/data")
    return LmdbSource(name, store, files[0])


KIND = FileKind(
    name="lmdb",
    title="LMDB",
    has_name=lambda path: path.endswith("data.mdb"),
    has_head=lambda head: head.startswith(_MAGIC, _MAGIC_OFFSET),
    open=_open,
    one_file_per_source=True,
)
