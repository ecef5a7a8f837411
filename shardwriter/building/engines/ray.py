"""Runs the pipeline on Ray. The driver lists and plans; workers read, encode and write, one shard per task.

The driver cuts the work into shards exactly as one process would, so the result is the same. If a worker dies, what
it wrote of its shards is deleted and they are given out again.
"""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from shardwriter.building.engines.local import R, ShardByShard, T
from shardwriter.building.engines.ray_workers import Worker, WorkerLost, WorkerPool
from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.stages import SIZING_SAMPLES, Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.stored.destination import delete_shard
from shardwriter.encoders import Encoder, Models
from shardwriter.errors import BuildError, import_extra, one_line
from shardwriter.messages import counted
from shardwriter.options import RefreshOptions
from shardwriter.storage import File, Store

TASKS_PER_WORKER = 2
SUSPICIOUS_DEATHS = 2  # When so many workers have died on one task, its inputs are searched for one that kills them.
MOST_DEATHS = 4

_log = logging.getLogger(__name__)


@contextmanager
def kept_on_this_machine() -> Generator[None]:
    """A Ray instance that starts in here listens on loopback alone and contacts nobody.

    Ray has no settings for that. It swaps a loopback address for the machine's own, and its dashboard
    process asks three clouds' metadata services where it runs, even with the dashboard and usage
    statistics off. If the two private names that prevent this ever go, entering fails and nothing starts.
    """
    with _environment_restored():
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray's own 15 leaves a worker a few percent of a core that something else is using.
        os.environ.setdefault("RAY_worker_niceness", "0")
        from ray._private import node, ray_constants

        with (
            _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
            _replaced(node.Node, "start_api_server", _start_no_dashboard),
        ):
            yield


