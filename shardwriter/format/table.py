"""The shard table: all that the epoch plan needs, in a form that stays small at a billion samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwriter.format.checksum import read_checked
from shardwriter.format.manifest import Manifest
from shardwriter.format.packing import pack, unpack
from shardwriter.storage import Store

ANY_SIZE = (0, 0)  # the one bucket of a dataset whose images keep sizes of their own


class ShardEntry(NamedTuple):
    name: str
    size: int
    checksum: int
    index_checksum: int
    counts: Sequence[Sequence[int]]  # (width, height, samples), in the order of the shard's rows


def count_sizes(rows: np.ndarray, bucketed: bool) -> list[tuple[int, int, int]]:
    sizes = Counter(zip(rows["width"].tolist(), rows["height"].tolist()))
    return (
        [(*size, count) for size, count in sizes.items()] if bucketed or len(sizes) == 1 else [(*ANY_SIZE, len(rows))]
    )


@dataclass(frozen=True)
class Table:
    shards: np.ndarray  # name, size, checksum, index_checksum
    buckets: np.ndarray  # (width, height), ascending; a shard's rows are grouped in this order
    counts: np.ndarray  # shards × buckets
    empty_caption: Mapping[str, np.ndarray]  # each text field's value for a dropped caption

    @classmethod
    def of(cls, entries: Sequence[ShardEntry], bucketed: bool, empty_caption: Mapping[str, np.ndarray]) -> "Table":
        sizes = sorted({(width, height) for entry in entries for width, height, _ in entry.counts})
        if ANY_SIZE in sizes or (not bucketed and len(sizes) > 1):
            sizes = [ANY_SIZE]
        columns = {size: column for column, size in enumerate(sizes)}
        counts = np.zeros((len(entries), len(sizes)), "<u4")
        for row, entry in enumerate(entries):
            for width, height, count in entry.counts:
                counts[row, columns.get((width, height), 0)] += count
        name_type = f"S{max(len(entry.name.encode()) for entry in entries)}"
        shards = np.array(
            [(entry.name.encode(), *entry[1:4]) for entry in entries],
            [("name", name_type), ("size", "<i8"), ("checksum", "<u8"), ("index_checksum", "<u8")],
        )
        return cls(shards, np.array(sizes, "<i4"), counts, empty_caption)

    def to_bytes(self) -> bytes:
        return pack(vars(self))

    @classmethod
    def read(cls, store: Store, manifest: Manifest) -> "Table":
        name = manifest.table
        expected = int(manifest.files[name], 16)
        return cls(**unpack(read_checked(lambda: store.read(name), expected, store.describe(name))))

    def name(self, shard: int) -> str:
        return str(self.shards["name"][shard].decode())

    def index_checksum(self, shard: int) -> int:
        return int(self.shards["index_checksum"][shard])
