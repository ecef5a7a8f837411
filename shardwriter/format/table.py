"""The shard table: each shard's name and checksums, and how many samples it has in each bucket.

That is all that planning an epoch needs, so a loader starts without reading any index. The table stays small at a
billion samples.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shardwriter.format.checksum import read_checked
from shardwriter.format.manifest import Manifest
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


def count_sizes(rows: np.ndarray, bucketed: bool) -> list[tuple[int, int, int]]:
    """The `counts` of a shard's entry, from the rows of its index."""
    sizes = Counter(zip(rows["width"].tolist(), rows["height"].tolist()))
    if bucketed or len(sizes) == 1:
        return [(width, height, samples) for (width, height), samples in sizes.items()]
    return [(*ANY_SIZE, len(rows))]


@dataclass(frozen=True)
class ShardTable:
    """The names of these attributes are those in the stored file."""

    shards: np.ndarray  # a row per shard, with its name, size, checksum and index_checksum
    buckets: np.ndarray  # (width, height), ascending; a shard's rows are grouped in this order
    counts: np.ndarray  # shards × buckets
    empty_caption: Mapping[str, np.ndarray]  # each text field's value for a dropped caption

    @classmethod
    def of(cls, entries: Sequence[ShardEntry], bucketed: bool, empty_caption: Mapping[str, np.ndarray]) -> Self:
        sizes = sorted({(width, height) for entry in entries for width, height, _ in entry.counts})
        any_size = ANY_SIZE in sizes or (not bucketed and len(sizes) > 1)
        buckets = [ANY_SIZE] if any_size else sizes
        column_of = {bucket: column for column, bucket in enumerate(buckets)}
        counts = np.zeros((len(entries), len(buckets)), "<u4")
        for row, entry in enumerate(entries):
            for width, height, samples in entry.counts:
                bucket = ANY_SIZE if any_size else (width, height)
                counts[row, column_of[bucket]] += samples

        name_bytes = max(len(entry.name.encode()) for entry in entries)
        shards = np.array(
            [(entry.name.encode(), entry.size, entry.checksum, entry.index_checksum) for entry in entries],
            [("name", f"S{name_bytes}"), ("size", "<i8"), ("checksum", "<u8"), ("index_checksum", "<u8")],
        )
        return cls(shards, np.array(buckets, "<i4"), counts, empty_caption)

    def to_bytes(self) -> bytes:
        return pack(vars(self))

    @classmethod
    def read(cls, store: Store, manifest: Manifest) -> Self:
        name = manifest.table
        expected = int(manifest.files[name], 16)
        data = read_checked(lambda: store.read(name), expected, store.describe(name))
        return cls(**unpack(data))

    def name(self, shard: int) -> str:
        return str(self.shards["name"][shard].decode())

    def checksum(self, shard: int) -> int:
        return int(self.shards["checksum"][shard])

    def index_checksum(self, shard: int) -> int:
        return int(self.shards["index_checksum"][shard])
