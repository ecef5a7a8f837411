"""Checks every byte of a dataset against the checksums that were written with it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format import names
from shardwriter.format.checksum import RunningChecksum, checksum, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, member_columns
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.sources.splits import EVERY_SPLIT, canonical, split_of_file
from shardwriter.storage.hidden import is_hidden

_NAMED_SAMPLES = 5


def verify(dataset: StoredDataset) -> Iterator[str]:
    """Each fault, in words. Opening the dataset has checked its manifest and its table."""
    yield from filter(None, map_on_threads(partial(_file_fault, dataset), dataset.manifest.files, 8))
    shards = range(len(dataset.table.shards))
    for faults in map_on_threads(partial(_faults, dataset), shards, 8 if dataset.shards.remote else usable_cores()):
        yield from faults
    ledgers = dataset.indexes.below(names.LEDGER_FOLDER.rstrip("/"))
    present = sorted(file.name for file in ledgers.walk() if file.name.endswith((".ledger", "about.txt")))
    for name, data in zip(present, map_on_threads(ledgers.read, present, 8)):
        if data != names.MARKER_TEXT and unsealed(data) is None:
            yield f"{names.LEDGER_FOLDER}{name} is damaged: the dataset loads, but may not update"
    live = set(map(dataset.table.name, shards))
    split = dataset.manifest.settings.get("split") if dataset.manifest.foreign else None
    for file in sorted(dataset.shards.walk(is_hidden)):
        if split not in (None, EVERY_SPLIT) and canonical(split_of_file(file.name) or "train") != canonical(str(split)):
            continue
        if file.name.endswith(".tar") and file.name not in live and (dataset.manifest.foreign or "/" not in file.name):
            pending = (names.shard_number(file.name) or -1) >= dataset.manifest.next_shard
            why = " (an unfinished update may have written it)" if pending and not dataset.manifest.foreign else ""
            yield f"{file.name} is a stray shard: no part of the dataset, yet a reader of *.tar takes it{why}"


def _file_fault(dataset: StoredDataset, name: str) -> str | None:
    try:
        sound = f"{checksum(dataset.indexes.read(name)):016x}" == dataset.manifest.files[name]
    except NotFoundError:
        return f"{name} is missing"
    return None if sound else f"{name} is damaged or was edited"


def _faults(dataset: StoredDataset, shard: int) -> list[str]:
    name, entry, faults = dataset.table.name(shard), dataset.table.shards[shard], []
    index = None
    try:
        index = dataset.index(shard)
    except (DamagedError, NotFoundError) as error:
        what = "is missing" if isinstance(error, NotFoundError) else "is damaged"
        faults.append(f"{names.index_name(name)} {what}: `shardwriter index` rebuilds it")
    running, size = RunningChecksum(), 0
    buffer = memoryview(bytearray(8 << 20 if dataset.shards.remote else 1 << 19))  # a local one stays in the cache
    try:
        with dataset.shards.open(name) as file:
            while count := file.readinto(buffer):  # type: ignore[attr-defined]
                running.update(buffer[:count])
                size += count
    except NotFoundError:
        return [*faults, f"{name} is missing"]
    if running.intdigest() != entry["checksum"]:
        how = f"has {size:,} bytes instead of {entry['size']:,}" if size != entry["size"] else "is damaged"
        faults.append(f"{name} {how}" + (f": {_damaged_members(dataset, index)}" if index else ""))
    return faults


def _damaged_members(dataset: StoredDataset, index: Index) -> str:
    spans: list[Any] = [
        (*span, member, key)
        for member in index.members
        for key, span in zip(np.char.decode(index.rows["key"]), index.rows[list(member_columns(member))].tolist())
    ]
    damaged = []
    with dataset.shards.open(index.shard) as file:
        for offset, size, expected, member, key in sorted(spans):
            file.seek(offset)
            if checksum(file.read(size)) != expected:
                damaged.append(f"{member} of sample {key}")
    more = f" and {len(damaged) - _NAMED_SAMPLES:,} more" * (len(damaged) > _NAMED_SAMPLES)
    return ", ".join(damaged[:_NAMED_SAMPLES]) + more if damaged else "in a tar header or padding, and in no sample"
