"""Pixels as floats."""

from dataclasses import dataclass

import cv2
import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform

_UNSIGNED = np.arange(256, dtype=np.float32) / 255
_SIGNED = np.arange(256, dtype=np.float32) / 127.5 - 1


@dataclass(frozen=True)
class ToFloat(Transform):
    """float32: `image` and `low_res` in [-1, 1], and `hint`, `conditioning` and `mask` in [0, 1]."""

    def check(self, schema: Schema) -> None:
        if schema.floats:
            raise OptionError("the pixels are floats already: use ToFloat once")
        if not schema.pictures:
            schema.need("image", self)
        schema.floats = True

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_bytes(self)
        for name in batch.fields.keys() & batch.picture_names:
            if name in batch.helpers:
                continue
            pictures, table = batch.fields[name], _SIGNED if name in ("image", "low_res") else _UNSIGNED
            floats = batch.fields[name] = batch.allocate([picture.shape for picture in pictures], np.float32)
            for picture, out in zip(pictures, floats):
                cv2.LUT(picture, table, dst=out)
