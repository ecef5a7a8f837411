"""A shard's catalog: its keys, facts, sources, captions and metadata, stored one name after the other.

An index has a row for each sample, and the rest lies in small members all over the tar. A filter on `score` wants one
number of every sample instead, and the catalog gives it in two small reads.

The file is a directory and then a *block* for each name, the smallest first:

    the number of blocks | for each block, a hash of its name and its size | checksum | block | checksum | ...
    and last, a checksum of it all

A block is a series of runs in msgpack, each `[first row, number of rows, values]`. A run with one value repeats it, and
rows outside every run have None.

A catalog only repeats what the shard and its index hold, so nothing depends on it. Every checksum in it is seeded with
a *stamp* of the index that it was made for. If it is missing, damaged or made for another index, readers take the slow
way, and `shardwriter index` writes it again.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, Self

import msgpack
import numpy as np

from shardwriter.errors import AccessError, NotFoundError
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.format.described import Described
from shardwriter.format.index import Index
from shardwriter.format.sample import Facts, fact_column
from shardwriter.format.value_names import KEY_HASH, name_of
from shardwriter.storage import Store

# The block that lists the metadata keys. It is there only if each of them has its block, so that a key which has none
# is known to be missing from every sample.
METADATA_KEYS = "metadata"

_FIRST_READ_BYTES = 512  # This holds a usual directory, and the blocks of facts that are the same in every row.
_RUN_ROWS = 1024
_MOST_METADATA_KEYS = 256
_MOST_DESCRIBED_BYTES = 64 << 20  # Beyond this the largest blocks are left out, which bounds a writer's memory.
_COUNT = struct.Struct("<I")
_ENTRY = struct.Struct("<II")
_CHECKSUM_BYTES = 8


def stamp_of(index_checksum: int, reading: Mapping[str, Any] | None = None) -> int:
    """Other people's shards can have other captions under the same index, if their `reading` options differ."""
    return index_checksum ^ int(fingerprint(reading), 16) if reading else index_checksum


def described_blocks(samples: Iterable[Described]) -> dict[str, bytes]:
    """The blocks of what a shard's members say, from its samples in the order of the index."""
    blocks: dict[str, bytearray] = {"source": bytearray(), "captions": bytearray()}
    keys: dict[str, None] = {}
    left_out: set[str] = set()
    remaining, start = iter(samples), 0
    while run := list(islice(remaining, _RUN_ROWS)):
        sources, captions, metadata = zip(*run)
        keys_of_run = dict.fromkeys(chain.from_iterable(metadata))
        keys |= keys_of_run
        values: dict[str, Sequence[Any]] = {"source": sources, "captions": captions}
        for key in keys_of_run.keys() & islice(keys, _MOST_METADATA_KEYS):
            values[name_of(key)] = [some.get(key) for some in metadata]
        for name in values.keys() - left_out:
            try:
                blocks.setdefault(name, bytearray()).extend(_pack([start, len(run), values[name]]))
            except OverflowError:  # JSON's whole numbers have no limit, and msgpack's have 64 bits.
                left_out.add(name)
                del blocks[name]
        while sum(map(len, blocks.values())) > _MOST_DESCRIBED_BYTES:
            _, largest = max((len(block), name) for name, block in blocks.items())
            left_out.add(largest)
            del blocks[largest]
        start += len(run)

    finished = {name: bytes(block) for name, block in blocks.items()}
    if all(name_of(key) in blocks for key in keys):
        finished[METADATA_KEYS] = _pack(list(keys))
    return finished


def catalog_bytes(index: Index, stamp: int, described: Mapping[str, bytes]) -> bytes:
    """`described` is what `described_blocks` gave for the shard of this index."""
    count = len(index.rows)
    blocks = dict(described)
    blocks["key"] = _pack([0, count, index.keys()])
    blocks[KEY_HASH] = _pack([0, count, list(map(checksum, index.rows["key"].tolist()))])
    for name in (*Facts._fields, *map(fact_column, index.more_facts)):
        values = index.rows[name]
        is_constant = np.array_equal(values[1:], values[:-1])
        blocks[name] = _pack([0, count, (values[:1] if is_constant else values).tolist()])

    names = sorted(blocks, key=lambda name: (len(blocks[name]), name))
    stored = [_sealed(blocks[name], _seed(name, stamp)) for name in names]
    entries = [_ENTRY.pack(_name_hash(name), len(block)) for name, block in zip(names, stored)]
    directory = _sealed(b"".join([_COUNT.pack(len(names)), *entries]), stamp)
    return _sealed(b"".join([directory, *stored]), stamp)


