"""Samples of several of our datasets that have the same key.

Two folders of one name give their different images the same keys, and a merge gives the later image a new one.
Copies of one image also share a key. Identical ones are taken once. Those that differ in size, caption or anything
else are refused: a loader splits training from validation by key, so under two keys the image could fall on both sides.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from shardwriter.building.pipeline.items import Job
from shardwriter.building.stored.ledger import ROW, Ledger
from shardwriter.building.stored.reuse import Twin
from shardwriter.errors import BuildError
from shardwriter.format.index import Index, member_columns
from shardwriter.format.names import KEY_LENGTH, ledger_name, shard_number
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.format.where import compile_where
from shardwriter.options import BuildOptions
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource

_NEW_KEY = "samples given a new key, since another source has theirs"

_SIZES = ("width", "height", "original_width", "original_height")
# With the checksum of the stored picture, and one for all members together.
_TRAITS = np.dtype([("key", f"S{KEY_LENGTH}"), *((name, "<i4") for name in _SIZES), ("picture", "<u8"), ("all", "<u8")])


def refuse_copies(sources: Sequence[Source], options_of: Mapping[str, BuildOptions]) -> None:
    own = [one for one in sources if isinstance(one, OwnSource) and not options_of[one.name].source_name]
    if len(own) < 2:
        return
    traits = {source.name: _traits_in(source, options_of[source.name].where) for source in own}
    for (first, ours), (second, theirs) in combinations(traits.items(), 2):
        _, here, there = np.intersect1d(ours["key"], theirs["key"], assume_unique=True, return_indices=True)
        _refuse_differing_copies(ours[here], theirs[there], first, second)


class Namesakes:
    """Settles whose a key is. What it needs of one of our datasets is read at the first such question."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = {source.name: source for source in sources}
        self._traits = cache(lambda source: np.sort(_traits_in(source, None), order="key"))
        self._origins = cache(lambda source: np.sort(_origins_in(source), order="key"))

    def is_held_already(self, job: Job, held: Twin) -> bool:
        """For a job of an append whose key a sample of another source has. A different image gets a new key."""
        if isinstance(source := self._sources[job.source], OwnSource):
            ours, theirs = _row_of(self._traits(source), job), _traits(held.index)
            if ours == theirs and job.label == held.index.rows["label"][0]:
                return True
            _refuse_differing_copies(ours, theirs, str(held.store), job.source)
        self.set_apart(job)
        return False

    def was_made_from(self, job: Job, listed: Job) -> bool:
        """For a job whose key a file of another source has. A different image gets a new key."""
        source = self._sources[job.source]
        if isinstance(source, OwnSource) and len(origin := _row_of(self._origins(source), job)):
            if origin["stamp"][0] == listed.stamp:
                return True
            if origin["digest"][0] == listed.identify()[1]:
                raise _refusal(listed.source, job.source, "as files that have been changed or copied since")
        self.set_apart(job)
        return False

    def set_apart(self, job: Job) -> None:
        job.set_apart()
        self._sources[job.source].notes[_NEW_KEY] += 1


def _row_of(rows: np.ndarray, job: Job) -> np.ndarray:
    """As an array, which is empty if there is none."""
    key = str(job.record.key).encode()
    at = bisect_left(rows["key"], key)
    return np.asarray(rows[at : at + 1][rows["key"][at : at + 1] == key])


def _origins_in(source: OwnSource) -> np.ndarray:
    """The rows of its ledgers, which a copy of a dataset may lack."""
    store, table = source.dataset.shards, source.dataset.table
    numbers = [shard_number(table.name(shard)) for shard in range(len(table.shards))]
    ledgers = [Ledger.read(store, one) for one in numbers if one is not None and store.stat(ledger_name(one))]
    return np.concatenate([np.empty(0, ROW), *(ledger.rows for ledger in ledgers if ledger)])


def _traits_in(source: OwnSource, where: str | None) -> np.ndarray:
    dataset, parts = source.dataset, []
    takes = compile_where(where, dataset.manifest) if where else None
    for shard in range(dataset.manifest.shards):
        index = dataset.index(shard)
        parts.append(_traits(index)[takes(index.rows)] if takes else _traits(index))
    return np.concatenate(parts)


def _traits(index: Index) -> np.ndarray:
    traits = np.zeros(len(index.rows), _TRAITS)
    for name in ("key", *_SIZES):
        traits[name] = index.rows[name]
    for member in index.members:
        traits["all"] += index.rows[member_columns(member)[2]]
    # Without an image, its latent or its features stand for it.
    if picture := next((one for one in (*IMAGE_MEMBERS, "latent.npy", "clip_image.npy") if one in index.members), None):
        traits["picture"] = index.rows[member_columns(picture)[2]]
    return traits


def _refuse_differing_copies(ours: np.ndarray, theirs: np.ndarray, first: str, second: str) -> None:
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
