"""A shard's index: a row per sample with its key, its facts, and where each of its members lies in the tar.

The rows are one structured numpy array. Besides the key and the facts, it has a column for each metadata key that a
filter can test, and three for each member: its offset, its size and its checksum. A member that a sample lacks has
the size 0.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import call
from typing import NamedTuple, Self

import numpy as np

from shardwriter.format.checksum import checksum, read_checked
from shardwriter.format.names import index_name
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import FACT, Facts, Sample, fact_column
from shardwriter.storage import Store
from shardwriter.storage.coalesce import Cover, coalesce

MOST_GAP_BYTES = 16 << 10  # A sample's members are read in one go if no more than this lies between them in all.
_REMOTE_GAP_BYTES = 128 << 10  # Reading through this much of a remote file costs about as much as one more request.


class MemberColumns(NamedTuple):
    """The names of the columns that describe one member."""

    offset: str
    size: str
    checksum: str


@lru_cache(maxsize=1024)
def member_columns(member: str) -> MemberColumns:
    return MemberColumns(f"offset:{member}", f"size:{member}", f"checksum:{member}")


def row_type(
    members: Sequence[str], key_bytes: int, metadata: Iterable[str], more_facts: Iterable[str] = ()
) -> np.dtype:
    """The type of an index's rows. `metadata` names columns, of which a "string:" one holds hashes of texts."""
    columns = [("key", f"S{key_bytes}")]
    columns += [(name, "<i8" if name == "label" else "<i4") for name in Facts._fields]
    columns += [(name, "<u8" if name.startswith("string:") else "<f8") for name in metadata]
    columns += [(fact_column(name), "<i4") for name in more_facts]
    for member in members:
        names = member_columns(member)
        columns += [(names.offset, "<i8"), (names.size, "<u4"), (names.checksum, "<u8")]
    return np.dtype(columns)


def read_member(store: Store, shard: str, key: str, member: str, offset: int, size: int, expected: int) -> bytes:
    """One member's bytes, or a DamagedError that names it if they never have the checksum `expected`."""
    what = f"{member} of sample {key} in {store.describe(shard)}"
    return read_checked(lambda: store.read_range(shard, offset, size), expected, what, lambda: store.forget(shard))


def read_index_bytes(store: Store, name: str, expected: int) -> bytes:
    """The index file of this name, which must have the checksum `expected`."""
    return read_checked(lambda: store.read(name), expected, store.describe(name))


@dataclass(frozen=True)
class Index:
    shard: str  # the tar's name
    members: Sequence[str]
    rows: np.ndarray

    def to_bytes(self) -> bytes:
        return pack({"members": self.members, "rows": self.rows})

    @classmethod
    def from_bytes(cls, shard: str, data: bytes) -> Self:
        stored = unpack(data)
        return cls(shard, stored["members"], stored["rows"])

    @classmethod
    def read(cls, store: Store, shard: str, expected: int) -> Self:
        return cls.from_bytes(shard, read_index_bytes(store, index_name(shard), expected))

    @property
    def more_facts(self) -> list[str]:
        """The names of the samples' `more_facts`."""
        return [name.removeprefix(FACT) for name in self.rows.dtype.names or () if name.startswith(FACT)]

    def keys(self) -> list[str]:
        return [key.decode() for key in self.rows["key"].tolist()]

    def offsets(self, member: str) -> np.ndarray:
        return self.rows[member_columns(member).offset]

    def sizes(self, member: str) -> np.ndarray:
        return self.rows[member_columns(member).size]

    def checksums(self, member: str) -> np.ndarray:
        return self.rows[member_columns(member).checksum]

    def only(self, position: int) -> "Index":
        """An index of one row, which is cheap to keep or to send to another process."""
        return Index(self.shard, self.members, self.rows[position : position + 1].copy())

    def read_members(self, store: Store, member: str) -> list[bytes]:
        """This member of every sample, checked. It is empty for a sample that lacks it."""
        contents = [b""] * len(self.rows)
        positions = np.flatnonzero(self.sizes(member)).tolist() if member in self.members else []
        reads = self.reads_of(store, member, positions)
        for found in store.map_requests(call, reads):
            for position, data in found.items():
                contents[position] = data
        return contents

    def reads_of(self, store: Store, member: str, positions: list[int]) -> list[Callable[[], dict[int, bytes]]]:
        """The few large reads that give this member of these samples, which all have it, checked and by position."""
        if not positions:
            return []
        offsets, sizes = self.offsets(member)[positions], self.sizes(member)[positions]
        widest_gap = _REMOTE_GAP_BYTES if store.remote else MOST_GAP_BYTES
        ranges = coalesce(np.zeros(len(positions), int), offsets, sizes, widest_gap, most_waste=np.inf)
        positions_in: list[list[int]] = [[] for _ in ranges.offsets]
        for position, number in zip(positions, ranges.of_part.tolist()):
            positions_in[number].append(position)
        places = self.rows[list(member_columns(member))]

        def read_range(number: int) -> dict[int, bytes]:
            start, held = int(ranges.offsets[number]), positions_in[number]
            together = store.read_range(self.shard, start, int(ranges.sizes[number]))
            contents = {}
            for position, (offset, size, expected) in zip(held, places[held].tolist()):
                data = together[offset - start : offset - start + size]
                if checksum(data) != expected:
                    key = self.rows["key"][position].decode()
                    data = read_member(store, self.shard, key, member, offset, size, expected)
                contents[position] = data
            return contents

        return [partial(read_range, number) for number in range(len(positions_in))]

    def read_sample(self, store: Store, position: int, members: Sequence[str] | None = None) -> Sample:
        """The sample in this row, with these members or all. Their bytes are checked."""
        if members is None:
            members = self.members
        row = dict(zip(self.rows.dtype.names or (), self.rows[position].item()))
        key = row["key"].decode()
        columns = [member_columns(member) for member in members]

        cover = Cover.of([(row[names.offset], row[names.size]) for names in columns])
        together = b""
        if cover.size and cover.gap_bytes <= MOST_GAP_BYTES:
            together = store.read_range(self.shard, cover.offset, cover.size)

        contents = {}
        for member, names, data in zip(members, columns, cover.split(together)):
            expected = row[names.checksum]
            if checksum(data) != expected:  # It is damaged, or lies too far from the others to have been read.
                data = read_member(store, self.shard, key, member, row[names.offset], row[names.size], expected)
            contents[member] = data
        metadata = {name: value for name, value in row.items() if name.startswith(("number:", "string:"))}
        more_facts = {name: row[fact_column(name)] for name in self.more_facts}
        return Sample(key, Facts(*[row[name] for name in Facts._fields]), contents, metadata, more_facts)
