"""Runs a torchvision transform on a sample's pictures. Importing this imports torchvision.

A transform of torchvision's first interface takes one image. A v2 transform takes several pictures, moves them all
in the same way, and tells by each one's type whether to change its colours too.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import Compose, v2

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws
from shardwriter.loaders.transforms.tensors import OwnGenerator, from_torch, is_from, to_torch

_V2 = "torchvision.transforms.v2"


@dataclass(frozen=True)
class Torchvision(Transform):
    transform: Callable[..., Any]

    @classmethod
    def of(cls, given: Callable[..., Any]) -> "Torchvision":
        return cls(_without_sequentials(given))

    def __str__(self) -> str:
        return type(self.transform).__name__

    def check(self, schema: Schema) -> None:
        schema.refuse_spatial(self, "which shows the image as it is stored")
        # torchvision does not say how it has moved the image. Coordinates that nobody asked for are just left out.
        coordinates = schema.names_where(lambda field: field.follows_crop)
        if not schema.default_fields:
            schema.refuse(coordinates, self, "which cannot follow it")
        schema.hide(*coordinates)
        schema.need("image", self)
        schema.refuse_other_sizes(self)
        self._refuse_unsound_steps([name for name in schema.pictures if name != "image"])
        schema.any_size = False

    def _refuse_unsound_steps(self, other_pictures: list[str]) -> None:
        """Containers keep their steps in different attributes, but all of them list those in their repr."""
        steps = repr(self.transform)
        if not is_from(self.transform, _V2):
            if re.search(r"Random(Choice|Order)\(", steps):
                raise OptionError(f"{self} draws from Python's global generator: use {_V2}")
            if other_pictures:
                raise OptionError(f"{self} would move the image but not {other_pictures[0]}: use {_V2}")
        # ToPureTensor takes away the types by which a later step would know the other pictures.
        has_step_after_pure_tensor = re.search(r"ToPureTensor\(\)[\s)]+\w", steps)
        if other_pictures and has_step_after_pure_tensor:
            raise OptionError(f"after ToPureTensor, {self} would leave {other_pictures[0]} behind: put that last")

    def apply(self, batch: Batch, draws: Draws) -> None:
        types = {
            name: tv_tensors.Mask if batch.describe(name).is_mask else Guide
            for name in batch.pictures
            if name != "image"
        }
        results = []  # for each sample, its image and then its other pictures
        for at, seed in enumerate(draws.seeds.tolist()):
            image = to_torch(batch.fields["image"][at], is_picture=True)
            others = [typed(to_torch(batch.fields[name][at], is_picture=True)) for name, typed in types.items()]
            with OwnGenerator(seed):
                results.append(self.transform(image, *others) if others else [self.transform(image)])
        for name, pictures in zip(["image", *types], zip(*results)):
            batch.fields[name] = from_torch(name, list(pictures), is_picture=True)


def _without_sequentials(transform: Any) -> Any:
    """`nn.Sequential` passes on one argument, so it could not move the other pictures with the image."""
    if not isinstance(transform, torch.nn.Sequential):
        return transform
    steps = [_without_sequentials(step) for step in transform]
    return v2.Compose(steps) if all(is_from(step, _V2) for step in steps) else Compose(steps)


class Guide(tv_tensors.Mask):  # type: ignore[misc]
    """The type of a conditioning image or a hint. It keeps its colours, as a mask does.

    But a mask is resampled by nearest neighbour, which loses thin lines, so this takes the image's interpolation.
    """


def _like_an_image(operation: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(guide: Guide, *args: Any, **kwargs: Any) -> Any:
        return tv_tensors.wrap(operation(guide.as_subclass(torch.Tensor), *args, **kwargs), like=guide)

    return kernel


for _name in ("resize", "resized_crop", "affine", "rotate", "perspective", "elastic"):
    v2.functional.register_kernel(_name, Guide)(_like_an_image(getattr(v2.functional, _name)))
