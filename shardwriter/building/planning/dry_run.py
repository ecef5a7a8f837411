"""What a dry run says: the plan's counts, and a size that is estimated from a random choice of the inputs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from shardwriter.building.context import Context
from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.factory import set_up_pipeline
from shardwriter.building.pipeline.probe import PROBE_INPUTS
from shardwriter.building.pipeline.sizes import MEASURED_SAMPLES
from shardwriter.building.planning.plan import BuildPlan, PlannedWork, listed_jobs
from shardwriter.building.planning.removals import foreseen_removals
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.messages import counted, human_bytes, printable


@dataclass(frozen=True)
class DryRun:
    """What a build would do, in samples. An input that turns out to be a reject still counts as new or changed.

    Attributes:
        sources: What each source was taken for, by its name.
        new: How many samples it would add.
        changed: How many it would make again, because their inputs or the settings have changed.
        unchanged: How many it would keep.
        removed: How many it would remove, which needs `prune=True`.
        bytes: An estimate of the whole dataset's size.
        shards: An estimate of its number of shards.
        bytes_by_field: An estimate of what each field takes in the new and changed samples.
    """

    sources: dict[str, str]
    new: int
    changed: int
    unchanged: int
    removed: int
    bytes: int
    shards: int
    bytes_by_field: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"Source {name}: {kind}" for name, kind in self.sources.items()]
        removal = f"remove {self.removed:,} (with --prune)" if self.removed else "remove 0"
        lines += [
            f"Of the samples, a build would add {self.new:,}, redo {self.changed:,}, keep {self.unchanged:,} "
            f"and {removal}.",
            f"The dataset would be about {human_bytes(self.bytes)} in {counted(self.shards, 'shard')}, "
            "less any rejects. Nothing was written.",
        ]
        if self.bytes_by_field:
            sizes = ", ".join(f"{name} {human_bytes(size)}" for name, size in self.bytes_by_field.items())
            lines.append(f"It would write: {sizes}.")
        return "\n".join(map(printable, lines))


def dry_run(context: Context, plan: BuildPlan, work: PlannedWork) -> DryRun:
    stored = context.stored
    first = list(islice(work.jobs(), PROBE_INPUTS))
    layout = set_up_pipeline(context, plan.layout, iter(first))[0].layout
    # The listed inputs come first, so any others among `first` have been taken from the streams.
    streamed = chain(first[len(plan.to_make) :], work.stream_jobs())
    pipeline, jobs = set_up_pipeline(context, layout, iter(_drawn(context, plan, work, streamed)))
    diff = work.finish().diff
    by_field = pipeline.estimate(jobs)
    sample_bytes = sum(by_field.values())
    inputs_per_shard = pipeline.sized_for(sample_bytes).layout.inputs_per_shard
    assert inputs_per_shard

    removed = diff.missing
    if len(stored) and not plan.streams:
        removed = len(foreseen_removals(context, plan))
    return DryRun(
        sources=context.inputs.source_kinds,
        new=diff.new,
        changed=diff.jobs - diff.new,
        unchanged=diff.kept,
        removed=removed,
        bytes=round(diff.jobs * sample_bytes + diff.kept * _mean_sample_bytes(stored)),
        shards=math.ceil((diff.jobs + diff.kept) / inputs_per_shard),
        bytes_by_field={name: round(diff.jobs * by_field[name]) for name in sorted(by_field)},
    )


def _drawn(context: Context, plan: BuildPlan, work: PlannedWork, streamed: Iterator[Job]) -> list[Job]:
    """Some of the inputs to be made, each as likely as any other, since a source may be sorted by size."""
    rng = random.Random(0)
    numbers = rng.sample(range(len(plan.to_make)), min(len(plan.to_make), MEASURED_SAMPLES))
    drawn = list(listed_jobs(plan, context.inputs.listing, plan.to_make[numbers]))
    # Nobody knows how long a stream is, so this is reservoir sampling.
    for seen, job in enumerate(streamed, len(plan.to_make) + 1):
        if len(drawn) < MEASURED_SAMPLES:
            drawn.append(job)
        elif (place := rng.randrange(seen)) < MEASURED_SAMPLES:
            drawn[place] = job
    rng.shuffle(drawn)
    return drawn or list(islice(work.retries(), MEASURED_SAMPLES))


def _mean_sample_bytes(stored: StoredSamples) -> float:
    by_shard = [ledger.entry.size / ledger.samples for ledger in stored.ledgers.values() if ledger.entry]
    if unread := stored.unread.lines:
        by_shard += (unread.shards["size"] / unread.counts.sum(axis=1)).tolist()
    return sum(by_shard) / len(by_shard) if by_shard else 0
