"""Transforms that compute new pixels and move none: edges for ControlNet, and floats."""

from dataclasses import dataclass

import cv2
import numpy as np

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws

# The float for each of the 256 levels. Looking them up is faster than converting and scaling.
_FROM_0_TO_1 = np.arange(256, dtype=np.float32) / 255
_FROM_MINUS_1_TO_1 = np.arange(256, dtype=np.float32) / 127.5 - 1


@dataclass(frozen=True)
class CannyHint(Transform):
    """Adds `hint`: the Canny edges of the image as it is at this point, in three equal channels.

    Args:
        low: A gradient below this is never an edge.
        high: A gradient above this is an edge. One between the two is an edge if it is connected to such a one.
    """

    low: float = 100
    high: float = 200

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, values.checked(name, getattr(self, name), values.number))

    def check(self, schema: Schema) -> None:
        schema.need_uint8_image(self)
        schema.add("hint")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_uint8(self)
        hints = batch.allocate([(height, width, 3) for width, height in batch.image_sizes()], np.uint8)
        for image, hint in zip(batch.fields["image"], hints):
            edges = cv2.Canny(image, self.low, self.high)
            cv2.cvtColor(edges, cv2.COLOR_GRAY2RGB, dst=hint)
        batch.fields["hint"] = hints


@dataclass(frozen=True)
class ToFloat(Transform):
    """Converts pictures to float32: `image`, `references` and `low_res` to [-1, 1], and all others to [0, 1].

    Put it after the transforms that work on uint8 pixels.
    """

    def check(self, schema: Schema) -> None:
        if schema.floats:
            raise OptionError("the pixels are floats already: use ToFloat once")
        if not schema.pictures and not schema.names_where(lambda field: field.has_reference_pictures):
            schema.need("image", self)
        schema.floats = True

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_uint8(self)
        for name in batch.all_pictures:
            if name in batch.spec.hidden:  # The trainer will not get it, so the work is saved.
                continue
            levels = _FROM_MINUS_1_TO_1 if batch.describe(name).signed else _FROM_0_TO_1
            pictures = batch.fields[name]
            floats = batch.allocate([picture.shape for picture in pictures], np.float32)
            for picture, converted in zip(pictures, floats):
                cv2.LUT(picture, levels, dst=converted)
            batch.fields[name] = floats
        for name in batch.reference_pictures:
            batch.fields[name] = [[cv2.LUT(one, _FROM_MINUS_1_TO_1) for one in some] for some in batch.fields[name]]
