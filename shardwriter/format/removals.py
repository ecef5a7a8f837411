"""The file of removals: what is known of every sample that `remove` has ever taken from a dataset.

A sample is removed if it has the key of a removed sample, or its image. The second rule catches a file that was
renamed. It would also catch an exact duplicate that the user kept, so the keys of those are listed as *spared*.

A key may be only a position, which another picture can take. A build then gives that picture a new key. In other
people's shards the keys are not ours to choose, so there the key is *released*, and the image alone tells.

The file holds keys and checksums only, and so nothing of an image or a caption. Each `remove` writes a new file with
all the earlier entries in it, and the manifest names the one that holds for its version.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from shardwriter.format.checksum import checksum, read_checked
from shardwriter.format.index import Index, read_index_bytes
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import is_sample_number, revised_index_name
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.format.table import ShardEntry, count_sizes
from shardwriter.storage import Store

_PREFIX, _SUFFIX = "removed-", ".index"
_NOTE = "samples removed for good"


def _no_texts() -> np.ndarray:
    return np.empty(0, "S1")


def _no_checksums() -> np.ndarray:
    return np.empty(0, "<u8")


@dataclass(frozen=True, eq=False)
class Removals:
    """Each array is sorted and has no repeats. The names of these attributes are those in the stored file."""

    keys: np.ndarray = field(default_factory=_no_texts)
    images: np.ndarray = field(default_factory=_no_checksums)  # of the image members, as an index has them
    digests: np.ndarray = field(default_factory=_no_texts)  # of the source images, as a ledger has them
    spared: np.ndarray = field(default_factory=_no_texts)  # the keys of kept samples that have one of these images
    ids: np.ndarray = field(default_factory=_no_checksums)  # of their sources and metadata, to know them in a list
    traced: np.ndarray = field(default_factory=_no_texts)  # those keys whose digest is an original's, and not a copy's
    spared_digests: np.ndarray = field(default_factory=_no_texts)  # of the source images of the spared samples
    released: np.ndarray = field(default_factory=_no_texts)  # former keys, which other pictures have taken
    rows: np.ndarray = field(default_factory=_no_checksums)  # the `row_codes` of those without a stored image
    spared_pairs: np.ndarray = field(default_factory=_no_checksums)  # in other people's shards, each `pair_code`

    def __len__(self) -> int:
        return len(self.keys) + len(self.released)

    @classmethod
    def union(cls, several: Iterable[Self]) -> Self:
        every = [vars(cls()), *map(vars, several)]
        arrays = {name: np.unique(np.concatenate([one[name] for one in every])) for name in every[0]}
        arrays["spared"] = np.setdiff1d(arrays["spared"], arrays["keys"])
        return cls(**arrays)

    def removed_rows(self, index: Index) -> np.ndarray:
        """For each row of a shard's index, in any version of the dataset, whether its sample is removed."""
        keys, has_image = index.rows["key"], self.rows_with_image(index)
        removed = is_among(keys, self.keys)
        removed[has_image] |= ~np.array([self.spares(*pair) for pair in keys_and_images(index, has_image)], bool)
        return np.asarray(removed | is_among(row_codes(index), self.rows) if len(self.rows) else removed)

    def spares(self, key: bytes, image: int) -> bool:
        """In other people's shards, another removed picture may have moved to the number of a spared one."""
        is_as_before = not len(self.spared_pairs) or contains(self.spared_pairs, pair_code(key, image))
        return is_as_before and contains(self.spared, key)

    def rows_with_image(self, index: Index) -> np.ndarray:
        """For each row, whether it has the image of a removed sample."""
        member = image_member(index)
        if member is None:
            return np.zeros(len(index.rows), bool)
        return is_among(index.checksums(member), self.images)

    def keys_taken_over(self, index: Index) -> np.ndarray:
        """The removed sample numbers that another picture has in this whole index of another tool's shard."""
        if image_member(index) is None:
            return _no_texts()
        keys = index.rows["key"]
        others = keys[is_among(keys, self.keys) & ~self.rows_with_image(index)]
        return np.array([key for key in others.tolist() if is_sample_number(key.decode())], keys.dtype)

    def releasing(self, keys: np.ndarray) -> Self:
        if not len(keys):
            return self
        return replace(self, keys=np.setdiff1d(self.keys, keys), released=np.union1d(self.released, keys))

    def to_file(self) -> tuple[str, bytes]:
        """The name and the content. The name has the content's checksum in it."""
        data = pack(vars(self))
        return f"{_PREFIX}{checksum(data):016x}{_SUFFIX}", data

    @classmethod
    def read(cls, store: Store, name: str | None) -> Self:
        """`name` is a manifest's `removed`, and `store` is that manifest's folder."""
        if name is None:
            return cls()
        expected = checksum_in_name(name)
        return cls(**unpack(read_checked(lambda: store.read(name), expected, store.describe(name))))


def with_removals(manifest: Manifest, removals: Removals) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest that names these removals and counts them, and the file to commit with it."""
    if not removals:
        return manifest, {}
    name, data = removals.to_file()
    notes = dict(sorted({**manifest.notes, _NOTE: len(removals)}.items()))
    return replace(manifest, removed=name, notes=notes), {name: data}


def without_removed(indexes: Store, entry: ShardEntry, removals: Removals) -> ShardEntry:
    """Hides the removed samples of another tool's shard, by writing an index that lacks their rows."""
    index = index_of(indexes, entry)
    rows = index.rows[~removals.removed_rows(index)]
    if len(rows) == len(index.rows):
        return entry
    packed = replace(index, rows=rows).to_bytes()
    name = revised_index_name(entry.name, checksum(packed))
    indexes.write(name, packed)
    counts = count_sizes(rows, bucketed=False) if len(rows) else []
    return entry._replace(index_checksum=checksum(packed), counts=counts, index_file=name)


def index_of(indexes: Store, entry: ShardEntry) -> Index:
    return Index.from_bytes(entry.name, read_index_bytes(indexes, entry.index_name, entry.index_checksum))


def checksum_in_name(name: str) -> int:
    return int(name.removeprefix(_PREFIX).removesuffix(_SUFFIX), 16)


def row_codes(index: Index) -> np.ndarray:
    """A number for each row of this very index. Unlike a key, it never passes to another sample."""
    return np.uint64(checksum(index.rows.tobytes())) + np.arange(len(index.rows), dtype="<u8")


def keys_and_images(index: Index, is_wanted: np.ndarray) -> list[tuple[bytes, int]]:
    """The key and the image's checksum of some rows."""
    member = image_member(index)
    if member is None:
        return []
    return list(zip(index.rows["key"][is_wanted].tolist(), index.checksums(member)[is_wanted].tolist()))


def pair_code(key: bytes, image: int) -> np.uint64:
    return np.uint64(checksum(key) ^ image)


def image_member(index: Index) -> str | None:
    return next((member for member in IMAGE_MEMBERS if member in index.members), None)


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Like `np.isin`, which would sort the second array again at every call."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    nearest = ordered.searchsorted(values).clip(max=len(ordered) - 1)
    return np.asarray(ordered[nearest] == values)


def contains(ordered: np.ndarray, value: bytes | np.uint64) -> bool:
    at = int(ordered.searchsorted(value))
    return at < len(ordered) and bool(ordered[at] == value)
