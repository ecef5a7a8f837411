"""One sample: its members, and the facts about it that the index repeats."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwriter.format.checksum import checksum

NO_LABEL = -1
FACT = "fact:"
IMAGE_MEMBERS = ("jpg", "png", "webp")
JSON_CAPTIONS = "caption_json"  # in indexed shards, a JSON member that --caption-column names
COMPANIONS = ("conditioning", "mask")  # pictures that are resized, cropped and flipped with the image
REGULARISATION = "regularisation"  # the key of the metadata that is true for a regularisation image

# A metadata key maps to "number", "string" or "boolean".
MetadataTypes = Mapping[str, str]
JSON_TYPES = {int: "number", float: "number", str: "string", bool: "boolean"}
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class Facts(NamedTuple):
    """The numbers about a sample that both its json member and its row of the index hold."""

    width: int
    height: int
    original_width: int  # upright, before any resizing
    original_height: int
    resized_width: int  # after resizing, before cropping or padding
    resized_height: int
    crop_left: int  # in resized pixels
    crop_top: int
    label: int
    caption_count: int
    repeats: int = 1  # how often an epoch delivers it


@dataclass(slots=True)
class Sample:
    key: str
    facts: Facts
    members: dict[str, bytes]  # by suffix: "jpg", "txt", "latent.npy"
    columns: Mapping[str, float | int]  # the metadata that the index repeats, for filters
    # Whole numbers about its other pictures, such as "512.width". All samples of a dataset have the same names, in the
    # same order, and 0 for a picture that they lack.
    more_facts: Mapping[str, int] = field(default_factory=dict)


def fact_column(name: str) -> str:
    """What the index and the catalog call one of `more_facts`."""
    return f"{FACT}{name}"


def prefix_of(resolution: int) -> str:
    """What the names of a smaller resolution's members and facts begin with."""
    return f"{resolution}."


def caption_count(captions: Sequence[str]) -> int:
    """A sample without a caption counts as having the empty one."""
    return len(captions) or 1


def is_regularisation(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(REGULARISATION) is True


def is_kept(key: str, dropped: Sequence[str]) -> bool:
    """Whether --drop leaves this key of the metadata. Regularisation images stay marked unless it names their flag."""
    return key not in dropped and ("metadata" not in dropped or key == REGULARISATION)


def add_types(types: dict[str, str], metadata: Mapping[str, Any]) -> None:
    """A key's first value that is a number, a string or a boolean gives it its type."""
    for key, value in metadata.items():
        if key not in types and type(value) in JSON_TYPES:
            types[key] = JSON_TYPES[type(value)]


def string_code(text: str) -> int:
    """An index holds a string as its checksum, which is enough to test for equality."""
    return checksum(text.encode("utf-8", "surrogatepass"))


def metadata_columns(metadata: Mapping[str, Any], types: MetadataTypes) -> dict[str, float | int]:
    """A missing number or boolean is NaN, and a missing string is 0. As in Python, true is 1 and 1 is true."""
    columns: dict[str, float | int] = {}
    for key, kind in types.items():
        value = metadata.get(key)
        if kind == "string":
            columns[f"string:{key}"] = string_code(value) if isinstance(value, str) else 0
        else:
            columns[f"number:{key}"] = as_float(value) if isinstance(value, int | float) else math.nan
    return columns


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:  # JSON's whole numbers have no limit
        return math.inf if number > 0 else -math.inf


def even_keys(samples: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The keys that all of these samples have with one type, and that type's name in Python."""
    if not samples:
        return {}
    even = {}
    for key in sorted(samples[0]):
        kinds = {type(metadata.get(key)) for metadata in samples}
        if kinds == {int, float}:
            even[key] = "float"
        elif len(kinds) == 1 and kinds <= JSON_TYPES.keys():
            even[key] = kinds.pop().__name__
    return even


def text_members(
    facts: Facts,
    source: str,
    captions: Sequence[str],
    metadata: Mapping[str, Any],
    even: Mapping[str, str],
    more_facts: Mapping[str, int] | None = None,
) -> dict[str, bytes]:
    """The txt, cls and json members.

    Arrow-based readers take the JSON's types from the first samples and fail on any that differ. So
    `metadata` has exactly the `even` keys, and whatever does not fit there is kept as JSON text.
    """
    typed = dict.fromkeys(even)
    more = {}
    for key, value in metadata.items():
        if even.get(key) == type(value).__name__:
            typed[key] = value
        elif even.get(key) == "float" and type(value) is int and abs(value) <= 2**53:
            typed[key] = float(value)
        else:
            more[key] = value
    described = {"source": source, **facts._asdict(), "captions": captions or [""]}
    if more_facts:
        described["more_facts"] = more_facts
    if typed:
        described["metadata"] = typed
    described["more_metadata"] = _to_json(more) if more else ""
    # A file name that is not valid UTF-8 holds lone surrogates, which this writes as JSON escapes.
    return {
        "txt": captions[0].encode() if captions else b"",
        "cls": b"%d" % facts.label,
        "json": _to_json(described).encode(errors="backslashreplace"),
    }


def user_metadata(described: Mapping[str, Any]) -> dict[str, Any]:
    """The user's metadata from a parsed json member, whole again."""
    more = described.get("more_metadata")
    untyped = json.loads(more) if more else {}
    return {**described.get("metadata", {}), **untyped}
