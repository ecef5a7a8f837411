"""msgpack with numpy arrays inside, stored so that numpy views them without a loop."""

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
