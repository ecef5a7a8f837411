"""Opens each dataset at the version that a loader is to read, with the samples that were removed after it."""

from collections.abc import Callable, Sequence

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.opened_version import OpenedVersion, at_version
from shardwriter.loaders.config import DataConfig

Agree = Callable[[int, int], int]
"""From a dataset's number and the newest version that this process sees there, to the version that it is to read."""


def open_versions(config: DataConfig, agree: Agree | None = None) -> list[OpenedVersion]:
    """These first reads wait out no outage, so that a wrong address fails soon."""
    opened = []
    for number, (location, version) in enumerate(zip(config.locations, config.versions)):
        newest = StoredDataset.open(location, config.storage_options, config.index)
        if version is None and agree:
            version = agree(number, newest.manifest.dataset_version)
            if version > newest.manifest.dataset_version:  # Another rank has seen a commit that came after our look.
                newest = StoredDataset.open(location, config.storage_options, config.index)
        opened.append(at_version(newest, version))
    return opened


def as_given(config: DataConfig, versions: Sequence[int]) -> int | list[int]:
    """One number for one dataset, and a list for a list or a dict of them, as `version=` takes it."""
    return list(versions) if config.several else versions[0]