def is_sound_catalog(data: bytes, stamp: int) -> bool:
    return _unsealed(data, stamp) is not None


class Catalog:
    """Reads single blocks of one catalog. Its methods give None for whatever it cannot vouch for."""

    def __init__(self, store: Store, name: str, stamp: int, head: bytes, places: Mapping[int, tuple[int, int]]) -> None:
        self._store = store
        self._name = name
        self._stamp = stamp
        self._head = head  # the start of the file, which has been read
        self._places = places  # each block's offset and size, by the hash of its name

    @classmethod
    def open(cls, store: Store, name: str, stamp: int, whole: bool = False) -> Self | None:
        """With `whole` it is read in one request, for a caller that wants most of it."""
        try:
            head = store.read(name) if whole else store.read_range(name, 0, _FIRST_READ_BYTES)
        except (NotFoundError, AccessError):  # A bucket that may not be listed refuses a name that is not there.
            return None
        count = int.from_bytes(head[: _COUNT.size], "little")
        directory_bytes = _COUNT.size + count * _ENTRY.size + _CHECKSUM_BYTES
        if count > 2 * _MOST_METADATA_KEYS:
            return None
        if len(head) == _FIRST_READ_BYTES < directory_bytes:
            head += store.read_range(name, len(head), directory_bytes - len(head))
        directory = _unsealed(head[:directory_bytes], stamp)
        if directory is None:
            return None
        hashes, sizes = zip(*_ENTRY.iter_unpack(directory[_COUNT.size :]))
        offsets = accumulate(sizes, initial=directory_bytes)
        return cls(store, name, stamp, head, dict(zip(hashes, zip(offsets, sizes))))

    def values(self, name: str, rows: int) -> list[Any] | None:
        """A value for each of the shard's `rows`."""
        values: list[Any] = [None] * rows
        if _name_hash(name) not in self._places:
            is_complete = _name_hash(METADATA_KEYS) in self._places
            return values if is_complete and name not in ("source", "captions") else None
        block = self._block(name)
        if block is None:
            return None
        runs = msgpack.Unpacker(unicode_errors="surrogatepass", max_buffer_size=len(block))
        runs.feed(block)
        for start, count, run in runs:
            values[start : start + count] = run * count if len(run) == 1 else run
        return values

    def metadata_keys(self) -> list[str] | None:
        block = self._block(METADATA_KEYS)
        return None if block is None else list(msgpack.unpackb(block, unicode_errors="surrogatepass"))

    def described_blocks(self) -> dict[str, bytes] | None:
        """For the catalog of another index of the same samples. None unless it is complete and sound."""
        keys = self.metadata_keys()
        if keys is None:
            return None
        names = ["source", "captions", METADATA_KEYS, *map(name_of, keys)]
        blocks = {name: block for name in names if (block := self._block(name)) is not None}
        return blocks if len(blocks) == len(names) else None

    def _block(self, name: str) -> bytes | None:
        if _name_hash(name) not in self._places:
            return None
        offset, size = self._places[_name_hash(name)]
        data = self._head[offset : offset + size]
        if len(data) < size:
            data += self._store.read_range(self._name, offset + len(data), size - len(data))
        return _unsealed(data, _seed(name, self._stamp))


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def _seed(name: str, stamp: int) -> int:
    return checksum(name.encode(errors="surrogatepass"), stamp)


def _name_hash(name: str) -> int:
    """Two names with one hash do no harm, since a block's checksum is seeded with its whole name."""
    return _seed(name, 0) & 0xFFFFFFFF


def _sealed(data: bytes, seed: int) -> bytes:
    return data + checksum(data, seed).to_bytes(_CHECKSUM_BYTES)


def _unsealed(data: bytes, seed: int) -> bytes | None:
    content = data[:-_CHECKSUM_BYTES]
    return content if checksum(content, seed).to_bytes(_CHECKSUM_BYTES) == data[-_CHECKSUM_BYTES:] else None
