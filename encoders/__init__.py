"""Models that add fields to samples. Importing this package does not import torch.

A build loads the encoders that its options name. They also work alone:

    [vae] = load_vae(VaeOptions(vae="stabilityai/sd-vae-ft-mse"))
    latent = encode(vae, [pixels])[0]["latent"]
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwriter.encoders.protocol import (
    DROPPED_CAPTION,
    CaptionsAndReferences,
    Encoder,
    checked_fields,
    why_not_finite,
    with_spatial_fields,
)
from shardwriter.encoders.vae.references import ReferenceEncoder
from shardwriter.errors import OptionError
from shardwriter.format.array_storage import from_bfloat16_bits, is_bfloat16
from shardwriter.format.references import REFERENCE_LATENTS, sees_references
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import ClipOptions, EncoderOptions, TextEncoderOptions, VaeOptions

__all__ = [
    "CaptionsAndReferences",
    "ClipOptions",
    "Encoder",
    "TextEncoderOptions",
    "VaeOptions",
    "encode",
    "load_clip",
    "load_text_encoder",
    "load_vae",
]

_log = logging.getLogger(__name__)

# For each option that names a model, the names of the encoders that it may bring.
ENCODERS_OF = {
    "vae": ("latent", "latent_flip", *REFERENCE_LATENTS),
    "text_encoder": ("text_hidden",),
    "clip": ("clip_image", "clip_text"),
}
MODEL_OPTIONS = tuple(ENCODERS_OF)
PIXEL_ENCODERS = (*ENCODERS_OF["vae"], "clip_image")  # The others read captions.


def load_vae(options: VaeOptions, geometry: Geometry | None = None) -> list[Encoder]:
    """Load the encoder of `latent`, followed with `flip` by that of `latent_flip`.

    Args:
        options: The model and how to run it.
        geometry: The sizes that a build gives its images, so that a size the model cannot take is refused at once.
    """
    from shardwriter.encoders.vae.encoder import load

    return load(_named(options.vae, "vae"), options, geometry)


def load_text_encoder(options: TextEncoderOptions) -> list[Encoder]:
    """Load the one encoder of `text_hidden`, `text_mask` and, where the model has it, `text_pooled`.

    Args:
        options: The model and how to run it.
    """
    from shardwriter.encoders.text.encoder import load

    return load(_named(options.text_encoder, "text_encoder"), options)


def load_clip(options: ClipOptions) -> list[Encoder]:
    """Load the encoders of `clip_image` and `clip_text`, in that order.

    Args:
        options: The model and how to run it.
    """
    from shardwriter.encoders.clip.encoder import load

    return load(_named(options.clip, "clip"), options)


def _named(model: str | None, option: str) -> str:
    if not model:
        raise OptionError(f"the options name no model: pass {option}=")
    return model


class Models(NamedTuple):
    """Says which encoders to load. Unlike them, it is cheap to send to the process that will run them."""

    options: EncoderOptions
    geometry: Geometry | None
    left_out: Collection[str] = ()  # the names of encoders that the options bring, and that are not wanted
    for_references: bool = False  # whether a VAE encodes references too

    @property
    def is_empty(self) -> bool:
        return not self.options.encoders and not any(getattr(self.options, name) for name in MODEL_OPTIONS)

    def load(self) -> list[Encoder]:
        loaded = load_encoders(self.options, self.geometry, self.for_references)
        return [one for one in loaded if one.name not in self.left_out]


def load_encoders(options: EncoderOptions, geometry: Geometry | None, for_references: bool = False) -> list[Encoder]:
    """All the encoders that the options name, slowest first."""
    encoders: list[Encoder] = []
    if options.vae:
        encoders += load_vae(options, geometry)
        if for_references:
            encoders += [ReferenceEncoder(of_images) for of_images in encoders]
    if options.text_encoder:
        encoders += load_text_encoder(options)
    if options.clip:
        encoders += load_clip(options)
    encoders += map(with_spatial_fields, options.encoders)
    return encoders


def encode(
    encoder: Encoder, items: Sequence[np.ndarray] | Sequence[Sequence[str]] | Sequence[CaptionsAndReferences]
) -> list[dict[str, Any]]:
    """Run an encoder outside a build, and give the fields that would be stored for each item.

    numpy has no bfloat16, so a field of that type is given as float32 with the same values.

    Args:
        encoder: A built-in encoder or your own.
        items: For an encoder of pixels, uint8 arrays of height × width × 1 or 3. For one of captions, a list of
            captions for each sample, or a `CaptionsAndReferences` if it sees references.
    """
    results = _as_stored(encoder, items)
    for number, fields in enumerate(results):
        if problem := why_not_finite(encoder, fields):
            _log.warning(f"A build would reject item {number}, since {problem}")
        for name, value in fields.items():
            if is_bfloat16(encoder.identity, name) and isinstance(value, np.ndarray):
                fields[name] = from_bfloat16_bits(value)
    return results


def _as_stored(encoder: Encoder, items: Sequence[Any]) -> list[dict[str, Any]]:
    for item in items:
        _check_item(encoder, item)
    results = []
    for first in range(0, len(items), encoder.chunk_size):
        chunk = items[first : first + encoder.chunk_size]
        encoded = encoder.encode([encoder.prepare(item, Counter()) for item in chunk])
        counts = [len(item.captions) - 1 if isinstance(item, CaptionsAndReferences) else len(item) for item in chunk]
        results += checked_fields(encoder, encoded, counts, takes_values=True)
    return results


def _check_item(encoder: Encoder, item: object) -> None:
    if sees_references(encoder.identity):
        if not isinstance(item, CaptionsAndReferences):
            raise OptionError(f"the encoder {encoder.name} takes a CaptionsAndReferences for each sample")
    elif encoder.reads == "captions":
        if not isinstance(item, list | tuple) or not item or not all(isinstance(caption, str) for caption in item):
            raise OptionError(f"the encoder {encoder.name} takes a list of captions for each sample, not {item!r:.60}")
    elif not isinstance(item, np.ndarray) or item.dtype != np.uint8 or item.shape[2:] not in ((1,), (3,)):
        given = f"{item.dtype} of {item.shape}" if isinstance(item, np.ndarray) else type(item).__name__
        raise OptionError(f"the encoder {encoder.name} takes uint8 arrays of height × width × 1 or 3, not {given}")


def empty_caption(encoders: Iterable[Encoder]) -> dict[str, np.ndarray]:
    """What each text field holds for the empty prompt, unless that depends on a sample's references."""
    fields: dict[str, np.ndarray] = {}
    for encoder in encoders:
        if encoder.reads == "captions" and not sees_references(encoder.identity):
            fields |= _as_stored(encoder, [[DROPPED_CAPTION]])[0]
    return fields
