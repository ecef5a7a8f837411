"""Runs the pipeline on Ray. The driver lists and deals; workers read, encode and write, a shard per task."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

from shardwriter.building.engines.local import Engine
from shardwriter.building.engines.ray_workers import Crew, Member, WorkerLost
from shardwriter.building.pipeline.items import Job
from shardwriter.building.pipeline.stages import SIZING_SAMPLES, Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.building.stored.destination import delete_shard
from shardwriter.encoders import Encoder
from shardwriter.errors import BuildError, import_extra, one_line
from shardwriter.imaging.geometry import Geometry
from shardwriter.messages import counted
from shardwriter.options import BuildOptions
from shardwriter.sources import Record, Source
from shardwriter.storage import File

_log = logging.getLogger(__name__)
TASKS_PER_WORKER = 2
SUSPICIOUS_DEATHS = 2  # of workers on one task. Then its inputs are searched for one that kills them.
MOST_DEATHS = 4


@contextmanager
def kept_on_this_machine() -> Generator[None]:
    """A Ray instance that starts in here listens on loopback alone and contacts nobody.

    Ray has no settings for that. It swaps a loopback address for the machine's own, and its dashboard
    process asks three clouds' metadata services where it runs, even with the dashboard and usage
    statistics off. If these hooks ever go, starting fails.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Ray's own 15 leaves a worker a few percent of a core that something else is using.
    environment["RAY_worker_niceness"] = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@dataclass(eq=False)
class Task:
    work: list[Work]
    deaths: int = 0


class Cluster(Engine):
    def __init__(self) -> None:
        self._ray: Any = import_extra("ray", "ray", "--ray")
        self._ours = not self._ray.is_initialized()
        self._leaving = ExitStack()

    def start(self, options: BuildOptions, geometry: Geometry, sources: Sequence[Source]) -> list[Encoder]:
        self._crew = Crew(self._ray, options, geometry)
        if self._ours:
            self._leaving.callback(self._ray.shutdown)
            try:
                with kept_on_this_machine() if options.ray == "local" else nullcontext():
                    self._ray.init(options.ray, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise BuildError(f"cannot start or reach Ray at {options.ray}: {one_line(error)}") from error
        self._leaving.callback(self._crew.close)
        self._crew.start()
        count = len(self._crew.members)
        _log.info(f"Running on {counted(count, 'Ray worker')}")
        for source in sources:
            source.map_files = self._list_shards
        return self._crew.encoders

    def run(self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int]) -> list[Committed]:
        layout, advance, work = pipeline.preparer.layout, pipeline.advance, iter(work)
        sent = Pipeline(pipeline.store, pipeline.preparer, pipeline.remote)
        if not layout.inputs_per_shard:
            first = list(islice(work, SIZING_SAMPLES))
            layout.inputs_per_shard = pipeline.inputs_per_shard(self._measure(sent, Task(first)))
            work = chain(first, work)

        batches = iter(lambda: list(islice(work, layout.inputs_per_shard)), [])
        shards = ((Task(some), next(numbers)) for some in batches)
        again: deque[tuple[Task, int]] = deque()
        running: dict[Any, tuple[Member, Task, int]] = {}  # by call, oldest first
        committed: list[Committed] = []
        while True:
            busy = Counter(member for member, _, _ in running.values())
            member = min(self._living(), key=busy.__getitem__)
            if busy[member] < TASKS_PER_WORKER and (shard := again.popleft() if again else next(shards, None)):
                task, number = shard
                running[member.actor.write.remote(sent, task.work, number)] = member, task, number
                continue
            if not running:
                return committed
            (finished,), _ = self._ray.wait(list(running))
            member, task, _ = running[finished]
            try:
                committed.append(self._crew.get(finished))
            except WorkerLost as loss:
                lost = [running.pop(call)[1:] for call in list(running) if running[call][0] is member]
                self._recover(sent, member, lost[0][0], loss)  # a worker takes its tasks in order
                for _, number in lost:
                    delete_shard(pipeline.store, number)  # no file of a shard is overwritten
                again.extend(lost)
                continue
            del running[finished]
            for _ in task.work:
                advance()

    def close(self) -> None:
        self._leaving.close()

    def _living(self) -> list[Member]:
        if not self._crew.members:
            raise BuildError("every Ray worker has died; run the same command to continue")
        return self._crew.members

    def _measure(self, pipeline: Pipeline, task: Task) -> float | None:
        while True:
            member = self._living()[0]
            try:
                size: float | None = self._crew.get(member.actor.measure.remote(pipeline, task.work))
                return size
            except WorkerLost as loss:
                self._recover(pipeline, member, task, loss)

    def _recover(self, pipeline: Pipeline, member: Member, task: Task, loss: WorkerLost) -> None:
        """Replace a worker that died on a task, or raise if that task should not be given to another."""
        _log.warning("A Ray worker died; its shards are made again")
        task.deaths += 1
        successor = self._crew.replace(member)
        if successor and task.deaths == SUSPICIOUS_DEATHS:
            self._search_for_a_killer(pipeline, successor, task.work)
        if task.deaths == MOST_DEATHS:
            raise BuildError(
                f"{MOST_DEATHS} Ray workers died on the same inputs ({one_line(loss.__cause__ or loss)}): if memory "
                "ran out, pass a smaller --workers or --batch-size. The build continues where it was"
            )

    def _search_for_a_killer(self, pipeline: Pipeline, member: Member, work: list[Work]) -> None:
        """Halve the inputs for as long as one half kills the worker. Only this worker's place is put at risk."""
        suspects = [work[: len(work) // 2], work[len(work) // 2 :]]
        while suspects:
            some = suspects.pop(0)
            try:
                self._crew.get(member.actor.measure.remote(pipeline, some))
            except WorkerLost as loss:
                if len(some) == 1 and isinstance(job := some[0], Job):
                    raise BuildError(
                        f"{job.record.path!r} of {job.source} kills each Ray worker that it is given to, or takes all "
                        "its memory: leave it out with --exclude. The build continues where it was"
                    ) from loss
                if (successor := self._crew.replace(member)) is None or len(some) <= 1:
                    return
                member, suspects = successor, [some[: len(some) // 2], some[len(some) // 2 :]]

    def _list_shards(self, scan: Callable[[File], Iterable[Record]], shards: Sequence[File]) -> Iterator[list[Record]]:
        """Only the records of the shards in flight are ever in the driver's memory."""
        task = self._ray.remote(num_cpus=0)(lambda shard: list(scan(shard)))
        ahead: deque[Any] = deque()
        for shard in shards:
            ahead.append(task.remote(shard))
            if len(ahead) > len(self._crew.members):
                yield self._crew.get(ahead.popleft())
        yield from map(self._crew.get, ahead)
