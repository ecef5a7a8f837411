"""The keywords that `Loader` and `Dataset` share, declared and checked once.

Both classes spell the keywords out in their own signatures and docstrings, because that is where editors and type
checkers look. A new keyword is therefore a line in `DataConfig`, and a parameter and an `Args:` entry in each class.
tests/test_loader_keywords.py fails until all of them agree.
"""

# `_keyword` makes a dataclass field, which ruff mistakes for a shared default.
# ruff: noqa: RUF009

import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Self

import numpy as np

from shardwriter import values
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.imaging.buckets import Size
from shardwriter.loaders.decode.transform import Transform
from shardwriter.messages import counted
from shardwriter.storage import Location

P = ParamSpec("P")

# A mapping's key type must match exactly, so `Mapping[Location, float]` would refuse a plain dict[str, float].
Data = Location | Sequence[Location] | Mapping[Any, float]
"""One dataset's path or URL, a list of them to be read as one, or a dict of them with their weights."""

AnyTransform = Transform | Callable[..., object]
"""One of ours, a torchvision transform, or a function of a sample."""


def _keyword(default: object, parse: values.Parser | None = None, *, needs: str | None = None) -> Any:
    """Declares a keyword. `parse` checks and converts its value, and it means nothing without the keyword `needs`."""
    return dataclasses.field(metadata={"default": default, "parse": parse, "needs": needs})


def _as_list(transforms: object) -> list[object]:
    return list(transforms) if isinstance(transforms, Sequence) else [transforms]


def _as_keys(keys: Any) -> np.ndarray:
    """An iterator can be gone through only once, and a list of texts would take several times the memory."""
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise ValueError("a list of keys")
    return np.unique(np.array([str(key).encode() for key in keys], "S"))


def _as_versions(version: Any) -> list[int | None]:
    if not isinstance(version, list | tuple):
        version = [version]
    return [None if one is None else values.whole(1)(one) for one in version]


@dataclass(frozen=True)
class DataConfig:
    """Which data is read, and how. The values are checked and converted, and `Loader` documents each."""

    locations: list[Location]
    weights: list[float] | None  # one for each location, if the data was a dict
    several: bool  # whether it was a list or a dict, even of one dataset

    version: Sequence[int | None] | None = _keyword(None, _as_versions)
    fields: Sequence[str] | None = _keyword(None)
    transforms: list[AnyTransform] = _keyword((), _as_list)
    seed: int = _keyword(0, values.whole(-(2**63)))

    where: str | None = _keyword(None)
    keys: np.ndarray | None = _keyword(None, _as_keys)  # sorted, as bytes
    split: str | None = _keyword(None, values.one_of("train", "val"))
    val_share: float | None = _keyword(None, values.share, needs="split")
    resolutions: list[int] | None = _keyword(None, values.resolutions)
    size: Size | None = _keyword(None, values.size)
    fit: str | None = _keyword(None, values.one_of("crop", "pad", "stretch"), needs="size")
    buckets: Size | None = _keyword(None, values.area)
    bucket_step: int | None = _keyword(None, values.whole(1), needs="buckets")
    text_padding: str = _keyword("max_length", values.one_of("max_length", "longest"))

    index: Location | None = _keyword(None)
    storage_options: Mapping[str, object] | None = _keyword(None)
    cache_dir: Location | None = _keyword(None)
    cache_size: int = _keyword("50GB", values.byte_count)
    read_through: int | None = _keyword(None, values.byte_count)
    retry_seconds: float = _keyword(600, values.positive)

    @classmethod
    def from_arguments(cls, data: Data, arguments: Mapping[str, Any]) -> Self:
        """Checks the shared keywords among a constructor's arguments, and ignores the others."""
        checked = {}
        for keyword in cls.keywords():
            name, parse, needs = keyword.name, keyword.metadata["parse"], keyword.metadata["needs"]
            value = arguments[name]
            left_out = value is None and keyword.metadata["default"] is None
            if needs and not left_out and arguments[needs] is None:
                raise OptionError(f"{name}= needs {needs}=")
            if parse and not left_out:
                value = values.checked(name, value, parse)
            checked[name] = value
        return cls(_locations(data), _weights(data), isinstance(data, Mapping | list | tuple), **checked)

    @classmethod
    def keywords(cls) -> list[dataclasses.Field[Any]]:
        return [one for one in dataclasses.fields(cls) if one.metadata]

    @property
    def versions(self) -> Sequence[int | None]:
        """For each dataset, the version that was asked for, or None for the newest."""
        return [None] * len(self.locations) if self.version is None else self.version

    def __post_init__(self) -> None:
        if self.size is not None and self.buckets is not None:
            raise OptionError("pass size= or buckets=, not both")
        if self.resolutions and (self.size or self.buckets):
            raise OptionError("size= and buckets= fit each sample's largest resolution, so leave out resolutions=")
        if len(self.versions) != len(self.locations):
            raise OptionError(
                f"version= takes a number or None for each dataset, and got {len(self.versions)} "
                f"for {counted(len(self.locations), 'dataset')}"
            )
        if self.index is not None and len(self.locations) > 1:
            raise OptionError("index= goes with one dataset; to mix several, index each in its own folder")


def _locations(data: Data) -> list[Location]:
    locations: list[Any] = list(data) if isinstance(data, Mapping | list | tuple) else [data]
    if not locations or not all(isinstance(one, str | os.PathLike) for one in locations):
        raise OptionError(f"expected a dataset's path or URL, a list of them, or a dict with weights, not {data!r}")
    return locations


def _weights(data: Data) -> list[float] | None:
    if not isinstance(data, Mapping):
        return None
    if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in data.values()):
        raise OptionError(f"weights are numbers above 0, not {list(data.values())}")
    return [float(weight) for weight in data.values()]


def explains_unknown_keywords(constructor: Callable[P, None]) -> Callable[P, None]:
    """Has a misspelt keyword raise an OptionError with a suggestion, in place of Python's bare TypeError."""
    known = list(inspect.signature(constructor).parameters)

    @functools.wraps(constructor)
    def checking(*args: P.args, **keywords: P.kwargs) -> None:
        for name in keywords:
            if name == "num_workers":  # which torch's DataLoader takes
                raise OptionError(
                    "there is no keyword 'num_workers' (threads are workers=, and worker processes are processes=)"
                )
            if name not in known:
                raise OptionError(f"there is no keyword {name!r}{did_you_mean(name, known)}")
        constructor(*args, **keywords)

    return checking
