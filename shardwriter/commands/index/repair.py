"""Rebuilds the lost indexes of one of our datasets from its shards."""

import json
import logging
from contextlib import suppress
from itertools import chain, groupby

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format import names
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, row_type
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import Facts, metadata_columns, user_metadata
from shardwriter.format.tar_reader import TarReader
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

_log = logging.getLogger(__name__)


def repair(dataset: StoredDataset) -> None:
    def mend(shard: int) -> str | None:
        with suppress(DamagedError, NotFoundError):
            dataset.index(shard)
            return None
        name = dataset.table.name(shard)
        packed = _rebuild(dataset.shards, name, dataset.manifest).to_bytes()
        if checksum(packed) != dataset.table.index_checksum(shard):
            raise DamagedError(f"{dataset.shards.describe(name)} is damaged too, so its index cannot be rebuilt")
        dataset.indexes.write(names.index_name(name), packed)
        return names.index_name(name)

    rebuilt = list(filter(None, map_on_threads(mend, range(len(dataset.table.shards)), 8)))
    _log.info(f"Rebuilt {', '.join(rebuilt)}" if rebuilt else "Every index is sound")


def _rebuild(store: Store, shard: str, manifest: Manifest) -> Index:
    rows, columns, where = [], {}, store.describe(shard)
    with store.open(shard) as file:
        tar = TarReader(file, where)
        for key, group in groupby(tar, lambda member: member.name.partition(".")[0]):
            members = {member.name.partition(".")[2]: (member.offset, tar.read(member)) for member in group}
            try:
                described = json.loads(members["json"][1])
                columns = metadata_columns(user_metadata(described), manifest.metadata)
                spans = [(at, len(data), checksum(data)) for at, data in map(members.__getitem__, manifest.members)]
                facts = [described[name] for name in Facts._fields]
                rows.append((key.encode(), *facts, *columns.values(), *chain.from_iterable(spans)))
            except (KeyError, ValueError) as error:
                raise DamagedError(f"sample {key} in {where} is damaged") from error
    return Index(shard, manifest.members, np.array(rows, row_type(manifest.members, names.KEY_LENGTH, columns)))
