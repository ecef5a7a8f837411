"""What it takes to run someone's torch code on one sample: its values as tensors, and a generator of its own."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import NUMERIC_KINDS, Column

# The functions and methods of torch that take `generator=`.
_RANDOM_NAMES = """rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson
    uniform_ normal_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_ _sample_dirichlet _standard_gamma"""
_RANDOM_FUNCTIONS = frozenset(_RANDOM_NAMES.split())


class OwnGenerator(TorchFunctionMode):
    """Within this context, and on this thread alone, torch's random functions draw from one sample's generator.

    Seeding the global generator would disturb, and be disturbed by, the training step on the main thread.
    """

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)


def to_torch(value: Any, is_picture: bool) -> Any:
    """One sample's value as `Dataset` gives it: a tensor, with a picture's channels first, or a Python value."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS:
        tensor = torch.from_numpy(value)
        return tensor.permute(2, 0, 1) if is_picture else tensor
    return value


def from_torch(name: str, values: list[Any], is_picture: bool) -> Column:
    """All samples' values of one field, in the form that a `Batch` holds."""
    first = values[0]
    fits_numpy = isinstance(first, torch.Tensor) and first.dtype != torch.bfloat16
    if is_picture:
        if not fits_numpy or first.ndim != 3:
            raise OptionError(
                f"a transform must leave {name} a tensor of channels × height × width that numpy can hold"
            )
        return [value.as_subclass(torch.Tensor).permute(1, 2, 0).numpy(force=True) for value in values]
    if fits_numpy:
        arrays = [value.numpy(force=True) for value in values]
        same_shape = len({array.shape for array in arrays}) == 1
        return np.stack(arrays) if same_shape else arrays
    if all(isinstance(value, int | float | np.number) for value in values):
        return np.array(values)
    return values


def is_from(transform: object, package: str) -> bool:
    """Whether its class, or a base of that, is defined in this package. The package need not be imported."""
    return any(base.__module__.startswith(package + ".") for base in type(transform).__mro__)
