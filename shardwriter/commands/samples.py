"""Whole samples of any dataset, for the commands that look at them one by one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.npy import from_npy
from shardwriter.format.sample import IMAGE_MEMBERS, Sample
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads


@dataclass(frozen=True)
class Opened:
    sample: Sample
    foreign: bool

    @classmethod
    def read(cls, dataset: StoredDataset, index: Index, row: int, members: Sequence[str]) -> "Opened":
        wanted = [member for member in index.members if member in members]
        return cls(index.read_sample(dataset.shards, row, wanted), dataset.manifest.foreign)

    @cached_property
    def _described(self) -> dict[str, Any]:
        if self.foreign:
            return {"source": self.sample.key, "captions": [self.sample.members.get("txt", b"").decode()]}
        return dict(json.loads(self.sample.members["json"]))

    @property
    def source(self) -> str:
        return str(self._described["source"])

    @property
    def captions(self) -> list[str]:
        return list(filter(None, self._described["captions"]))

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
