"""The shard table: each shard's name and checksums, and how many samples it has in each bucket.

That is all that planning an epoch needs, so a loader starts without reading any index. The table stays small at a
billion samples.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from shardwriter.format.checksum import read_checked
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import index_name
from shardwriter.format.packing import pack, unpack
from shardwriter.storage import Store

ANY_SIZE = (0, 0)  # the one bucket of a dataset whose images keep sizes of their own


class ShardEntry(NamedTuple):
    """What the table needs to know of one shard."""

    name: str
    size: int
    checksum: int
    index_checksum: int
    counts: Sequence[Sequence[int]]  # (width, height, samples), in the order of the shard's rows
    index_file: str = ""  # the name of its index, if that is not the usual one

    @property
    def index_name(self) -> str:
        return self.index_file or index_name(self.name)

    @property
    def samples(self) -> int:
        return sum(samples for *_, samples in self.counts)


def count_sizes(rows: np.ndarray, bucketed: bool) -> list[tuple[int, int, int]]:
    """The `counts` of a shard's entry, from the rows of its index."""
    sizes = Counter(zip(rows["width"].tolist(), rows["height"].tolist()))
    if bucketed or len(sizes) == 1:
        return [(width, height, samples) for (width, height), samples in sizes.items()]
    return [(*ANY_SIZE, len(rows))]


@dataclass(frozen=True)
class ShardTable:
    """The names of these attributes are those in the stored file."""

    shards: np.ndarray  # a row per shard, with its name, size, checksum, index_checksum and perhaps index_file
    buckets: np.ndarray  # (width, height), ascending; a shard's rows are grouped in this order
    counts: np.ndarray  # shards × buckets
    empty_caption: Mapping[str, np.ndarray]  # each text field's value for a dropped caption

    @classmethod
    def of(
        cls,
        entries: Sequence[ShardEntry],
        bucketed: bool,
        empty_caption: Mapping[str, np.ndarray],
        after: "ShardTable | None" = None,
    ) -> Self:
        """With `after`, the shards of that table come first. That is far quicker than making entries of them."""
        earlier_sizes = after.sizes() if after else []
        sizes = sorted({*earlier_sizes, *((width, height) for entry in entries for width, height, _ in entry.counts)})
        any_size = ANY_SIZE in sizes or (not bucketed and len(sizes) > 1)
        buckets = [ANY_SIZE] if any_size else sizes
        column_of = {size: 0 if any_size else column for column, size in enumerate(sizes)}

        first_row = len(after.shards) if after else 0
        counts = np.zeros((first_row + len(entries), len(buckets)), "<u4")
        for size, samples in zip(earlier_sizes, after.counts.T if after else ()):
            counts[:first_row, column_of[size]] += samples
        for row, entry in enumerate(entries, first_row):
            for width, height, samples in entry.counts:
                counts[row, column_of[width, height]] += samples

        rows = _shard_rows(entries)
        if after:
            rows = np.concatenate([after.shards, rows]) if entries else after.shards
        return cls(rows, np.array(buckets, "<i4"), counts, empty_caption)

    def only(self, shards: np.ndarray) -> Self:
        """These shards in this order, with the buckets that they use."""
        counts = self.counts[shards]
        is_used = counts.any(axis=0)
        counts = np.ascontiguousarray(counts[:, is_used])
        return replace(self, shards=self.shards[shards], buckets=self.buckets[is_used], counts=counts)

    def to_bytes(self) -> bytes:
        return pack(vars(self))

    @classmethod
    def read(cls, store: Store, manifest: Manifest) -> Self:
        name = manifest.table
        expected = int(manifest.files[name], 16)
        data = read_checked(lambda: store.read(name), expected, store.describe(name))
        return cls.from_bytes(data)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = unpack(data)
        return cls(stored["shards"], stored["buckets"], stored["counts"], stored["empty_caption"])

    def sizes(self) -> list[tuple[int, int]]:
        """The width and the height of each bucket."""
        return [(width, height) for width, height in self.buckets.tolist()]

    def shard_starts(self) -> np.ndarray:
        """The number of each shard's first sample, and then the number of samples."""
        return np.concatenate([[0], np.cumsum(self.counts.sum(axis=1, dtype=np.int64))])

    def entry(self, shard: int) -> ShardEntry:
        """For making another table that keeps this shard."""
        sizes = zip(self.buckets.tolist(), self.counts[shard].tolist())
        counts = [(width, height, samples) for (width, height), samples in sizes if samples]
        size = int(self.shards["size"][shard])
        checksums = self.checksum(shard), self.index_checksum(shard)
        return ShardEntry(self.name(shard), size, *checksums, counts, self._index_file(shard))

    def names(self) -> list[str]:
        return [name.decode() for name in self.shards["name"].tolist()]

    def index_name(self, shard: int) -> str:
        return self._index_file(shard) or index_name(self.name(shard))

    def _index_file(self, shard: int) -> str:
        has_column = "index_file" in (self.shards.dtype.names or ())
        return str(self.shards["index_file"][shard].decode()) if has_column else ""

    def name(self, shard: int) -> str:
        return str(self.shards["name"][shard].decode())

    def checksum(self, shard: int) -> int:
        return int(self.shards["checksum"][shard])

    def index_checksum(self, shard: int) -> int:
        return int(self.shards["index_checksum"][shard])


def _shard_rows(entries: Sequence[ShardEntry]) -> np.ndarray:
    columns = {
        "name": np.array([entry.name.encode() for entry in entries]),
        "size": np.array([entry.size for entry in entries], "<i8"),
        "checksum": np.array([entry.checksum for entry in entries], "<u8"),
        "index_checksum": np.array([entry.index_checksum for entry in entries], "<u8"),
    }
    if any(entry.index_file for entry in entries):
        columns["index_file"] = np.array([entry.index_file.encode() for entry in entries])
    rows = np.empty(len(entries), [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        rows[name] = column
    return rows
