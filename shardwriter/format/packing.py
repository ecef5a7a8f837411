"""msgpack with numpy arrays inside, stored so that numpy views them without a loop."""

import struct
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np


def pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_pack_array, unicode_errors="surrogatepass"))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_unpack_array, unicode_errors="surrogatepass")


def _pack_array(array: np.ndarray) -> dict[str, Any]:
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    return {"dtype": dtype, "shape": array.shape, "bytes": array.tobytes()}


def _unpack_array(item: dict[str, Any]) -> Any:
    if not isinstance(item.get("bytes"), bytes):
        return item
    dtype = item["dtype"] if isinstance(item["dtype"], str) else [tuple(column) for column in item["dtype"]]
    return np.frombuffer(item["bytes"], dtype).reshape(item["shape"])


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """These numbers, none of which is negative, in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _struct_code(column: np.dtype) -> str:
    if column.kind == "S":
        return f"{column.itemsize}s"
    return {"<i4": "i", "<i8": "q", "<u4": "I", "<u8": "Q", "<f8": "d"}[column.str]


class RowBuffer:
    """Collects rows of a structured array, without keeping a tuple for each."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._bytes = bytearray()
        codes = [_struct_code(dtype[name]) for name in dtype.names or ()]
        self._pack = struct.Struct("<" + "".join(codes)).pack

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def append(self, row: Sequence[Any]) -> None:
        self._bytes += self._pack(*row)

    def array(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype)
