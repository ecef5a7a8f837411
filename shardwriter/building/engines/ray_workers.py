"""The Ray actors of a build: where they run, and starting one again when it dies."""

import os
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwriter.building.inputs.inherited_fields import Inherited
from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.encoders import MODEL_OPTIONS, Encoder, empty_caption, load_encoders
from shardwriter.errors import BuildError, ShardwriterError, one_line
from shardwriter.imaging.geometry import Geometry
from shardwriter.memory import allow_tuning
from shardwriter.options import BuildOptions

CORES_PER_WORKER = 8  # more threads than this in one process wait for its GIL
SETTLING_S = 5.0  # Ray reports the cores of a job that has just ended as free only after a moment.
STARTING_S = 120.0  # for a worker's process, without its models. Another job may have taken its cores.


class Worker:
    def started(self) -> None:
        pass

    def load(self, options: BuildOptions, geometry: Geometry, folder: str) -> list[Inherited]:
        """Load the models, and describe them to the driver, which needs no GPU and no weights."""
        allow_tuning()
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


class WorkerLost(BuildError):
    """A call has no result, because its process or node died or ran out of memory."""


class Place(NamedTuple):
    node: str
    gpus: int
    cores: int


@dataclass(eq=False)
class Member:
    place: Place
    actor: Any


class Crew:
    def __init__(self, ray: Any, options: BuildOptions, geometry: Geometry) -> None:
        self._ray, self._options, self._geometry = ray, options, geometry
        self.members: list[Member] = []
        self.encoders: list[Encoder] = []  # stand-ins for those that the workers have loaded

    def start(self) -> None:
        self._hire(self._free_places())
        if not self.members:
            raise BuildError(
                f"the Ray cluster at {self._options.ray} has no free CPU, or no free GPU for the models: "
                "run the command again once other jobs have left room"
            )

    def replace(self, member: Member) -> Member | None:
        """Start another worker in the place of this one. None if that place is gone."""
        self._dismiss(member)
        if not any(node["Alive"] and node["NodeID"] == member.place.node for node in self._ray.nodes()):
            return None
        return next(iter(self._hire([member.place])), None)

    def close(self) -> None:
        for member in list(self.members):
            self._dismiss(member)

    def get(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            raise error.cause if isinstance(error.cause, ShardwriterError) else error from None
        except (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.WorkerCrashedError,
            errors.NodeDiedError,
            errors.OutOfMemoryError,
            errors.ObjectLostError,
        ) as error:
            raise WorkerLost(f"a Ray worker was lost ({one_line(error)}); run the same command to continue") from error

    def _hire(self, places: list[Place]) -> list[Member]:
        """Those that started. A worker whose cores are taken would wait for them without end."""
        ray, starting = self._ray, {}
        for place in places:
            on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(place.node, soft=False)
            kind = ray.remote(Worker).options(num_gpus=place.gpus, num_cpus=place.cores, scheduling_strategy=on_node)
            self.members.append(member := Member(place, kind.remote()))
            starting[member.actor.started.remote()] = member
        if not starting:
            return []
        started, waiting = ray.wait(list(starting), num_returns=len(starting), timeout=STARTING_S)
        for reference in waiting:
            self._dismiss(starting[reference])

        loading = {}
        for member in map(starting.__getitem__, started):
            options = replace(self._options, workers=self._options.workers or member.place.cores)
            loading[member] = member.actor.load.remote(options, self._geometry, os.getcwd())
        hired, loss = [], None
        for member, reference in loading.items():
            try:
                self._agree_on(self.get(reference))
                hired.append(member)
            except WorkerLost as error:
                self._dismiss(member)
                loss = error
        if loss and not self.members:
            raise loss
        return hired

    def _agree_on(self, encoders: list[Encoder]) -> None:
        self.encoders = self.encoders or encoders
        if [encoder.identity for encoder in encoders] != [encoder.identity for encoder in self.encoders]:
            raise BuildError("the workers differ in their models or precision: pass --precision, and sync the models")

    def _dismiss(self, member: Member) -> None:
        self._ray.kill(member.actor)
        self.members.remove(member)

    def _free_places(self) -> list[Place]:
        """One for each free GPU if there are models to run on them, and otherwise by the free cores."""
        options = self._options
        totals = {node["NodeID"]: node["Resources"] for node in self._ray.nodes() if node["Alive"]}
        encodes = options.encoders or any(getattr(options, name) for name in MODEL_OPTIONS)
        on_gpus = encodes and options.device != "cpu" and any(total.get("GPU") for total in totals.values())
        places = []
        for node, free in self._free_resources(totals).items():
            cores = int(free.get("CPU", 0))
            count = min(cores, int(free.get("GPU", 0))) if on_gpus else -(-cores // CORES_PER_WORKER)
            places += [Place(node, 1 if on_gpus else 0, cores // count) for _ in range(count)]
        return places

    def _free_resources(self, totals: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
        until = time.monotonic() + SETTLING_S
        while True:
            reported = self._ray._private.state.available_resources_per_node()
            free = {node: reported.get(node, {}) for node in totals}
            idle = all(free[node].get(kind) == totals[node].get(kind) for node in totals for kind in ("CPU", "GPU"))
            if idle or time.monotonic() > until:
                return free
            time.sleep(0.1)
