"""What a build asks of an engine, and the engine that does it all in this process. `ray.py` has the other one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.encoders import Encoder, load_encoders
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions
from shardwriter.sources.source import MapFiles


class Engine(Protocol):
    @property
    def map_files(self) -> MapFiles | None:
        """What lists the files of a stream side by side, if the engine can do that."""

    def start(self, options: BuildOptions, geometry: Geometry) -> list[Encoder]:
        """Loads the models wherever they will run, and returns them or their stand-ins."""

    def run(
        self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None]
    ) -> list[Committed]:
        """Writes the same shards as `Pipeline.run`, and returns them in any order."""

    def close(self) -> None: ...


class LocalEngine:
    map_files = None

    def start(self, options: BuildOptions, geometry: Geometry) -> list[Encoder]:
        return load_encoders(options, geometry)

    def run(
        self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int], advance: Callable[[], None]
    ) -> list[Committed]:
        return pipeline.run(work, numbers, advance)

    def close(self) -> None:
        """The models go with the last reference to them."""
