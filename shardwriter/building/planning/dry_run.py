"""What a dry run says."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.planning.diff import Comparison
from shardwriter.building.stored.samples import Holdings
from shardwriter.messages import human_bytes, printable

MEASURED_SAMPLES = 8


@dataclass(frozen=True)
class DryRun:
    sources: dict[str, str]
    new: int
    changed: int  # in the source, or by new settings
    unchanged: int
    removed: int
    bytes: int  # an estimate, from a few samples
    shards: int

    def __str__(self) -> str:
        lines = [f"Source {name}: {kind}" for name, kind in self.sources.items()]
        removal = f"remove {self.removed:,} (with --prune)" if self.removed else "remove 0"
        shards = "1 shard" if self.shards == 1 else f"{self.shards:,} shards"
        lines += [
            f"Of the samples, a build would add {self.new:,}, redo {self.changed:,}, keep {self.unchanged:,} "
            f"and {removal}.",
            f"The dataset would be about {human_bytes(self.bytes)} in {shards}, less any rejects. Nothing was written.",
        ]
        return "\n".join(map(printable, lines))


def forecast(
    pipeline: Pipeline, work: Iterator[Work], comparison: Comparison, holdings: Holdings, sources: dict[str, str]
) -> DryRun:
    first = list(islice(work, MEASURED_SAMPLES))
    sample_bytes = pipeline.measure(first) if first else None
    jobs = len(first) + sum(1 for _ in work)
    new, kept = sum(comparison.new.values()), comparison.kept_count()
    held = [ledger.entry.size / len(ledger.rows) for ledger in holdings.ledgers.values() if ledger.entry]
    size = jobs * (sample_bytes or 0) + kept * sum(held) / max(1, len(held))
    per_shard = pipeline.preparer.layout.inputs_per_shard or pipeline.inputs_per_shard(sample_bytes)
    return DryRun(sources, new, jobs - new, kept, comparison.missing(), round(size), -(-(jobs + kept) // per_shard))
