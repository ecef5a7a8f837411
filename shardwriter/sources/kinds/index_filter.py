"""--where for other people's shards. The filter runs on their index, so it takes what it takes for a loader."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwriter.errors import DatasetError
from shardwriter.format.where import Filter
from shardwriter.sources.kinds.index_beside import IndexBeside, ShardColumns
from shardwriter.sources.kinds.shard_samples import BadSample, ShardSample
from shardwriter.storage import File

Take = Callable[[ShardSample | BadSample], ShardSample | None]
"""Gives a sample back if it passes the filter."""


@dataclass(frozen=True)
class IndexFilter:
    index: IndexBeside
    filter: Filter

    def for_shard(self, shard: File) -> Take:
        dataset, number = self.index.dataset, self.index.number_of(shard.name)
        assert number is not None
        if shard.size != dataset.table.shards["size"][number]:
            raise DatasetError(self.index.changed_error(dataset.table.name(number)))
        passes = self.filter.select(dataset, number)
        columns = ShardColumns(self.index, number, self.index.reading)

        def take(sample: ShardSample | BadSample) -> ShardSample | None:
            if isinstance(sample, BadSample):
                return None
            sample, position = columns.checked(sample)
            return sample if position is not None and passes[position] else None

        return take
