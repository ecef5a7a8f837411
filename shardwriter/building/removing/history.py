"""What the older versions hold of a removed sample, in which it may have had another key and another image.

A loader knows a removed sample by its key or its stored picture. One that was renamed and resized has neither in the
versions before, so it is followed back by its source picture, which the ledgers have.

Two versions differ only in the shards that one of them lacks, so no other shard is read to compare them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from shardwriter.building.stored.pictures import has_picture_among, joined, pictures_of, samples_of, sparing
from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest, read_version
from shardwriter.format.removals import Removals, is_among


def with_former_selves(newest: StoredDataset, removed: Removals, duplicates: np.ndarray) -> Removals:
    """With the pictures that these samples of our own shards had in older versions.

    What is spared there are the `duplicates`, which stay, and the pictures that had a removed key and moved on.
    """
    keys, pictures = removed.keys, removed.pictures
    former, twins, moved = joined([]), joined([]), joined([])
    for later, older in pairwise(_newest_first(newest)):
        before = _samples_in(older, _own_shards(older, later))
        after = _samples_in(later, _own_shards(later, older))
        is_twin = np.isin(before["key"], duplicates["key"])
        was_replaced = np.isin(before["key"], keys) & ~has_picture_among(before, pictures_of(after))
        is_ours = (has_picture_among(before, pictures) | was_replaced) & ~is_twin
        keys, pictures = np.union1d(keys, before["key"][is_ours]), np.union1d(pictures, pictures_of(before[is_ours]))

        has_removed_key = is_among(before["key"], removed.keys)
        arrived = after[~np.isin(_key_and_source(after), _key_and_source(before))]
        has_moved = has_picture_among(before, pictures_of(joined([arrived, moved])))
        moved = joined([moved, before[has_removed_key & has_moved & ~is_ours]])
        former = joined([former, before[is_ours & ~has_removed_key]])
        twins = joined([twins, before[is_twin]])
    moved = moved[~has_picture_among(moved, pictures)]
    every = Removals.union([removed, Removals(pictures=former["stored"])])
    return sparing(every, twins).sparing(moved["key"], moved["stored"])


def _key_and_source(samples: np.ndarray) -> np.ndarray:
    return np.char.add(samples["key"], samples["source"].astype("S"))


def pruned_rows(newest: StoredDataset) -> Iterator[tuple[StoredDataset, int, np.ndarray]]:
    """The samples whose key or picture only older versions have, from the newest of them on.

    Each item is a version, the position of one of its shards, and a boolean for each row of that.
    """
    replaced: list[tuple[StoredDataset, int]] = []
    newer: set[int] = set()
    for later, older in pairwise(_newest_first(newest)):
        if shards := _own_shards(older, later):
            replaced += [(older, shard) for shard in shards]
            newer.update(_own_shards(newest, older))
    present = _samples_in(newest, sorted(newer))
    keys, pictures = np.sort(present["key"]), pictures_of(present)
    for version, shard in replaced:
        samples = _samples_in(version, [shard])
        is_pruned = ~(is_among(samples["key"], keys) & has_picture_among(samples, pictures))
        if is_pruned.any():
            yield version, shard, is_pruned


def successors(newest: StoredDataset, version: StoredDataset, gone: np.ndarray) -> np.ndarray:
    """The keys under which the newest version has these samples of an older one.

    A duplicate that the older version had beside such a sample is not among them.
    """
    pictures = pictures_of(gone)
    now = _samples_in(newest, _own_shards(newest, version))
    then = _samples_in(version, _own_shards(version, newest))
    return np.setdiff1d(now["key"][has_picture_among(now, pictures)], then["key"][has_picture_among(then, pictures)])


def _newest_first(newest: StoredDataset) -> Iterator[StoredDataset]:
    yield newest
    for number in range(newest.manifest.dataset_version - 1, 0, -1):
        with suppress(NotFoundError, DamagedError):  # A damaged history must not hold up a removal.
            manifest = read_version(newest.indexes, number)
            if isinstance(manifest, Manifest):
                yield StoredDataset.of(newest.shards, newest.indexes, manifest)


def _own_shards(version: StoredDataset, other: StoredDataset) -> list[int]:
    """The positions of those of its shards that `other` lacks."""
    is_shared = np.isin(version.table.shards["index_checksum"], other.table.shards["index_checksum"])
    return list(np.flatnonzero(~is_shared).tolist())


def _samples_in(version: StoredDataset, shards: Sequence[int]) -> np.ndarray:
    def read(shard: int) -> np.ndarray:
        try:
            return samples_of(version, shard)
        except (NotFoundError, DamagedError):  # No loader can read the shard, and `clean` deletes its versions.
            return joined([])

    return joined(version.map_reads(read, shards))
