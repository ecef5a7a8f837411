"""What an encoder's outputs must be before they are stored."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardwriter.encoders.protocol import Encoder
from shardwriter.errors import BuildError


def encode_checked(encoder: Encoder, prepared: Sequence[Any], captions: Sequence[int]) -> list[dict[str, np.ndarray]]:
    """The declared fields of each sample. `captions` says how many each has."""
    results = encoder.encode(prepared)
    if not hasattr(results, "__len__") or isinstance(results, Mapping):
        raise BuildError(f"the encoder {encoder.name} must give a list with a dict for each input")
    if len(results) != len(prepared):
        raise BuildError(f"the encoder {encoder.name} gave {len(results)} results for {len(prepared)} inputs")
    return [
        {name: _checked(encoder, arrays, name, count) for name in encoder.fields}
        for arrays, count in zip(results, captions)
    ]


def _checked(encoder: Encoder, arrays: Any, name: str, captions: int) -> np.ndarray:
    array = arrays.get(name) if isinstance(arrays, Mapping) else None
    if not isinstance(array, np.ndarray):
        raise BuildError(f"the encoder {encoder.name} must give a dict with a numpy array under {name!r}")
    if array.dtype.kind not in "biufc":
        raise BuildError(f"the encoder {encoder.name} must give numbers under {name!r}, not {array.dtype}")
    if encoder.reads == "captions" and array.shape[:1] != (captions,):
        raise BuildError(
            f"the encoder {encoder.name} gave {name!r} the shape {array.shape} for {captions} "
            f"{'caption' if captions == 1 else 'captions'}: its first axis must have a row for each caption"
        )
    return array
