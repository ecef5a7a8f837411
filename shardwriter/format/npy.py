"""Arrays as .npy members, without pickle, and without numpy's slow header parser on every sample."""

import io
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from shardwriter.errors import Rejected, one_line


class Header(NamedTuple):
    raw: bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool
    size: int  # in bytes, of the header and the values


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
    """Raises Rejected unless `data` holds a whole array. Other people's shards may have anything."""
    # After the signature and two bytes of version comes the header's length: two bytes in version 1, and four since.
    is_version_1 = data.startswith(b"\1", len(npy_format.MAGIC_PREFIX))
    text_start = npy_format.MAGIC_LEN + (2 if is_version_1 else 4)
    text_length = int.from_bytes(data[npy_format.MAGIC_LEN : text_start], "little")
    header = _parse_header(data[: text_start + text_length])
    if len(data) < header.size:
        raise Rejected("bad array", f"it has {len(data):,} bytes, too few for {header.dtype} of shape {header.shape}")
    return header


@lru_cache(maxsize=1024)
def _write_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file, fields)
    return file.getvalue()


@lru_cache(maxsize=1024)
def _parse_header(raw: bytes) -> Header:
    file = io.BytesIO(raw)
    try:
        major, _ = npy_format.read_magic(file)
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
        np.broadcast_to(np.empty((), "u1"), shape)  # refuses a shape that no array can have
    except Exception as error:  # numpy reads the header as Python source, and lets any error of that through.
        raise Rejected("bad array", f"it is not an npy file: {one_line(error)}") from error
    if dtype.hasobject:
        raise Rejected("bad array", "it holds pickled objects, which are never loaded: save an array of numbers")
    if dtype.shape or not dtype.itemsize:
        raise Rejected("bad array", f"no array has values of the type {dtype}")
    return Header(raw, dtype, shape, fortran_order, len(raw) + math.prod(shape) * dtype.itemsize)
