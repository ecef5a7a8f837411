"""Edges for ControlNet."""

from dataclasses import dataclass

import cv2
import numpy as np

from shardwriter import values
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform


@dataclass(frozen=True)
class CannyHint(Transform):
    """Adds `hint`: the Canny edges of the image as it is at this point, in three equal channels."""

    low: float = 100
    high: float = 200

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, values.checked(name, getattr(self, name), values.number))

    def check(self, schema: Schema) -> None:
        self._need_bytes(schema)
        schema.add("hint")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_bytes(self)
        images = batch.fields["image"]
        hints = batch.fields["hint"] = batch.allocate([(*image.shape[:2], 3) for image in images], np.uint8)
        for image, hint in zip(images, hints):
            cv2.cvtColor(cv2.Canny(image, self.low, self.high), cv2.COLOR_GRAY2RGB, dst=hint)
