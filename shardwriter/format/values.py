"""What a shard's samples have under one name, such as `width`, `caption` or `score`, with the columns applied.

Filters, `ls`, joins and the Parquet export all read a dataset this way. `value_names.py` says which names there are.

`ShardValues` reads as little as it can, and nothing twice. The key and the facts are in the index. The source, the
captions and the metadata are in the members that describe each sample, which are slow to read.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS, Column
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL, user_metadata
from shardwriter.format.table import ShardTable
from shardwriter.format.value_names import BUILT_IN, IN_INDEX, KEY_HASH, metadata_key, name_of
from shardwriter.storage import Store


class Dataset(Protocol):
    """What this module needs of a `StoredDataset`, which is built on it."""

    @property
    def shards(self) -> Store: ...
    @property
    def manifest(self) -> Manifest: ...
    @property
    def table(self) -> ShardTable: ...
    @property
    def added_fields(self) -> Mapping[str, Column]: ...
    def index(self, shard: int) -> Index: ...
    def added_values(self, shard: int, fields: Iterable[str]) -> dict[str, list[Any]]: ...


class Described(NamedTuple):
    """What the members of one sample say about it."""

    source: str
    captions: list[str]
    metadata: dict[str, Any]


def describe(key: str, members: Mapping[str, bytes], indexed: Indexed | None) -> Described:
    """`indexed` says how the members are understood, if another tool wrote them."""
    if indexed:
        return Described(key, indexed.captions(members), indexed.record(members))
    record = json.loads(members["json"])
    return Described(record["source"], [caption for caption in record["captions"] if caption], user_metadata(record))


class ShardValues:
    """`values[name]` is a list with a plain Python value for each row of the shard, and None where it has none."""

    def __init__(self, dataset: Dataset, shard: int, index: Index | None = None) -> None:
        self._dataset = dataset
        self._shard = shard
        self._index = index
        self._lists: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return int(self._dataset.table.counts[self._shard].sum())

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._lists:
            key = metadata_key(name)
            self._lists[name] = self._built_in(name) if key is None else self._metadata(key)
        return self._lists[name]

    @property
    def index(self) -> Index:
        if self._index is None:
            self._index = self._dataset.index(self._shard)
        return self._index

    def numbers(self, name: str) -> np.ndarray:
        """As float64, with NaN for whatever is no number. As in Python, true is 1."""
        return np.array([value if isinstance(value, int | float) else np.nan for value in self[name]], np.float64)

    def metadata_keys(self) -> list[str]:
        """Those that any of the shard's samples has, without the ones that columns add."""
        return list(dict.fromkeys(key for sample in self._described for key in sample.metadata))

    def _built_in(self, name: str) -> list[Any]:
        match name:
            case "captions":
                return self._overridden(CAPTIONS, "captions")
            case "caption":
                return [captions[0] if captions else None for captions in self["captions"]]
            case "caption_count" if CAPTIONS in self._dataset.added_fields:
                return [len(captions) for captions in self["captions"]]
            case "metadata":
                return self._whole_metadata()
            case "label":
                return [None if label == NO_LABEL else label for label in self._own("label")]
            case "label_name":
                names = self._dataset.manifest.class_names
                return [names[label] if 0 <= label < len(names) else None for label in self._own("label")]
            case "aspect":  # A sample without an image is 0 by 0.
                sizes = zip(self["original_width"], self["original_height"])
                return [width / height if height else None for width, height in sizes]
            case "short_side":
                return list(map(min, self["original_width"], self["original_height"]))
        return self._own(name)

    def _metadata(self, key: str) -> list[Any]:
        if key == CAPTIONS:  # The column of that name replaces the captions, and no metadata.
            return self._own(name_of(key))
        return self._overridden(key, name_of(key))

    def _overridden(self, field: str, own_name: str) -> list[Any]:
        """What a column holds, and in its absent rows what the shard does."""
        added = self._dataset.added_values(self._shard, [field]).get(field)
        if added is None:
            return self._own(own_name)
        if None not in added:
            return added
        return [own if value is None else value for value, own in zip(added, self._own(own_name))]

    def _whole_metadata(self) -> list[dict[str, Any]]:
        whole = [dict(sample.metadata) for sample in self._described]
        fields = [field for field in self._dataset.added_fields if field != CAPTIONS]
        for field, values in self._dataset.added_values(self._shard, fields).items():
            for metadata, value in zip(whole, values):
                if value is not None:
                    metadata[field] = value
        return whole

    def _own(self, name: str) -> list[Any]:
        """What the shard itself holds."""
        if name == "key":
            return self.index.keys()
        if name == KEY_HASH:
            return list(map(checksum, self.index.rows["key"].tolist()))
        if name in IN_INDEX:
            return list(self.index.rows[name].tolist())
        if name == "source":
            return self["key"] if self._dataset.manifest.foreign else [sample.source for sample in self._described]
        if name == "captions":
            return [sample.captions for sample in self._described]
        key = metadata_key(name)
        assert key is not None
        return [sample.metadata.get(key) for sample in self._described]

    @cached_property
    def _described(self) -> list[Described]:
        return describe_shard(self._dataset.shards, self.index, self._dataset.manifest)


def describe_shard(shards: Store, index: Index, manifest: Manifest) -> list[Described]:
    """Reads the members that describe each of a shard's samples."""
    indexed = Indexed(manifest) if manifest.foreign else None
    names = [member for member in (DESCRIBING_MEMBERS if indexed else ["json"]) if member in index.members]
    contents = [index.read_members(shards, member) for member in names]
    described = []
    for key, *stored in zip(index.keys(), *contents):
        members = dict(zip(names, stored))
        if indexed:
            members = {member: indexed.unpacked(member, data) for member, data in members.items()}
        described.append(describe(key, members, indexed))
    return described


def check_names(dataset: Dataset, names: Sequence[str]) -> None:
    """Raises OptionError for a name that no sample has.

    The manifest lists only the metadata keys of the first samples. For any other, the shards are searched until one
    has it.
    """
    known = dict.fromkeys([*dataset.manifest.metadata, *(field for field in dataset.added_fields if field != CAPTIONS)])
    unknown = [key for key in map(metadata_key, names) if key is not None and key not in known]
    for shard in range(dataset.manifest.shards):
        if not unknown:
            return
        known |= dict.fromkeys(ShardValues(dataset, shard).metadata_keys())
        unknown = [key for key in unknown if key not in known]
    if unknown:
        offered = [*BUILT_IN, *map(name_of, known)]
        raise OptionError(
            f"there is no field {unknown[0]!r}{did_you_mean(unknown[0], offered)}; there are {', '.join(offered)}"
        )
