"""Takes fields away. Only a column can go without copying: whatever the shards hold, any reader of them would see."""

import logging
from collections.abc import Collection
from dataclasses import replace

from shardwriter.building.adding.encoders import added_encoders
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.columns import CAPTIONS, with_column, without_column
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import RESERVED_NAMES, field_of

_log = logging.getLogger(__name__)


def without_fields(dataset: StoredDataset, names: Collection[str], also_known: Collection[str] = ()) -> StoredDataset:
    """The name of an encoder stands for all of its fields. A name in `also_known` need not be there."""
    for name in names:
        _check_droppable(dataset, name, also_known)
    return without_columns_of(dataset, names)


def _dropped_last(dataset: StoredDataset) -> list[str]:
    """The same command again must find nothing to do, and nothing wrong."""
    change = dataset.manifest.change
    return list(change.fields_dropped) if change.command == "add" else []


def without_columns_of(dataset: StoredDataset, names: Collection[str]) -> StoredDataset:
    """Nothing is written. A part keeps the member of a dropped field for as long as it has another that is wanted."""
    fields = set(names)
    for name, encoder in added_encoders(dataset).items():
        if name in names:
            fields.update(encoder.types)

    manifest = dataset.manifest
    for column in dataset.columns.values():
        kept = {field: kind for field, kind in column.fields.items() if field not in fields}
        if not kept:
            manifest = without_column(manifest, column.name)
        elif kept != column.fields:
            made_from = {**column.made_from, "encoder": {**column.made_from["encoder"], "fields": list(kept)}}
            narrower = replace(column, fields=kept, made_from=made_from)
            manifest, _ = with_column(manifest, narrower, dataset.parts(column.name))
    return replace(dataset, manifest=manifest)


def _check_droppable(dataset: StoredDataset, name: str, also_known: Collection[str]) -> None:
    in_shards, encoders = dataset.without_columns().manifest, added_encoders(dataset)
    if name in dataset.added_fields:
        if name in in_shards.fields:
            _log.info(f"The {name} that the shards hold {'apply' if name == CAPTIONS else 'applies'} again")
        return
    if name in in_shards.fields or name in in_shards.encoders or name in in_shards.members:
        if name in _dropped_last(dataset):
            return
        raise OptionError(f"--drop {name}: {_held_by_shards(dataset, name)}")
    added = [field for column in dataset.columns.values() for field in column.fields]
    if name not in (*added, *encoders, *also_known, *_dropped_last(dataset)):
        raise OptionError(f"--drop {name}: {dataset.shards} has no such field{did_you_mean(name, added)}")


def _held_by_shards(dataset: StoredDataset, name: str) -> str:
    if dataset.manifest.foreign:
        return f"the shards in {dataset.shards} hold it, and are not ours to change; leave it out of fields="
    if name in (*RESERVED_NAMES, "txt", "cls", "json") and name not in ("image", "metadata"):
        return "every sample has it; leave it out of fields="
    flag = "--image-format none" if field_of(name) == "image" else f"--drop {name}"
    return (
        f"the shards of {dataset.shards} hold it, so it goes only when they are written again; "
        f"`shardwriter build {dataset.shards} OUT {flag}` copies the dataset without it, and "
        f"`shardwriter build {dataset.shards} --update {flag}` makes such a version of this one, from its sources"
    )
