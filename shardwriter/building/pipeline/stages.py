"""Three stages that overlap: prepare on threads, encode in batches, write and commit shards.

Work goes in as jobs, and as stored samples that are copied. Each comes out of the first stage as a draft or a reject,
and in the same order, so the shards do not depend on the number of threads. A reject takes its place in a shard like
any other input, which is why a shard's inputs can be told ahead.

A build in one process runs the pipeline over all of its work. On Ray, each worker runs it on one shard at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice

from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.encode import encoded
from shardwriter.building.pipeline.prepare import Draft, Preparer
from shardwriter.building.pipeline.sizes import EncodedSizes
from shardwriter.building.pipeline.tasks import TASK_BYTES, Tasks, prepared
from shardwriter.building.pipeline.write import Committed, OpenShard
from shardwriter.building.stored.ledger import Layout
from shardwriter.building.stored.samples import StoredSample
from shardwriter.encoders import Encoder
from shardwriter.format import tar
from shardwriter.format.fields import field_of
from shardwriter.format.rejects import Reject
from shardwriter.options import ShardOptions
from shardwriter.parallel import drained, ordered_map, threads, usable_cores
from shardwriter.storage import Store

REMOTE_READS = 64
COPY_BYTES = TASK_BYTES // 8  # what a stored sample is taken to weigh
SIZING_SAMPLES = 32  # Their mean size settles how many inputs go to a shard.
ORDINARY_SAMPLE_BYTES = 100_000

Work = Job | StoredSample


def reader_count(remote: bool, workers: int | None) -> int:
    """How many threads read inputs outside the pipeline."""
    return REMOTE_READS if remote else workers or usable_cores()


def no_progress() -> None:
    pass


@dataclass(frozen=True)
class Pipeline:
    store: Store
    preparer: Preparer
    options: ShardOptions
    workers: int | None  # None for as many as suit the machine
    remote: bool  # whether inputs wait on a network
    returns_rows: bool  # whether the ledgers that come back have a row per sample, which only updates need

    @property
    def layout(self) -> Layout:
        return self.preparer.layout

    def sized_for(self, sample_bytes: float | None) -> "Pipeline":
        """With a number of inputs per shard, unless it has one. `sample_bytes` is None if there were only rejects."""
        if self.layout.inputs_per_shard:
            return self
        inputs = max(1, round(self.options.shard_size / (sample_bytes or ORDINARY_SAMPLE_BYTES)))
        return replace(self, preparer=replace(self.preparer, layout=replace(self.layout, inputs_per_shard=inputs)))

    def measure(self, work: Iterable[Work]) -> float | None:
        """The mean stored size of these samples. Nothing is written."""
        with self._prepared(work) as drafts:
            return _mean_size(encoded(drafts, self.preparer.encoders, no_progress))

    def estimate(self, work: Iterable[Work]) -> dict[str, float]:
        """The mean stored size of each field, for samples in a random order. It is empty if all are rejects."""
        totals: dict[str, float] = defaultdict(float)
        to_encode, samples = EncodedSizes(self.preparer.encoders), 0
        with self._prepared(work) as drafts:
            for draft in drafts:
                if isinstance(draft, Draft):
                    samples += 1
                    for member, data in draft.sample.members.items():
                        totals[_counted_under(member)] += tar.size_of([data])
                    to_encode.add(draft)
        for name, size in to_encode.totals().items():
            totals[name] += size
        return {name: size / samples for name, size in totals.items()}

    def run(
        self, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None] = no_progress
    ) -> list[Committed]:
        """Fills shards of these numbers, and calls `advance` for each input."""
        with self._prepared(work) as drafts:
            if self.layout.inputs_per_shard:
                return self._fill_shards(drafts, numbers, advance)
            first = list(encoded(islice(drafts, SIZING_SAMPLES), self.preparer.encoders, advance))
            sized = self.sized_for(_mean_size(first))
            return sized._fill_shards(drained(first, drafts), numbers, advance, already_counted=len(first))

    def _fill_shards(
        self,
        drafts: Iterator[Draft | Reject],
        numbers: Iterator[int],
        advance: Callable[[], None],
        already_counted: int = 0,
    ) -> list[Committed]:
        preparer, per_shard = self.preparer, self.layout.inputs_per_shard
        assert per_shard
        drafts = encoded(drafts, preparer.encoders, advance, already_counted, per_shard)
        commits: list[Future[Committed]] = []
        # Shards commit in order, one while the next fills. After an error the committer is left first, so that
        # a full shard is still committed, and only then is the one closed that was being filled.
        with ExitStack() as filling, ThreadPoolExecutor(1, "shardwriter") as committer:
            for first in drafts:
                shard = OpenShard(
                    self.store,
                    next(numbers),
                    self.layout,
                    preparer.recipe,
                    preparer.geometry.bucketed,
                    self.options.seed,
                )
                filling.callback(shard.close)
                for draft in chain([first], islice(drafts, per_shard - 1)):
                    shard.add(draft)
                if commits:
                    commits[-1].result()
                commits.append(committer.submit(shard.commit, self.returns_rows))
                filling.pop_all()  # A commit closes its shard.
            return [commit.result() for commit in commits]

    @contextmanager
    def _prepared(self, work: Iterable[Work]) -> Generator[Iterator[Draft | Reject]]:
        with threads(REMOTE_READS) as readers:
            if self.remote:
                work = ordered_map(_preloaded, work, readers, 2 * REMOTE_READS)
            with prepared(Tasks(self.preparer, _input_bytes, _draft_bytes), work, self.workers) as drafts:
                yield drafts

    def with_models(self, models: Mapping[str, Encoder], workers: int | None) -> "Pipeline":
        """The same, with the real encoders of this process in the place of their stand-ins."""
        encoders = [models.get(encoder.name, encoder) for encoder in self.preparer.encoders]
        return replace(self, preparer=replace(self.preparer, encoders=encoders), workers=workers)


def _mean_size(drafts: Iterable[Draft | Reject]) -> float | None:
    sizes = [tar.size_of(one.sample.members.values()) for one in drafts if isinstance(one, Draft)]
    return sum(sizes) / len(sizes) if sizes else None


def _counted_under(member: str) -> str:
    """A field's members at all resolutions count together."""
    if member in ("json", "txt", "cls"):
        return "captions and metadata"
    return field_of(re.sub(r"^\d+\.(?=.)", "", member))


def _preloaded(item: Work) -> Work:
    return item.preloaded() if isinstance(item, Job) else item


def _input_bytes(item: Work) -> int:
    return item.record.size if isinstance(item, Job) else COPY_BYTES


def _draft_bytes(draft: Draft | Reject) -> int:
    return sum(map(len, draft.sample.members.values())) if isinstance(draft, Draft) else 0
