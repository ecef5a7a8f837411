"""Three stages that overlap: prepare on threads, encode in batches, write and commit shards.

A build in one process runs this once. On Ray, each worker runs it on the shards that it is given.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice

from shardwriter.building.pipeline.encode import encode_stage
from shardwriter.building.pipeline.items import Draft, Job, Outcome
from shardwriter.building.pipeline.prepare import Preparer
from shardwriter.building.pipeline.write import Committed, OpenShard
from shardwriter.building.stored.reuse import Copy
from shardwriter.format import tar
from shardwriter.memory import reusing_memory
from shardwriter.pacing import paced_map
from shardwriter.parallel import drained, ordered_map, threads, usable_cores
from shardwriter.storage import Store

REMOTE_READS = 64
SPARE_THREADS = 2  # They keep the cores busy while others wait for a disk.
# A thread takes several small inputs at a time, since handing one over costs as much as a small image.
TASK_BYTES = 1 << 20
TASK_INPUTS = 64
SIZING_SAMPLES = 32

Work = Job | Copy


@dataclass(frozen=True)
class Pipeline:
    store: Store
    preparer: Preparer
    remote: bool  # whether inputs wait on a network
    advance: Callable[[], None] = lambda: None

    def run(self, work: Iterable[Work], numbers: Iterator[int]) -> list[Committed]:
        """Fill shards of these numbers. If the layout has no number of inputs per shard yet, it gets one."""
        layout = self.preparer.layout
        # Shards commit in order, one while the next fills.
        commits: list[Future[Committed]] = []
        # On the way out, a full shard is committed even if its turn had not come, and only then are any closed.
        with (
            self._prepared(work) as outcomes,
            ExitStack() as filling,
            ThreadPoolExecutor(1, "shardwriter") as committer,
        ):
            first: list[Outcome] = []
            if not layout.inputs_per_shard:
                first = list(self._encode(islice(outcomes, SIZING_SAMPLES)))
                layout.inputs_per_shard = self.inputs_per_shard(mean_size(first))
            counted, outcomes = len(first), drained(first, outcomes)
            for head in outcomes:
                shard = OpenShard(self.store, next(numbers), self.preparer)
                filling.callback(shard.close)
                for outcome in self._encode(chain([head], islice(outcomes, layout.inputs_per_shard - 1)), counted):
                    shard.add(outcome)
                counted = max(0, counted - layout.inputs_per_shard)
                if commits:
                    commits[-1].result()
                commits.append(committer.submit(shard.commit))
                filling.pop_all()  # a commit closes its shard
            return [commit.result() for commit in commits]

    def measure(self, work: Iterable[Work]) -> float | None:
        """The mean stored size of these samples. Nothing is written."""
        with self._prepared(work) as outcomes:
            return mean_size(list(self._encode(outcomes)))

    def inputs_per_shard(self, sample_bytes: float | None) -> int:
        """Where the first inputs were all rejected, a sample is taken to be an ordinary photo."""
        return max(1, round(self.preparer.options.shard_size / (sample_bytes or 100_000)))

    @contextmanager
    def _prepared(self, work: Iterable[Work]) -> Generator[Iterator[Outcome]]:
        workers = self.preparer.options.workers or usable_cores() + SPARE_THREADS
        with reusing_memory(), threads(REMOTE_READS) as readers, threads(workers) as pool:
            if self.remote:
                work = ordered_map(_preload, work, readers, 2 * REMOTE_READS)
            tasks = _Tasks(self.preparer)
            yield paced_map(tasks.run, tasks.of(work), pool, 4 * workers)

    def _encode(self, outcomes: Iterator[Outcome], counted: int = 0) -> Iterator[Outcome]:
        encoders = self.preparer.encoders
        for encoder in encoders[:1]:
            outcomes = encode_stage(outcomes, encoder)
        # Progress follows the first encoder, which is the slowest. The others work in large chunks.
        outcomes = chain(islice(outcomes, counted), self._counted(outcomes))
        for encoder in encoders[1:]:
            outcomes = encode_stage(outcomes, encoder)
        return outcomes

    def _counted(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            self.advance()
            yield outcome


def mean_size(outcomes: Iterable[Outcome]) -> float | None:
    sizes = [tar.size_of(one.sample.members.values()) for one in outcomes if isinstance(one, Draft)]
    return sum(sizes) / len(sizes) if sizes else None


def _preload(job: Work) -> Work:
    return job.preload() if isinstance(job, Job) else job


class _Tasks:
    """Groups inputs into tasks of about `TASK_BYTES`, and runs those.

    A record's size may leave out the arrays and masks that come with its image, so an input is taken to weigh
    at least as much as the last that was prepared.
    """

    def __init__(self, preparer: Preparer) -> None:
        self._preparer, self._last_bytes = preparer, 0

    def of(self, work: Iterable[Work]) -> Iterator[list[Work]]:
        task: list[Work] = []
        size, most = 0, 1.0
        for job in work:
            task.append(job)
            size += job.record.size if isinstance(job, Job) else TASK_BYTES // 8
            if size >= TASK_BYTES or len(task) >= most or len(task) * self._last_bytes >= TASK_BYTES:
                yield task
                # Tasks start small, so that a few inputs still spread over every thread.
                task, size, most = [], 0, min(TASK_INPUTS, most * 1.1)
        if task:
            yield task

    def run(self, task: list[Work]) -> list[Outcome]:
        outcomes = self._preparer(task)
        if outcomes and isinstance(last := outcomes[-1], Draft):
            self._last_bytes = sum(map(len, last.sample.members.values()))
        return outcomes
