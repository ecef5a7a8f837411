"""Lets a plain function or a torchvision transform stand in the list of transforms."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import ALWAYS_PRESENT, Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws
from shardwriter.loaders.transforms.tensors import OwnGenerator, from_torch, is_from, to_torch


def as_transform(given: object) -> Transform:
    """One entry of `transforms=`, as a `Transform`."""
    if isinstance(given, Transform):
        return given
    if isinstance(given, type):
        raise OptionError(f"transforms= takes {given.__name__}(), not the class itself")
    if not callable(given):
        raise OptionError(f"transforms= takes transforms and functions, not {given!r}")
    parts = given.modules() if isinstance(given, torch.nn.Sequential) else [given]
    if any(is_from(part, "torchvision") for part in parts):
        # Importing torchvision is slow, so only those who use it pay for that.
        from shardwriter.loaders.transforms.torchvision_adapter import Torchvision

        return Torchvision.of(given)
    return _Function(given)


@dataclass(frozen=True)
class _Function(Transform):
    """A function that takes a sample as `Dataset` gives it, and returns it.

    If it has a parameter `rng`, it gets the sample's own numpy generator there.
    """

    function: Callable[..., object]

    def check(self, schema: Schema) -> None:
        # Nobody knows yet what it will do. The batch is checked once it has run.
        schema.any_size = False
        schema.has_function = True

    def apply(self, batch: Batch, draws: Draws) -> None:
        takes_rng = "rng" in inspect.signature(self.function).parameters
        sizes_before = _sizes(batch, "image")
        results = [self._call(batch, at, seed, takes_rng) for at, seed in enumerate(draws.seeds.tolist())]

        # The function sees these fields, but they are the loader's to keep true.
        fields = {name: batch.fields[name] for name in (*ALWAYS_PRESENT, *batch.spec.size_fields)}
        for name in results[0]:
            if name not in fields:
                column = [result[name] for result in results]
                if name in batch.spec.reference_names:
                    is_picture = batch.describe(name).has_reference_pictures
                    fields[name] = [list(from_torch(name, some, is_picture)) if some else [] for some in column]
                else:
                    fields[name] = from_torch(name, column, name in batch.spec.picture_names)
        batch.fields = fields

        sizes_after = _sizes(batch, "image")
        if sizes_before and sizes_after and sizes_after != sizes_before:
            self._refuse_left_behind(batch, sizes_after)

    def _call(self, batch: Batch, at: int, seed: int, takes_rng: bool) -> Mapping[str, Any]:
        pictures = batch.spec.picture_names
        sample = {name: to_torch(column[at], name in pictures) for name, column in batch.fields.items()}
        for name in batch.spec.reference_names.intersection(sample):
            sample[name] = [to_torch(array, batch.describe(name).has_reference_pictures) for array in sample[name]]
        with OwnGenerator(seed):
            result = self.function(sample, rng=np.random.default_rng(seed)) if takes_rng else self.function(sample)
        if not isinstance(result, Mapping):
            returned = type(result).__name__
            raise OptionError(f"the transform {self.function!r} returned {returned}, not the sample's dict")
        return result

    def _refuse_left_behind(self, batch: Batch, image_sizes: list[tuple[int, int]]) -> None:
        """The function has changed the image's size, so whatever belongs to the old size no longer matches."""
        stale = [name for name in batch.pictures if _sizes(batch, name) != image_sizes]
        for name, field in batch.spec.loaded.items():
            if name in batch.fields and (field.spatial or field.follows_crop or field.per_reference):
                stale.append(name)
        if stale:
            raise OptionError(
                f"{self.function!r} changes the image's size and not the {stale[0]}: leave that out of fields="
            )


def _sizes(batch: Batch, name: str) -> list[tuple[int, int]]:
    """The (height, width) of each sample's picture of this name. Empty if the batch has no such field."""
    return [picture.shape[:2] for picture in batch.fields.get(name, ())]
