"""The families of autoencoder in diffusers: how each is called, and how its latents are normalised."""

from typing import Any, NamedTuple

import torch

from shardwriter.errors import OptionError

_WITH_TIME_AXIS = ("AutoencoderKLQwenImage", "AutoencoderKLWan")
WITH_POSTERIOR = ("AutoencoderKL", "AutoencoderKLFlux2", *_WITH_TIME_AXIS)
CLASSES = (*WITH_POSTERIOR, "AutoencoderTiny", "AutoencoderDC", "VQModel")

Numbers = float | list[float]  # one, or one per channel


class Normalisation(NamedTuple):
    """latent = (z − shift) · scale"""

    shift: Numbers
    scale: Numbers


def encode(vae: Any, pixels: torch.Tensor, with_std: bool) -> tuple[torch.Tensor, ...]:
    """The mean, and if asked the standard deviation, of pixels in [-1, 1]. Neither is normalised."""
    kind = type(vae).__name__
    if kind not in WITH_POSTERIOR:
        return (vae.encode(pixels, return_dict=False)[0],)
    posterior = vae.encode(pixels[:, :, None] if kind in _WITH_TIME_AXIS else pixels).latent_dist
    outputs = (posterior.mean, posterior.std) if with_std else (posterior.mean,)
    if kind == "AutoencoderKLFlux2":
        return tuple(torch.nn.functional.pixel_unshuffle(one, 2) for one in outputs)
    return tuple(one[:, :, 0] if kind in _WITH_TIME_AXIS else one for one in outputs)


def decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    """From latents that are not normalised, to pixels in [-1, 1]."""
    kind = type(vae).__name__
    latents = torch.nn.functional.pixel_shuffle(latents, 2) if kind == "AutoencoderKLFlux2" else latents
    pixels: torch.Tensor = vae.decode(latents[:, :, None] if kind in _WITH_TIME_AXIS else latents).sample
    return pixels[:, :, 0] if kind in _WITH_TIME_AXIS else pixels


def stride_of(vae: Any) -> int:
    config = vae.config
    if type(vae).__name__ in _WITH_TIME_AXIS:
        return int(vae.spatial_compression_ratio)
    blocks = len(config.get("encoder_block_out_channels") or config.block_out_channels)
    return 1 << (blocks if type(vae).__name__ == "AutoencoderKLFlux2" else blocks - 1)


def normalisation_of(vae: Any, model: str, shift: float | None, scale: float | None) -> Normalisation:
    """As the model's own pipelines apply it, unless `shift` or `scale` says otherwise."""
    config, kind = vae.config, type(vae).__name__
    own: Normalisation
    if kind == "AutoencoderKLFlux2":
        own = Normalisation(vae.bn.running_mean.tolist(), (vae.bn.running_var + config.batch_norm_eps).rsqrt().tolist())
    elif kind == "AutoencoderTiny":
        own = Normalisation(0.0, 1.0)
    elif scale is None and _scale_is_a_guess(vae):
        raise OptionError(
            f"the config of --vae {model} states no scale, and the default of {kind} may not be the one it was "
            "trained with: pass --vae-scale (0.18215 for SD 1 and 2, 0.13025 for SDXL)"
        )
    elif config.get("latents_mean") is not None and config.get("latents_std") is not None:
        factor = config.get("scaling_factor", 1.0) if scale is None else scale
        return Normalisation(
            list(config.latents_mean) if shift is None else shift, [factor / std for std in config.latents_std]
        )
    else:
        own = Normalisation(config.get("shift_factor") or 0.0, config.scaling_factor)
    return Normalisation(own.shift if shift is None else shift, own.scale if scale is None else scale)


def _scale_is_a_guess(vae: Any) -> bool:
    config, kind = vae.config, type(vae).__name__
    unstated = config.get("_use_default_values", ())
    if kind in _WITH_TIME_AXIS:  # Wan's first configs leave them out, and the class's defaults are theirs
        return "latents_std" in unstated and config.z_dim != len(config.latents_std)
    # Before 0.13 diffusers had no such setting, and its Stable Diffusion pipelines had 0.18215 written in.
    version = tuple(int(part) for part in config.get("_diffusers_version", "99").split(".")[:2])
    early = kind == "AutoencoderKL" and version < (0, 13)
    of_stable_diffusion = (
        early and config.latent_channels == 4 and list(config.block_out_channels) == [128, 256, 512, 512]
    )
    return "scaling_factor" in unstated and not of_stable_diffusion
