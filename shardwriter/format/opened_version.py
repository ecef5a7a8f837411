"""Any version of a dataset, with the samples that were removed after it. No reader may deliver those."""

from typing import NamedTuple

import numpy as np

from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.removals import Removals


class OpenedVersion(NamedTuple):
    dataset: StoredDataset
    removals: Removals | None  # the newest version's, if that has removed samples which this one still had

    def kept_rows(self, index: Index) -> np.ndarray:
        """For each row of one of its shards, whether the sample may still be delivered."""
        return np.ones(len(index.rows), bool) if self.removals is None else ~self.removals.removed_rows(index)


def at_version(newest: StoredDataset, version: int | None) -> OpenedVersion:
    if version in (None, newest.manifest.dataset_version):
        return OpenedVersion(newest, None)
    dataset = StoredDataset.of(newest.shards, newest.indexes, newest.manifest.at_version(newest.indexes, version))
    if dataset.manifest.removed == newest.manifest.removed:
        return OpenedVersion(dataset, None)
    return OpenedVersion(dataset, Removals.read(newest.indexes, newest.manifest.removed))
