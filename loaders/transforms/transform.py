"""What a transform is. All its chance comes from `draws`, so a resumed run sees the same data."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws


class Choices(NamedTuple):
    """What is decided for each sample before it is read, because it decides what is read."""

    flipped: np.ndarray
    caption: np.ndarray  # which of its captions
    caption_counts: np.ndarray

    @classmethod
    def plain(cls, caption_counts: np.ndarray) -> "Choices":
        return cls(np.zeros(len(caption_counts), bool), np.zeros(len(caption_counts), np.int64), caption_counts)

    def between(self, start: int, stop: int) -> "Choices":
        return Choices(self.flipped[start:stop], self.caption[start:stop], self.caption_counts[start:stop])


class Transform:
    def check(self, schema: Schema) -> None:
        """Runs once, when the loader is made: ask for fields, announce new ones, refuse a mismatch."""

    def choose(self, choices: Choices, draws: Draws) -> None:
        """Runs before samples are read."""

    def apply(self, batch: Batch, draws: Draws) -> None:
        """Changes the batch in place, on any thread. `draws` are the ones that `choose` got."""

    def _need_bytes(self, schema: Schema) -> None:
        schema.need("image", self, "build with an --image-format other than none")
        if schema.floats:
            raise OptionError(f"{self} works on uint8 pixels: put it before ToFloat")


def check_probability(owner: object, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise OptionError(f"{type(owner).__name__} takes a probability from 0 to 1, not {value!r}")
