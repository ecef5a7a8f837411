"""What a dry run says: the plan's counts, and a size that is estimated from a few samples."""

import math
from dataclasses import dataclass
from itertools import islice

from shardwriter.building.context import Context
from shardwriter.building.pipeline.factory import set_up_pipeline
from shardwriter.building.planning.plan import BuildPlan, PlannedWork
from shardwriter.building.planning.removals import foreseen_removals
from shardwriter.building.stored.samples import StoredSamples
from shardwriter.messages import counted, human_bytes, printable

MEASURED_SAMPLES = 8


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
    """

    sources: dict[str, str]
    new: int
    changed: int
    unchanged: int
    removed: int
    bytes: int
    shards: int

    def __str__(self) -> str:
        lines = [f"Source {name}: {kind}" for name, kind in self.sources.items()]
        removal = f"remove {self.removed:,} (with --prune)" if self.removed else "remove 0"
        lines += [
            f"Of the samples, a build would add {self.new:,}, redo {self.changed:,}, keep {self.unchanged:,} "
            f"and {removal}.",
            f"The dataset would be about {human_bytes(self.bytes)} in {counted(self.shards, 'shard')}, "
            "less any rejects. Nothing was written.",
        ]
        return "\n".join(map(printable, lines))


def dry_run(context: Context, plan: BuildPlan, work: PlannedWork) -> DryRun:
    stored = context.stored
    pipeline, jobs = set_up_pipeline(context, plan.layout, work.jobs())
    first = list(islice(jobs, MEASURED_SAMPLES))
    diff = work.finish().diff
    first += islice(work.retries(), MEASURED_SAMPLES - len(first))
    sample_bytes = pipeline.measure(first) if first else None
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
        bytes=round(diff.jobs * (sample_bytes or 0) + diff.kept * _mean_sample_bytes(stored)),
        shards=math.ceil((diff.jobs + diff.kept) / inputs_per_shard),
    )


def _mean_sample_bytes(stored: StoredSamples) -> float:
    by_shard = [ledger.entry.size / ledger.samples for ledger in stored.ledgers.values() if ledger.entry]
    if unread := stored.unread.lines:
        by_shard += (unread.shards["size"] / unread.counts.sum(axis=1)).tolist()
    return sum(by_shard) / len(by_shard) if by_shard else 0
