"""The samples that a build leaves out because `remove` took them, from its destination or from one of its sources.

A removed key is known from the listing, and gives no job. A removed image under another name shows only once it has
been read, so it becomes a reject. A dataset that is built from ours takes over their removals, so that no later merge
or append brings such a sample back.

A key that is only a position may have passed to another picture. So such an input is read, and gets a new key.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.errors import Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.removals import Removals, contains, is_among, with_removals
from shardwriter.messages import counted
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource
from shardwriter.storage import Store

_log = logging.getLogger(__name__)

REMOVED = "removed"  # the reason of a reject


def removals_for(store: Store, old: Manifest | None, sources: Iterable[Source]) -> Removals:
    """`old` is the manifest of the destination `store`."""
    datasets = [source.dataset for source in sources if isinstance(source, OwnSource)]
    inherited = [Removals.read(dataset.indexes, dataset.manifest.removed) for dataset in datasets]
    return Removals.union([Removals.read(store, old.removed if old else None), *inherited])


def with_free_key(removals: Removals, job: Job) -> Job:
    """For an input at the position of a removed sample, the key that any other picture has there."""
    while job.record.is_position and contains(removals.traced, job.key.encode()):
        job = job.with_new_key()._replace(succeeds_removed=True)
    return job


def is_removed(removals: Removals, job: Job) -> bool:
    """What the listing can tell. It reads only an input at a removed position, which may have been blanked."""
    if _has_key_among(removals.keys, job):
        return True
    if not job.succeeds_removed:
        return False
    digest = job.image_digest()
    return not digest or (contains(removals.digests, digest) and not _is_spared(removals, job, digest))


def refuse_removed_image(removals: Removals, job: Job, digest: bytes, stored_image: bytes | None) -> None:
    """Raises Rejected. The stored image tells of a file whose bytes differ, say because its EXIF was edited."""
    is_same_file = contains(removals.digests, digest)
    is_same_picture = stored_image is not None and contains(removals.images, np.uint64(checksum(stored_image)))
    if (is_same_file or is_same_picture) and not _is_spared(removals, job, digest):
        raise Rejected(REMOVED, "`remove` has taken this image from the dataset, under another name")


def _is_spared(removals: Removals, job: Job, digest: bytes) -> bool:
    """Another removed picture may have moved to the position of a spared one."""
    is_as_before = not job.record.is_position or contains(removals.spared_digests, digest)
    return is_as_before and _has_key_among(removals.spared, job)


def _has_key_among(keys: np.ndarray, job: Job) -> bool:
    """A sample of one of our datasets may get a new key, and is known by its old one too."""
    return any(contains(keys, key.encode()) for key in (job.key, job.record.key) if key)


def with_removals_kept(
    new: StoredDataset, old: Manifest | None, removals: Removals
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest of the version `new` with its removals, and the file to commit with it if there is one."""
    manifest, _ = with_removals(new.manifest, removals)
    if manifest.removed == (old.removed if old else None):
        return manifest, {}
    return with_removals(new.manifest, _sparing_what_is_held(new, removals))


def _sparing_what_is_held(dataset: StoredDataset, removals: Removals) -> Removals:
    """No version may hold a sample that its own removals name, and those that come from a source could.

    Such samples are the duplicates that the source has kept, and whatever an append has found in its destination.
    """
    held = [
        index.rows["key"][removals.removed_rows(index)] for index in map(dataset.index, range(dataset.manifest.shards))
    ]
    keys = np.unique(np.concatenate(held))
    by_key = keys[is_among(keys, removals.keys)]
    if len(by_key):
        _log.warning(
            f"{dataset.shards} still has {counted(len(by_key), 'sample')} that a source has removed, such as "
            f"{by_key[0].decode()}: `shardwriter remove` takes them out of it too. Look at them first, since another "
            "picture from a folder of the same name has the same key"
        )
    gone, traced = np.setdiff1d(removals.keys, keys), np.setdiff1d(removals.traced, keys)
    return replace(removals, keys=gone, traced=traced, spared=np.union1d(removals.spared, keys))
