"""Resizes and crops. Every picture of a sample moves together, and the crop coordinates follow."""

from dataclasses import dataclass

import numpy as np

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.resize import FILTERS
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws


@dataclass(frozen=True)
class Resize(Transform):
    """Scales the pictures and keeps their aspect. It refuses cached latents.

    Args:
        size: The length of the short side, in pixels.
        filter: "lanczos", "bicubic", "box" or "area".
    """

    size: int
    filter: str = "lanczos"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", values.checked("size", self.size, values.whole(1)))
        values.checked("filter", self.filter, values.one_of(*FILTERS))

    def check(self, schema: Schema) -> None:
        schema.will_reframe(self)

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_uint8(self)
        geometry = Geometry((self.size, self.size), "short-side")
        batch.reframe([geometry.place(size) for size in batch.image_sizes()], self.filter)


@dataclass(frozen=True)
class _Crop(Transform):
    size: int | tuple[int, int] | str

    def __post_init__(self) -> None:
        values.checked("size", self.size, values.size)

    def check(self, schema: Schema) -> None:
        schema.will_reframe(self)
        schema.any_size = False

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_uint8(self)
        window = values.size(self.size)
        sizes = batch.image_sizes()
        margins = np.array(sizes) - window
        if (margins < 0).any():
            at = int(margins.min(axis=1).argmin())
            key, (width, height) = batch.fields["key"][at], sizes[at]
            raise OptionError(f"{self} does not fit in sample {key}, which is {width}x{height}: put Resize before it")
        corners = self._corners(margins, draws).tolist()
        batch.reframe([Placement.cut(size, (left, top), window) for size, (left, top) in zip(sizes, corners)])

    def _corners(self, margins: np.ndarray, draws: Draws) -> np.ndarray:
        """Each window's (left, top), given by how much its image is wider and higher than the window."""
        return np.asarray(margins // 2)


class CenterCrop(_Crop):
    """Cuts a window out of the middle of the pictures. It refuses cached latents.

    Args:
        size: The window in pixels: one number for a square, or (width, height).
    """


class RandomCrop(_Crop):
    """Cuts a window out of the pictures at a random place. It refuses cached latents.

    Args:
        size: The window in pixels: one number for a square, or (width, height).
    """

    def _corners(self, margins: np.ndarray, draws: Draws) -> np.ndarray:
        return random_corners(margins, draws)


def random_corners(margins: np.ndarray, draws: Draws) -> np.ndarray:
    """A (left, top) for each sample, from (0, 0) up to and including its margins."""
    lefts, tops = (draws.fork("corner", axis).below(margins[:, axis] + 1) for axis in (0, 1))
    return np.stack([lefts, tops], axis=1)
