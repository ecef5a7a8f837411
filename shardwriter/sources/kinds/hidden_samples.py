"""The samples that `remove` has hidden in other people's shards. Their tars still hold them, so a build must know."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shardwriter.errors import AccessError, Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import FOREIGN_FOLDER, MANIFEST, indexed_key
from shardwriter.format.removals import Removals, contains
from shardwriter.sources.kinds.shard_samples import ShardSample
from shardwriter.sources.splits import word_of
from shardwriter.storage import Store


@dataclass(frozen=True)
class HiddenSamples:
    name: str  # of the file of removals, which changes with its content
    removals: Removals
    prefix: str  # what the index has before the name of each shard

    @classmethod
    def beside(cls, shards: Store) -> "HiddenSamples | None":
        """The index may also be in the folder above, if this one is a split of what was indexed."""
        places = [(shards, "")]
        is_bucket_or_host = shards.remote and "/" not in shards.url.rpartition("://")[2].strip("/")
        if word_of(shards.name) and not is_bucket_or_host:
            places.append((shards.parent, f"{shards.name}/"))
        for folder, prefix in places:
            indexes = folder.below(FOREIGN_FOLDER)
            if _has_manifest(indexes) and (name := Manifest.read(indexes).removed):
                return cls(name, Removals.read(indexes, name), prefix)
        return None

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


def _has_manifest(indexes: Store) -> bool:
    try:
        return indexes.stat(MANIFEST) is not None
    except AccessError:  # The user may have been given the shards alone.
        return False
