"""The samples that a build leaves out because `remove` took them, from its destination or from one of its sources.

A removed key is known from the listing, and gives no job. A removed image under another name shows only once it has
been read, so it becomes a reject. A dataset that is built from ours takes over their removals, so that no later merge
or append brings such a sample back.

A key that is only a position may have passed to another picture. So such an input is read, and gets a new key.
"""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.building.stored.pictures import samples_where, sparing
from shardwriter.errors import Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.removals import Removals, contains, is_among, picture_of_digest, picture_of_path, with_removals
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
    while job.record.is_position and contains(removals.keys, job.key.encode()):
        if is_known_only_by_path(removals, job.record.path):
            break
        job = job.with_new_key()._replace(succeeds_removed=True)
    return job


def is_known_only_by_path(removals: Removals, path: str) -> bool:
    """Whether a sample of this path was removed from a copy of a dataset, which never saw its original image."""
    return removals.has_picture(picture_of_path(path))


def is_removed(removals: Removals, job: Job) -> bool:
    """What the listing can tell. It reads only an input at a removed position, which may have been blanked."""
    if any(contains(removals.keys, key) for key in _keys_of(job)):
        return True
    if not job.succeeds_removed:
        return False
    digest = job.image_digest()
    return not digest or _shows_removed(removals, job, [picture_of_digest(digest)])


def refuse_removed_image(removals: Removals, job: Job, digest: bytes, stored_image: bytes | None) -> None:
    """Raises Rejected. The stored image tells of a file whose bytes differ, say because its EXIF was edited."""
    pictures = [picture_of_digest(digest), *([checksum(stored_image)] if stored_image else [])]
    if _shows_removed(removals, job, pictures):
        raise Rejected(REMOVED, "`remove` has taken this image from the dataset, under another name")
    is_original = job.record.key is None
    if is_original and _shows_removed(removals, job, [picture_of_path(job.record.path)]):
        raise Rejected(
            REMOVED,
            "`remove` has taken a copy of a file of this path from the dataset; if this is another picture, rename it",
        )


def _shows_removed(removals: Removals, job: Job, pictures: Sequence[int]) -> bool:
    """`pictures` are all of the job's one image, so it is enough that one of them is spared."""
    removed = [picture for picture in pictures if removals.has_picture(picture)]
    return bool(removed) and not any(removals.spares(key, picture) for key in _keys_of(job) for picture in removed)


def _keys_of(job: Job) -> list[bytes]:
    """A sample of one of our datasets may get a new key, and is known by its old one too."""
    return [key.encode() for key in (job.key, job.record.key) if key]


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
    held = samples_where(dataset, lambda samples: removals.are_removed(samples["key"], samples["stored"]))
    by_key = np.unique(held["key"][is_among(held["key"], removals.keys)])
    if len(by_key):
        _log.warning(
            f"{dataset.shards} still has {counted(len(by_key), 'sample')} that a source has removed, such as "
            f"{by_key[0].decode()}: `shardwriter remove` takes them out of it too. Look at them first, since another "
            "picture from a folder of the same name has the same key"
        )
    return sparing(removals.releasing(by_key), held)
