"""Pixels as floats."""

from dataclasses import dataclass

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.batch import PICTURE_FIELDS, Batch
from shardwriter.loaders.chance import Draws
from shardwriter.loaders.schema import Schema
from shardwriter.loaders.transforms.transform import Transform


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
        for name in batch.fields.keys() & PICTURE_FIELDS:
            if name in batch.helpers:
                continue
            pictures, signed = batch.fields[name], name in ("image", "low_res")
            floats = batch.fields[name] = batch.allocate([picture.shape for picture in pictures], np.float32)
            # A picture at a time, so that the second pass finds it in the cache.
            for picture, out in zip(pictures, floats):
                np.divide(picture, np.float32(127.5 if signed else 255), out=out, dtype=np.float32)
                if signed:
                    out -= 1
