"""A Python iterable of dicts."""

import json
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from shardwriter.errors import AccessError, Rejected, one_line
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.format.npy import to_npy
from shardwriter.sources.source import Content, Record, Source
from shardwriter.storage import Store, open_store

_OWN_KEYS = {"id", "image", "caption", "captions", "label", "metadata"}


class IterableSource(Source):
    """Each dict is copied as it arrives, since a generator may reuse its arrays or close its files."""

    kind = "Python iterable"

    def __init__(self, name: str, items: Iterable[Any], storage_options: Mapping[str, Any] | None) -> None:
        super().__init__(name)
        self._items, self._storage_options = items, storage_options
        self.total = len(items) if isinstance(items, Sized) else None

    def records(self) -> Iterator[Record]:
        for position, item in enumerate(self._items):
            path = str(item.get("id", position) if isinstance(item, Mapping) else position)
            try:
                yield self._record(path, item)
            except Rejected as rejected:
                yield Record(path, str(rejected), partial(_raise, rejected.reason, rejected.detail))

    def _record(self, path: str, item: Any) -> Record:
        if not isinstance(item, Mapping) or item.get("image") is None:
            found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise Rejected("bad record", f"expected a dict with an 'image', and found {found}")
        captions, label = _captions(item), _label(item.get("label"))
        members, metadata = _extras(item)
        stamp = fingerprint([captions, metadata, {name: checksum(data) for name, data in members.items()}])
        image = item["image"]
        if isinstance(image, str | os.PathLike):
            store = open_store(image, self._storage_options)
            if (file := store.stat("")) is None:
                raise Rejected("unreadable", f"there is no file {os.path.basename(store.url)}")
            return Record(
                path,
                stamp + file.stamp,
                lambda: Content(_read(store), captions, members, metadata),
                file.size,
                label,
            )
        content = Content(_snapshot(image), captions, members, metadata)
        held = content.image
        size = len(held) if isinstance(held, bytes) else 3 * held.width * held.height
        return Record(path, stamp + content.image_digest(), lambda: content, size, label)


def _raise(reason: str, detail: str) -> NoReturn:
    raise Rejected(reason, detail)


def _read(store: Store) -> bytes:
    try:
        return store.read("")
    except AccessError:
        if store.remote:
            raise
        raise Rejected("unreadable", f"no permission to read {os.path.basename(store.url)}") from None


def _snapshot(image: Any) -> bytes | Image.Image:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            copy = image.copy()
        except (OSError, SyntaxError, ValueError) as error:
            raise Rejected("truncated or damaged", one_line(error)) from error
        copy.format = image.format
        return copy
    if not hasattr(image, "__array__"):
        raise Rejected("bad record", f"'image' is a {type(image).__name__}, not bytes, a path, an image or an array")
    array = _array(image)
    # torch puts the channels first and numpy last, which settles a shape such as 3×32×4.
    channels_first = hasattr(image, "permute") or (array.ndim == 3 and array.shape[2] > 4)
    if array.ndim == 3 and channels_first and array.shape[0] <= 4:
        array = array.transpose(1, 2, 0)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16, np.bool_)
    if not grey and not (array.ndim == 3 and array.shape[2] <= 4 and array.dtype == np.uint8):
        detail = f"'image' is {array.dtype} of shape {array.shape}; pass uint8 of height × width × channels"
        raise Rejected("bad record", detail)
    return Image.fromarray(array.copy())


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except TypeError as error:
        raise Rejected("bad record", f"numpy cannot hold one of its tensors: {one_line(error)}") from error


def _captions(item: Mapping[str, Any]) -> list[str]:
    captions: list[str] = []
    for value in (item.get("caption"), item.get("captions")):
        for caption in value if isinstance(value, list | tuple | np.ndarray) else [value]:
            if caption is None or caption != caption:  # pandas marks a missing value with NaN
                continue
            if not isinstance(caption, str) or re.search("[\ud800-\udfff]", caption):
                raise Rejected("bad record", f"the caption {caption!r} is not text")
            if caption.strip():
                captions.append(caption.strip())
    return list(dict.fromkeys(captions))


def _label(value: Any) -> int | str | None:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Real):
        if value != value:
            return None
        if -1 <= float(value) < 2**63 and value % 1 == 0:
            return int(value)  # type: ignore[call-overload,no-any-return]
    raise Rejected("bad record", f"the label {value!r} is neither a whole number from 0 up nor a class name")


def _extras(item: Mapping[str, Any]) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Arrays and bytes become members, and everything else metadata."""
    nested = item.get("metadata")
    others = dict(nested) if isinstance(nested, Mapping) else {} if nested is None else {"metadata": nested}
    others |= {name: value for name, value in item.items() if name not in _OWN_KEYS}
    members, metadata = {}, {}
    for name, value in others.items():
        try:
            if isinstance(value, bytes):
                members[name if "." in name else f"{name}.bin"] = value
            elif getattr(value, "ndim", 0):
                members[f"{name.removesuffix('.npy')}.npy"] = to_npy(_array(value))
            else:  # JSON has no NaN, and strict readers refuse it.
                metadata[str(name)] = json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)
        except (AttributeError, TypeError, ValueError) as error:
            raise Rejected("bad record", f"cannot store {name!r}: {error}") from error
    return members, metadata


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
