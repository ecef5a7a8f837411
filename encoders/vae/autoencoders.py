"""The classes of autoencoder in diffusers, and how each is called.

`encode` and `decode` hide their differences: both take and give N × C × H × W, with RGB pixels in [-1, 1]. A further
class is one row in `KINDS`.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

from shardwriter.encoders.pipelines import Convention


class Kind(NamedTuple):
    """How a class differs from AutoencoderKL."""

    has_posterior: bool = True
    time_axis: bool = False  # it takes an image as a video of one frame
    takes_alpha: bool = False  # a fourth channel, if its config has one, is alpha
    imagenet_pixels: bool = False  # it takes pixels less ImageNet's mean, over ImageNet's deviation
    convention: Convention | None = None  # where all of its pipelines agree


KINDS = {
    "AutoencoderKL": Kind(),
    "AutoencoderKLFlux2": Kind(),
    "AutoencoderKLQwenImage": Kind(time_axis=True, takes_alpha=True, convention=Convention.STATISTICS),
    "AutoencoderKLQwenImage21": Kind(time_axis=True, takes_alpha=True, convention=Convention.STATISTICS),
    "AutoencoderKLWan": Kind(time_axis=True, convention=Convention.STATISTICS),
    "AutoencoderKLHunyuanImage": Kind(convention=Convention.SCALE),
    "AutoencoderKLHunyuanImageRefiner": Kind(time_axis=True, convention=Convention.SCALE),
    "AutoencoderKLMiniMaxH3Image": Kind(imagenet_pixels=True, convention=Convention.STATISTICS),
    "AutoencoderKLPImageOSS": Kind(time_axis=True, imagenet_pixels=True, convention=Convention.STATISTICS),
    "AutoencoderKLKVAE": Kind(),
    "AsymmetricAutoencoderKL": Kind(),
    "ConsistencyDecoderVAE": Kind(),
    "AutoencoderTiny": Kind(has_posterior=False),
    "AutoencoderDC": Kind(has_posterior=False),
    "VQModel": Kind(has_posterior=False),
}
FORMER_NAMES = {"AutoencoderKLPH3Image": "AutoencoderKLPImageOSS"}
DECODER_PARTS = ("decoder", "decoder_unet", "post_quant_conv")  # A build neither keeps these nor hashes them.

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Packing(StrEnum):
    """How a pipeline arranges the latents of FLUX.2's VAE, where it does not as FLUX.2. Identities hold these words."""

    PATCH_FIRST = "row, column, channel"  # Ideogram's order of a patch's values; FLUX.2 has the channel first
    UNPACKED = "unpacked"  # Bria FIBO 2 normalises the patches, and then spreads them out again


def kind_of(vae: Any) -> Kind:
    return KINDS[type(vae).__name__]


def is_of_decoder(weight_name: str) -> bool:
    return weight_name.partition(".")[0] in DECODER_PARTS


def encode(vae: Any, pixels: torch.Tensor, with_std: bool, packing: str | None) -> tuple[torch.Tensor, ...]:
    """The mean, and if asked the standard deviation, of pixels in [-1, 1]. Neither is normalised."""
    kind = kind_of(vae)
    if kind.imagenet_pixels:
        mean, std = _imagenet_statistics(pixels)
        pixels = ((pixels + 1) / 2 - mean) / std
    if input_channels(vae) == 4:
        pixels = pad(pixels, (0, 0, 0, 0, 0, 1), value=1)  # A stored image is opaque.
    if kind.time_axis:
        pixels = pixels[:, :, None]
    encoded = vae.encode(pixels, return_dict=False)[0]
    if not kind.has_posterior:
        return (encoded,)
    outputs = (encoded.mean, encoded.std) if with_std else (encoded.mean,)
    return tuple(_pack(vae, one[:, :, 0] if kind.time_axis else one, packing) for one in outputs)


def decode(vae: Any, latents: torch.Tensor, packing: str | None) -> torch.Tensor:
    """From latents that are not normalised, to pixels in [-1, 1]."""
    kind = kind_of(vae)
    latents = _unpack(vae, latents, packing)
    with torch.random.fork_rng(devices=[]):  # The consistency decoder draws noise, but not at the host's expense.
        pixels: torch.Tensor = vae.decode(latents[:, :, None] if kind.time_axis else latents).sample
    pixels = pixels[:, :3, 0] if kind.time_axis else pixels
    if kind.imagenet_pixels:
        mean, std = _imagenet_statistics(pixels)
        pixels = (pixels * std + mean) * 2 - 1
    return pixels


def _pack(vae: Any, latents: torch.Tensor, packing: str | None) -> torch.Tensor:
    """Gives latents the channels that their pipeline normalises."""
    name = type(vae).__name__
    if name == "AutoencoderKLHunyuanImageRefiner":  # Its pipeline joins the channels of two copies of the frame.
        return latents.repeat(1, 2, 1, 1)
    if name != "AutoencoderKLFlux2":
        return latents
    patches = pixel_unshuffle(latents, 2)
    if packing == Packing.PATCH_FIRST:
        patches = patches.unflatten(1, (-1, 4)).transpose(1, 2).flatten(1, 2)
    return patches


def _unpack(vae: Any, latents: torch.Tensor, packing: str | None) -> torch.Tensor:
    name = type(vae).__name__
    if name == "AutoencoderKLHunyuanImageRefiner":
        return latents.chunk(2, dim=1)[1]
    if packing == Packing.PATCH_FIRST:
        latents = latents.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
    return pixel_shuffle(latents, 2) if name == "AutoencoderKLFlux2" else latents


def _imagenet_statistics(like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_tensor(_IMAGENET_MEAN).view(3, 1, 1), like.new_tensor(_IMAGENET_STD).view(3, 1, 1)


def stride_of(vae: Any) -> int:
    """The number of pixels that each side of an image must be a multiple of."""
    config = vae.config
    if ratio := vars(vae).get("spatial_compression_ratio") or config.get("spatial_compression_ratio"):
        return int(ratio)
    names = "encoder_block_out_channels", "down_block_out_channels", "ch_mult", "block_out_channels"
    blocks = next(config[name] for name in names if config.get(name))
    stride: int = 2 ** (len(blocks) - 1)  # Every block but the last halves the image.
    return 2 * stride if type(vae).__name__ == "AutoencoderKLFlux2" else stride  # FLUX.2 then packs 2×2 patches.


def input_channels(vae: Any) -> int:
    config = vae.config
    channels = config.get("in_channels") or config.get("input_channels", 3)
    if kind_of(vae).time_axis and config.get("patch_size"):  # Wan 2.2 counts all the values of a patch.
        channels //= config.patch_size**2
    return int(channels)


def takes_images(vae: Any) -> bool:
    return input_channels(vae) in ((3, 4) if kind_of(vae).takes_alpha else (3,))


def needs_float32(vae: Any) -> bool:
    """Whether diffusers keeps its encoder in float32, whatever the precision of the pipeline."""
    return "encoder" in (vae._keep_in_fp32_modules or ())
