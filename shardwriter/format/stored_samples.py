"""Whole samples of any dataset, for the commands that look at them one by one.

A `StoredSample` answers in the same way whether we built the dataset or only indexed it, and whether a field
lies in its shard or in a column.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardwriter.format.array_storage import from_bfloat16_bits
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.described import Described, describe, with_added
from shardwriter.format.fields import Kind, array_member, stored_fields
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed
from shardwriter.format.index import Index
from shardwriter.format.npy import from_npy
from shardwriter.format.references import REFERENCES_MEMBER, unpack_files
from shardwriter.format.resolutions import repeated, resolutions_in, sample_at
from shardwriter.format.sample import IMAGE_MEMBERS, Facts, Sample, caption_count
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store


@dataclass(frozen=True)
class StoredShard:
    """A shard's index, with all that the columns lay over its rows."""

    index: Index
    part_indexes: Mapping[str, Index]  # by member
    added_values: Mapping[str, list[Any]]  # by field

    @classmethod
    def read(cls, dataset: StoredDataset, shard: int, index: Index | None = None) -> "StoredShard":
        return cls(
            index or dataset.index(shard),
            dataset.part_indexes(shard, dataset.added_members),
            dataset.added_values(shard, dataset.added_fields),
        )

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys([*self.index.members, *self.part_indexes]))

    def caption_counts(self) -> np.ndarray:
        counts = self.index.rows["caption_count"].copy()
        for position, captions in enumerate(self.added_values.get(CAPTIONS, ())):
            if captions is not None:
                counts[position] = caption_count(captions)
        return counts

    def sizes(self, member: str) -> np.ndarray:
        """Of each sample's member, wherever it lies. It is 0 for a sample that lacks it."""
        own = self.index.sizes(member) if member in self.index.members else np.zeros(len(self.index.rows), np.uint32)
        part = self.part_indexes.get(member)
        return own if part is None else np.where(part.sizes(member), part.sizes(member), own)


class Row(NamedTuple):
    """Where a sample is: its shard, and its position in that."""

    shard: StoredShard
    position: int

    @property
    def key(self) -> str:
        return str(self.shard.index.rows["key"][self.position].decode())

    def has(self, member: str) -> bool:
        index = self.shard.index
        return self.is_in_part(member) or (member in index.members and bool(index.sizes(member)[self.position]))

    def is_in_part(self, member: str) -> bool:
        part = self.shard.part_indexes.get(member)
        return part is not None and bool(part.sizes(member)[self.position])

    def added_values(self) -> dict[str, Any]:
        """What the columns of values hold for this sample, by field."""
        values = {field: values[self.position] for field, values in self.shard.added_values.items()}
        return {field: value for field, value in values.items() if value is not None}

    def added_stamp(self) -> str:
        """It changes with what the columns hold for this sample, and is empty if they hold nothing."""
        added = self.added_values()
        for member, part in self.shard.part_indexes.items():
            if self.is_in_part(member):
                added[member] = int(part.checksums(member)[self.position])
        return json.dumps(added, sort_keys=True) if added else ""

    def alone(self) -> "Row":
        """The same without the shard's other rows, which is cheap to keep or to send to another process."""
        shard, position = self
        parts = {member: part.only(position) for member, part in shard.part_indexes.items()}
        values = {field: [values[position]] for field, values in shard.added_values.items()}
        return Row(StoredShard(shard.index.only(position), parts, values), 0)


def every_row(dataset: StoredDataset) -> Iterator[Row]:
    """In stored order. One thread reads the next indexes ahead."""
    for shard in map_on_threads(partial(StoredShard.read, dataset), range(dataset.manifest.shards), 1):
        for position in range(len(shard.index.rows)):
            yield Row(shard, position)


def read_members(shards: Store, parts: Store, row: Row, members: Sequence[str]) -> Sample:
    """A sample with these members, each from its part if that has the row, and otherwise from the shard."""
    index = row.shard.index
    added = [member for member in members if row.is_in_part(member)]
    own = [member for member in members if member in index.members and member not in added]
    sample = index.read_sample(shards, row.position, own)

    part_indexes = row.shard.part_indexes
    for part in {part_indexes[member].shard: part_indexes[member] for member in added}.values():
        together = [member for member in added if member in part.members]
        sample.members.update(part.read_sample(parts, row.position, together).members)
    return sample


def read_member_of_rows(dataset: StoredDataset, shard: StoredShard, member: str, rows: Sequence[int]) -> list[bytes]:
    """One member of several of a shard's samples, in few requests. It is empty for a sample that lacks it."""

    def read(store: Store, index: Index, positions: Sequence[int]) -> dict[int, bytes]:
        some = replace(index, rows=index.rows[list(positions)])
        return dict(zip(positions, some.read_members(store, member)))

    part = shard.part_indexes.get(member)
    found = read(dataset.indexes, part, rows) if part else {}
    found |= read(dataset.shards, shard.index, [position for position in rows if not found.get(position)])
    return [found[position] for position in rows]


