"""Models that add fields to samples. Importing this package does not import torch."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from shardwriter.encoders.outputs import encode_checked
from shardwriter.encoders.protocol import Encoder
from shardwriter.encoders.spatial import with_spatial_fields
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions

__all__ = ["MODEL_OPTIONS", "Encoder", "empty_caption", "load_encoders"]

MODEL_OPTIONS = ("vae", "text_encoder", "clip")


def load_encoders(options: BuildOptions, geometry: Geometry) -> list[Encoder]:
    """The encoders that the options ask for, slowest first."""
    encoders: list[Encoder] = []
    if options.vae:
        from shardwriter.encoders.vae.encoder import load_vae

        encoders += load_vae(options.vae, options, geometry)
    if options.text_encoder:
        from shardwriter.encoders.text.encoder import load_text_encoder

        encoders += load_text_encoder(options.text_encoder, options)
    if options.clip:
        from shardwriter.encoders.clip.encoder import load_clip

        encoders += load_clip(options.clip, options)
    encoders += map(with_spatial_fields, options.encoders)
    return [encoder for encoder in encoders if encoder.name not in (options.drop or ())]


def empty_caption(encoders: Iterable[Encoder]) -> dict[str, np.ndarray]:
    """What each text field holds for the empty prompt."""
    fields: dict[str, np.ndarray] = {}
    for encoder in encoders:
        if encoder.reads == "captions":
            fields |= encode_checked(encoder, [encoder.prepare([""], Counter())], [1])[0]
    return fields
