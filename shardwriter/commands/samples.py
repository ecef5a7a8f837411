"""Whole samples of any dataset, for the commands that look at them one by one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed
from shardwriter.format.index import Index
from shardwriter.format.npy import from_npy
from shardwriter.format.sample import IMAGE_MEMBERS, Sample, user_metadata
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads


@dataclass(frozen=True)
class Opened:
    sample: Sample
    indexed: Indexed | None  # how its members are read, if another tool wrote them

    @classmethod
    def read(cls, dataset: StoredDataset, index: Index, row: int, members: Sequence[str]) -> "Opened":
        """Ask for `json` to get the source, the captions and the metadata."""
        indexed = Indexed(dataset.manifest) if dataset.manifest.foreign else None
        if indexed and "json" in members:
            members = (*members, *DESCRIBING_MEMBERS)
        sample = index.read_sample(dataset.shards, row, [member for member in index.members if member in members])
        if indexed:
            sample.members = {member: indexed.unpacked(member, data) for member, data in sample.members.items()}
        return cls(sample, indexed)

    @cached_property
    def _described(self) -> dict[str, Any]:
        return dict(json.loads(self.sample.members["json"]))

    @property
    def source(self) -> str:
        return self.sample.key if self.indexed else str(self._described["source"])

    @property
    def captions(self) -> list[str]:
        if self.indexed:
            return self.indexed.captions(self.sample.members)
        return list(filter(None, self._described["captions"]))

    @property
    def metadata(self) -> dict[str, Any]:
        return self.indexed.record(self.sample.members) if self.indexed else user_metadata(self._described)

    @property
    def image(self) -> bytes | None:
        return next(filter(None, map(self.sample.members.get, IMAGE_MEMBERS)), None)

    def pixels(self, geometry: Geometry | None = None) -> np.ndarray:
        assert self.image
        picture, geometry = Picture(self.image), geometry or Geometry()
        return picture.render(geometry.place(picture.size), geometry)

    def array(self, field: str) -> np.ndarray | None:
        data = self.sample.members.get(f"{field}.npy")
        return from_npy(data).astype(np.float32) if data else None


def every_row(dataset: StoredDataset) -> Iterator[tuple[Index, int]]:
    for index in map_on_threads(dataset.index, range(len(dataset.table.shards)), 1):
        yield from ((index, row) for row in range(len(index.rows)))


def unnormalised(latent: np.ndarray, identity: dict[str, Any]) -> np.ndarray:
    shift, scale = (
        np.reshape(identity.get(name, default), (-1, 1, 1)) for name, default in (("shift", 0), ("scale", 1))
    )
    return np.asarray(latent / scale + shift, np.float32)
