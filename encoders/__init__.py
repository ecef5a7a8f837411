"""Models that add fields to samples. Importing this package does not import torch."""

from shardwriter.encoders.protocol import Encoder
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions

__all__ = ["MODEL_OPTIONS", "Encoder", "load_encoders"]

MODEL_OPTIONS = ("vae", "clip")


def load_encoders(options: BuildOptions, geometry: Geometry) -> list[Encoder]:
    """The encoders that the options ask for, slowest first."""
    encoders: list[Encoder] = []
    if options.vae:
        from shardwriter.encoders.vae import load_vae

        encoders += load_vae(options.vae, options, geometry)
    if options.clip:
        from shardwriter.encoders.clip import load_clip

        encoders += load_clip(options.clip, options)
    return encoders
