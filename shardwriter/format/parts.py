"""Writes and reads parts. A part holds one column's rows for one shard, in the order of that shard's index.

A part of arrays is a tar with the shard's keys, and has an ordinary `Index` beside it. Its name follows from what it is
made from, so a command that was killed finds its finished parts again. A part of values is a Parquet file, and is named
in the same way if an encoder made it, or else by its content. Neither has the usual suffix, because other tools would
take such a file for one of the shards.

A row may record the checksum of its *input*, which is the image or the captions that it was made from. The row is stale
if the sample's input now has another.
"""

import json
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from shardwriter.errors import NotFoundError, StorageError
from shardwriter.format import tar
from shardwriter.format.checksum import RunningChecksum, checksum, fingerprint, read_checked, sealed, unsealed
from shardwriter.format.columns import COLUMNS_FOLDER, Column, Part
from shardwriter.format.index import Index, member_columns, row_type
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import Facts
from shardwriter.storage import Store

INPUT = "input"  # in the rows of a part's index
_PARQUET_INPUT = "checksum of the input"  # No field is likely to have this name.


def part_index_name(name: str) -> str:
    return name + ".index"


def files_of_part(part: Part) -> list[str]:
    return [part.name, part_index_name(part.name)] if part.index_checksum else [part.name]


def part_name(column: Column, shard_index_checksum: int, inputs: Sequence[int]) -> str:
    """`inputs` has the checksum of each row's input, or 0 for a row that the part leaves out."""
    inputs_checksum = checksum(np.array(inputs, "<u8").tobytes())
    made_from = [column.name, column.fields, column.made_from, shard_index_checksum, inputs_checksum]
    return f"{COLUMNS_FOLDER}{fingerprint(made_from)}.{column.kind}"


def find_arrays_part(store: Store, name: str) -> Part | None:
    """The part of this name, if it was finished. Its index is written last, and vouches for itself and for the tar."""
    try:
        data = store.read(part_index_name(name))
    except NotFoundError:
        return None
    content = unsealed(data)
    if content is None:
        return None
    stored = unpack(content)
    file = store.stat(name)
    if file is None or file.size != stored["size"]:
        return None
    return Part(name, stored["size"], stored["checksum"], checksum(data))


def find_part(store: Store, name: str) -> Part | None:
    """Like `find_arrays_part`, for an encoder's part of either kind. One of values is a single file, and so whole."""
    if name.endswith(".arrays"):
        return find_arrays_part(store, name)
    try:
        data = store.read(name)
    except NotFoundError:
        return None
    return Part(name, len(data), checksum(data), index_checksum=0)


def read_part_index(store: Store, part: Part) -> Index:
    name = part_index_name(part.name)
    return part_index_from_bytes(
        part, read_checked(lambda: store.read(name), part.index_checksum, store.describe(name))
    )


def part_index_from_bytes(part: Part, data: bytes) -> Index:
    """From the bytes of its file, which the caller has checked."""
    content = unsealed(data)
    assert content
    return Index.from_bytes(part.name, content)


