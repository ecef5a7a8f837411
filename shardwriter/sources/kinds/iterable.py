"""A Python iterable of dicts. The rows of Parquet files and of Hugging Face datasets become such dicts too."""

import io
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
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
from shardwriter.sources.references import BAD_REFERENCE, NO_REFERENCE, none_found, values_in
from shardwriter.sources.source import Content, Record, Source, digest_of_image
from shardwriter.sources.trees.folder import read_file
from shardwriter.storage import File, Location, Store, open_store

_KEYS_WITH_A_MEANING = {"id", "image", "caption", "captions", "label", "metadata"}
_MOST_CHANNELS = 4


class IterableSource(Source):
    kind = "Python iterable"
    follows = frozenset(["reference"])
    may_bring_keys = False

    def __init__(self, name: str, items: Iterable[Any], options: SourceOptions) -> None:
        super().__init__(name)
        self.has_references = bool(options.reference)
        self._items = items
        self._options = options
        self.total = len(items) if isinstance(items, Sized) else None

    def records(self) -> Iterator[Record]:
        for position, item in enumerate(self._items):
            if isinstance(item, Mapping) and "id" in item:
                yield record_of(str(item["id"]), item, self._options)
            else:
                yield record_of(str(position), item, self._options).at_position()


def record_of(path: str, item: Any, options: SourceOptions, original_size: tuple[int, int] | None = None) -> Record:
    """The record of one dict. What it holds is copied, since a generator may reuse its arrays or close its files."""
    try:
        return _record_of(path, item, options, original_size)
    except Rejected as rejected:
        return Record.rejected(path, rejected)


def _record_of(path: str, item: Any, options: SourceOptions, original_size: tuple[int, int] | None) -> Record:
    if not isinstance(item, Mapping) or item.get("image") is None:
        found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise Rejected("bad record", f"expected a dict with an 'image', and found {found}")
    captions = cells.captions(item.get("caption"), item.get("captions"))
    label = cells.label(item.get("label"))
    members, metadata = _members_and_metadata(item, options)
    member_bytes = sum(map(len, members.values()))
    stamp = fingerprint([captions, metadata, {name: checksum(data) for name, data in members.items()}])
    if original_size:
        stamp += str(original_size)
    references = _references(item, options) if options.reference else None
    for reference in references or ():
        stamp += digest_of_image(reference).hex()
        member_bytes += _bytes_in(reference)
    content = Content(b"", captions, members, metadata, original_size, references=references)

    image = _unwrapped(item["image"])
    if isinstance(image, str | os.PathLike):
        store, file = _find_file(image, options)
        load = partial(_load_file, store, file, content)
        return Record(path, stamp + file.stamp, load, file.size + member_bytes, label)
    content = replace(content, image=copy_of_image(image))
    size = _bytes_in(content.image) + member_bytes
    return Record.holding(path, stamp + content.image_digest().hex(), content, size, label)


def _members_and_metadata(item: Mapping[str, Any], options: SourceOptions) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Of the dict's other values, arrays, pictures and bytes become members, and everything else metadata."""
    members, metadata = {}, {}
    for key, value in _other_values(item).items():
        name, value = str(key), _unwrapped(value)
        if name in (options.reference or ()):
            continue
        if name in (options.conditioning, options.mask) and isinstance(value, str | os.PathLike):
            store, file = _find_file(value, options)
            value = read_file(store, "", file.size, version=file.version)
        if member := as_member(name, value):
            stored_name, data = member
            members[stored_name] = data
        else:
            metadata[name] = cells.metadata(value)
    return members, metadata


def _references(item: Mapping[str, Any], options: SourceOptions) -> list[bytes | Image.Image | np.ndarray]:
    """None or an empty list says that there are none. A key that is not there may be misspelt."""
    values = _other_values(item)
    references = []
    for given in options.reference or ():
        if given not in values and not options.optional_references:
            raise none_found(given)
        references += [_reference(given, _unwrapped(value), options) for value in values_in(values.get(given))]
    return references


