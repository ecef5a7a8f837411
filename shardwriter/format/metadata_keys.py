"""Which metadata keys a dataset has, and what each holds.

The manifest knows the keys that columns add, and those of the first samples. For any other, the shards are searched
until one has it. So a name that nothing has costs a pass over the catalogs before it is refused.
"""

import logging
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import RESOLUTION_FIELD, SIZE_FIELDS, stored_fields
from shardwriter.format.sample import JSON_TYPES
from shardwriter.format.value_names import BUILT_IN, NUMBERS, metadata_key, name_of
from shardwriter.format.values import ShardValues

_log = logging.getLogger(__name__)
_SEARCHED_QUIETLY = 200  # shards
_MOST_NAMED = 60  # in an error


def known_types(dataset: StoredDataset) -> dict[str, str]:
    """The type of each key that the manifest knows, in the words of `Column.fields`."""
    return dataset.manifest.metadata | added_types(dataset)


def added_types(dataset: StoredDataset) -> dict[str, str]:
    return {field: column.fields[field] for field, column in dataset.added_fields.items() if field != CAPTIONS}


def indexable_types(types: Mapping[str, str]) -> dict[str, str]:
    """Those that an index can hold, in its words."""
    renamed = {key: "number" if kind == "integer" else kind for key, kind in types.items()}
    return {key: kind for key, kind in renamed.items() if kind in JSON_TYPES.values()}


def type_of_key(dataset: StoredDataset, key: str) -> str:
    """Raises OptionError if no sample has this key. A key has the type of its first value."""
    known = known_types(dataset)
    if key in known:
        return known[key]
    seen = dict.fromkeys(known)
    with closing(_keys_of_shards(dataset)) as shards:
        for number, (values, keys) in enumerate(shards):
            seen |= dict.fromkeys(keys)
            if key in keys and (found := _first_type(values[name_of(key)])):
                return found
            if number == _SEARCHED_QUIETLY and key not in seen:
                suggestion = did_you_mean(key, [*BUILT_IN, *seen])
                _log.warning(f"The first shards have no {key!r}{suggestion}, so the others are being searched")
    if key in seen:
        return "unknown"  # It is None wherever it occurs.
    if key == RESOLUTION_FIELD.name and "resolutions" in dataset.manifest.needs:
        raise OptionError("a sample has several resolutions, so no filter can test one: a loader takes resolutions=")
    raise _unknown(key, seen, dataset.manifest.fields)


def check_names(dataset: StoredDataset, names: Iterable[str]) -> None:
    """Raises OptionError for a name that is not built in, and that no sample has."""
    fields = stored_fields(dataset.manifest)
    for name in names:
        key = metadata_key(name)
        if key is None:
            continue
        if name in SIZE_FIELDS:
            raise OptionError(f"{name} is a pair of numbers, which have names of their own: {', '.join(NUMBERS)}")
        if name in fields and fields[name].member and key not in known_types(dataset):
            raise OptionError(f"the field {name!r} is a file in each sample, which `export --to parquet` can write")
        type_of_key(dataset, key)


def every_key(dataset: StoredDataset) -> list[str]:
    """Those of the shards in the order in which they first occur, and then those that columns add."""
    found = (key for _, keys in _keys_of_shards(dataset) for key in keys)
    return list(dict.fromkeys([*dict.fromkeys(found), *known_types(dataset)]))


def _keys_of_shards(dataset: StoredDataset) -> Generator[tuple[ShardValues, list[str]]]:
    def read(shard: int) -> tuple[ShardValues, list[str]]:
        values = dataset.shard_values(shard)
        return values, values.metadata_keys()

    return dataset.map_shards(read)


def _first_type(values: Iterable[Any]) -> str | None:
    for value in values:
        if value is not None:
            return JSON_TYPES.get(type(value), "json")
    return None


def _unknown(key: str, keys: Iterable[str], fields: Iterable[str]) -> OptionError:
    offered = [*BUILT_IN, *map(name_of, keys)]
    listed = ", ".join(offered[:_MOST_NAMED]) + (" and more" if len(offered) > _MOST_NAMED else "")
    if key in BUILT_IN:
        return OptionError(f"there is no metadata {key!r}; there are {listed}")
    return OptionError(f"there is no field {key!r}{did_you_mean(key, [*offered, *fields])}; there are {listed}")
