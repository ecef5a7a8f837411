"""Opens each dataset at the version that a loader is to read, with the samples that were removed after it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.removals import Removals
from shardwriter.loaders.config import DataConfig

Agree = Callable[[int, int], int]
"""From a dataset's number and the newest version that this process sees there, to the version that it is to read."""


class OpenedVersion(NamedTuple):
    dataset: StoredDataset
    removals: Removals | None  # the newest version's, if that has removed samples which this one still had


def open_versions(config: DataConfig, agree: Agree | None = None) -> list[OpenedVersion]:
    """These first reads wait out no outage, so that a wrong address fails soon."""
    opened = []
    for number, (location, version) in enumerate(zip(config.locations, config.versions)):
        newest = StoredDataset.open(location, config.storage_options, config.index)
        if version is None and agree:
            version = agree(number, newest.manifest.dataset_version)
            if version > newest.manifest.dataset_version:  # Another rank has seen a commit that came after our look.
                newest = StoredDataset.open(location, config.storage_options, config.index)
        opened.append(_at_version(newest, version))
    return opened


def _at_version(newest: StoredDataset, version: int | None) -> OpenedVersion:
    if version in (None, newest.manifest.dataset_version):
        return OpenedVersion(newest, None)
    dataset = StoredDataset.of(newest.shards, newest.indexes, newest.manifest.at_version(newest.indexes, version))
    if dataset.manifest.removed == newest.manifest.removed:
        return OpenedVersion(dataset, None)
    return OpenedVersion(dataset, Removals.read(newest.indexes, newest.manifest.removed))


def as_given(config: DataConfig, versions: Sequence[int]) -> int | list[int]:
    """One number for one dataset, and a list for a list or a dict of them, as `version=` takes it."""
    return list(versions) if config.several else versions[0]
