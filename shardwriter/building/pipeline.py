"""Three stages that overlap: prepare on threads, encode in batches, write and commit shards."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from itertools import chain, islice

from shardwriter.building.encode import encode_stage
from shardwriter.building.holdings import Held
from shardwriter.building.ledger import Ledger
from shardwriter.building.open_shard import OpenShard
from shardwriter.building.prepare import Preparer
from shardwriter.building.progress import Progress
from shardwriter.building.work import Draft, Job, Outcome, Reject
from shardwriter.format import tar
from shardwriter.memory import reusing_memory
from shardwriter.options import BuildOptions
from shardwriter.parallel import ordered_map, threads, usable_cores
from shardwriter.storage import Store

REMOTE_READS = 32
# A thread takes several small inputs at a time, since handing one over costs as much as a small image.
TASK_BYTES = 1 << 20
TASK_INPUTS = 32
SIZING_SAMPLES = 32


class Pipeline:
    def __init__(self, store: Store, preparer: Preparer, options: BuildOptions, progress: Progress) -> None:
        self._store, self._preparer, self._options, self._progress = store, preparer, options, progress
        self.ledgers: list[Ledger] = []
        self.rejects: list[Reject] = []

    def run(self, work: Iterable[Job | Held], remote: bool) -> None:
        workers = self._options.workers or usable_cores()
        with reusing_memory(), ExitStack() as stack:
            if remote:
                work = ordered_map(_preload, work, stack.enter_context(threads(REMOTE_READS)), 2 * REMOTE_READS)
            tasks = ordered_map(self._preparer, _tasks(work), stack.enter_context(threads(workers)), 4 * workers)
            outcomes = self._placed(chain.from_iterable(tasks))
            layout = self._preparer.layout
            first = [] if layout.inputs_per_shard else self._measure(outcomes)
            outcomes = chain(first, outcomes)

            # One shard commits while the next fills. They commit in order, so a resumed build
            # deals the remaining inputs exactly as an unbroken one would.
            committing: Future[None] | None = None
            with threads(1) as committer:
                for number, head in zip(self._preparer.holdings.free_numbers(), outcomes):
                    assert layout.inputs_per_shard
                    group = chain([head], islice(outcomes, layout.inputs_per_shard - 1))
                    shard = OpenShard(self._store, number, self._preparer, self._options.seed)
                    with ExitStack() as filling:
                        filling.enter_context(closing(shard.writer))
                        for outcome in self._encode(group, counted=len(first)):
                            shard.add(outcome)
                        del first[: layout.inputs_per_shard]
                        if committing:
                            committing.result()
                        committing = committer.submit(self._commit, shard)
                        filling.pop_all()
                if committing:
                    committing.result()

    def _placed(self, outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        """Every run tries the rejected inputs again, but each takes a place in a shard only once."""
        placed = self._preparer.holdings.placed_rejects()
        for outcome in outcomes:
            if isinstance(outcome, Reject) and placed[outcome.key] > 0:
                placed[outcome.key] -= 1
                self.rejects.append(outcome)
                self._progress.advance()
            else:
                yield outcome

    def _encode(self, outcomes: Iterator[Outcome], counted: int = 0) -> Iterator[Outcome]:
        encoders = self._preparer.encoders
        for encoder in encoders[:1]:
            outcomes = encode_stage(outcomes, encoder)
        # Progress follows the first encoder, which is the slowest. The others work in large chunks.
        outcomes = chain(islice(outcomes, counted), self._progress.follow(outcomes))
        for encoder in encoders[1:]:
            outcomes = encode_stage(outcomes, encoder)
        return outcomes

    def _measure(self, outcomes: Iterator[Outcome]) -> list[Outcome]:
        """Set the number of inputs per shard from the size of the first samples, and return those."""
        first: list[Outcome] = []
        sizes: list[int] = []
        while not sizes and (some := list(self._encode(islice(outcomes, SIZING_SAMPLES)))):
            first += some
            sizes = [tar.size_of(one.sample.members.values()) for one in some if isinstance(one, Draft)]
        mean = sum(sizes) / len(sizes) if sizes else 1
        self._preparer.layout.inputs_per_shard = max(1, round(self._options.shard_size / mean))
        return first

    def _commit(self, shard: OpenShard) -> None:
        with closing(shard.writer):
            self.ledgers.append(shard.commit())
        self.rejects += shard.rejects


def _preload(job: Job | Held) -> Job | Held:
    return job.preload() if isinstance(job, Job) else job


def _tasks(work: Iterable[Job | Held]) -> Iterator[list[Job | Held]]:
    task: list[Job | Held] = []
    size, most = 0, 1.0
    for job in work:
        task.append(job)
        size += job.record.size if isinstance(job, Job) else TASK_BYTES // 8
        if size >= TASK_BYTES or len(task) >= most:
            yield task
            # Tasks start small, so that a few inputs still spread over every thread.
            task, size, most = [], 0, min(TASK_INPUTS, most + 0.125)
    if task:
        yield task