def _reference(column: str, value: Any, options: SourceOptions) -> bytes | Image.Image | np.ndarray:
    if value is None:
        raise Rejected(NO_REFERENCE, f"its list {column!r} has a gap")
    try:
        if isinstance(value, str | os.PathLike):
            store, file = _find_file(value, options)
            return read_file(store, "", file.size, version=file.version)
        return copy_of_image(value)
    except Rejected as rejected:
        raise Rejected(BAD_REFERENCE, f"in {column!r}: {rejected}") from rejected


def as_member(name: str, value: Any) -> tuple[str, bytes] | None:
    """The name and the bytes that store an array, a picture or bytes. None for any other value."""
    try:
        if isinstance(value, bytes):
            return name if "." in name else f"{name}.bin", value
        if isinstance(value, Image.Image):
            return f"{name}.png", _as_png(value)
        if getattr(value, "ndim", 0) > 0:
            return f"{name.removesuffix('.npy')}.npy", to_npy(_as_array(value))
    except (OSError, ValueError) as error:
        raise Rejected("bad record", f"cannot store {name!r}: {error}") from error
    return None


def _other_values(item: Mapping[str, Any]) -> dict[Any, Any]:
    """Those in its dict `metadata`, and those under keys that have no meaning of their own."""
    nested = item.get("metadata")
    others: dict[Any, Any] = {}
    if isinstance(nested, Mapping):
        others.update(nested)
    elif nested is not None:
        others["metadata"] = nested
    return others | {name: value for name, value in item.items() if name not in _KEYS_WITH_A_MEANING}


def _find_file(location: Location, options: SourceOptions) -> tuple[Store, File]:
    store = open_store(location, options.source_access)
    file = store.stat("")
    if file is None:
        raise Rejected("unreadable", f"there is no file {os.path.basename(store.url)}")
    return store, file


def _load_file(store: Store, file: File, without_image: Content) -> Content:
    return replace(without_image, image=read_file(store, "", file.size, version=file.version))


def _bytes_in(image: bytes | Image.Image | np.ndarray) -> int:
    if isinstance(image, Image.Image):
        return 3 * image.width * image.height
    return len(image) if isinstance(image, bytes) else image.size


def is_path(picture: Any) -> bool:
    return isinstance(_unwrapped(picture), str | os.PathLike)


def _unwrapped(value: Any) -> Any:
    """Hugging Face holds an image as a dict with its bytes, or else its path."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return value["path"] if value["bytes"] is None else value["bytes"]
    return value


def copy_of_image(image: Any) -> bytes | Image.Image | np.ndarray:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            return copy_of(image)
        except (OSError, SyntaxError, ValueError, struct.error) as error:
            raise Rejected("truncated or damaged", one_line(error)) from error
    if not hasattr(image, "__array__"):
        raise Rejected("bad record", f"'image' is a {type(image).__name__}, not bytes, a path, an image or an array")

    array = _as_array(image)
    if array.ndim == 3 and array.shape[0] <= _MOST_CHANNELS:
        # A shape such as 3×32×4 could be either. torch puts the channels first, and numpy last.
        is_tensor = hasattr(image, "permute")
        if is_tensor or array.shape[2] > _MOST_CHANNELS:
            array = array.transpose(1, 2, 0)
    return picture_of(array)


def picture_of(array: np.ndarray) -> Image.Image | np.ndarray:
    """A copy of an array of height × width, with or without channels. What needs converting becomes a Pillow image."""
    pixels = array[..., None] if array.ndim == 2 else array
    channels = pixels.shape[2] if pixels.ndim == 3 else None
    if pixels.dtype == np.uint8 and channels in (1, 3):
        return pixels.copy()
    if pixels.dtype == np.uint8 and channels in (2, 4):  # These have alpha.
        return Image.fromarray(pixels.copy())
    if pixels.dtype in (np.uint16, np.bool_) and channels == 1:
        return Image.fromarray(pixels[..., 0].copy())
    raise Rejected(
        "bad record", f"an image is {array.dtype} of shape {array.shape}; pass uint8 of height × width × channels"
    )


def _as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
    except TypeError as error:
        raise Rejected("bad record", f"numpy cannot hold one of its tensors: {one_line(error)}") from error
