"""Mirrors samples left to right."""

from dataclasses import dataclass

import cv2
import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.batch import PICTURE_FIELDS, Batch
from shardwriter.loaders.chance import Draws
from shardwriter.loaders.schema import Schema
from shardwriter.loaders.transforms.transform import Choices, Transform, check_probability


@dataclass(frozen=True)
class RandomFlip(Transform):
    """The pictures, the crop coordinates and the latent flip together. CLIP features stay as they are."""

    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self, self.p)

    def check(self, schema: Schema) -> None:
        schema.refuse([name for name in schema.present if name.startswith("latent_flip")], self, "which would not flip")
        if self.p and ("latent" in schema.present or "latent_std" in schema.present):
            if "latent_flip" not in schema.stored:
                raise OptionError(
                    f"{self} needs flipped latents, since a latent cannot be mirrored: "
                    "run the build again with --flip --update"
                )
            schema.flips_latent = True

    def choose(self, choices: Choices, draws: Draws) -> None:
        choices.flipped[draws.uniform() < self.p] ^= True

    def apply(self, batch: Batch, draws: Draws) -> None:
        flipped = draws.uniform() < self.p
        batch.mirror(flipped)
        for name in batch.fields.keys() & PICTURE_FIELDS:
            pictures = batch.fields[name]
            for at in np.flatnonzero(flipped).tolist():
                pictures[at] = cv2.flip(pictures[at], 1).reshape(pictures[at].shape)
