"""A shard's index: a row per sample with its key, its facts, and where each member lies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shardwriter.format.checksum import checksum, read_checked
from shardwriter.format.names import index_name
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import Facts, Sample
from shardwriter.storage import Store

NEAR_BYTES = 16 << 10  # Members with no more than this between them are read in one go.


def member_columns(member: str) -> tuple[str, str, str]:
    return f"offset:{member}", f"size:{member}", f"checksum:{member}"


def row_type(members: Sequence[str], key_bytes: int, metadata: Iterable[str]) -> np.dtype:
    columns = [("key", f"S{key_bytes}")]
    columns += [(name, "<i8" if name == "label" else "<i4") for name in Facts._fields]
    columns += [(name, "<u8" if name.startswith("string:") else "<f8") for name in metadata]
    for member in members:
        columns += zip(member_columns(member), ("<i8", "<u4", "<u8"))
    return np.dtype(columns)


def read_member(store: Store, shard: str, key: str, member: str, offset: int, size: int, expected: int) -> bytes:
    what = f"{member} of sample {key} in {store.describe(shard)}"
    return read_checked(lambda: store.read_range(shard, offset, size), expected, what, lambda: store.forget(shard))


def read_index_bytes(store: Store, shard: str, expected: int) -> bytes:
    name = index_name(shard)
    return read_checked(lambda: store.read(name), expected, store.describe(name))


@dataclass(frozen=True)
class Index:
    shard: str
    members: Sequence[str]
    rows: np.ndarray

    def to_bytes(self) -> bytes:
        return pack({"members": self.members, "rows": self.rows})

    @classmethod
    def read(cls, store: Store, shard: str, expected: int) -> "Index":
        return cls.from_bytes(shard, read_index_bytes(store, shard, expected))

    @classmethod
    def from_bytes(cls, shard: str, data: bytes) -> "Index":
        stored = unpack(data)
        return cls(shard, stored["members"], stored["rows"])

    def only(self, position: int) -> "Index":
        return Index(self.shard, self.members, self.rows[position : position + 1].copy())

    def read_sample(self, store: Store, position: int, members: Sequence[str] | None = None) -> Sample:
        row = dict(zip(self.rows.dtype.names or (), self.rows[position].item()))
        key = row["key"].decode()
        spans = {
            one: [row[name] for name in member_columns(one)] for one in (self.members if members is None else members)
        }
        start = min((offset for offset, size, _ in spans.values() if size), default=0)
        length = max((offset + size - start for offset, size, _ in spans.values() if size), default=0)
        near = length - sum(size for _, size, _ in spans.values()) <= NEAR_BYTES
        together, data = store.read_range(self.shard, start, length) if near and length else b"", {}
        for member, (offset, size, expected) in spans.items():
            data[member] = together[offset - start : offset - start + size]
            if checksum(data[member]) != expected:
                data[member] = read_member(store, self.shard, key, member, offset, size, expected)
        columns = {name: value for name, value in row.items() if name.startswith(("number:", "string:"))}
        return Sample(key, Facts(*map(row.__getitem__, Facts._fields)), data, columns)
