"""Which published samples an update would remove. That needs --prune, and is told before any work where possible.

A sample whose key is gone has not been removed if it was only renamed, and one whose key stays is removed if its input
has gone bad. Neither shows in the plan, so the inputs concerned are read.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

import numpy as np

from shardwriter.building.context import Context
from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.stages import reader_count
from shardwriter.building.planning.diff import Diff
from shardwriter.building.planning.plan import BuildPlan, listed_jobs
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.building.stored.source_records import REGULARISATION_SOURCE
from shardwriter.errors import BuildError, Rejected, ShardwriterError
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.parallel import map_on_threads

_NAMED_IN_ERROR = 3

KeyAndDigest = tuple[bytes, bytes]


def foreseen_removals(context: Context, plan: BuildPlan) -> np.ndarray:
    """The rows of the samples that a plan without streams would remove."""
    assert plan.findings
    inputs, stored, diff = context.inputs, context.stored, plan.findings.diff
    jobs: Iterable[Job] = chain(
        listed_jobs(plan, inputs.listing, plan.to_make), listed_jobs(plan, inputs.listing, plan.to_retry)
    )
    if not diff.missing:  # New files matter only as the new names of missing ones.
        jobs = (job for job in jobs if stored.find(job.key) is not None)
    readers = reader_count(inputs.remote, context.request.options.workers)
    foreseen = map_on_threads(partial(_foresee, stored, inputs.geometry), jobs, readers)
    return removals(stored, diff, [sample for sample in foreseen if sample])


def _foresee(stored: StoredSamples, geometry: Geometry, job: Job) -> KeyAndDigest | None:
    """None for a job that will be rejected."""
    row = stored.find(job.key)
    try:
        content = job.content()
        digest = content.image_digest()
        if row is not None and not content.finished:
            picture = Picture(content.image)
            placement = geometry.place(picture.size)
            if digest != stored.rows["digest"][row]:  # The same image was decoded before.
                picture.render(placement, geometry)
    except Rejected:
        return None
    return job.key.encode(), digest


def removals(stored: StoredSamples, diff: Diff, made: Sequence[KeyAndDigest]) -> np.ndarray:
    """The rows of the published samples that are gone once these samples are `made`.

    A sample counts as renamed if its image has arrived under another key. Each such arrival stands for one sample, and
    so does each new key, since renaming never makes the samples fewer.
    """
    before = stored.published_rows
    # A sample that is kept in a published shard is neither gone nor an arrival.
    kept = stored.rows[diff.is_kept & ~stored.in_published_shard]
    made_keys, made_digests = np.array(made, "S").reshape(-1, 2).T
    keys = np.concatenate([kept["key"], made_keys])
    digests = np.concatenate([kept["digest"], made_digests])
    not_kept = np.flatnonzero(~diff.is_kept[stored.has_published_key])
    gone = not_kept[~np.isin(before["key"][not_kept], made_keys)]
    if not len(gone):
        return gone

    # For each of those samples, the published row that has its key if any does.
    earlier = before[before["key"].searchsorted(keys).clip(max=len(before) - 1)]
    has_new_key = earlier["key"] != keys
    arrivals = Counter(digests[has_new_key | (earlier["digest"] != digests)].tolist())
    new_keys = int(has_new_key.sum())
    removed = []
    for at, digest in zip(gone.tolist(), before["digest"][gone].tolist()):
        if new_keys and arrivals[digest]:
            new_keys -= 1
            arrivals[digest] -= 1
        else:
            removed.append(at)
    return np.flatnonzero(stored.has_published_key)[removed]


def refuse_removals(context: Context, rows: np.ndarray, after_work: bool) -> None:
    stored, sources, options = context.stored, context.inputs.sources, context.request.options
    if not len(rows):
        return
    named = [_path_of(stored, row) for row in rows[:_NAMED_IN_ERROR]]
    if len(rows) > _NAMED_IN_ERROR:
        named.append("...")
    remedy = f"pass {'--prune' if options.update else '--update --prune'} to allow it"
    others = [record.name for record in sources.not_given() if record.name != REGULARISATION_SOURCE]
    is_from_others = stored.is_from(others)[rows]
    if (is_from_others & ~stored.is_current[rows]).any():  # An append cannot make these again.
        remedy += ", or run --update with all of its sources, and without --append"
    elif is_from_others.any():
        remedy += ", or --append to keep the samples of other sources"
    if "limit" in sources.inherited:
        remedy += ", or --limit none if the stored --limit leaves them out"
    if stored.is_from([REGULARISATION_SOURCE])[rows].any() and options.regularisation:
        remedy += " (regularisation images also go when there are more of them than training images)"
    if after_work:
        remedy += "; the shards written so far are kept for that run"
    raise BuildError(
        f"this would remove {len(rows):,} of the samples in {context.request.store}, whose inputs are gone or now "
        f"rejected ({', '.join(named)}), so the dataset is unchanged: {remedy}"
    )


def _path_of(stored: StoredSamples, row: int) -> str:
    try:
        described = json.loads(stored.sample(row).read(["json"]).members["json"])
    except ShardwriterError:
        return f"one in the lost shard {stored.shards[row]}"
    return str(described["source"])
