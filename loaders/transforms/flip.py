"""Mirrors samples left to right."""

from dataclasses import dataclass

import cv2
import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Choices, Transform, check_probability


@dataclass(frozen=True)
class RandomFlip(Transform):
    """The pictures and the crop coordinates flip together, and a field NAME gives way to NAME_flip where that is
    stored. Other features stay as they are. Adds `flipped`, unless the dataset has a field of that name."""

    p: float = 0.5

    def __post_init__(self) -> None:
        check_probability(self, self.p)

    def check(self, schema: Schema) -> None:
        schema.refuse([name for name in schema.present if name.startswith("latent_flip")], self, "which would not flip")
        if "flipped" not in schema.present:
            schema.add("flipped")
        if not self.p:
            return
        schema.flipped_fields |= {name: other for name in schema.loaded if (other := schema.mirror_of(name))}
        unmatched = [name for name in schema.latents if name not in schema.flipped_fields]
        if "latent" in unmatched or "latent_std" in unmatched:
            raise OptionError(
                f"{self} needs flipped latents, since a latent cannot be mirrored: "
                "run the build again with --flip --update"
            )
        if unmatched:
            schema.refuse(unmatched, self, f"since its encoder stores no {unmatched[0]}_flip")

    def choose(self, choices: Choices, draws: Draws) -> None:
        choices.flipped[draws.uniform() < self.p] ^= True

    def apply(self, batch: Batch, draws: Draws) -> None:
        flipped = draws.uniform() < self.p
        batch.mirror(flipped)
        if "flipped" not in batch.loaded:
            batch.fields["flipped"] = batch.flipped.copy()
        for name in batch.fields.keys() & batch.picture_names:
            pictures = batch.fields[name]
            for at in np.flatnonzero(flipped).tolist():
                pictures[at] = cv2.flip(pictures[at], 1).reshape(pictures[at].shape)
