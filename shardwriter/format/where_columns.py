"""What each name in a filter means, and how an index holds its values.

A name that a batch has for something of its own, such as `key`, never means the metadata of that name.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.fields import RESERVED_NAMES, field_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL, Facts, string_code

FromRows = Callable[[np.ndarray], np.ndarray]

_BUILT_IN = ("key", *Facts._fields, "aspect", "short_side", "label_name")


def _never(rows: np.ndarray) -> np.ndarray:
    return np.zeros(len(rows), bool)


def _as_floats(values: list[Any]) -> np.ndarray:
    return np.array(values, "f8")


@dataclass(frozen=True)
class Column:
    """Something that a filter can test. `stored` and `missing` take the rows of an index, and give a value for each."""

    name: str
    stored: FromRows
    missing: FromRows = _never
    encode: Callable[[list[Any]], np.ndarray] = _as_floats  # from a filter's values to those that `stored` gives
    is_text: bool = False
    built_in: bool = False
    hint: str = ""  # ends an error about this column

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """NaN where there is none, which is neither less nor more than anything."""
        return np.where(self.missing(rows), np.nan, self.stored(rows))


def built_in_or_metadata(name: str, manifest: Manifest) -> Column:
    hint = f"; for the metadata of that name, write {_as_metadata(name)}" if name in manifest.metadata else ""
    if name in _BUILT_IN:
        return replace(_built_in(name, manifest, hint), built_in=True, hint=hint)
    members = [field_of(member) for member in manifest.members if member not in ("txt", "cls", "json")]
    if name in RESERVED_NAMES or name in members:
        raise OptionError(f"the field {name!r} is not in the index, so a filter cannot test it{hint}")
    return from_metadata(name, manifest)


def from_metadata(key: str, manifest: Manifest) -> Column:
    if key not in manifest.metadata:
        known = [*_BUILT_IN, *map(_as_written, manifest.metadata)]
        if key in _BUILT_IN:
            raise OptionError(f"there is no metadata {key!r}; there are {', '.join(known)}")
        raise OptionError(f"there is no column {key!r}{did_you_mean(key, known)}; there are {', '.join(known)}")
    if manifest.metadata[key] != "string":
        numbers = _stored_or(f"number:{key}", np.float64("nan"))
        return Column(key, numbers, missing=lambda rows: np.isnan(numbers(rows)))
    codes = _stored_or(f"string:{key}", np.uint64(0))
    return Column(
        key,
        codes,
        missing=lambda rows: codes(rows) == 0,
        encode=lambda texts: np.array([string_code(text) for text in texts], "u8"),
        is_text=True,
    )


def _stored_or(column: str, absent: np.generic) -> FromRows:
    """A shard of someone else's lacks the column where none of its samples has that key."""
    return lambda rows: rows[column] if column in (rows.dtype.names or ()) else np.full(len(rows), absent)


def _as_metadata(key: str) -> str:
    return f"metadata[{json.dumps(key, ensure_ascii=False)}]"


def _as_written(key: str) -> str:
    return key if key.isidentifier() and key not in (*_BUILT_IN, *RESERVED_NAMES) else _as_metadata(key)


def _built_in(name: str, manifest: Manifest, hint: str) -> Column:
    if name == "key":
        return Column(name, lambda rows: rows["key"], encode=_as_keys, is_text=True)
    if name == "label":
        return Column(name, lambda rows: rows["label"], missing=lambda rows: rows["label"] == NO_LABEL)
    if name == "label_name":
        return _label_name(manifest.class_names, hint)
    if name == "aspect":
        return Column(name, _aspect)
    if name == "short_side":
        return Column(name, lambda rows: np.minimum(rows["original_width"], rows["original_height"]))
    return Column(name, lambda rows: rows[name])


def _as_keys(keys: list[str]) -> np.ndarray:
    return np.array([key.encode(errors="backslashreplace") for key in keys], "S")


def _aspect(rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a sample without an image is 0 by 0
        return np.asarray(rows["original_width"] / rows["original_height"])


def _label_name(class_names: list[str], hint: str) -> Column:
    """Several classes may have one name: ImageNet has two called crane."""

    def unnamed(rows: np.ndarray) -> np.ndarray:
        return np.asarray((rows["label"] < 0) | (rows["label"] >= len(class_names)))

    def labels_of(names: list[str]) -> np.ndarray:
        wanted = set(names)
        if unknown := sorted(wanted - {*class_names, ""}):
            raise OptionError(f"there is no class {unknown[0]!r}{did_you_mean(unknown[0], class_names)}{hint}")
        labels = [label for label, name in enumerate(class_names) if name in wanted]
        if "" in wanted:  # what a batch has for a sample whose class has no name
            labels.append(NO_LABEL)
        return np.array(labels, "i8")

    def stored(rows: np.ndarray) -> np.ndarray:
        return np.where(unnamed(rows), NO_LABEL, rows["label"])

    return Column("label_name", stored, missing=unnamed, encode=labels_of, is_text=True)
