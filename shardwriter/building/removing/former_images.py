"""Follows samples back through the older versions, in which they may have had another key and another image.

A removed sample is known by its key or its image. One that was renamed in one update and resized in another has neither
in the versions before both, so the image that it had there must be recorded too.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest, read_version
from shardwriter.format.names import KEY_LENGTH
from shardwriter.format.removals import Removals, image_member

_SAMPLE = np.dtype([("key", f"S{KEY_LENGTH}"), ("image", "<u8")])


def former_images(newest: StoredDataset, removed: Removals) -> np.ndarray:
    """The checksums of the images that these samples of our own shards had under their earlier keys."""
    keys, images = removed.keys, removed.images
    found = [np.empty(0, "<u8")]
    for later, older in pairwise(_newest_first(newest)):
        with suppress(NotFoundError, DamagedError):  # `clean` deletes a version that cannot be read.
            after = _in_own_shards(later, older)
            ours = after[np.isin(after["key"], keys) & np.isin(after["image"], images)]
            if len(ours):
                former = _former(ours, _in_own_shards(older, later), after)
                keys, images = np.union1d(keys, former["key"]), np.union1d(images, former["image"])
                found.append(former["image"][~np.isin(former["key"], removed.keys)])
    return np.concatenate(found)


def _former(ours: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """What one change has made `ours` from: a sample with its image, or one with its key whose image is gone."""
    changed = ours[~np.isin(ours, before)]
    with_image = before[np.isin(before["image"], changed["image"])]
    renamed = with_image[~np.isin(with_image, after)]
    made_again = before[np.isin(before["key"], changed["key"]) & ~np.isin(before["image"], after["image"])]
    return np.concatenate([renamed, made_again])


def _newest_first(newest: StoredDataset) -> Iterator[StoredDataset]:
    yield newest
    for number in range(newest.manifest.dataset_version - 1, 0, -1):
        with suppress(NotFoundError, DamagedError):  # A damaged history must not hold up a removal.
            manifest = read_version(newest.indexes, number)
            if isinstance(manifest, Manifest):
                yield StoredDataset.of(newest.shards, newest.indexes, manifest)


def _in_own_shards(version: StoredDataset, other: StoredDataset) -> np.ndarray:
    """The samples of those of its shards that `other` lacks."""
    is_shared = np.isin(version.table.shards["index_checksum"], other.table.shards["index_checksum"])
    samples = [np.empty(0, _SAMPLE)]
    for index in version.map_reads(version.index, np.flatnonzero(~is_shared).tolist()):
        if member := image_member(index):
            samples.append(np.empty(len(index.rows), _SAMPLE))
            samples[-1]["key"], samples[-1]["image"] = index.rows["key"], index.checksums(member)
    return np.concatenate(samples)
