"""The classes of autoencoder in diffusers, and how each is called."""

from typing import Any

import torch

WITH_TIME_AXIS = ("AutoencoderKLQwenImage", "AutoencoderKLWan")
WITH_POSTERIOR = ("AutoencoderKL", "AutoencoderKLFlux2", *WITH_TIME_AXIS)
CLASSES = (*WITH_POSTERIOR, "AutoencoderTiny", "AutoencoderDC", "VQModel")

PATCH_FIRST = "row, column, channel"  # Ideogram's order of a patch's values; FLUX.2 has the channel first


def encode(vae: Any, pixels: torch.Tensor, with_std: bool, packing: str | None) -> tuple[torch.Tensor, ...]:
    """The mean, and if asked the standard deviation, of pixels in [-1, 1]. Neither is normalised."""
    kind = type(vae).__name__
    if kind not in WITH_POSTERIOR:
        return (vae.encode(pixels, return_dict=False)[0],)
    posterior = vae.encode(pixels[:, :, None] if kind in WITH_TIME_AXIS else pixels).latent_dist
    outputs = (posterior.mean, posterior.std) if with_std else (posterior.mean,)
    if kind == "AutoencoderKLFlux2":
        packed = (torch.nn.functional.pixel_unshuffle(one, 2) for one in outputs)
        if packing == PATCH_FIRST:
            return tuple(one.unflatten(1, (-1, 4)).transpose(1, 2).flatten(1, 2) for one in packed)
        return tuple(packed)
    return tuple(one[:, :, 0] if kind in WITH_TIME_AXIS else one for one in outputs)


def decode(vae: Any, latents: torch.Tensor, packing: str | None) -> torch.Tensor:
    """From latents that are not normalised, to pixels in [-1, 1]."""
    kind = type(vae).__name__
    if packing == PATCH_FIRST:
        latents = latents.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2)
    latents = torch.nn.functional.pixel_shuffle(latents, 2) if kind == "AutoencoderKLFlux2" else latents
    pixels: torch.Tensor = vae.decode(latents[:, :, None] if kind in WITH_TIME_AXIS else latents).sample
    return pixels[:, :, 0] if kind in WITH_TIME_AXIS else pixels


def stride_of(vae: Any) -> int:
    config = vae.config
    if type(vae).__name__ in WITH_TIME_AXIS:
        return int(vae.spatial_compression_ratio)
    blocks = len(config.get("encoder_block_out_channels") or config.block_out_channels)
    stride: int = 2 ** (blocks - 1)  # Every block but the last halves the image.
    return 2 * stride if type(vae).__name__ == "AutoencoderKLFlux2" else stride  # FLUX.2 then packs 2×2 patches.


def input_channels(vae: Any) -> int:
    config = vae.config
    channels = config.get("in_channels") or config.get("input_channels", 3)
    patch = config.get("patch_size") if type(vae).__name__ == "AutoencoderKLWan" else None
    return int(channels // (patch or 1) ** 2)
