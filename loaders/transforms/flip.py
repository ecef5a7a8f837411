"""Mirrors samples left to right.

Pixels can be mirrored after they are decoded. A latent cannot, so a build with `--flip` stores that of the mirrored
image too, and which of the two is read has to be decided beforehand. That is why `RandomFlip` draws twice, in
`choose` and in `apply`. Both get the same draws, and so pick the same samples.
"""

from dataclasses import dataclass

import numpy as np

from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Choices, Transform, check_probability
from shardwriter.loaders.rng import Draws


@dataclass(frozen=True)
class RandomFlip(Transform):
    """Mirrors the pictures, references and crop coordinates, and delivers a stored `NAME_flip` in place of `NAME`.

    Other features, such as CLIP's, stay as they are. It adds the field `flipped`, unless the dataset's own field of
    that name is loaded.

    Args:
        p: The probability that a sample is mirrored.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self, self.p)

    def check(self, schema: Schema) -> None:
        schema.refuse(schema.names_where(lambda field: field.of_mirrored_image), self, "which would not flip")
        if "flipped" not in schema.present:
            schema.add("flipped")
        if self.p > 0:
            schema.will_mirror(self)

    def choose(self, choices: Choices, draws: Draws) -> None:
        choices.flipped[self._picked(draws)] ^= True  # A second flip undoes the first.

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.mirror(self._picked(draws))
        if "flipped" not in batch.spec.loaded:
            batch.fields["flipped"] = batch.flipped.copy()

    def _picked(self, draws: Draws) -> np.ndarray:
        return draws.uniform() < self.p
