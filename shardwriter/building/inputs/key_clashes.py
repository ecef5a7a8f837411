"""Samples of several of our datasets that have the same key.

Two folders of one name give their different images the same keys, and a merge gives the later image a new one.
Copies of one image also share a key. Identical ones are taken once. Those that differ in size, caption or anything
else are refused: a loader splits training from validation by key, so under two keys the image could fall on both sides.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np

from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.stored.ledger import ROW, Ledger
from shardwriter.building.stored.samples import StoredSample
from shardwriter.errors import BuildError
from shardwriter.format.index import Index
from shardwriter.format.names import KEY_LENGTH, ledger_name, shard_number
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.format.where import Filter
from shardwriter.sources.kinds.own import OwnSource

NEW_KEY_NOTE = "samples given a new key, since another source has theirs"

_SIZES = ("width", "height", "original_width", "original_height")
# What samples are compared by: their sizes, the checksum of the stored picture, and the sum of all their checksums.
_TRAITS = np.dtype([("key", f"S{KEY_LENGTH}"), *((name, "<i4") for name in _SIZES), ("picture", "<u8"), ("all", "<u8")])


def refuse_differing_copies(sources: Sequence[GivenSource]) -> None:
    """Before any work, for each two of our datasets that are to be merged with their own keys."""
    own = [given for given in sources if isinstance(given.source, OwnSource) and not given.options.source_name]
    if len(own) < 2:
        return
    traits = {}
    for given in own:
        assert isinstance(given.source, OwnSource)
        traits[given.name] = _traits_in(given.source, given.options.where)
    for (first, ours), (second, theirs) in combinations(traits.items(), 2):
        _, here, there = np.intersect1d(ours["key"], theirs["key"], assume_unique=True, return_indices=True)
        _refuse_if_they_differ(ours[here], theirs[there], first, second)


class KeyClashes:
    """Tells whether two samples of one key are the same. A source's indexes or ledgers are read when first needed."""

    def __init__(self, sources: Sequence[GivenSource]) -> None:
        self._sources = {given.name: given.source for given in sources}
        self._traits = cache(lambda source: np.sort(_traits_in(source, None), order="key"))
        self._origins = cache(lambda source: np.sort(origins_in(source), order="key"))

    def is_stored_as(self, job: Job, stored: StoredSample) -> bool:
        """For a job of an append, and the sample of another source that has its key."""
        source = self._sources[job.source]
        if not isinstance(source, OwnSource):
            return False
        ours, theirs = _row_of(self._traits(source), job), _traits(stored.index)
        if ours == theirs and job.label == stored.index.rows["label"][0]:
            return True
        _refuse_if_they_differ(ours, theirs, str(stored.store), job.source)
        return False

    def was_made_from(self, job: Job, listed: Job) -> bool:
        """For a job that brings its key, and the file of another source that gives the same key."""
        source = self._sources[job.source]
        if not isinstance(source, OwnSource):
            return False
        origin = _row_of(self._origins(source), job)
        if not len(origin):
            return False
        if origin["stamp"][0] == listed.stamp:
            return True
        if origin["digest"][0] == listed.image_digest():
            raise _refusal(listed.source, job.source, "as files that have been changed or copied since")
        return False


def _row_of(rows: np.ndarray, job: Job) -> np.ndarray:
    """The one of these sorted rows that has the key which the job brought. As an array, empty if there is none."""
    key = str(job.record.key).encode()
    at = bisect_left(rows["key"], key)
    candidate = rows[at : at + 1]
    return np.asarray(candidate[candidate["key"] == key])


def origins_in(source: OwnSource) -> np.ndarray:
    """The rows of its ledgers, which a copy of a dataset may lack."""
    store, table = source.dataset.shards, source.dataset.table
    numbers = [shard_number(table.name(shard)) for shard in range(len(table.shards))]
    ledgers = [Ledger.read(store, one) for one in numbers if one is not None and store.stat(ledger_name(one))]
    return np.concatenate([np.empty(0, ROW), *(ledger.rows for ledger in ledgers if ledger)])


def _traits_in(source: OwnSource, where: str | None) -> np.ndarray:
    dataset, parts = source.dataset, []
    takes = Filter.parse(where, dataset) if where else None
    for shard in range(dataset.manifest.shards):
        index = dataset.index(shard)
        traits = _traits(index)
        parts.append(traits[takes.mask(dataset.shard_values(shard, index))] if takes else traits)
    return np.concatenate(parts)


def _traits(index: Index) -> np.ndarray:
    traits = np.zeros(len(index.rows), _TRAITS)
    for name in ("key", *_SIZES):
        traits[name] = index.rows[name]
    for member in index.members:
        traits["all"] += index.checksums(member)
    # Without an image, its latent or its features stand for it.
    pictures = [member for member in (*IMAGE_MEMBERS, "latent.npy", "clip_image.npy") if member in index.members]
    if pictures:
        traits["picture"] = index.checksums(pictures[0])
    return traits


def _refuse_if_they_differ(ours: np.ndarray, theirs: np.ndarray, first: str, second: str) -> None:
    def equal(*names: str) -> np.ndarray:
        return np.asarray(np.logical_and.reduce([ours[name] == theirs[name] for name in names]))

    if (equal("original_width", "original_height") & ~equal("width", "height")).any():
        raise _refusal(first, second, "at different sizes")
    if (equal("picture") & (ours["picture"] != 0) & ~equal("all")).any():
        raise _refusal(first, second, "with different captions, labels or fields")


def _refusal(first: str, second: str, how: str) -> BuildError:
    return BuildError(
        f"{first} and {second} hold the same images {how}, and in one dataset an image could be in both "
        "the training and the validation split: use one of them, or give the Loader a list of two datasets. To have "
        f"both in one all the same, add {second} on its own with --append --source-name NAME"
    )
