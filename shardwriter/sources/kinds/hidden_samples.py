"""The samples that `remove` has hidden in other people's shards. Their tars still hold them, so a build must know."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from shardwriter.errors import Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.names import indexed_key, is_sample_number
from shardwriter.format.removals import Removals, contains
from shardwriter.sources.kinds.index_beside import IndexBeside
from shardwriter.sources.kinds.shard_samples import ShardSample


@dataclass(frozen=True)
class HiddenSamples:
    removals: Sequence[tuple[IndexBeside, Removals]]

    @classmethod
    def of(cls, indexes: Sequence[IndexBeside]) -> "HiddenSamples":
        return cls([(one, Removals.read(one.store, one.manifest.removed)) for one in indexes if one.manifest.removed])

    def hides(self, shard: str, sample: ShardSample) -> bool:
        named = [(index.name_of(shard), removals) for index, removals in self.removals]
        return any(_is_removed(removals, name, sample) for name, removals in named if name)


def _is_removed(removals: Removals, shard: str, sample: ShardSample) -> bool:
    """The same rule as `index --update` follows, for a sample that has no row yet. It reads the image."""
    key = indexed_key(shard, sample.key).encode()
    if contains(removals.keys, key) and not (sample.image and is_sample_number(sample.key)):
        return True
    if sample.image is None:
        return False
    with suppress(Rejected):  # It becomes a reject when it is loaded.
        image = checksum(sample.image.read())
        return removals.has_picture(image) and not removals.spares(key, image)
    return False
