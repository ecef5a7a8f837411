"""Lets a plain function or a torchvision transform stand in the list of transforms."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform

_RANDOM_NAMES = """rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson
    uniform_ normal_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_ _sample_dirichlet _standard_gamma"""
_RANDOM_FUNCTIONS = frozenset(_RANDOM_NAMES.split())
_V2 = "torchvision.transforms.v2."
_OF_THE_FRAME = ("crop_top_left", "target_size")


def as_transform(given: Any) -> Transform:
    if isinstance(given, Transform):
        return given
    if isinstance(given, type):
        raise OptionError(f"transforms= takes {given.__name__}(), not the class itself")
    if not callable(given):
        raise OptionError(f"transforms= takes transforms and functions, not {given!r}")
    if isinstance(given, torch.nn.Sequential) and any(_is_from(one, "torchvision.") for one in given.modules()):
        given = _composed(given)
    return _Torchvision(given) if _is_from(given, "torchvision.") else _Function(given)


def _is_from(transform: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(transform).__mro__)


def _composed(sequence: torch.nn.Sequential) -> Any:
    """Sequential passes on one argument, so it could not move the other pictures with the image."""
    from torchvision.transforms import Compose, v2

    steps = [_composed(one) if isinstance(one, torch.nn.Sequential) else one for one in sequence]
    return v2.Compose(steps) if all(_is_from(one, _V2) for one in steps) else Compose(steps)


class _OwnGenerator(TorchFunctionMode):
    """On this thread alone, torch's random functions draw from the sample's own generator. Seeding
    the global one would disturb, and be disturbed by, the training step on the main thread."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Function(Transform):
    """Takes a sample as `Dataset` gives it, and returns it. If it has a parameter `rng`, that is the
    sample's own numpy generator."""

    function: Callable[..., Any]

    def check(self, schema: Schema) -> None:
        schema.any_size, schema.open_ended = False, True

    def apply(self, batch: Batch, draws: Draws) -> None:
        takes_rng = "rng" in inspect.signature(self.function).parameters
        results, sizes = [], {name: batch.conditioning(name) for name in batch.sizes}
        before = [picture.shape[:2] for picture in batch.fields.get("image", ())]
        for at, seed in enumerate(draws.seeds.tolist()):
            sample = {
                name: _for_torch(column[at], name in batch.picture_names)
                for name, column in (batch.fields | sizes).items()
            }
            with _OwnGenerator(seed):
                result = self.function(sample, rng=np.random.default_rng(seed)) if takes_rng else self.function(sample)
            if not isinstance(result, Mapping):
                raise OptionError(
                    f"the transform {self.function!r} returned {type(result).__name__}, not the sample's dict"
                )
            results.append(result)
        kept = {name: batch.fields[name] for name in ("key", "padding")}
        batch.fields = kept | {
            name: _column(name, [one[name] for one in results], name in batch.picture_names)
            for name in results[0]
            if name not in kept | sizes
        }
        after = [picture.shape[:2] for picture in batch.fields.get("image", ())]
        stale = [name for name in batch.pictures if [one.shape[:2] for one in batch.fields[name]] != after]
        if (
            before
            and after
            and after != before
            and (
                stale := stale + [name for name in (*batch.fields, *sizes) if name in (*batch.spatial, *_OF_THE_FRAME)]
            )
        ):
            raise OptionError(
                f"{self.function!r} changes the image's size and not the {stale[0]}: leave that out of fields="
            )


@dataclass(frozen=True)
class _Torchvision(Transform):
    """Gets the image. A v2 transform also gets the other pictures, which move with the image and keep
    their colours."""

    transform: Callable[..., Any]

    def __str__(self) -> str:
        return type(self.transform).__name__

    def check(self, schema: Schema) -> None:
        schema.refuse(schema.latents, self, "which shows the image as it is stored")
        schema.refuse(
            [name for name in schema.present if name in ("crop_top_left", "target_size")] * (not schema.everything),
            self,
            "which cannot follow it",
        )
        schema.hide("crop_top_left", "target_size")
        schema.need("image", self)
        if "low_res" in schema.present:
            raise OptionError(f"{self} would change the image but not its low_res: put it before SuperResolution")
        is_v2 = _is_from(self.transform, _V2)
        if not is_v2 and re.search(r"Random(Choice|Order)\(", repr(self.transform)):
            raise OptionError(f"{self} draws from Python's global generator: use torchvision.transforms.v2")
        if len(schema.pictures) > 1 and not is_v2:
            raise OptionError(
                f"{self} would move the image but not {schema.pictures[1]}: use torchvision.transforms.v2"
            )
        if len(schema.pictures) > 1 and re.search(r"ToPureTensor\(\)[\s)]+\w", repr(self.transform)):
            raise OptionError(f"after ToPureTensor, {self} would leave {schema.pictures[1]} behind: put that last")
        schema.any_size = False

    def apply(self, batch: Batch, draws: Draws) -> None:
        from torchvision.tv_tensors import Mask

        from shardwriter.loaders.transforms.guide import Guide

        names = ["image", *(name for name in batch.pictures if name != "image")]
        results = []
        for at, seed in enumerate(draws.seeds.tolist()):
            image, *others = (_for_torch(batch.fields[name][at], is_picture=True) for name in names)
            others = [Mask(one) if name == "mask" else Guide(one) for name, one in zip(names[1:], others)]
            with _OwnGenerator(seed):
                results.append(self.transform(image, *others) if others else [self.transform(image)])
        for name, pictures in zip(names, zip(*results)):
            batch.fields[name] = _column(name, list(pictures), is_picture=True)


def _for_torch(value: Any, is_picture: bool) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value).permute(2, 0, 1) if is_picture else torch.from_numpy(value)
    return value


def _column(name: str, values: list[Any], is_picture: bool) -> Any:
    """Back to what the other transforms work on."""
    if is_picture:
        if not isinstance(values[0], torch.Tensor) or values[0].ndim != 3 or values[0].dtype == torch.bfloat16:
            raise OptionError(
                f"a transform must leave {name} a tensor of channels × height × width that numpy can hold"
            )
        return [value.as_subclass(torch.Tensor).permute(1, 2, 0).numpy(force=True) for value in values]
    if isinstance(values[0], torch.Tensor) and values[0].dtype != torch.bfloat16:
        values = [value.numpy(force=True) for value in values]
        return np.stack(values) if len({value.shape for value in values}) == 1 else values
    return np.array(values) if all(isinstance(value, int | float | np.number) for value in values) else values
