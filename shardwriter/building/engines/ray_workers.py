"""The Ray actors of a build: where they run, and starting one again when it dies."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwriter.building.engines.local import R, ShardByShard, T
from shardwriter.building.inputs.inherited_fields import EncoderStandIn
from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.encoders import Encoder, Models, empty_caption
from shardwriter.errors import BuildError, ShardwriterError, one_line
from shardwriter.memory import allow_tuning
from shardwriter.options import RefreshOptions

CORES_PER_WORKER = 8  # More threads than this in one process wait for its GIL.
SETTLING_S = 5.0  # Ray reports the cores of a job that has just ended as free only after a moment.
STARTING_S = 120.0  # for a worker's process, without its models. Another job may have taken its cores.

Resources = dict[str, float]  # such as {"CPU": 8.0, "GPU": 1.0}


class PipelineActor:
    """What runs in a worker's process. The driver's pipeline comes with every call, and gets the real models here."""

    def started(self) -> None:
        """Returns as soon as the process is there."""

    def load(self, models: Sequence[Models], threads: int, folder: str) -> list[EncoderStandIn]:
        """Load the models, and describe them to the driver, which needs no GPU and no weights."""
        allow_tuning()
        if os.path.isdir(folder):
            os.chdir(folder)  # so that relative paths mean what they meant to the user
        self._threads = threads
        self._encoders = {encoder.name: encoder for some in models for encoder in some.load()}
        return [
            EncoderStandIn(one.name, one.fields, one.reads, one.identity, empty_caption([one]))
            for one in self._encoders.values()
        ]

    def measure(self, pipeline: Pipeline, work: list[Work]) -> float | None:
        return pipeline.with_models(self._encoders, self._threads).measure(work)

    def write(self, pipeline: Pipeline, work: list[Work], number: int) -> Committed:
        (committed,) = pipeline.with_models(self._encoders, self._threads).run(work, iter([number]))
        return committed

    def run_one(self, pipeline: ShardByShard[T, R], task: T) -> R:
        (result,) = pipeline.with_models(self._encoders, self._threads).run([task])
        return result


class WorkerLost(BuildError):
    """A call has no result, because its process or node died or ran out of memory."""


class Slot(NamedTuple):
    """The share of a node that one worker takes."""

    node: str
    gpus: int
    cores: int


@dataclass(frozen=True, eq=False)
class Worker:
    slot: Slot
    actor: Any  # Ray's handle of a PipelineActor


class WorkerPool:
    def __init__(self, ray: Any, options: RefreshOptions, models: Sequence[Models]) -> None:
        self._ray = ray
        self._options = options
        self._models = models
        self.workers: list[Worker] = []
        self.encoders: list[Encoder] = []  # stand-ins for those that the workers have loaded

    def start(self) -> None:
        self._start_in(self._free_slots())
        if not self.workers:
            raise BuildError(
                f"the Ray cluster at {self._options.ray} has no free CPU, or no free GPU for the models: "
                "run the command again once other jobs have left room"
            )

    def replace(self, worker: Worker) -> Worker | None:
        """Start another worker in the slot of this one. None if that slot is gone."""
        self._stop(worker)
        if worker.slot.node not in self._living_nodes():
            return None
        started = self._start_in([worker.slot])
        return started[0] if started else None

    def close(self) -> None:
        for worker in list(self.workers):
            self._stop(worker)

    def get(self, reference: Any) -> Any:
        """Like `ray.get`, but it raises our own errors as they were raised, and WorkerLost for a death."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, ShardwriterError) else error) from None
        except (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.WorkerCrashedError,
            errors.NodeDiedError,
            errors.OutOfMemoryError,
            errors.ObjectLostError,
        ) as error:
            raise WorkerLost(f"a Ray worker was lost ({one_line(error)}); run the same command to continue") from error

    def _start_in(self, slots: list[Slot]) -> list[Worker]:
        """The workers that came up and loaded the models."""
        loading = {}
        for worker in self._start_processes(slots):
            threads = self._options.workers or worker.slot.cores
            loading[worker] = worker.actor.load.remote(self._models, threads, os.getcwd())
        ready, loss = [], None
        for worker, reference in loading.items():
            try:
                self._agree_on(self.get(reference))
                ready.append(worker)
            except WorkerLost as error:
                self._stop(worker)
                loss = error
        if loss and not self.workers:
            raise loss
        return ready

    def _start_processes(self, slots: list[Slot]) -> list[Worker]:
        """Those that started in time. A worker whose cores are taken would wait for them without end."""
        if not slots:
            return []
        ray = self._ray
        starting = {}
        for slot in slots:
            on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(slot.node, soft=False)
            actor_class = ray.remote(PipelineActor)
            actor = actor_class.options(num_gpus=slot.gpus, num_cpus=slot.cores, scheduling_strategy=on_node).remote()
            worker = Worker(slot, actor)
            self.workers.append(worker)
            starting[actor.started.remote()] = worker
        started, waiting = ray.wait(list(starting), num_returns=len(starting), timeout=STARTING_S)
        for reference in waiting:
            self._stop(starting[reference])
        return [starting[reference] for reference in started]

    def _agree_on(self, encoders: list[Encoder]) -> None:
        self.encoders = self.encoders or encoders
        if [encoder.identity for encoder in encoders] != [encoder.identity for encoder in self.encoders]:
            raise BuildError("the workers differ in their models or precision: pass --precision, and sync the models")

    def _stop(self, worker: Worker) -> None:
        self._ray.kill(worker.actor)
        self.workers.remove(worker)

    def _living_nodes(self) -> dict[str, Resources]:
        return {node["NodeID"]: node["Resources"] for node in self._ray.nodes() if node["Alive"]}

    def _free_slots(self) -> list[Slot]:
        """One for each free GPU if there are models to run on them, and otherwise by the free cores."""
        options, nodes = self._options, self._living_nodes()
        has_models = not all(some.is_empty for some in self._models)
        on_gpus = has_models and options.device != "cpu" and any(node.get("GPU") for node in nodes.values())
        slots = []
        for node, free in self._free_resources(nodes).items():
            cores = int(free.get("CPU", 0))
            if on_gpus:
                count = min(cores, int(free.get("GPU", 0)))
                slots += [Slot(node, 1, cores // count) for _ in range(count)]
            else:
                count = math.ceil(cores / CORES_PER_WORKER)
                slots += [Slot(node, 0, cores // count) for _ in range(count)]
        return slots

    def _free_resources(self, nodes: dict[str, Resources]) -> dict[str, Resources]:
        deadline = time.monotonic() + SETTLING_S
        while not self._is_idle(nodes):
            if time.monotonic() > deadline:
                # Ray's public calls give only the sum over all nodes, or need the dashboard.
                free = self._ray._private.state.available_resources_per_node()
                return {node: free.get(node, {}) for node in nodes}
            time.sleep(0.1)
        return nodes

    def _is_idle(self, nodes: dict[str, Resources]) -> bool:
        free = self._ray.available_resources()
        return all(free.get(kind, 0) == sum(node.get(kind, 0) for node in nodes.values()) for kind in ("CPU", "GPU"))
