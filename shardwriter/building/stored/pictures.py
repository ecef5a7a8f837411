"""The checksums by which the file of removals knows the picture of a stored sample.

An index has that of the stored image, and a ledger the digest of the source image. A build from this dataset takes a
third, which it makes from the first.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from shardwriter.building.stored.ledger import Ledger
from shardwriter.errors import NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.names import shard_number
from shardwriter.format.removals import Removals, is_among, pictures_in, pictures_of_digests
from shardwriter.sources.kinds.own import digest_of_stored

UNKNOWN = 0  # in place of a source image's checksum, where the ledger is lost or the shard is another tool's


def samples_of(version: StoredDataset, shard: int) -> np.ndarray:
    """For each row, its `key`, its `stored` picture and its `source` picture."""
    index = version.index(shard)
    samples = np.zeros(len(index.rows), _sample_type(index.rows.dtype["key"]))
    samples["key"], samples["stored"] = index.rows["key"], pictures_in(index)
    if ledger := ledger_of(version, shard):
        samples["source"] = pictures_of_digests(ledger.rows["digest"])
    return samples


def _sample_type(key: np.dtype) -> np.dtype:
    return np.dtype([("key", key), ("stored", "<u8"), ("source", "<u8")])


def joined(several: Iterable[np.ndarray]) -> np.ndarray:
    """Arrays of samples as one. There may be none."""
    return np.concatenate([np.empty(0, _sample_type(np.dtype("S1"))), *(one for one in several if len(one))])


def samples_where(version: StoredDataset, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """It reads every index and ledger, and holds only the samples that pass."""
    return joined(samples[test(samples)] for samples in version.map_shards(lambda shard: samples_of(version, shard)))


def ledger_of(version: StoredDataset, shard: int) -> Ledger | None:
    """None if it is lost, or the shard is another tool's."""
    number = None if version.manifest.foreign else shard_number(version.table.name(shard))
    with suppress(NotFoundError):
        return None if number is None else Ledger.read(version.indexes, number)
    return None


def pictures_of(samples: np.ndarray) -> np.ndarray:
    """Sorted, and as this dataset knows them."""
    return np.setdiff1d(np.concatenate([samples["stored"], samples["source"]]), np.uint64(UNKNOWN))


def as_copied(stored: np.ndarray) -> np.ndarray:
    """The source pictures that a build from this dataset gives to samples with these stored ones."""
    return pictures_of_digests(np.array([digest_of_stored([one]) for one in stored.tolist()], "S"))


def has_picture_among(samples: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """`pictures` are sorted."""
    return np.asarray(is_among(samples["stored"], pictures) | is_among(samples["source"], pictures))


def sparing(removals: Removals, samples: np.ndarray) -> Removals:
    """These samples stay, with whichever removed pictures they have."""
    keys = np.tile(samples["key"], 3)
    pictures = np.concatenate([samples["stored"], samples["source"], as_copied(samples["stored"])])
    is_removed = is_among(pictures, removals.pictures)
    return removals.sparing(keys[is_removed], pictures[is_removed])
