"""Where the pipeline runs. This is the one for a single process; `cluster` has the one for Ray."""

from collections.abc import Iterable, Iterator, Sequence

from shardwriter.building.pipeline.stages import Pipeline, Work
from shardwriter.building.pipeline.write import Committed
from shardwriter.encoders import Encoder, load_encoders
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import BuildOptions
from shardwriter.sources import Source


class Engine:
    def start(self, options: BuildOptions, geometry: Geometry, sources: Sequence[Source]) -> list[Encoder]:
        return load_encoders(options, geometry)

    def run(self, pipeline: Pipeline, work: Iterable[Work], numbers: Iterator[int]) -> list[Committed]:
        return pipeline.run(work, numbers)

    def close(self) -> None:
        pass
