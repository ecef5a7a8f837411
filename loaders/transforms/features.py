"""Transforms of cached latents and features."""

from dataclasses import dataclass

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform


@dataclass(frozen=True)
class SampleLatent(Transform):
    """Draws the latent from the VAE's posterior, instead of delivering its mean."""

    def check(self, schema: Schema) -> None:
        if "latent" not in schema.present:
            raise OptionError("SampleLatent needs 'latent' in fields=")
        schema.need("latent_std", self, "run the build again with --latent-std --update")
        if "latent" in schema.flipped_fields:
            schema.flipped_fields["latent_std"] = "latent_flip_std"

    def apply(self, batch: Batch, draws: Draws) -> None:
        for mean, std, chance in zip(batch.fields["latent"], batch.fields["latent_std"], draws.generators()):
            mean[...] = mean + std * chance.standard_normal(mean.shape, np.float32)


@dataclass(frozen=True)
class Normalize(Transform):
    """Scales `clip_image` and `clip_text` to length 1, in float32."""

    def check(self, schema: Schema) -> None:
        if not {"clip_image", "clip_text"} & set(schema.present):
            raise OptionError("Normalize needs 'clip_image' or 'clip_text' in fields=")

    def apply(self, batch: Batch, draws: Draws) -> None:
        for name in batch.fields.keys() & {"clip_image", "clip_text"}:
            batch.fields[name] = _unit(batch.fields[name])
        if "clip_text" in batch.empty_caption:  # for a DropCaption that comes later
            batch.empty_caption = {
                **batch.empty_caption,
                "clip_text": _unit(batch.empty_caption["clip_text"]),
            }


def _unit(features: np.ndarray) -> np.ndarray:
    unit = features.astype(np.float32)
    unit /= np.maximum(np.linalg.norm(unit, axis=-1, keepdims=True), 1e-12)
    return unit
