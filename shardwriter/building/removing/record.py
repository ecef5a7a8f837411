"""What the file of removals gets: the keys and pictures of the samples that go, and what is spared of the others."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shardwriter.building.removing.choose import id_codes
from shardwriter.building.removing.history import with_former_selves
from shardwriter.building.removing.rewrite import lost_ledger_error
from shardwriter.building.stored.pictures import (
    UNKNOWN,
    as_copied,
    has_picture_among,
    joined,
    ledger_of,
    pictures_of,
    samples_of,
    sparing,
)
from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.removals import Removals, contains, is_among, picture_of_path
from shardwriter.sources.kinds.own import OwnSource, has_original


def keys_and_sources(dataset: StoredDataset) -> Iterator[tuple[str, str]]:
    for values in dataset.map_shards(lambda shard: dataset.values(shard, ["key", "source"])):
        yield from zip(values["key"], values["source"])


def record(dataset: StoredDataset, shard: int, is_doomed: np.ndarray) -> Removals:
    """All that the shard, its index and its ledger tell of the samples that go."""
    samples = samples_of(dataset, shard)[is_doomed]
    pictures = np.concatenate([pictures_of(samples), as_copied(samples["stored"])])
    known = Removals(samples["key"], pictures)
    with suppress(NotFoundError, DamagedError):  # An older version's shard may be one that another tool has replaced.
        pictures = np.concatenate([pictures, _paths_of_copies(dataset, shard, is_doomed)])
        known = replace(known, pictures=pictures, ids=id_codes(dataset, shard, np.flatnonzero(is_doomed)))
    return known


def _paths_of_copies(dataset: StoredDataset, shard: int, is_doomed: np.ndarray) -> np.ndarray:
    """For those of these samples whose original image we have not seen, the pictures that stand in."""
    if dataset.manifest.foreign:
        return np.empty(0, "<u8")
    ledger = ledger_of(dataset, shard)
    is_copy = is_doomed & ~has_original(dataset.manifest, ledger.rows["source"]) if ledger else is_doomed
    paths = dataset.shard_values(shard)["source"]
    return np.array([picture_of_path(paths[row]) for row in np.flatnonzero(is_copy).tolist()], "<u8")


def with_what_stays(
    old: StoredDataset, earlier: Removals, found: Removals, going: np.ndarray
) -> tuple[Removals, np.ndarray]:
    """The next version's removals, which name none of its samples, and its samples that have a picture in `found`.

    `going` are the keys that the version loses. The other keys in `found` are those of pruned samples.
    """
    staying = _staying_and_named(old, Removals.union([earlier, found]), going)
    taken = np.intersect1d(staying["key"], found.keys)  # A pruned sample's key has passed to a sample that stays.
    duplicates = staying[has_picture_among(staying, found.pictures)]
    traced = found if old.manifest.foreign else with_former_selves(old, found.releasing(taken), duplicates)
    removals = Removals.union([earlier, found, traced]).releasing(taken)
    if len(traced.pictures) > len(found.pictures):
        staying = _staying_and_named(old, removals, going)
    return _sparing_namesakes(old, sparing(removals, staying), found), duplicates


def _staying_and_named(dataset: StoredDataset, removals: Removals, going: np.ndarray) -> np.ndarray:
    """The samples that stay, though they have one of these keys or pictures. This alone must look at every shard."""

    def look_at(shard: int) -> np.ndarray:
        samples = samples_of(dataset, shard)
        if not dataset.manifest.foreign and (samples["source"] == UNKNOWN).all():
            raise lost_ledger_error(dataset, shard)
        named = samples[has_picture_among(samples, removals.pictures) | is_among(samples["key"], removals.keys)]
        return np.asarray(named[~is_among(named["key"], going)])

    return joined(dataset.map_shards(look_at))


def _sparing_namesakes(dataset: StoredDataset, removals: Removals, found: Removals) -> Removals:
    """In a copy of a dataset, a sample that only shares its path with a removed one stays."""
    if OwnSource.kind not in dataset.manifest.sources.values():
        return removals
    paths = set(found.pictures.tolist())
    pairs = [(key, picture) for key, path in keys_and_sources(dataset) if (picture := picture_of_path(path)) in paths]
    pairs = [(key, picture) for key, picture in pairs if not contains(removals.keys, key.encode())]
    return removals.sparing(np.array([key for key, _ in pairs], "S"), np.array([one for _, one in pairs], "<u8"))
