"""The samples in other people's WebDataset shards."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, TypeVar

from shardwriter.imaging.formats import EXTENSIONS
from shardwriter.storage.litter import is_hidden_path

T = TypeVar("T")

CAPTION_MEMBERS = ("txt", "text", "caption")
LABEL_MEMBERS = ("cls", "cls2", "class")


def grouped(members: Iterable[tuple[str, T]]) -> Iterator[tuple[str, dict[str, T]]]:
    """Each sample's key, and its members by suffix. A key ends at the first dot of the base name."""
    split = ((*split_name(name), value) for name, value in members if not is_hidden_path(name.removeprefix("./")))
    for key, group in groupby((one for one in split if one[1]), lambda one: one[0]):
        yield key, {suffix: value for _, suffix, value in group}


def split_name(name: str) -> tuple[str, str]:
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower()


def image_member(suffixes: Iterable[str], named: str | None = None) -> str | None:
    """`jpg` comes before `depth.png`, which serves only if it is the one picture."""
    pictures = sorted(suffix for suffix in suffixes if suffix.rpartition(".")[2] in EXTENSIONS)
    if named:
        return next((suffix for suffix in pictures if named in (suffix, suffix.rpartition(".")[0])), None)
    main = [suffix for suffix in pictures if "." not in suffix or suffix.startswith(("image.", "img."))]
    return main[0] if main else pictures[0] if len(pictures) == 1 else None


def parse_metadata(data: bytes | str) -> dict[str, Any]:
    parsed = json.loads(data, parse_constant=lambda _: None)
    return parsed if isinstance(parsed, dict) else {"json": parsed}


def original_size(metadata: Mapping[str, Any]) -> tuple[int, int] | None:
    """img2dataset records the size from before it resized."""
    width, height = metadata.get("original_width"), metadata.get("original_height")
    return (
        (width, height)
        if isinstance(width, int) and isinstance(height, int) and 0 < min(width, height) <= max(width, height) < 2**31
        else None
    )
