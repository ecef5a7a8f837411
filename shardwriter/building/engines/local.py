"""What is asked of an engine, and the engine that does it all in this process. `ray.py` has the other one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, Self, TypeVar

from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.encoders import Encoder, Models
from shardwriter.options import RefreshOptions
from shardwriter.sources.source import MapFiles
from shardwriter.storage import Store

T = TypeVar("T")
R = TypeVar("R")


class ShardByShard(Protocol[T, R]):
    """A pipeline whose work comes as one task for each shard that is there already. A task may safely run twice."""

    @property
    def store(self) -> Store:
        """Where it writes."""

    def run(self, tasks: list[T], advance: Callable[[], None] = ...) -> list[R]:
        """Gives a result for each task, and calls `advance` for each sample."""

    def samples_in(self, task: T) -> int: ...

    def with_models(self, models: Mapping[str, Encoder], workers: int | None) -> Self:
        """The same, with the real encoders of this process in the place of their stand-ins."""


class Engine(Protocol):
    @property
    def map_files(self) -> MapFiles | None:
        """What lists the files of a stream side by side, if the engine can do that."""

    def start(self, options: RefreshOptions, models: Sequence[Models]) -> list[Encoder]:
        """Loads the models wherever they will run, and returns them or their stand-ins."""

    def run(
        self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None]
    ) -> list[Committed]:
        """Writes the same shards as `Pipeline.run`, and returns them in any order."""

    def run_each(self, pipeline: ShardByShard[T, R], tasks: list[T], advance: Callable[[], None]) -> list[R]:
        """Gives the same results as `pipeline.run`, in any order."""

    def close(self) -> None: ...


class LocalEngine:
    map_files = None

    def start(self, options: RefreshOptions, models: Sequence[Models]) -> list[Encoder]:
        return [encoder for some in models for encoder in some.load()]

    def run(
        self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None]
    ) -> list[Committed]:
        return pipeline.run(work, numbers, advance)

    def run_each(self, pipeline: ShardByShard[T, R], tasks: list[T], advance: Callable[[], None]) -> list[R]:
        return pipeline.run(tasks, advance)

    def close(self) -> None:
        """The models go with the last reference to them."""
