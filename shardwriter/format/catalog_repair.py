"""Finds the catalogs that are missing or faulty, and writes them again from the shards."""

from typing import Literal

from shardwriter.errors import AccessError, NotFoundError
from shardwriter.format.catalog import catalog_bytes, described_blocks, is_sound_catalog
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.described import describe_shard


def catalog_state(dataset: StoredDataset, shard: int) -> Literal["sound", "missing", "damaged"]:
    """A missing one is no fault, since format 1 had none."""
    try:
        data = dataset.indexes.read(dataset.catalog_name(shard))
    except (NotFoundError, AccessError):
        return "missing"
    return "sound" if is_sound_catalog(data, dataset.catalog_stamp(shard)) else "damaged"


def write_catalog(dataset: StoredDataset, shard: int) -> None:
    """It reads the small members of each of the shard's samples."""
    index = dataset.index(shard)
    described = described_blocks(describe_shard(dataset.shards, index, dataset.manifest))
    dataset.indexes.write(dataset.catalog_name(shard), catalog_bytes(index, dataset.catalog_stamp(shard), described))
