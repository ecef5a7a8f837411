"""Runs the pipeline on Ray. The driver lists and deals; workers read, encode and write, a shard per task."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

from shardwriter.building.engine import Engine
from shardwriter.building.inherit import Inherited
from shardwriter.building.open_shard import Committed
from shardwriter.building.pipeline import SIZING_SAMPLES, Pipeline, Work
from shardwriter.encoders import MODEL_OPTIONS, Encoder, empty_caption, load_encoders
from shardwriter.errors import BuildError, ShardwriterError, import_extra, one_line
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions
from shardwriter.progress import say
from shardwriter.sources import Record, Source
from shardwriter.storage import File

CORES_PER_WORKER = 8  # more threads than this in one process wait for its GIL
TASKS_PER_WORKER = 2


@contextmanager
def kept_on_this_machine() -> Generator[None]:
    """A Ray instance that starts in here listens on loopback alone and contacts nobody.

    Ray has no settings for that. It swaps a loopback address for the machine's own, and its dashboard
    process asks three clouds' metadata services where it runs, even with the dashboard and usage
    statistics off. If these hooks ever go, starting fails.
    """
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


class Worker:
    def load(self, options: BuildOptions, geometry: Geometry, folder: str) -> list[Inherited]:
        """Load the models, and describe them to the driver, which needs no GPU and no weights."""
        if os.path.isdir(folder):
            os.chdir(folder)  # so that relative paths mean what they meant to the user
        self._options = options
        self._encoders = {encoder.name: encoder for encoder in load_encoders(options, geometry)}
        return [Inherited(e.name, e.fields, e.reads, e.identity, empty_caption([e])) for e in self._encoders.values()]

    def measure(self, pipeline: Pipeline, work: list[Work]) -> float | None:
        return self._own(pipeline).measure(work)

    def write(self, pipeline: Pipeline, work: list[Work], number: int) -> Committed:
        return self._own(pipeline).run(work, iter([number]))[0]

    def _own(self, pipeline: Pipeline) -> Pipeline:
        encoders = [self._encoders.get(encoder.name, encoder) for encoder in pipeline.preparer.encoders]
        return replace(pipeline, preparer=replace(pipeline.preparer, encoders=encoders, options=self._options))


class Cluster(Engine):
    def __init__(self) -> None:
        self._ray: Any = import_extra("ray", "ray", "--ray")
        self._workers: list[Any] = []
        self._ours = not self._ray.is_initialized()

    def start(self, options: BuildOptions, geometry: Geometry, sources: Sequence[Source]) -> list[Encoder]:
        ray, self._quiet = self._ray, options.quiet
        if self._ours:
            try:
                with kept_on_this_machine() if options.ray == "local" else nullcontext():
                    ray.init(options.ray, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise BuildError(f"cannot start or reach Ray at {options.ray}: {one_line(error)}") from error
        loading = []
        for node, gpus, cores in self._places(options):
            on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            worker = ray.remote(Worker).options(num_gpus=gpus, num_cpus=cores, scheduling_strategy=on_node).remote()
            self._workers.append(worker)
            loading.append(
                worker.load.remote(replace(options, workers=options.workers or cores), geometry, os.getcwd())
            )
        if not loading:
            raise BuildError(f"the Ray cluster at {options.ray} has no node with a CPU")
        say(f"Running on {len(loading)} Ray worker{'s' * (len(loading) > 1)}", options.quiet)
        described: list[list[Encoder]] = [self._get(one) for one in loading]
        for other in described:
            if [encoder.identity for encoder in other] != [encoder.identity for encoder in described[0]]:
                raise BuildError(
                    "the workers differ in their models or precision: pass --precision, and sync the models"
                )
        for source in sources:
            source.map_files = self._list_shards
        return described[0]

    def run(self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int]) -> list[Committed]:
        layout, advance, work = pipeline.preparer.layout, pipeline.advance, iter(work)
        sent = Pipeline(pipeline.store, pipeline.preparer, pipeline.remote)
        if not layout.inputs_per_shard:
            first = list(islice(work, SIZING_SAMPLES))
            layout.inputs_per_shard = pipeline.inputs_per_shard(self._get(self._workers[0].measure.remote(sent, first)))
            work = chain(first, work)

        tasks = ((some, next(numbers)) for some in iter(lambda: list(islice(work, layout.inputs_per_shard)), []))
        again: deque[tuple[list[Work], int]] = deque()
        running: dict[Any, tuple[Any, tuple[list[Work], int]]] = {}
        committed: list[Committed] = []
        while True:
            busy = Counter(worker for worker, _ in running.values())
            if not self._workers:
                raise BuildError("every Ray worker has died; run the same command to continue")
            worker = min(self._workers, key=busy.__getitem__)
            if busy[worker] < TASKS_PER_WORKER and (task := again.popleft() if again else next(tasks, None)):
                running[worker.write.remote(sent, *task)] = worker, task
                continue
            if not running:
                return committed
            (finished,), _ = self._ray.wait(list(running))
            worker, task = running.pop(finished)
            try:
                committed.append(self._get(finished))
            except self._ray.exceptions.RayActorError:
                if worker in self._workers:
                    self._workers.remove(worker)
                    say("A Ray worker died; the others take over its shards", self._quiet)
                again.append(task)
                continue
            for _ in task[0]:
                advance()

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker)
        if self._ours:
            self._ray.shutdown()

    def _places(self, options: BuildOptions) -> list[tuple[str, int, int]]:
        """A node, its GPUs and its cores for each worker: one per GPU if there are models to run on them."""
        nodes = [(node["NodeID"], node["Resources"]) for node in self._ray.nodes() if node["Alive"]]
        encodes = options.encoders or any(getattr(options, name) for name in MODEL_OPTIONS)
        on_gpus = int(bool(encodes) and options.device != "cpu" and any(has.get("GPU") for _, has in nodes))
        places = []
        for node, has in nodes:
            cores = int(has.get("CPU", 0))
            count = min(cores, int(has.get("GPU", 0))) if on_gpus else -(-cores // CORES_PER_WORKER)
            places += [(node, on_gpus, cores // max(1, count))] * count
        return places

    def _list_shards(self, scan: Callable[[File], Iterable[Record]], shards: Sequence[File]) -> Iterator[list[Record]]:
        """Only the records of the shards in flight are ever in the driver's memory."""
        task = self._ray.remote(num_cpus=0)(lambda shard: list(scan(shard)))
        ahead: deque[Any] = deque()
        for shard in shards:
            ahead.append(task.remote(shard))
            if len(ahead) > len(self._workers):
                yield self._get(ahead.popleft())
        yield from map(self._get, ahead)

    def _get(self, reference: Any) -> Any:
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, ShardwriterError) else error from None
