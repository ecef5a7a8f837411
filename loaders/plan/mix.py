"""Datasets after selection and mixing, as the plan sees them: a count per shard and bucket.

Mixing repeats the samples of a dataset that is too small for its weight. One stored shard then
stands behind several of the view's, each a slice of its repetitions.
"""

from collections.abc import Callable, Sequence

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.table import ANY_SIZE
from shardwriter.imaging.buckets import Size
from shardwriter.loaders.plan.order import Grain, spread
from shardwriter.loaders.plan.selection import Selection, size_code, size_of_code
from shardwriter.parallel import map_on_threads

MOST_ADDED_COUNTS = 1 << 25  # that a mix adds to the table of shards and buckets

ReadIndex = Callable[[StoredDataset, int], Index]


class View:
    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        weights: Sequence[float] | None,
        selection: Selection,
        read: ReadIndex,
    ) -> None:
        found: set[bytes] = set()
        tables = [_selected(dataset, selection, read, found) for dataset in datasets]
        if selection.keys is not None and (unknown := set(selection.keys.tolist()) - found):
            raise OptionError(f"{len(unknown):,} of keys= are not in the dataset, such as {min(unknown).decode()!r}")
        if any(0 in codes for codes, _ in tables):  # one dataset of mixed sizes makes the whole so
            tables = [([0], counts.sum(axis=1, keepdims=True, dtype=np.uint32)) for _, counts in tables]
        codes = sorted({code for some, _ in tables for code in some})
        self.buckets: list[Size] = [size_of_code(code) for code in codes]

        # The stored shards of all datasets are numbered end to end.
        self.first_shards = np.cumsum([0, *(len(counts) for _, counts in tables)])
        self._stored = np.zeros((self.first_shards[-1], len(codes)), np.uint32)
        for first, (some, counts) in zip(self.first_shards, tables):
            self._stored[first : first + len(counts), np.searchsorted(codes, some)] = counts
        totals = np.array([counts.sum(dtype=np.int64) for _, counts in tables])
        if not totals.any() or (weights and not totals.all()):
            raise OptionError(f"the selection leaves no sample of {datasets[int(totals.argmin())].shards}")

        self.counts, self.origins = self._stored, np.arange(len(self._stored))
        self._skipped: np.ndarray | None = None
        if weights:
            self._mix(np.array(weights, float), totals)
        self.totals = self.counts.sum(axis=0, dtype=np.int64)
        # From the stored sizes and not the fields asked for, so that the order is the same for any fields.
        self.sample_bytes = np.array([dataset.manifest.bytes / dataset.manifest.samples for dataset in datasets])
        shard_samples = max(dataset.manifest.samples / dataset.manifest.shards for dataset in datasets)
        self.grain = Grain.suited_to(float(np.average(self.sample_bytes, weights=weights or totals)), shard_samples)

    @property
    def any_size(self) -> bool:
        return self.buckets == [ANY_SIZE]

    def dataset_of(self, stored_shards: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_shards, stored_shards, "right") - 1

    def resolve(self, shards: np.ndarray, positions: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The stored shard of each sample, and its place among the occurrences that the selection takes."""
        origins = self.origins[shards]
        if self._skipped is None:
            return origins, positions
        samples = np.arange(len(shards))
        ends = np.cumsum(self.counts[shards], axis=1, dtype=np.int64)
        buckets = (ends <= positions[:, None]).sum(axis=1)
        within = positions - ends[samples, buckets] + self.counts[shards, buckets]
        stored = self._stored[origins, buckets].astype(np.int64)
        # Each epoch goes on where the last stopped, so the samples that come once more than the others take turns.
        turn = self._skipped[shards, buckets] + within + epoch * (self._wanted[origins, buckets] % stored)
        starts = np.cumsum(self._stored[origins], axis=1, dtype=np.int64)[samples, buckets] - stored
        return origins, starts + turn % stored

    def _mix(self, weights: np.ndarray, totals: np.ndarray) -> None:
        """An epoch is the shortest that has the weights' proportions and every sample at least once."""
        passes = weights / totals * (totals / weights).max()
        largest_shard = int(self._stored.sum(axis=1).max())
        added_samples = float(((passes - 1) * totals).sum())
        if added_samples / largest_shard * len(self.buckets) > MOST_ADDED_COUNTS:
            raise OptionError(
                f"with the weights {weights.tolist()}, an epoch that has every sample once would have "
                f"{added_samples + totals.sum():.3g} samples, too many to plan: bring the weights closer together"
            )
        wanted = []
        for first, last, times in zip(self.first_shards, self.first_shards[1:], passes):
            stored = self._stored[first:last].astype(np.int64)
            extra = np.rint(np.cumsum(stored) * max(0, times - 1)).astype(np.int64)
            wanted.append(stored + np.diff(extra, prepend=0).reshape(stored.shape))
        self._wanted = np.concatenate(wanted)
        slices = -(-self._wanted.sum(axis=1) // largest_shard)
        self.origins = np.repeat(np.arange(len(slices)), slices)
        number, of = spread(np.zeros_like(slices), slices)[:, None], slices[self.origins, None]
        self._skipped = self._wanted[self.origins] * number // of
        self.counts = self._wanted[self.origins] * (number + 1) // of - self._skipped


def _selected(
    dataset: StoredDataset, selection: Selection, read: ReadIndex, keys_found: set[bytes]
) -> tuple[list[int], np.ndarray]:
    """The buckets of one dataset as codes, and its counts."""
    table, geometry = dataset.table, selection.geometry
    if not selection.needs_indexes(dataset.manifest):
        if geometry and geometry.size:
            return [size_code(geometry.size)], table.counts.sum(axis=1, keepdims=True, dtype=np.uint32)
        return [size_code(size) for size in table.buckets.tolist()], table.counts
    if selection.where is not None:
        try:  # a bad filter fails before any index is read
            selection.filter_for(dataset.manifest)
        except OptionError as error:
            raise OptionError(f"{dataset.shards}: {error}") from None

    def count(shard: int) -> tuple[np.ndarray, np.ndarray]:
        rows = read(dataset, shard).rows
        if selection.keys is not None:
            keys_found.update(rows["key"][selection.among_keys(rows["key"])].tolist())
        return np.unique(selection.apply(rows, dataset.manifest)[1], return_counts=True)

    per_shard = list(map_on_threads(count, range(len(table.shards)), 16 if dataset.indexes.remote else 2))
    codes = np.unique(np.concatenate([some for some, _ in per_shard]))
    counts = np.zeros((len(per_shard), len(codes)), np.uint32)
    for row, (some, numbers) in zip(counts, per_shard):
        row[np.searchsorted(codes, some)] = numbers
    return codes.tolist(), counts
