"""Latents: the posterior mean, shifted and scaled for training."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder
from shardwriter.encoders.runtime import Runtime, weights_hash
from shardwriter.encoders.vae import autoencoders, layers
from shardwriter.encoders.vae.files import pipeline_of, read_vae
from shardwriter.encoders.vae.normalisation import normalisation_of
from shardwriter.errors import OptionError
from shardwriter.imaging.codec import as_rgb
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import VaeOptions

ACCELERATOR_BATCH_PIXELS = 16 * 512 * 512
BATCHES_PER_CHUNK = 8  # a chunk holds several buckets, and each should fill a batch
LARGEST_CHUNK = 256


def load(model: str, options: VaeOptions, geometry: Geometry | None) -> list[Encoder]:
    runtime = Runtime.choose(options)
    read = partial(read_vae, model, options.vae_family)
    vae = read()
    stride = autoencoders.stride_of(vae)
    if not autoencoders.takes_images(vae):
        raise OptionError(f"--vae {model} takes {autoencoders.input_channels(vae)} channels, and an image has 3")
    if autoencoders.needs_float32(vae):
        runtime = replace(runtime, precision="fp32")
    if geometry:
        _check_geometry(geometry, stride)
    if options.latent_std and not autoencoders.kind_of(vae).has_posterior:
        raise OptionError(f"--latent-std needs a variational autoencoder, and --vae {model} is {type(vae).__name__}")
    identity = {
        "model": public_name(model),
        "weights": weights_hash(vae.state_dict().items()),
        "layers": f"{vae.config.get('act_fn')} {vae.config.get('norm_num_groups')}",  # what the weights do not show
        "precision": runtime.precision,
        **normalisation_of(vae, pipeline_of(model, options.vae_family), options),
    }
    if autoencoders.input_channels(vae) == 4:
        identity["alpha"] = "opaque"
    network = Model(vae, read, partial(layers.place, runtime.device), runtime)
    batch_size = options.batch_size or _default_batch_size(runtime, geometry)
    flips = (False, True) if options.flip else (False,)
    return [LatentEncoder(network, identity, stride, flip, options.latent_std, batch_size) for flip in flips]


def _default_batch_size(runtime: Runtime, geometry: Geometry | None) -> int:
    if runtime.on_cpu:
        return 1  # One image's activations stay in the cache.
    if geometry is None:
        area = 1024 * 1024
    elif geometry.buckets:
        area = geometry.buckets.area
    else:
        area = max(map(math.prod, [geometry.size] if geometry.size else geometry.given))
    return max(1, ACCELERATOR_BATCH_PIXELS // area)


def _check_geometry(geometry: Geometry, stride: int) -> None:
    if geometry.buckets and geometry.buckets.step % stride:
        raise OptionError(f"--bucket-step {geometry.buckets.step} is not a multiple of the VAE's stride, {stride}")
    sizes = [geometry.place(geometry.size).size] if geometry.size else geometry.given
    for width, height in sizes:
        _check_size(width, height, stride)


def _check_size(width: int, height: int, stride: int) -> None:
    if width % stride or height % stride:
        raise OptionError(f"the size {width}x{height} is not a multiple of the VAE's stride, {stride}")


class LatentEncoder(QueueingEncoder):
    reads = "pixels"

    def __init__(
        self, model: Model, identity: dict[str, Any], stride: int, flip: bool, with_std: bool, batch_size: int
    ) -> None:
        self.name = "latent_flip" if flip else "latent"
        self.fields: Sequence[str] = (self.name, f"{self.name}_std") if with_std else (self.name,)
        self.identity = identity
        self.queues = model.runtime.on_cuda
        self.chunk_size = max(batch_size, min(LARGEST_CHUNK, batch_size * BATCHES_PER_CHUNK)) if batch_size > 1 else 1
        self._model, self._stride, self._batch_size = model, stride, batch_size
        self._flip, self._with_std = flip, with_std
        self._shift = torch.tensor(identity["shift"]).reshape(-1, 1, 1)
        self._scale = torch.tensor(identity["scale"]).reshape(-1, 1, 1)

    def prepare(self, pixels: np.ndarray, notes: Counter[str]) -> np.ndarray:
        _check_size(pixels.shape[1], pixels.shape[0], self._stride)
        return as_rgb(pixels)

    def start(self, images: Sequence[np.ndarray]) -> Callable[[], Sequence[Fields]]:
        batches = self._batches(images)
        stacked = (torch.from_numpy(np.stack([images[position] for position in batch])) for batch in batches)
        outputs = self._model.start(self._forward, stacked)

        def finish() -> list[Fields]:
            results: dict[int, Fields] = {}
            for batch, (mean, *std) in zip(batches, outputs()):
                arrays = [self._as_stored(tensor * self._scale) for tensor in (mean - self._shift, *std)]
                for row, position in enumerate(batch):
                    results[position] = {name: array[row] for name, array in zip(self.fields, arrays)}
            return [results[position] for position in range(len(images))]

        return finish

    def _as_stored(self, normalised: torch.Tensor) -> np.ndarray:
        if self.identity.get("packing") == autoencoders.Packing.UNPACKED:
            normalised = torch.nn.functional.pixel_shuffle(normalised, 2)
        return normalised.half().numpy()

    def _batches(self, images: Sequence[np.ndarray]) -> list[list[int]]:
        """The positions of the images, in batches of one shape each."""
        by_shape = defaultdict(list)
        for position, image in enumerate(images):
            by_shape[image.shape].append(position)
        size = self._batch_size
        return [alike[first : first + size] for alike in by_shape.values() for first in range(0, len(alike), size)]

    def _forward(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._flip:  # The mirror of a latent is far from the latent of the mirror, so it is the pixels that flip.
            pixels = pixels.flip(2)
        pixels = pixels.permute(0, 3, 1, 2) / 127.5 - 1
        pixels = pixels.to(next(vae.encoder.parameters()).dtype)
        return autoencoders.encode(vae, pixels, self._with_std, self.identity.get("packing"))
