"""Rebuilds the lost indexes of one of our datasets from its shards.

Each sample's json member repeats all that its row in the index holds. A rebuilt index must have the checksum that the
shard table has for it, which also proves that the shard is sound.
"""

import json
import logging
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format import names
from shardwriter.format.catalog_repair import catalog_state, write_catalog
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, row_type
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import Facts, metadata_columns, user_metadata
from shardwriter.format.tar_reader import TarReader
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

_log = logging.getLogger(__name__)
_THREADS = 8


def repair(dataset: StoredDataset) -> None:
    outcomes = map_on_threads(partial(_repair_index, dataset), range(dataset.manifest.shards), _THREADS)
    rebuilt = [name for name in outcomes if name]
    _log.info(f"Rebuilt {', '.join(rebuilt)}" if rebuilt else "Every index is sound")
    repair_catalogs(dataset)


def repair_catalogs(dataset: StoredDataset) -> None:
    """This also gives a dataset of format 1 the catalogs that it never had."""
    written = sum(map_on_threads(partial(_repair_catalog, dataset), range(dataset.manifest.shards), _THREADS))
    if written:
        _log.info(f"Wrote {counted(written, 'catalog')} for filters and `ls`")


def _repair_catalog(dataset: StoredDataset, shard: int) -> bool:
    if catalog_state(dataset, shard) == "sound":
        return False
    write_catalog(dataset, shard)
    return True


def _repair_index(dataset: StoredDataset, shard: int) -> str | None:
    """Returns the name of the shard's index if it had to be rebuilt."""
    if _has_sound_index(dataset, shard):
        return None
    name = dataset.table.name(shard)
    packed = _rebuild(dataset.shards, name, dataset.manifest).to_bytes()
    if checksum(packed) != dataset.table.index_checksum(shard):
        raise DamagedError(f"{dataset.shards.describe(name)} is damaged too, so its index cannot be rebuilt")
    dataset.indexes.write(names.index_name(name), packed)
    return names.index_name(name)


def _has_sound_index(dataset: StoredDataset, shard: int) -> bool:
    try:
        dataset.index(shard)
    except (DamagedError, NotFoundError):
        return False
    return True


def _rebuild(store: Store, shard: str, manifest: Manifest) -> Index:
    where = store.describe(shard)
    rows = []
    more_facts: dict[str, int] = {}
    with store.open(shard) as file:
        tar = TarReader(file, where)
        # A member is called KEY.SUFFIX, and those of one sample follow each other.
        for key, group in groupby(tar, lambda member: member.name.partition(".")[0]):
            members = {member.name.partition(".")[2]: (member.offset, tar.read(member)) for member in group}
            try:
                _, json_member = members["json"]
                described = json.loads(json_member)
                more_facts = described.get("more_facts", {})
                rows.append(_row(key, described, members, manifest))
            except (KeyError, ValueError) as error:
                raise DamagedError(f"sample {key} in {where} is damaged") from error
    dtype = row_type(manifest.members, names.KEY_LENGTH, metadata_columns({}, manifest.metadata), more_facts)
    return Index(shard, manifest.members, np.array(rows, dtype))


def _row(
    key: str, described: dict[str, Any], members: dict[str, tuple[int, bytes]], manifest: Manifest
) -> tuple[object, ...]:
    """`members` has each one's offset and bytes, by suffix."""
    row = [key.encode(), *(described[name] for name in Facts._fields)]
    row += metadata_columns(user_metadata(described), manifest.metadata).values()
    row += described.get("more_facts", {}).values()
    for suffix in manifest.members:
        offset, data = members[suffix]
        row += [offset, len(data), checksum(data)]
    return tuple(row)
