"""The records of a user's own `Source`, whose values are read as those of an iterable of dicts are.

A build trusts the built-in sources to give plain labels, lists of captions, bytes and JSON. A user's source may hand
over whatever numpy, torch or pandas gave it. Here such a value is converted, or its input becomes a reject.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from shardwriter.errors import Rejected
from shardwriter.format import cells
from shardwriter.sources.kinds.iterable import as_member, copy_of_image
from shardwriter.sources.references import values_in
from shardwriter.sources.source import Content, LazyRecords, Record, Source


def checked_records(source: Source) -> Sequence[Record] | Iterator[Record]:
    """What a build reads in place of `source.records()`. Those of a built-in source stay as they are."""
    records = source.records()
    if _is_built_in(source):
        return records
    if isinstance(records, Sequence):
        return LazyRecords(len(records), lambda at: _checked(records[at]))
    return map(_checked, records)


def _is_built_in(source: Source) -> bool:
    return type(source).__module__.startswith("shardwriter.")


def _checked(record: Record) -> Record:
    try:
        label = cells.label(record.label)
    except Rejected as rejected:
        return Record.rejected(record.path, rejected)
    return replace(record, label=label, load=partial(_load, record.load))


def _load(load: Callable[[], object]) -> Content:
    content = load()
    if not isinstance(content, Content):
        raise Rejected("bad record", f"its load gave a {type(content).__name__}, not a Content")
    return replace(
        content,
        image=_image(content.image),
        captions=_captions(content.captions),
        members=dict(_member(name, value) for name, value in _items(content.members, "members")),
        metadata={key: cells.metadata(value) for key, value in _items(content.metadata, "metadata")},
        references=None if content.references is None else list(map(_image, values_in(content.references))),
    )


def _image(image: object) -> bytes | Image.Image | np.ndarray:
    if isinstance(image, Image.Image):
        return image  # A copy would decode it before the build has checked its size.
    if image is None:
        raise Rejected("bad record", "its image is None")
    if isinstance(image, str | os.PathLike):
        raise Rejected("bad record", "its image is a path: give the file's bytes")
    return copy_of_image(image)


def _captions(captions: object) -> list[str]:
    if isinstance(captions, Iterable) and not isinstance(captions, str | bytes):
        return cells.captions(*captions)
    return cells.captions(captions)


def _items(mapping: object, what: str) -> list[tuple[str, Any]]:
    if mapping is None:
        return []
    if not isinstance(mapping, Mapping):
        raise Rejected("bad record", f"its {what} must be a dict, not a {type(mapping).__name__}")
    return [(str(name), value) for name, value in mapping.items()]


def _member(name: str, value: object) -> tuple[str, bytes]:
    """A Pillow image is stored as PNG and an array as .npy, so the name must have that suffix or none."""
    if isinstance(value, bytes | bytearray | memoryview):
        return name, bytes(value)
    member = as_member(name.removesuffix(".png"), value)
    if member is None:
        raise Rejected("bad record", f"its member {name} is a {type(value).__name__}, not bytes, an image or an array")
    stored_name, _ = member
    if "." in name and stored_name != name:
        suffix = stored_name.rpartition(".")[2]
        raise Rejected("bad record", f"its member {name} would be stored as .{suffix}: name it so, or give bytes")
    return member
