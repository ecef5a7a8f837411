"""Latents: the posterior mean, shifted and scaled for training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime, weights_hash
from shardwriter.encoders.vae import autoencoders
from shardwriter.encoders.vae.files import pipeline_of, read_vae
from shardwriter.encoders.vae.normalisation import normalisation_of
from shardwriter.errors import OptionError
from shardwriter.imaging.codec import as_rgb
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions

# On a CPU one image at a time is fastest, because its activations stay in the cache.
ACCELERATOR_BATCH_PIXELS = 16 * 512 * 512
BATCHES_PER_CHUNK = 8  # a chunk holds several buckets, and each should fill a batch


def load_vae(model: str, options: BuildOptions, geometry: Geometry) -> list["LatentEncoder"]:
    runtime, read = Runtime.choose(options), partial(read_vae, model, options.vae_family)
    vae = read()
    if (channels := autoencoders.input_channels(vae)) != 3:
        raise OptionError(f"--vae {model} takes {channels} channels, and an image has 3")
    _check_stride(autoencoders.stride_of(vae), geometry)
    if options.latent_std and type(vae).__name__ not in autoencoders.WITH_POSTERIOR:
        raise OptionError(f"--latent-std needs a variational autoencoder, and --vae {model} is {type(vae).__name__}")
    identity = {
        "model": public_name(model),
        "weights": weights_hash(vae.state_dict().items()),
        "layers": f"{vae.config.get('act_fn')} {vae.config.get('norm_num_groups')}",  # what the weights do not show
        "precision": runtime.precision,
        **normalisation_of(vae, pipeline_of(model, options.vae_family), options),
    }
    network = Model(vae, read, partial(_place, runtime.device), runtime, compiles=True)
    width, height = options.size or options.buckets or max(geometry.given)
    batch_size = options.batch_size or (1 if runtime.on_cpu else max(1, ACCELERATOR_BATCH_PIXELS // (width * height)))
    flips = (False, True) if options.flip else (False,)
    return [LatentEncoder(network, identity, flip, options.latent_std, batch_size) for flip in flips]


class LatentEncoder:
    reads = "pixels"

    def __init__(self, model: Model, identity: dict[str, Any], flip: bool, with_std: bool, batch_size: int) -> None:
        self.name = "latent_flip" if flip else "latent"
        self.fields: Sequence[str] = (self.name, f"{self.name}_std") if with_std else (self.name,)
        self.identity = identity
        self.chunk_size = max(batch_size, min(256, batch_size * BATCHES_PER_CHUNK)) if batch_size > 1 else 1
        self._model, self._flip, self._batch_size = model, flip, batch_size
        self._shift, self._scale = (torch.tensor(identity[name]).reshape(-1, 1, 1) for name in ("shift", "scale"))

    def prepare(self, pixels: np.ndarray, notes: Counter[str]) -> np.ndarray:
        return as_rgb(pixels)

    def encode(self, images: Sequence[np.ndarray]) -> Sequence[Mapping[str, np.ndarray]]:
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for position, image in enumerate(images):
            by_shape.setdefault(image.shape, []).append(position)
        size = self._batch_size
        batches = [some[start : start + size] for some in by_shape.values() for start in range(0, len(some), size)]
        stacked = (torch.from_numpy(np.stack([images[position] for position in batch])) for batch in batches)
        results: dict[int, Mapping[str, np.ndarray]] = {}
        for batch, (mean, *std) in zip(batches, self._model.run(self._forward, stacked)):
            arrays = [(one * self._scale).half().numpy() for one in (mean - self._shift, *std)]
            results |= {position: dict(zip(self.fields, own)) for position, *own in zip(batch, *arrays)}
        return [results[position] for position in range(len(images))]

    def _forward(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The mirror of a latent is far from the latent of the mirror, so it is the pixels that flip.
        pixels = (pixels.flip(2) if self._flip else pixels).permute(0, 3, 1, 2) / 127.5 - 1
        pixels = pixels.to(next(vae.encoder.parameters()).dtype)
        return autoencoders.encode(vae, pixels, len(self.fields) > 1, self.identity.get("packing"))


def _check_stride(stride: int, geometry: Geometry) -> None:
    if geometry.buckets and geometry.buckets.step % stride:
        raise OptionError(f"--bucket-step {geometry.buckets.step} is not a multiple of the VAE's stride, {stride}")
    for width, height in [geometry.place(geometry.size).size] if geometry.size else geometry.given:
        if width % stride or height % stride:
            raise OptionError(f"the size {width}x{height} is not a multiple of the VAE's stride, {stride}")


def _place(device: torch.device, vae: Any, dtype: torch.dtype) -> Any:
    move: Any = torch.nn.Module.to  # diffusers' own warns about every cast
    move(vae, device)
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            move(module, memory_format=torch.channels_last)
    encoder = vae.encoder
    if type(encoder).__name__ != "Encoder" or not hasattr(encoder, "conv_norm_out"):
        return move(vae, dtype)
    # In the usual encoder the first and last layers stay in float32. They are cheap, and it halves the error.
    # So do the weights of the norms on a CPU, whose kernel alone takes them beside 16-bit inputs.
    for module in (*encoder.down_blocks.modules(), *encoder.mid_block.modules()):
        if not (isinstance(module, torch.nn.GroupNorm) and device.type == "cpu"):
            for weights in module.parameters(recurse=False):
                weights.data = weights.data.to(dtype)
    encoder.conv_in.register_forward_hook(lambda module, inputs, output: output.to(dtype))
    encoder.conv_norm_out.register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    return vae
