"""A Python iterable of dicts. Parquet files and Hugging Face datasets are read through it too."""

import io
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from shardwriter.errors import Rejected, one_line
from shardwriter.format import cells
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.format.npy import to_npy
from shardwriter.imaging.profiles import copy_of
from shardwriter.options import SourceOptions
from shardwriter.sources.source import Content, Record, Source
from shardwriter.sources.trees.folder import read_file
from shardwriter.storage import File, Store, open_store

_OWN_KEYS = {"id", "image", "caption", "captions", "label", "metadata"}


class IterableSource(Source):
    """Each dict is copied as it arrives, since a generator may reuse its arrays or close its files."""

    kind = "Python iterable"

    def __init__(self, name: str, items: Iterable[Any], options: SourceOptions) -> None:
        super().__init__(name)
        self._items, self._options = items, options
        self.total = len(items) if isinstance(items, Sized) else None

    def records(self) -> Iterator[Record]:
        for position, item in enumerate(self._items):
            path = str(item.get("id", position) if isinstance(item, Mapping) else position)
            try:
                yield self._record(path, item)
            except Rejected as rejected:
                yield Record.rejected(path, rejected)

    def _record(self, path: str, item: Any) -> Record:
        if not isinstance(item, Mapping) or item.get("image") is None:
            found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise Rejected("bad record", f"expected a dict with an 'image', and found {found}")
        captions, label = cells.captions(item.get("caption"), item.get("captions")), cells.label(item.get("label"))
        members, metadata = self._extras(item)
        stamp = fingerprint([captions, metadata, {name: checksum(data) for name, data in members.items()}])
        image, original = _unwrapped(item["image"]), self._original_size(item)
        extra_bytes = sum(map(len, members.values()))
        if original:
            stamp += str(original)
        if isinstance(image, str | os.PathLike):
            store, file = self._file(image)
            load = partial(_load, store, file, captions, members, metadata, original)
            return Record(path, stamp + file.stamp, load, file.size + extra_bytes, label)
        content = Content(_snapshot(image), captions, members, metadata, original)
        size = _bytes_in(content.image) + extra_bytes
        return Record.holding(path, stamp + content.image_digest().hex(), content, size, label)

    def _original_size(self, item: Any) -> tuple[int, int] | None:
        """The size from before another tool resized the image, for sources that know it."""
        return None

    def _file(self, location: str | os.PathLike[str]) -> tuple[Store, File]:
        store = open_store(location, self._options.source_access)
        if (file := store.stat("")) is None:
            raise Rejected("unreadable", f"there is no file {os.path.basename(store.url)}")
        return store, file

    def _extras(self, item: Mapping[str, Any]) -> tuple[dict[str, bytes], dict[str, Any]]:
        """Arrays, pictures and bytes become members, and everything else metadata."""
        nested = item.get("metadata")
        others = dict(nested) if isinstance(nested, Mapping) else {} if nested is None else {"metadata": nested}
        others |= {name: value for name, value in item.items() if name not in _OWN_KEYS}
        members, metadata = {}, {}
        for key, value in others.items():
            name, value = str(key), _unwrapped(value)
            if name in (self._options.conditioning, self._options.mask) and isinstance(value, str | os.PathLike):
                store, listed = self._file(value)
                value = read_file(store, "", listed.size, version=listed.version)
            try:
                if isinstance(value, bytes):
                    members[name if "." in name else f"{name}.bin"] = value
                elif isinstance(value, Image.Image):
                    value.save(file := io.BytesIO(), "PNG", compress_level=1)
                    members[f"{name}.png"] = file.getvalue()
                elif getattr(value, "ndim", 0):
                    members[f"{name.removesuffix('.npy')}.npy"] = to_npy(_array(value))
                else:
                    metadata[name] = cells.metadata(value)
            except (OSError, ValueError) as error:
                raise Rejected("bad record", f"cannot store {name!r}: {error}") from error
        return members, metadata


def _load(store: Store, file: File, *rest: Any) -> Content:
    return Content(read_file(store, "", file.size, version=file.version), *rest)


def _bytes_in(image: bytes | Image.Image | np.ndarray) -> int:
    if isinstance(image, Image.Image):
        return 3 * image.width * image.height
    return len(image) if isinstance(image, bytes) else image.size


def _unwrapped(value: Any) -> Any:
    """Hugging Face holds an image as its bytes, or else its path."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return value["path"] if value["bytes"] is None else value["bytes"]
    return value


def _snapshot(image: Any) -> bytes | Image.Image | np.ndarray:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            return copy_of(image)
        except (OSError, SyntaxError, ValueError, struct.error) as error:
            raise Rejected("truncated or damaged", one_line(error)) from error
    if not hasattr(image, "__array__"):
        raise Rejected("bad record", f"'image' is a {type(image).__name__}, not bytes, a path, an image or an array")
    array = _array(image)
    # torch puts the channels first and numpy last, which settles a shape such as 3×32×4.
    channels_first = hasattr(image, "permute") or (array.ndim == 3 and array.shape[2] > 4)
    return picture_of(array.transpose(1, 2, 0) if array.ndim == 3 and channels_first and len(array) <= 4 else array)


def picture_of(array: np.ndarray) -> Image.Image | np.ndarray:
    """A copy of an array of height × width, with or without channels."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.dtype == np.uint8 and 1 <= pixels.shape[2] <= 4:
        return pixels.copy() if pixels.shape[2] % 2 else Image.fromarray(pixels.copy())  # 2 and 4 have alpha
    if pixels.ndim == 3 and pixels.shape[2] == 1 and pixels.dtype in (np.uint16, np.bool_):
        return Image.fromarray(pixels[..., 0].copy())
    raise Rejected(
        "bad record", f"an image is {array.dtype} of shape {array.shape}; pass uint8 of height × width × channels"
    )


def _array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except TypeError as error:
        raise Rejected("bad record", f"numpy cannot hold one of its tensors: {one_line(error)}") from error