def _start_no_dashboard(*arguments: object, **keywords: object) -> None:
    """Takes the place of the method that starts the dashboard's process."""


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Generator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _environment_restored() -> Generator[None]:
    """This also takes back the variables that Ray sets while it starts."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@dataclass(eq=False)
class _Task:
    work: list[Work]
    deaths: int = 0


class _Shard(NamedTuple):
    number: int
    task: _Task


class RayEngine:
    def __init__(self) -> None:
        self._ray: Any = import_extra("ray", "ray", "--ray")
        self._on_close = ExitStack()

    def start(self, options: RefreshOptions, models: Sequence[Models]) -> list[Encoder]:
        if not self._ray.is_initialized():
            self._on_close.callback(self._ray.shutdown)
            try:
                with kept_on_this_machine() if options.ray == "local" else nullcontext():
                    self._ray.init(options.ray, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise BuildError(f"cannot start or reach Ray at {options.ray}: {one_line(error)}") from error
        self._pool = WorkerPool(self._ray, options, models)
        self._on_close.callback(self._pool.close)
        self._pool.start()
        _log.info(f"Running on {counted(len(self._pool.workers), 'Ray worker')}")
        return self._pool.encoders

    def run(
        self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None]
    ) -> list[Committed]:
        work = iter(work)
        if not pipeline.layout.inputs_per_shard:
            first = list(islice(work, SIZING_SAMPLES))
            pipeline = pipeline.sized_for(self._measure(pipeline, _Task(first)))
            work = chain(first, work)

        def recover(worker: Worker, lost: list[_Shard], loss: WorkerLost) -> None:
            self._recover(pipeline, worker, lost[0].task, loss)
            for shard in lost:
                delete_shard(pipeline.store, shard.number)  # No file of a shard is ever overwritten.

        shards = _cut_into_shards(work, pipeline.layout.inputs_per_shard, numbers)
        committed: list[Committed] = []
        for shard, result in self._results(
            shards,
            lambda actor, shard: actor.write.remote(pipeline, shard.task.work, shard.number),
            recover,
            pipeline.store,
        ):
            committed.append(result)
            for _ in shard.task.work:
                advance()
        return committed

    def run_each(self, pipeline: ShardByShard[T, R], tasks: list[T], advance: Callable[[], None]) -> list[R]:
        deaths: Counter[int] = Counter()  # by the task's position
        shared = self._ray.put(pipeline)  # It has the shard table, which is too large to send with every task.

        def recover(worker: Worker, lost: list[int], loss: WorkerLost) -> None:
            deaths[lost[0]] += 1
            self._replace(worker, deaths[lost[0]], loss)

        results: list[R] = []
        for at, result in self._results(
            iter(range(len(tasks))), lambda actor, at: actor.run_one.remote(shared, tasks[at]), recover, pipeline.store
        ):
            results.append(result)
            for _ in range(pipeline.samples_in(tasks[at])):
                advance()
        return results

    def _results(
        self,
        fresh: Iterator[T],
        call: Callable[[Any, T], Any],
        recover: Callable[[Worker, list[T], WorkerLost], None],
        store: Store,
    ) -> Iterator[tuple[T, Any]]:
        """Each task with its result, as they finish. `call` gives a task to an actor.

        The tasks of a worker that dies are given out again after `recover`. It died on the first of them, since a
        worker takes its tasks in order. What it left half written in `store` is deleted once no worker writes there.
        """
        has_lost_workers = False
        again: deque[T] = deque()
        running: dict[Any, tuple[Worker, T]] = {}  # by Ray's reference to the result, oldest first
        while True:
            while worker := self._worker_with_room(worker for worker, _ in running.values()):
                task = again.popleft() if again else next(fresh, None)
                if task is None:
                    break
                running[call(worker.actor, task)] = worker, task
            if not running:
                break

            (finished,), _ = self._ray.wait(list(running))
            worker, task = running[finished]
            try:
                result = self._pool.get(finished)
            except WorkerLost as loss:
                its_calls = [one for one, (owner, _) in running.items() if owner is worker]
                lost = [running.pop(one)[1] for one in its_calls]
                recover(worker, lost, loss)
                again.extend(lost)
                has_lost_workers = True
                continue
            del running[finished]
            yield task, result
        if has_lost_workers:
            store.clear_unfinished()

    def map_files(self, scan: Callable[[File], Iterable[T]], files: Sequence[File]) -> Iterator[list[T]]:
        """Only the records of the files in flight are ever in the driver's memory."""
        task = self._ray.remote(num_cpus=0)(lambda file: list(scan(file)))
        ahead: deque[Any] = deque()
        for file in files:
            ahead.append(task.remote(file))
            if len(ahead) > len(self._pool.workers):
                yield self._pool.get(ahead.popleft())
        yield from map(self._pool.get, ahead)

    def close(self) -> None:
        self._on_close.close()

    def _living(self) -> list[Worker]:
        if not self._pool.workers:
            raise BuildError("every Ray worker has died; run the same command to continue")
        return self._pool.workers

    def _worker_with_room(self, busy: Iterable[Worker]) -> Worker | None:
        """`busy` has a worker once for each of its tasks."""
        tasks = Counter(busy)
        worker = min(self._living(), key=tasks.__getitem__)
        return worker if tasks[worker] < TASKS_PER_WORKER else None

    def _measure(self, pipeline: Pipeline, task: _Task) -> float | None:
        while True:
            worker = self._living()[0]
            try:
                size: float | None = self._pool.get(worker.actor.measure.remote(pipeline, task.work))
                return size
            except WorkerLost as loss:
                self._recover(pipeline, worker, task, loss)

    def _recover(self, pipeline: Pipeline, worker: Worker, task: _Task, loss: WorkerLost) -> None:
        """Replace a worker that died on a task, or raise if that task should not be given to another."""
        task.deaths += 1
        successor = self._replace(worker, task.deaths, loss)
        if successor and task.deaths == SUSPICIOUS_DEATHS:
            self._search_for_a_killer(pipeline, successor, task.work)

    def _replace(self, worker: Worker, deaths: int, loss: WorkerLost) -> Worker | None:
        """`deaths` counts the workers that have died on the same task, with this one."""
        _log.warning("A Ray worker died; its shards are made again")
        if deaths == MOST_DEATHS:
            raise BuildError(
                f"{MOST_DEATHS} Ray workers died on the same inputs ({one_line(loss.__cause__ or loss)}): if memory "
                "ran out, pass a smaller --workers or --batch-size. The build continues where it was"
            )
        return self._pool.replace(worker)

    def _search_for_a_killer(self, pipeline: Pipeline, worker: Worker, work: list[Work]) -> None:
        """Halve the inputs for as long as one half kills the worker. Only this worker's place is put at risk."""
        suspects = _halves(work)
        while suspects:
            some = suspects.pop(0)
            try:
                self._pool.get(worker.actor.measure.remote(pipeline, some))
            except WorkerLost as loss:
                if len(some) == 1 and isinstance(some[0], Job):
                    raise BuildError(
                        f"{some[0].record.path!r} of {some[0].source} kills each Ray worker that it is given to, or "
                        "takes all its memory: leave it out with --exclude. The build continues where it was"
                    ) from loss
                successor = self._pool.replace(worker)
                if successor is None or len(some) <= 1:
                    return
                worker, suspects = successor, _halves(some)


def _cut_into_shards(work: Iterator[Work], inputs_per_shard: int | None, numbers: Iterator[int]) -> Iterator[_Shard]:
    while some := list(islice(work, inputs_per_shard)):
        yield _Shard(next(numbers), _Task(some))


def _halves(work: list[Work]) -> list[list[Work]]:
    middle = len(work) // 2
    return [work[:middle], work[middle:]]
