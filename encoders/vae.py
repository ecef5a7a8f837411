"""Latents from diffusers' AutoencoderKL: the posterior mean, shifted and scaled for training."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import is_local, public_name
from shardwriter.encoders.runtime import Model, Runtime, loading, weights_hash
from shardwriter.errors import OptionError
from shardwriter.imaging.codec import as_rgb
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions

# On a CPU one image at a time is fastest, because its activations stay in the cache.
ACCELERATOR_BATCH_PIXELS = 16 * 512 * 512
BATCHES_PER_CHUNK = 8  # a chunk holds several buckets, and each should fill a batch


def load_vae(model: str, options: BuildOptions, geometry: Geometry) -> list["LatentEncoder"]:
    runtime = Runtime.choose(options)
    vae = _read(model)
    config = vae.config
    _check_stride(2 ** (len(config.block_out_channels) - 1), geometry)
    shift, scale = _normalisation(config)
    identity = {
        "model": public_name(model),
        "weights": weights_hash(vae.state_dict().items()),
        "precision": runtime.precision,
        "shift": shift,
        "scale": scale,
    }
    network = Model(_place(vae, runtime, runtime.dtype), lambda dtype: _place(_read(model), runtime, dtype), runtime)
    width, height = options.size or options.buckets or (512, 512)
    batch_size = options.batch_size or (1 if runtime.on_cpu else max(1, ACCELERATOR_BATCH_PIXELS // (width * height)))
    chunk_size = batch_size * (BATCHES_PER_CHUNK if geometry.buckets and batch_size > 1 else 1)
    flips = (False, True) if options.flip else (False,)
    return [LatentEncoder(network, identity, flip, batch_size, min(chunk_size, max(batch_size, 256))) for flip in flips]


class LatentEncoder:
    reads = "pixels"

    def __init__(self, model: Model, identity: dict[str, Any], flip: bool, batch_size: int, chunk_size: int) -> None:
        self.name = "latent_flip" if flip else "latent"
        self.fields: Sequence[str] = (self.name,)
        self.identity, self.chunk_size = identity, chunk_size
        self._model, self._flip, self._batch_size = model, flip, batch_size
        self._shift, self._scale = (torch.tensor(identity[name]).reshape(-1, 1, 1) for name in ("shift", "scale"))

    def prepare(self, pixels: np.ndarray, notes: Counter[str]) -> np.ndarray:
        return as_rgb(pixels)

    def encode(self, images: Sequence[np.ndarray]) -> Sequence[Mapping[str, np.ndarray]]:
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for position, image in enumerate(images):
            by_shape.setdefault(image.shape, []).append(position)
        latents: dict[int, np.ndarray] = {}
        for positions in by_shape.values():
            for start in range(0, len(positions), self._batch_size):
                batch = positions[start : start + self._batch_size]
                means = self._model.run(self._mean, torch.from_numpy(np.stack([images[i] for i in batch])))
                latents.update(zip(batch, ((means - self._shift) * self._scale).half().numpy()))
        return [{self.name: latents[position]} for position in range(len(images))]

    def _mean(self, vae: Any, pixels: torch.Tensor) -> torch.Tensor:
        # The mirror of a latent is far from the latent of the mirror, so it is the pixels that flip.
        pixels = pixels.flip(2) if self._flip else pixels
        mean: torch.Tensor = vae.encode(pixels.permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.mean
        return mean


def _read(model: str) -> Any:
    with loading("--vae", model):
        from diffusers import AutoencoderKL

        where = os.path.expanduser(model)
        if is_local(model) and not os.path.isdir(where):
            raise OptionError(f"--vae {model} is not a folder")
        try:
            config, subfolder = AutoencoderKL.load_config(where), None
        except OSError as error:
            try:  # A pipeline keeps its autoencoder in vae/.
                config, subfolder = AutoencoderKL.load_config(where, subfolder="vae"), "vae"
            except OSError:
                raise error from None
        if config.get("_class_name") != "AutoencoderKL":
            raise OptionError(
                f"--vae {model} is {config.get('_class_name', 'not a diffusers model')}, not AutoencoderKL"
            )
        vae = AutoencoderKL.from_pretrained(where, subfolder=subfolder, torch_dtype=torch.float32).eval()
    vae.decoder = vae.post_quant_conv = None
    if missing := [name for name, tensor in vae.state_dict().items() if tensor.is_meta]:
        raise OptionError(f"--vae {model} lacks some of its weights, such as {missing[0]}")
    return vae


def _normalisation(config: Any) -> tuple[Any, Any]:
    """Shift and scale, each one number or one per channel, such that latent = (mean − shift) · scale."""
    if config.latents_mean is not None and config.latents_std is not None:
        return list(config.latents_mean), [config.scaling_factor / std for std in config.latents_std]
    return config.shift_factor or 0.0, config.scaling_factor


def _check_stride(stride: int, geometry: Geometry) -> None:
    if geometry.buckets and geometry.buckets.step % stride:
        raise OptionError(f"--bucket-step {geometry.buckets.step} is not a multiple of the VAE's stride, {stride}")
    if geometry.size and any(side % stride for side in geometry.place(geometry.size).size):
        raise OptionError("--size {}x{} is not a multiple of the VAE's stride, {}".format(*geometry.size, stride))


def _place(vae: Any, runtime: Runtime, dtype: torch.dtype) -> torch.nn.Module:
    """The first and last layers stay in float32. They are cheap, and that halves the error."""
    torch.nn.Module.to(vae, runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    encoder = vae.encoder
    encoder.down_blocks.to(dtype)
    encoder.mid_block.to(dtype)
    encoder.conv_in.register_forward_hook(lambda module, inputs, output: output.to(dtype))
    encoder.conv_norm_out.register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    return vae  # type: ignore[no-any-return]
