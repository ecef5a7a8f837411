"""Resizes and crops. Every picture of a sample moves together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.resize import FILTERS, resize
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform


class Reframe(Transform):
    """The base of the transforms that change what a picture shows."""

    def check(self, schema: Schema) -> None:
        schema.refuse(schema.latents, self, "which shows the whole stored image at its stored size")
        if "low_res" in schema.present:
            raise OptionError(f"{self} would change the image but not its low_res: put it before SuperResolution")
        self._need_bytes(schema)

    def _sizes(self, batch: Batch) -> list[Size]:
        batch.require_bytes(self)
        return [(image.shape[1], image.shape[0]) for image in batch.fields["image"]]

    @staticmethod
    def _place(batch: Batch, placements: Sequence[Placement], filter: str = "lanczos") -> None:
        for name in batch.pictures:
            placed = []
            for pixels, (resized, (left, top), window, _) in zip(batch.fields[name], placements):
                x, y = pixels.shape[1] / resized[0], pixels.shape[0] / resized[1]
                box = left * x, top * y, (left + window[0]) * x, (top + window[1]) * y
                result = resize(pixels, window, filter, box)
                placed.append(result if result.flags.writeable else result.copy())
            batch.fields[name] = placed
        batch.place(placements)


@dataclass(frozen=True)
class Resize(Reframe):
    """Scales the short side to `size`."""

    size: int
    filter: str = "lanczos"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", values.checked("size", self.size, values.whole(1)))
        values.checked("filter", self.filter, values.one_of(*FILTERS))

    def apply(self, batch: Batch, draws: Draws) -> None:
        geometry = Geometry((self.size, self.size), "short-side")
        self._place(batch, [geometry.place(size) for size in self._sizes(batch)], self.filter)


@dataclass(frozen=True)
class _Crop(Reframe):
    size: Any

    def __post_init__(self) -> None:
        values.checked("size", self.size, values.size)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        schema.any_size = False

    def apply(self, batch: Batch, draws: Draws) -> None:
        window, sizes = values.size(self.size), self._sizes(batch)
        spare = np.array(sizes) - window
        if (spare < 0).any():
            at = int(spare.min(axis=1).argmin())
            raise OptionError(
                "{} does not fit in sample {}, which is {}x{}: put Resize before it".format(
                    self, batch.fields["key"][at], *sizes[at]
                )
            )
        corners = self._corners(spare, draws).tolist()
        self._place(batch, [Placement(size, (left, top), window, window) for size, (left, top) in zip(sizes, corners)])

    def _corners(self, spare: np.ndarray, draws: Draws) -> np.ndarray:
        return np.asarray(spare // 2)


class CenterCrop(_Crop):
    """`size` is one number, or (width, height)."""


class RandomCrop(_Crop):
    """`size` is one number, or (width, height)."""

    def _corners(self, spare: np.ndarray, draws: Draws) -> np.ndarray:
        return random_corners(spare, draws)


def random_corners(spare: np.ndarray, draws: Draws) -> np.ndarray:
    return np.stack([draws.fork("corner", axis).below(spare[:, axis] + 1) for axis in (0, 1)], axis=1)
