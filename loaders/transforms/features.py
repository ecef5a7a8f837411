"""Transforms of cached latents and features."""

from dataclasses import dataclass

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws

_LEAST_LENGTH = 1e-12  # A vector of zeros stays as it is.


@dataclass(frozen=True)
class SampleLatent(Transform):
    """Draws `latent` from the VAE's posterior, instead of delivering its mean. It needs a build with `--latent-std`."""

    def check(self, schema: Schema) -> None:
        if "latent" not in schema.present:
            raise OptionError("SampleLatent needs 'latent' in fields=")
        fix = "run the build again with --latent-std --update"
        std = schema.present["latent"].std
        if std is None:
            raise OptionError(f"SampleLatent needs the latent's standard deviation, which is not stored: {fix}")
        schema.need(std, self, fix)

    def apply(self, batch: Batch, draws: Draws) -> None:
        std_name = batch.describe("latent").std
        assert std_name is not None  # `check` has made sure of it.
        for mean, std, rng in zip(batch.fields["latent"], batch.fields[std_name], draws.generators()):
            mean[...] = mean + std * rng.standard_normal(mean.shape, np.float32)


@dataclass(frozen=True)
class Normalize(Transform):
    """Scales `clip_image` and `clip_text` to length 1, in float32."""

    def check(self, schema: Schema) -> None:
        if not schema.names_where(lambda field: field.embedding):
            raise OptionError("Normalize needs 'clip_image' or 'clip_text' in fields=")
        for name in schema.names_where(lambda field: field.embedding and field.bfloat16):
            raise OptionError(f"Normalize does not take the bfloat16 {name}: scale it in the training step")

    def apply(self, batch: Batch, draws: Draws) -> None:
        for name in batch.fields.keys() & batch.spec.embedding_names:
            batch.fields[name] = _unit_length(batch.fields[name])
            if name in batch.empty_caption:  # A later DropCaption puts this value in.
                batch.empty_caption = {**batch.empty_caption, name: _unit_length(batch.empty_caption[name])}


def _unit_length(features: np.ndarray) -> np.ndarray:
    scaled = features.astype(np.float32)
    scaled /= np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), _LEAST_LENGTH)
    return scaled
