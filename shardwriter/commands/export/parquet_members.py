"""How a field that has a member of its own, such as a feature or the image, is written to Parquet.

An array becomes one flat list of its numbers, which has a fixed size if every sample has as many. Unless it is a
vector, its shape goes beside it. Any other member is written as the bytes of its file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardwriter.errors import DatasetError, Rejected
from shardwriter.format.array_storage import from_bfloat16_bits
from shardwriter.format.npy import from_npy


@dataclass(frozen=True)
class MemberType:
    name: str
    member: str
    dtype: np.dtype | None = None  # None for bytes
    length: int | None = None  # of every sample's list, if they agree
    has_shape: bool = False
    bfloat16: bool = False

    @classmethod
    def of(cls, name: str, member: str, first: bytes, same_size: bool, bfloat16: bool) -> Self:
        """From the first sample's file. `same_size` says whether every sample has one, and of that size."""
        if not first or not member.endswith(".npy"):
            return cls(name, member)
        array = _array(name, first, bfloat16)
        if array.dtype.kind not in "biuf":
            return cls(name, member)
        # Few readers know float16, and faiss wants float32.
        dtype = np.dtype(np.float32) if array.dtype == np.float16 else array.dtype.newbyteorder("=")
        return cls(
            name,
            member,
            dtype,
            array.size if same_size and array.size else None,
            has_shape=array.ndim != 1,
            bfloat16=bfloat16,
        )

    def arrow_arrays(self, files: Sequence[bytes]) -> dict[str, Any]:
        """By their names in the export. A sample that lacks the member has an empty file here, and null there."""
        if self.dtype is None:
            return {self.name: pa.array([data or None for data in files], pa.binary())}
        arrays = [self._checked(_array(self.name, data, self.bfloat16)) if data else None for data in files]
        present = [array.ravel() for array in arrays if array is not None]
        numbers = pa.array(np.concatenate([np.empty(0, self.dtype), *present], dtype=self.dtype))
        if self.length:
            lists = pa.FixedSizeListArray.from_arrays(numbers, self.length)
        else:
            offsets = np.cumsum([0, *(0 if array is None else array.size for array in arrays)])
            missing = pa.array([array is None for array in arrays])
            lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), numbers, mask=missing)
        if not self.has_shape:
            return {self.name: lists}
        shapes = pa.array([None if array is None else array.shape for array in arrays], pa.list_(pa.int32()))
        return {self.name: lists, f"{self.name}_shape": shapes}

    def _checked(self, array: np.ndarray) -> np.ndarray:
        """Other people's shards may have any array in any sample."""
        assert self.dtype is not None
        fits = np.can_cast(array.dtype, self.dtype) and self.length in (None, array.size)
        if not fits or (array.ndim != 1 and not self.has_shape):
            raise DatasetError(
                f"one sample's {self.name} is {array.dtype} of shape {array.shape}, unlike the first's: "
                "name the other fields with --fields"
            )
        return array


def _array(name: str, data: bytes, bfloat16: bool) -> np.ndarray:
    try:
        return from_bfloat16_bits(from_npy(data)) if bfloat16 else from_npy(data)
    except Rejected as rejected:
        raise DatasetError(f"cannot export {name}: {rejected.detail}; name the other fields with --fields") from None
