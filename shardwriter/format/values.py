"""What a shard's samples have under one name, such as `width`, `caption` or `score`, with the columns applied.

Filters, `ls`, joins and the Parquet export all read a dataset this way. `value_names.py` says which names there are.

`ShardValues` reads as little as it can, and nothing twice. It takes a name from the shard's catalog. Without one, the
key, the facts and some metadata are in the index. The rest is in each sample's own members, which are slow to read.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from shardwriter.format.catalog import Catalog
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS, Column
from shardwriter.format.described import Described, describe_shard
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL, as_float, caption_count, fact_column, string_code
from shardwriter.format.table import ShardTable
from shardwriter.format.value_names import IN_INDEX, KEY_HASH, metadata_key, name_of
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
    def catalog(self, shard: int, whole: bool) -> Catalog | None: ...
    def added_values(self, shard: int, fields: Iterable[str]) -> dict[str, list[Any]]: ...


class ShardValues:
    """`values[name]` is a list with a plain Python value for each row of the shard, and None where it has none."""

    def __init__(self, dataset: Dataset, shard: int, index: Index | None = None, many: bool = False) -> None:
        self._dataset = dataset
        self._shard = shard
        self._index = index
        self._many = many
        self._count = int(dataset.table.counts[shard].sum())
        self._lists: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return self._count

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
        indexed = self._in_index(name, "number", missing=np.float64("nan"))
        if indexed is not None:
            return indexed
        values = self[name]
        if set(map(type, values)) <= {float, type(None)} or name in IN_INDEX:
            return np.array(values, np.float64)  # numpy makes NaN of None.
        return np.array([as_float(value) if isinstance(value, int | float) else np.nan for value in values], np.float64)

    def fact(self, name: str) -> np.ndarray:
        """One of the samples' `more_facts`, which the dataset must have."""
        column = fact_column(name)
        if self._index is None and self._catalog and (values := self._catalog.values(column, len(self))) is not None:
            return np.array(values, np.int32)
        return self.index.rows[column]

    def has_text(self, name: str, texts: Collection[str] | None = None) -> np.ndarray:
        """For each row, whether its value is text, and one of `texts` if they are given."""
        codes = self._in_index(name, "string", missing=np.uint64(0))
        if codes is not None:
            return codes != 0 if texts is None else np.isin(codes, _string_codes(frozenset(texts)))
        return np.array([isinstance(value, str) and (texts is None or value in texts) for value in self[name]], bool)

    def metadata_keys(self) -> list[str]:
        """Those that any of the shard's samples has, without the ones that columns add."""
        keys = self._catalog.metadata_keys() if self._catalog else None
        if keys is None:
            return list(dict.fromkeys(key for sample in self._described for key in sample.metadata))
        return keys

    def _in_index(self, name: str, kind: str, missing: np.generic) -> np.ndarray | None:
        """A metadata key as the index holds it for filters, if it does and that is the cheapest way to it."""
        key = metadata_key(name)
        if key is None or key in self._dataset.added_fields or (self._index is None and self._catalog):
            return None
        rows = self.index.rows
        stored = rows.dtype.names or ()
        if f"{kind}:{key}" in stored:
            return rows[f"{kind}:{key}"]
        # The index of other people's shards has every key that is a number or a text in any of its samples.
        if self._dataset.manifest.foreign and f"number:{key}" not in stored and f"string:{key}" not in stored:
            return np.full(len(rows), missing)
        return None

    def _built_in(self, name: str) -> list[Any]:
        match name:
            case "captions":
                return self._overridden(CAPTIONS, "captions")
            case "caption":
                return [captions[0] if captions else None for captions in self["captions"]]
            case "caption_count" if CAPTIONS in self._dataset.added_fields:
                return list(map(caption_count, self["captions"]))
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
        if name == "source" and self._dataset.manifest.foreign:
            return self["key"]
        is_at_hand = self._index is not None and name in (*IN_INDEX, KEY_HASH)
        if not is_at_hand and self._catalog and (values := self._catalog.values(name, len(self))) is not None:
            return values
        if name == "key":
            return self.index.keys()
        if name == KEY_HASH:
            return list(map(checksum, self.index.rows["key"].tolist()))
        if name in IN_INDEX:
            return list(self.index.rows[name].tolist())
        if name == "source":
            return [sample.source for sample in self._described]
        if name == "captions":
            return [sample.captions for sample in self._described]
        key = metadata_key(name)
        assert key is not None
        return [sample.metadata.get(key) for sample in self._described]

    @cached_property
    def _catalog(self) -> Catalog | None:
        return self._dataset.catalog(self._shard, whole=self._many)

    @cached_property
    def _described(self) -> list[Described]:
        return describe_shard(self._dataset.shards, self.index, self._dataset.manifest)


@lru_cache(maxsize=64)
def _string_codes(texts: frozenset[str]) -> np.ndarray:
    """A filter may list thousands of texts, and asks for every shard."""
    return np.array([string_code(text) for text in texts], np.uint64)
