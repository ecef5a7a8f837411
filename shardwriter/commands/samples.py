"""Whole samples of any dataset, for the commands that look at them one by one.

A `StoredSample` answers in the same way whether we built the dataset or only indexed it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Kind, array_member, stored_fields
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed
from shardwriter.format.index import Index
from shardwriter.format.npy import from_npy
from shardwriter.format.sample import IMAGE_MEMBERS, Facts, user_metadata
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads


class Row(NamedTuple):
    """Where a sample is: its shard's index, and its position in that."""

    shard_index: Index
    position: int

    @property
    def key(self) -> str:
        return str(self.shard_index.rows["key"][self.position].decode())

    def has(self, member: str) -> bool:
        return bool(self.shard_index.sizes(member)[self.position])


def every_row(dataset: StoredDataset) -> Iterator[Row]:
    """In stored order. One thread reads the next indexes ahead."""
    for index in map_on_threads(dataset.index, range(dataset.manifest.shards), 1):
        for position in range(len(index.rows)):
            yield Row(index, position)


@dataclass(frozen=True)
class StoredSample:
    key: str
    facts: Facts
    members: Mapping[str, bytes]  # those that were read
    indexed: Indexed | None  # how they are understood, if another tool wrote them

    @cached_property
    def _json(self) -> dict[str, Any]:
        return dict(json.loads(self.members["json"]))

    @property
    def source(self) -> str:
        return self.key if self.indexed else str(self._json["source"])

    @property
    def captions(self) -> list[str]:
        if self.indexed:
            return self.indexed.captions(self.members)
        return [caption for caption in self._json["captions"] if caption]

    @property
    def metadata(self) -> dict[str, Any]:
        return self.indexed.record(self.members) if self.indexed else user_metadata(self._json)

    @property
    def image(self) -> bytes | None:
        """The image's file."""
        for member in IMAGE_MEMBERS:
            if self.members.get(member):
                return self.members[member]
        return None

    def pixels(self, geometry: Geometry | None = None) -> np.ndarray:
        """The decoded image, which the sample must have. Raises Rejected if it does not decode."""
        assert self.image
        picture = Picture(self.image)
        geometry = geometry or Geometry()
        return picture.render(geometry.place(picture.size), geometry)

    def array(self, name: str) -> np.ndarray | None:
        """An array field as float32, or None if the sample lacks it."""
        data = self.members.get(array_member(name))
        return from_npy(data).astype(np.float32) if data else None

    def arrays(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Those of these array fields that the sample has."""
        found = {name: self.array(name) for name in names}
        return {name: array for name, array in found.items() if array is not None}


class SampleReader:
    """Reads some fields of a dataset's samples, on any thread."""

    def __init__(self, dataset: StoredDataset, fields: Iterable[str], described: bool) -> None:
        """Of `fields`, it reads those that the dataset stores as pictures or arrays. If `described`, it also reads
        what gives a sample's source, captions and metadata."""
        self._shards = dataset.shards
        self._indexed = Indexed(dataset.manifest) if dataset.manifest.foreign else None
        self.members: set[str] = set()
        stored = stored_fields(dataset.manifest)
        for name in fields:
            field = stored.get(name)
            if field and field.member and field.kind in (Kind.PICTURE, Kind.ARRAY):
                self.members.add(field.member)
        if described:
            self.members.update(DESCRIBING_MEMBERS if self._indexed else ["json"])

    def read(self, row: Row) -> StoredSample:
        index = row.shard_index
        present = [member for member in index.members if member in self.members]
        sample = index.read_sample(self._shards, row.position, present)
        members = sample.members
        if self._indexed:
            members = {member: self._indexed.unpacked(member, data) for member, data in members.items()}
        return StoredSample(sample.key, sample.facts, members, self._indexed)


def unnormalised(latent: np.ndarray, identity: Mapping[str, Any]) -> np.ndarray:
    """A stored latent as its VAE gave it. The shift and the scale are each a number, or one for each channel."""
    per_channel = (-1, 1, 1)
    shift = np.reshape(identity.get("shift", 0), per_channel)
    scale = np.reshape(identity.get("scale", 1), per_channel)
    return np.asarray(latent / scale + shift, np.float32)
