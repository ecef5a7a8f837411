"""The file of removals: what is known of every sample that `remove` has ever taken from a dataset.

A sample is removed if it has the key or the picture of a removed sample. One that has only one of the two, such as an
exact duplicate that the user kept, stays if that pair of key and picture is *spared*.

A *picture* is any checksum by which an image can be known again: that of the stored image, or that of the source image.
Where the original file was never seen, as in a copy of a dataset, the checksum of its path stands in.

A key may be only a position, which another picture can take. A build then gives that picture a new key. Where the key
is not ours to choose, it is *released*, and the picture alone tells.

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
from shardwriter.format.sample import IMAGE_MEMBERS, string_code
from shardwriter.format.table import ShardEntry, count_sizes
from shardwriter.storage import Store

_PREFIX, _SUFFIX = "removed-", ".index"
_NOTE = "samples removed for good"


def _no_keys() -> np.ndarray:
    return np.empty(0, "S1")


def _no_checksums() -> np.ndarray:
    return np.empty(0, "<u8")


def _no_pairs() -> np.ndarray:
    return np.empty(0, "S16")


@dataclass(frozen=True, eq=False)
class Removals:
    """Each array is sorted and has no repeats. The names of these attributes are those in the stored file."""

    keys: np.ndarray = field(default_factory=_no_keys)
    pictures: np.ndarray = field(default_factory=_no_checksums)
    spared: np.ndarray = field(default_factory=_no_pairs)  # each made by `_pairs`
    released: np.ndarray = field(default_factory=_no_keys)  # former keys, which only count as removed samples
    ids: np.ndarray = field(default_factory=_no_checksums)  # of their sources and metadata, to know them in a list

    def __len__(self) -> int:
        return len(self.keys) + len(self.released)

    @classmethod
    def union(cls, several: Iterable[Self]) -> Self:
        every = [vars(cls()), *map(vars, several)]
        return cls(**{name: np.unique(np.concatenate([one[name] for one in every])) for name in every[0]})

    def are_removed(self, keys: np.ndarray, pictures: np.ndarray) -> np.ndarray:
        """The rule, for samples that each have a key and a picture."""
        has_key, has_picture = is_among(keys, self.keys), is_among(pictures, self.pictures)
        removed: np.ndarray = has_key & has_picture
        has_one = has_key ^ has_picture
        removed[has_one] = ~is_among(_pairs(keys[has_one], pictures[has_one]), self.spared)
        return removed

    def removed_rows(self, index: Index) -> np.ndarray:
        """For each row of a shard's index, in any version of the dataset, whether its sample is removed."""
        return self.are_removed(index.rows["key"], pictures_in(index))

    def has_picture(self, picture: int) -> bool:
        return contains(self.pictures, np.uint64(picture))

    def spares(self, key: bytes, picture: int) -> bool:
        """Whether this is a removed picture, and the sample that has it under this key stays all the same."""
        return self.has_picture(picture) and not self.are_removed(np.array([key]), np.array([picture], "<u8"))[0]

    def sparing(self, keys: np.ndarray, pictures: np.ndarray) -> Self:
        return replace(self, spared=np.union1d(self.spared, _pairs(keys, pictures)))

    def keys_taken_over(self, index: Index) -> np.ndarray:
        """The removed sample numbers that another picture has in this whole index of another tool's shard."""
        if image_member(index) is None:
            return _no_keys()
        keys = index.rows["key"]
        others = keys[is_among(keys, self.keys) & ~is_among(pictures_in(index), self.pictures)]
        return np.array([key for key in others.tolist() if is_sample_number(key.decode())], keys.dtype)

    def releasing(self, keys: np.ndarray) -> Self:
        """What was spared under these keys has been removed since, and must not come back with their release."""
        if not len(keys):
            return self
        spared = self.spared[~np.isin(self.spared.view("<u8")[::2], _key_checksums(keys))]
        released = np.union1d(self.released, keys)
        return replace(self, keys=np.setdiff1d(self.keys, keys), spared=spared, released=released)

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
        stored = unpack(read_checked(lambda: store.read(name), expected, store.describe(name)))
        if "pictures" in stored:
            return cls(**{name: stored[name] for name in vars(cls())})
        # The first files of format 2 had an array for each kind of picture.
        pictures = np.union1d(stored["images"], pictures_of_digests(stored["digests"]))
        return cls(stored["keys"], pictures, ids=stored["ids"])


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


def pictures_in(index: Index) -> np.ndarray:
    """Each row's stored picture. Without an image, all members together stand for it."""
    if image := image_member(index):
        return index.checksums(image)
    return np.asarray(np.sum([index.checksums(member) for member in index.members], axis=0, dtype="<u8"))


def pictures_of_digests(digests: np.ndarray) -> np.ndarray:
    """The picture of a source image is the first half of its digest."""
    return digests.astype("S8").view("<u8")


def picture_of_digest(digest: bytes) -> int:
    return int(pictures_of_digests(np.array([digest]))[0])


def picture_of_path(path: str) -> int:
    return string_code(f"path\0{path}")


def _pairs(keys: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """16 bytes for each: the checksum of the key, and then the picture."""
    return np.column_stack([_key_checksums(keys), pictures]).astype("<u8").view("S16").ravel()


def _key_checksums(keys: np.ndarray) -> np.ndarray:
    return np.array([checksum(key) for key in keys.tolist()], "<u8")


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
