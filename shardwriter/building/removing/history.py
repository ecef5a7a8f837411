"""What the older versions hold of a removed sample, in which it may have had another key and another image.

A loader knows a removed sample by its key or its stored image. One that was renamed and resized has neither in the
versions before, so it is followed back by the digest of its source image, which the ledgers have.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from shardwriter.building.stored.ledger import ROW, Ledger
from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest, read_version
from shardwriter.format.names import shard_number
from shardwriter.format.removals import Removals, image_member, is_among, row_codes

# A sample without a stored image has 0 for it, and one whose ledger is lost has an empty digest.
_SAMPLE = np.dtype([("key", ROW["key"]), ("image", "<u8"), ("digest", ROW["digest"]), ("row", "<u8")])


def former_selves(newest: StoredDataset, removed: Removals) -> Removals:
    """The images that these samples of our own shards had in older versions, or their rows where they had none."""
    keys, images, digests = removed.keys, removed.images, removed.digests
    found = [np.empty(0, _SAMPLE)]
    for later, older in pairwise(_newest_first(newest)):
        before, after = _in_own_shards(older, later), _in_own_shards(later, older)
        has_our_picture = _has_picture_among(before, images, digests)
        lives_on = _has_picture_among(before, np.sort(after["image"]), np.sort(after["digest"]))
        was_replaced = np.isin(before["key"], keys) & ~lives_on
        ours = before[(has_our_picture | was_replaced) & ~np.isin(before["key"], removed.spared)]
        keys = np.union1d(keys, ours["key"])
        images, digests = np.union1d(images, ours["image"]), np.union1d(digests, ours["digest"])
        found.append(ours[~np.isin(ours["key"], removed.keys)])
    former = np.concatenate(found)
    has_image = former["image"] != 0
    return Removals(images=np.unique(former["image"][has_image]), rows=np.unique(former["row"][~has_image]))


def _has_picture_among(samples: np.ndarray, images: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """`images` and `digests` are sorted."""
    by_image = is_among(samples["image"], images) & (samples["image"] != 0)
    return np.asarray(by_image | (is_among(samples["digest"], digests) & (samples["digest"] != b"")))


def pruned_rows(newest: StoredDataset, earlier: Removals) -> Iterator[tuple[StoredDataset, int, np.ndarray]]:
    """The samples whose key or picture only older versions have, apart from those that were removed `earlier`.

    Each item is a version, the position of one of its shards, and a boolean for each row of that.
    """
    pairs = pairwise(_newest_first(newest))
    replaced = [(older, shard) for later, older in pairs for shard in _own_shards(older, later)]
    if not replaced:
        return
    keys = np.sort(present_keys(newest))
    present = np.concatenate(list(newest.map_shards(lambda shard: _samples_of(newest, shard))))
    images, digests = np.sort(present["image"]), np.sort(present["digest"])
    for version, shard in replaced:
        samples = _samples_of(version, shard)
        if len(samples):
            index = version.index(shard)
            is_present = is_among(index.rows["key"], keys) & _has_picture_among(samples, images, digests)
            is_pruned = ~is_present & ~earlier.removed_rows(index)
            if is_pruned.any():
                yield version, shard, is_pruned


def successors(
    newest: StoredDataset, stays: np.ndarray, pruned: Sequence[tuple[StoredDataset, int, np.ndarray]]
) -> Iterator[tuple[int, int]]:
    """The shard and row of each sample that `stays` and is one of the `pruned` under a new key.

    A duplicate that the older version had beside the pruned sample is not one.
    """
    present = list(newest.map_shards(lambda shard: _samples_of(newest, shard)))
    staying = np.concatenate(present)[stays]
    for version, old_shard, rows in pruned:
        gone = _samples_of(version, old_shard)[rows]
        pictures = np.sort(gone["image"]), np.sort(gone["digest"])
        keys = staying["key"][_has_picture_among(staying, *pictures)]
        if len(keys):
            then = np.concatenate(list(version.map_shards(partial(_samples_of, version))))
            keys = np.setdiff1d(keys, then["key"][_has_picture_among(then, *pictures)])
            for shard, samples in enumerate(present):
                yield from ((shard, row) for row in np.flatnonzero(is_among(samples["key"], keys)).tolist())


def present_keys(dataset: StoredDataset) -> np.ndarray:
    return np.concatenate([index.rows["key"] for index in dataset.map_shards(dataset.index)])


def source_digests(version: StoredDataset, shard: int) -> np.ndarray | None:
    """For each row, that of its source image."""
    rows = ledger_rows(version, shard)
    return None if rows is None else rows["digest"]


def ledger_rows(version: StoredDataset, shard: int) -> np.ndarray | None:
    """None if the ledger is lost, or the shard is another tool's."""
    number = None if version.manifest.foreign else shard_number(version.table.name(shard))
    with suppress(NotFoundError):
        if number is not None and (ledger := Ledger.read(version.indexes, number)):
            return ledger.rows
    return None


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


def _in_own_shards(version: StoredDataset, other: StoredDataset) -> np.ndarray:
    samples = version.map_reads(lambda shard: _samples_of(version, shard), _own_shards(version, other))
    return np.concatenate([np.empty(0, _SAMPLE), *samples])


def _samples_of(version: StoredDataset, shard: int) -> np.ndarray:
    try:
        index = version.index(shard)
    except (NotFoundError, DamagedError):  # No loader can read the shard, and `clean` deletes its versions.
        return np.empty(0, _SAMPLE)
    samples = np.zeros(len(index.rows), _SAMPLE)
    samples["key"], samples["row"] = index.rows["key"], row_codes(index)
    if member := image_member(index):
        samples["image"] = index.checksums(member)
    if (digests := source_digests(version, shard)) is not None:
        samples["digest"] = digests
    return samples
