"""Delivers the fields of values columns: added numbers and texts, and replaced captions.

The reader has these values already. Where a column has no row for a sample, what the shard holds under the same name
counts, as it does in a filter. A field that every dataset has as a column of numbers comes as one tensor. Other
metadata comes as a list, since nothing says that all its samples have one type.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardwriter.errors import DatasetError
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import REGULARISATION_FIELD, Field, Origin
from shardwriter.format.sample import user_metadata
from shardwriter.loaders.decode.batch import Column

Added = Mapping[str, Sequence[Any]]
"""For each field that is read, a value or None for each sample."""

# For each type of column that makes a tensor: its dtype, the Python types that it takes, and what a missing value is.
_TENSORS: Mapping[str, tuple[type[np.generic], tuple[type, ...], object]] = {
    "number": (np.float64, (int, float), math.nan),
    "integer": (np.int64, (int,), -1),
    "boolean": (np.bool_, (bool,), False),
}


class AddedFields:
    """Which values columns a loader's fields call for.

    Attributes:
        names: The fields that the reader must get from columns.
        without_json: Those for which no json member is read, since the manifest knows no such key in the shards. Later
            samples may have it all the same, so the reader fills in absent rows from the shard's catalog.
    """

    def __init__(self, datasets: Sequence[StoredDataset], loaded: Collection[Field]) -> None:
        added = dict.fromkeys(name for dataset in datasets for name in dataset.added_fields)
        wanted: set[str] = set()
        self.without_json: set[str] = set()
        self._tensor_types: dict[str, str] = {}
        for field in loaded:
            # The row of a text feature is chosen by the number of captions, so that needs the replaced ones too.
            if field.origin is Origin.CAPTIONS or field.per_caption:
                wanted.add(CAPTIONS)
            elif field.origin is Origin.JSON_MEMBER and field.name == "metadata":
                wanted.update(name for name in added if name != CAPTIONS)
            elif field.origin is Origin.METADATA:
                wanted.add(field.name)
                self._note_storage(field.name, datasets)
                if field == REGULARISATION_FIELD:
                    self._tensor_types[field.name] = "boolean"
        if any(field.name == "metadata" and field.origin is Origin.JSON_MEMBER for field in loaded):
            self.without_json.clear()  # It is read anyway.
        self.names = [name for name in added if name in wanted]

    def _note_storage(self, name: str, datasets: Sequence[StoredDataset]) -> None:
        if not all(name in dataset.added_fields for dataset in datasets):
            return
        types = {dataset.added_fields[name].fields[name] for dataset in datasets}
        in_shards = {dataset.manifest.metadata.get(name) for dataset in datasets} - {None}
        if not in_shards:
            self.without_json.add(name)
        # A manifest says "number" for whole numbers and fractions alike.
        types.update(filter(None, in_shards))
        if types == {"integer", "number"}:
            types = {"number"}
        if len(types) == 1 and types <= _TENSORS.keys():
            self._tensor_types[name] = types.pop()

    def needs_json(self, name: str) -> bool:
        """Whether this key of the metadata is also looked for in each sample's json member."""
        return name not in self.without_json

    def metadata_key(self, name: str, added: Added, parsed: Sequence[Mapping[str, Any]]) -> Column:
        """`parsed` has each sample's json member, if `needs_json`."""
        if not self.needs_json(name):
            values = list(added[name])
        else:
            values = overridden([user_metadata(sample).get(name) for sample in parsed], added.get(name))
        if name not in self._tensor_types:
            return values
        if self._tensor_types[name] == "integer":
            values = [_as_whole(name, value) if isinstance(value, float) else value for value in values]
        dtype, taken, missing = _TENSORS[self._tensor_types[name]]
        return np.array([value if isinstance(value, taken) else missing for value in values], dtype)


def _as_whole(name: str, value: float) -> int:
    if not value.is_integer():
        raise DatasetError(
            f"{name} was added as whole numbers, and a sample that the table did not cover has {value} in its own "
            f'metadata: name "metadata" in fields= instead, or drop {name} and add it again as fractions'
        )
    return int(value)


def overridden(own: list[Any], added: Sequence[Any] | None) -> list[Any]:
    if added is None:
        return own
    return [one if value is None else value for one, value in zip(own, added, strict=True)]


def whole_metadata(added: Added, parsed: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    whole = [user_metadata(sample) for sample in parsed]
    for name, values in added.items():
        if name != CAPTIONS:
            for metadata, value in zip(whole, values, strict=True):
                if value is not None:
                    metadata[name] = value
    return whole


def replaced_captions(added: Added) -> list[list[str] | None] | None:
    """A sample without a caption has one empty caption, as it has in a shard."""
    if CAPTIONS not in added:
        return None
    return [None if captions is None else captions or [""] for captions in added[CAPTIONS]]