class ArraysPartWriter:
    """Takes a shard's samples in any order, and stores them in the shard's. A sample that is not added is absent."""

    def __init__(self, store: Store, name: str, shard_index: Index, members: Sequence[str]) -> None:
        self._store = store
        self._name = name
        self._members = list(members)
        self._file: IO[bytes] | None = None
        self._checksum = RunningChecksum()
        self._size = 0
        self._spans: dict[int, tuple[int, int]] = {}  # by position: where a sample starts in the file, and its size

        ordinary = row_type(members, shard_index.rows.dtype["key"].itemsize, metadata=())
        self._rows = np.zeros(len(shard_index.rows), [*ordinary.descr, (INPUT, "<u8")])
        for name in ("key", *Facts._fields):
            self._rows[name] = shard_index.rows[name]
        for member in members:
            self._rows[member_columns(member).checksum] = checksum(b"")

    def add(self, position: int, members: Mapping[str, bytes], input_checksum: int) -> None:
        row = self._rows[position]
        row[INPUT] = input_checksum
        start = self._size
        for member in self._members:
            data = members[member]
            names = member_columns(member)
            row[names.offset] = self._size + tar.BLOCK
            row[names.size] = len(data)
            row[names.checksum] = checksum(data)
            self._write(tar.header(_name_in_tar(row["key"], member), len(data)) + data + tar.padding(len(data)))
        self._spans[position] = start, self._size - start

    def commit(self) -> Part:
        if list(self._spans) != sorted(self._spans):
            self._reorder()
        self._write(tar.END)
        assert self._file
        # A tar of this name is what a killed run left before it wrote the index, so it may be replaced.
        self._store.publish(self._file, self._name)
        tar_checksum = self._checksum.intdigest()
        data = sealed(
            pack({"members": self._members, "rows": self._rows, "size": self._size, "checksum": tar_checksum})
        )
        self._store.write(part_index_name(self._name), data)
        return Part(self._name, self._size, tar_checksum, checksum(data))

    def close(self) -> None:
        if self._file:
            self._store.discard(self._file)

    def _write(self, data: bytes) -> None:
        self._file = self._file or self._store.stage(self._name)
        self._checksum.update(data)
        self._size += len(data)
        try:
            self._file.write(data)
        except OSError as error:
            raise self._failed(error) from error

    def _failed(self, error: OSError) -> StorageError:
        return StorageError(f"cannot write {self._store.describe(self._name)}: {error.strerror}")

    def _reorder(self) -> None:
        """A loader reads neighbouring rows in one request, so they must be neighbours in the tar."""
        unordered = self._file
        assert unordered
        self._file, self._size = None, 0
        self._checksum.reset()
        try:
            for position, (start, size) in sorted(self._spans.items()):
                for member in self._members:
                    self._rows[position][member_columns(member).offset] += self._size - start
                unordered.seek(start)
                self._write(unordered.read(size))
        except OSError as error:
            raise self._failed(error) from error
        finally:
            self._store.discard(unordered)


def _name_in_tar(key: bytes, member: str) -> str:
    """Other people's keys may be longer than a tar header allows. We read by the index, so a checksum can stand in."""
    name = f"{key.decode()}.{member}"
    return name if len(name.encode()) <= tar.MAX_NAME_BYTES else f"{checksum(key):016x}.{member}"


class ValuesPart(NamedTuple):
    values: dict[str, list[Any]]  # by field, with None for a row that is absent
    inputs: list[int] | None


def write_values_part(
    store: Store,
    column: Column,
    values: Mapping[str, Sequence[Any]],
    inputs: Sequence[int] | None = None,
    name: str | None = None,
) -> Part:
    """`values` has a list for each of the column's fields, with None for a row that is absent.

    An encoder's part gets a `name` from what it is made from, so that it can be found again without the encoder.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays = {}
    for field, stored_type in column.fields.items():
        cells = values[field]
        if stored_type == "json":
            cells = [None if value is None else json.dumps(value) for value in cells]
        arrays[field] = pa.array(cells, arrow_type(stored_type))
    if inputs is not None:
        arrays[_PARQUET_INPUT] = pa.array(inputs, pa.uint64())

    # A part may have as few as a hundred rows, and all that is optional in Parquet would then outweigh them.
    file = pa.BufferOutputStream()
    pq.write_table(
        pa.table(arrays), file, compression="zstd", use_dictionary=False, write_statistics=False, store_schema=False
    )
    data = file.getvalue().to_pybytes()
    part = Part(name or f"{COLUMNS_FOLDER}{checksum(data):016x}.values", len(data), checksum(data), index_checksum=0)
    store.write(part.name, data)
    return part


def read_values_part(store: Store, column: Column, part: Part) -> ValuesPart:
    data = read_checked(lambda: store.read(part.name), part.checksum, store.describe(part.name))
    return values_part_from_bytes(column, data)


def values_part_from_bytes(column: Column, data: bytes) -> ValuesPart:
    """From the bytes of its file, which the caller has checked."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Arrow's own threads would not survive the fork of a loader's worker.
    stored = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pydict()
    values = {field: stored[field] for field in column.fields}
    for field, stored_type in column.fields.items():
        if stored_type == "json":
            values[field] = [None if text is None else json.loads(text) for text in values[field]]
    return ValuesPart(values, stored.get(_PARQUET_INPUT))


def arrow_type(stored_type: str) -> Any:
    """How Parquet holds a type of `Column.fields`. JSON is held as its text."""
    import pyarrow as pa

    types = {"number": pa.float64(), "integer": pa.int64(), "boolean": pa.bool_(), "strings": pa.list_(pa.string())}
    return types.get(stored_type, pa.string())
