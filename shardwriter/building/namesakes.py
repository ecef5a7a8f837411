"""Samples of several of our datasets that have the same key.

Two folders of one name give their different images the same keys, and a merge gives the later image a new one.
Copies of one image at two sizes also share a key. They are refused: a loader splits training from validation by
key, so under two keys the image could fall on both sides.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from shardwriter.building.reuse import Twin
from shardwriter.building.work import Job
from shardwriter.errors import BuildError
from shardwriter.format.names import KEY_LENGTH
from shardwriter.format.where import compile_where
from shardwriter.sources import Content, Source
from shardwriter.sources.own import OwnSource

NEW_KEY = "samples given a new key, since another source has theirs"

_SIZES = np.dtype(
    [("key", f"S{KEY_LENGTH}"), *((name, "<i4") for name in ("width", "height", "original_width", "original_height"))]
)


def refuse_copies_at_other_sizes(sources: Sequence[Source], where: str | None) -> None:
    own = [source for source in sources if isinstance(source, OwnSource)]
    if len(own) < 2:
        return
    sizes = {source.name: _sizes_in(source, where) for source in own}
    for (first, ours), (second, theirs) in combinations(sizes.items(), 2):
        _, here, there = np.intersect1d(ours["key"], theirs["key"], assume_unique=True, return_indices=True)
        if _are_copies_at_two_sizes(ours[here], theirs[there]).any():
            raise _refusal(first, second)


def set_apart_from_held(job: Job, held: Twin, sources: Sequence[Source]) -> None:
    """For a job of an append whose key a sample of another source has."""
    content = job.preload().loaded
    if isinstance(content, Content) and content.finished:
        facts = content.finished.facts
        sizes = np.array([(job.key, facts.width, facts.height, facts.original_width, facts.original_height)], _SIZES)
        if _are_copies_at_two_sizes(sizes, held.index.rows).any():
            raise _refusal(str(held.store), job.source)
    job.set_apart()
    next(source for source in sources if source.name == job.source).notes[NEW_KEY] += 1


def _sizes_in(source: OwnSource, where: str | None) -> np.ndarray:
    dataset, parts = source.dataset, []
    takes = compile_where(where, dataset.manifest) if where else None
    for shard in range(dataset.manifest.shards):
        rows = dataset.index(shard).rows
        if takes:
            rows = rows[takes(rows)]
        parts.append(rows[list(_SIZES.names or ())].astype(_SIZES))
    return np.concatenate(parts)


def _are_copies_at_two_sizes(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    def equal(width: str, height: str) -> np.ndarray:
        return np.asarray((ours[width] == theirs[width]) & (ours[height] == theirs[height]))

    return np.asarray(equal("original_width", "original_height") & ~equal("width", "height"))


def _refusal(first: str, second: str) -> BuildError:
    return BuildError(
        f"{first} and {second} hold the same images at different sizes, and in one dataset an image could be in both "
        "the training and the validation split: give the Loader a list of both datasets instead. If they are "
        f"different images, add {second} on its own with --append --source-name NAME"
    )