@dataclass(frozen=True)
class StoredSample:
    key: str
    facts: Facts
    members: Mapping[str, bytes]  # those that were read
    indexed: Indexed | None  # how they are understood, if another tool wrote them
    added_values: Mapping[str, Any]
    in_bfloat16: Collection[str]  # the names of the fields whose members hold such bits
    more_facts: Mapping[str, int]

    def at_each(self, resolutions: Sequence[int]) -> dict[int, "StoredSample"]:
        """The sample at those of its dataset's `resolutions` that it has. It must have been read with them all."""
        whole = Sample(self.key, self.facts, dict(self.members), {}, dict(self.more_facts))
        each = {resolution: sample_at(whole, resolution, resolutions) for resolution in resolutions_in(self.more_facts)}
        return {
            resolution: replace(self, facts=one.facts, members=one.members, more_facts=one.more_facts)
            for resolution, one in each.items()
        }

    @cached_property
    def _described(self) -> Described:
        return with_added(describe(self.key, self.members, self.indexed), self.added_values)

    @property
    def source(self) -> str:
        return self.key if self.indexed else self._described.source

    @property
    def captions(self) -> list[str]:
        return self._described.captions

    @property
    def metadata(self) -> dict[str, Any]:
        return self._described.metadata

    @property
    def image(self) -> bytes | None:
        """The image's file."""
        for member in IMAGE_MEMBERS:
            if self.members.get(member):
                return self.members[member]
        return None

    @property
    def references(self) -> list[bytes]:
        """The image file of each."""
        packed = self.members.get(REFERENCES_MEMBER)
        return list(unpack_files(packed).values()) if packed else []

    def pixels(self, geometry: Geometry | None = None) -> np.ndarray:
        """The decoded image, which the sample must have. Raises Rejected if it does not decode."""
        assert self.image
        picture = Picture(self.image)
        geometry = geometry or Geometry()
        return picture.render(geometry.place(picture.size), geometry)

    def array(self, name: str) -> np.ndarray | None:
        """An array field as float32, or None if the sample lacks it."""
        data = self.members.get(array_member(name))
        if not data:
            return None
        stored = from_npy(data)
        return from_bfloat16_bits(stored) if name in self.in_bfloat16 else stored.astype(np.float32)

    def arrays(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Those of these array fields that the sample has."""
        found = {name: self.array(name) for name in names}
        return {name: array for name, array in found.items() if array is not None}


class SampleReader:
    """Reads some fields of a dataset's samples, on any thread."""

    def __init__(
        self, dataset: StoredDataset, fields: Iterable[str], described: bool, every_resolution: bool = False
    ) -> None:
        """Of `fields`, it reads those that the dataset stores as pictures or arrays. If `described`, it also reads
        what gives a sample's source, captions and metadata. Unless `every_resolution`, it reads only the largest."""
        self._shards = dataset.shards
        self._parts = dataset.indexes
        self._indexed = Indexed(dataset.manifest) if dataset.manifest.foreign else None
        self.members: set[str] = set()
        stored = stored_fields(dataset.manifest)
        self._in_bfloat16 = {name for name, field in stored.items() if field.bfloat16}
        for name in fields:
            field = stored.get(name)
            if field and field.member and (field.kind in (Kind.PICTURE, Kind.ARRAY) or field.per_reference):
                self.members.add(field.member)
        if every_resolution:
            self.members.update(repeated(list(self.members), dataset.manifest.resolutions))
        if described:
            self.members.update(DESCRIBING_MEMBERS if self._indexed else ["json"])

    def read(self, row: Row) -> StoredSample:
        wanted = [member for member in row.shard.members if member in self.members]
        sample = read_members(self._shards, self._parts, row, wanted)
        members = sample.members
        if self._indexed:
            members = {member: self._indexed.unpacked(member, data) for member, data in members.items()}
        facts, added = sample.facts, row.added_values()
        if CAPTIONS in added:
            facts = facts._replace(caption_count=caption_count(added[CAPTIONS]))
        return StoredSample(sample.key, facts, members, self._indexed, added, self._in_bfloat16, sample.more_facts)


def unnormalised(latent: np.ndarray, identity: Mapping[str, Any]) -> np.ndarray:
    """A stored latent as its VAE gave it. The shift and the scale are each a number, or one for each channel."""
    per_channel = (-1, 1, 1)
    shift = np.reshape(identity.get("shift", 0), per_channel)
    scale = np.reshape(identity.get("scale", 1), per_channel)
    return np.asarray(latent / scale + shift, np.float32)
