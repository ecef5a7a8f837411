"""The samples that `remove` has hidden in other people's shards. Their tars still hold them, so a build must know."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.names import indexed_key
from shardwriter.format.removals import Removals, contains
from shardwriter.sources.kinds.index_beside import IndexBeside
from shardwriter.sources.kinds.shard_samples import ShardSample


@dataclass(frozen=True)
class HiddenSamples:
    name: str  # of the file of removals, which changes with its content
    removals: Removals
    prefix: str  # what the index has before the name of each shard

    @classmethod
    def of(cls, index: IndexBeside | None) -> "HiddenSamples | None":
        if index is None or not index.manifest.removed:
            return None
        name = index.manifest.removed
        return cls(name, Removals.read(index.store, name), index.prefix)

    def hides(self, shard: str, sample: ShardSample) -> bool:
        """The same rule as `Removals.removed_rows`, for a sample that has no row yet. It reads the image."""
        key = indexed_key(self.prefix + shard, sample.key).encode()
        if contains(self.removals.keys, key):
            return True
        if sample.image is None or contains(self.removals.spared, key):
            return False
        with suppress(Rejected):  # It becomes a reject when it is loaded.
            return contains(self.removals.images, np.uint64(checksum(sample.image.read())))
        return False
