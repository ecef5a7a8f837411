"""Arrays as .npy members, without pickle, and without numpy's slow header parser on every sample."""

import io
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format


class Header(NamedTuple):
    raw: bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool


def to_npy(array: np.ndarray) -> bytes:
    if array.dtype.hasobject:
        raise ValueError("an array of Python objects cannot be stored without pickle")
    return _write_header(array.dtype, array.shape) + array.tobytes()


def from_npy(data: bytes) -> np.ndarray:
    """A read-only view of `data`."""
    header = read_header(data)
    flat = np.frombuffer(data, header.dtype, math.prod(header.shape), len(header.raw))
    return flat.reshape(header.shape, order="F" if header.fortran_order else "C")


def read_header(data: bytes) -> Header:
    start = 10 if data[6] == 1 else 12
    return _parse_header(data[: start + int.from_bytes(data[8:start], "little")])


@lru_cache(maxsize=1024)
def _write_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, fields)
    return file.getvalue()


@lru_cache(maxsize=1024)
def _parse_header(raw: bytes) -> Header:
    file = io.BytesIO(raw)
    major, _ = npy_format.read_magic(file)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    return Header(raw, dtype, shape, fortran_order)
