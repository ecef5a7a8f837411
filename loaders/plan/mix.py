"""One or more datasets as the plan sees them after selection and weighting: a count per shard and bucket.

The *stored shards* of all datasets are numbered end to end. Without weights, those are the shards of the plan too.

With weights, a dataset that is too small for its share is repeated. Each of its stored shards then supplies more
samples than it has, going round and round its own. That supply is cut into several *planned shards*, none larger than
the largest stored shard, so that the shuffle spreads the repetitions over the epoch. `Mix.resolve` leads from a
planned sample back to a stored one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.table import ANY_SIZE
from shardwriter.imaging.buckets import Size
from shardwriter.loaders.plan.arithmetic import ceil_div, numbered_within, part_holding, parts_holding, running_totals
from shardwriter.loaders.plan.order import ShuffleSizes
from shardwriter.loaders.plan.selection import ANY_SIZE_CODE, Selection, size_code, size_of_code
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads

MOST_ADDED_COUNTS = 1 << 25  # that weights may add to the array of shards × buckets
LOCAL_INDEX_THREADS = 2
REMOTE_INDEX_THREADS = 16

ReadIndex = Callable[[StoredDataset, int], Index]
"""Takes a dataset and the number of a shard in it."""


class _Selected(NamedTuple):
    """What the selection takes from one dataset."""

    size_codes: list[int]  # of its buckets, ascending
    counts: np.ndarray  # shards × buckets


class _Repetition(NamedTuple):
    """How planned shards are cut from what the stored shards supply."""

    supplied: np.ndarray  # stored shards × buckets: how many samples each supplies in an epoch
    stored_shards: np.ndarray  # for each planned shard, the one that it is cut from
    starts: np.ndarray  # planned shards × buckets: where each begins in that supply
    counts: np.ndarray  # planned shards × buckets


class Mix:
    """The counts that an epoch is planned from.

    Attributes:
        buckets: The size of each bucket, ascending.
        counts: The number of samples for each planned shard and bucket.
        totals: The number of samples in each bucket.
        sample_bytes: For each dataset, the mean stored size of a sample.
        shuffle_sizes: How finely samples of those sizes are shuffled.
    """

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        weights: Sequence[float] | None,
        selection: Selection,
        read_index: ReadIndex,
    ) -> None:
        selected = _select_from_all(datasets, selection, read_index)
        size_codes = sorted({code for one in selected for code in one.size_codes})
        self.buckets: list[Size] = [size_of_code(code) for code in size_codes]

        self._first_shards = running_totals(np.array([len(one.counts) for one in selected]))  # of each dataset
        self._stored_counts = np.zeros((self._first_shards[-1], len(size_codes)), np.uint32)
        for first, one in zip(self._first_shards, selected):
            columns = np.searchsorted(size_codes, one.size_codes)
            self._stored_counts[first : first + len(one.counts), columns] = one.counts
        samples = np.array([one.counts.sum(dtype=np.int64) for one in selected])  # of each dataset
        if not samples.any() or (weights and not samples.all()):
            raise OptionError(f"the selection leaves no sample of {datasets[int(samples.argmin())].shards}")

        self._repetition = self._repeat(np.array(weights, float), samples) if weights else None
        self.counts = self._repetition.counts if self._repetition else self._stored_counts
        self.totals = self.counts.sum(axis=0, dtype=np.int64)

        # These go by the stored sizes and not by the fields asked for, so that the order is the same for any fields.
        self.sample_bytes = np.array([dataset.manifest.bytes / dataset.manifest.samples for dataset in datasets])
        mean_sample_bytes = float(np.average(self.sample_bytes, weights=weights or samples))
        shard_samples = max(dataset.manifest.samples / dataset.manifest.shards for dataset in datasets)
        self.shuffle_sizes = ShuffleSizes.suited_to(mean_sample_bytes, shard_samples)

    @property
    def any_size(self) -> bool:
        """Whether the images keep sizes of their own, in one bucket."""
        return self.buckets == [ANY_SIZE]

    def datasets_of(self, stored_shards: np.ndarray) -> np.ndarray:
        """The number of each stored shard's dataset."""
        return parts_holding(self._first_shards, stored_shards)

    def locate(self, stored_shard: int) -> tuple[int, int]:
        """The number of a stored shard's dataset, and the shard's own number there."""
        dataset = part_holding(self._first_shards, stored_shard)
        return dataset, stored_shard - int(self._first_shards[dataset])

    def resolve(self, shards: np.ndarray, positions: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """For these planned samples, the stored shard and the position among the occurrences selected from it."""
        repetition = self._repetition
        if repetition is None:
            return shards, positions
        samples = np.arange(len(shards))
        bucket_ends = np.cumsum(self.counts[shards], axis=1, dtype=np.int64)
        buckets = (bucket_ends <= positions[:, None]).sum(axis=1)
        bucket_starts = bucket_ends[samples, buckets] - self.counts[shards, buckets]
        in_supply = repetition.starts[shards, buckets] + positions - bucket_starts

        stored_shards = repetition.stored_shards[shards]
        stored_counts = self._stored_counts[stored_shards, buckets].astype(np.int64)
        stored_ends = np.cumsum(self._stored_counts[stored_shards], axis=1, dtype=np.int64)[samples, buckets]
        stored_starts = stored_ends - stored_counts
        # The last round of a supply is seldom whole, so some samples come once more than the others. Each epoch goes
        # on where the one before it stopped, so that it is not always the same ones.
        last_round = repetition.supplied[stored_shards, buckets] % stored_counts
        return stored_shards, stored_starts + (in_supply + epoch * last_round) % stored_counts

    def _repeat(self, weights: np.ndarray, samples: np.ndarray) -> _Repetition:
        """Plans the shortest epoch that has the weights' proportions and every sample at least once."""
        epoch_scale = (samples / weights).max()
        rounds = weights / samples * epoch_scale  # how often each dataset is gone through, which is 1 for one of them
        largest_shard = int(self._stored_counts.sum(axis=1).max())
        added_samples = float(((rounds - 1) * samples).sum())
        if added_samples / largest_shard * len(self.buckets) > MOST_ADDED_COUNTS:
            raise OptionError(
                f"with the weights {weights.tolist()}, an epoch that has every sample once would have "
                f"{added_samples + samples.sum():.3g} samples, too many to plan: bring the weights closer together"
            )
        counts_of_datasets = np.split(self._stored_counts, self._first_shards[1:-1])
        supplied = np.concatenate([_scaled(counts, times) for counts, times in zip(counts_of_datasets, rounds)])

        cuts = ceil_div(supplied.sum(axis=1), largest_shard)  # how many planned shards each stored one becomes
        stored_shards = np.repeat(np.arange(len(cuts)), cuts)
        cut_number = numbered_within(cuts)[:, None]
        cut_count = cuts[stored_shards, None]
        starts = supplied[stored_shards] * cut_number // cut_count
        stops = supplied[stored_shards] * (cut_number + 1) // cut_count
        return _Repetition(supplied, stored_shards, starts, stops - starts)


def _scaled(counts: np.ndarray, times: float) -> np.ndarray:
    """The counts so many times over, in whole numbers. Rounding their running total keeps the sum right."""
    counts = counts.astype(np.int64)
    added_so_far = np.rint(np.cumsum(counts) * max(0, times - 1)).astype(np.int64)
    scaled: np.ndarray = counts + np.diff(added_so_far, prepend=0).reshape(counts.shape)
    return scaled


def _select_from_all(datasets: Sequence[StoredDataset], selection: Selection, read_index: ReadIndex) -> list[_Selected]:
    keys_found: set[bytes] = set()
    selected = []
    for dataset in datasets:
        if selection.needs_indexes(dataset.manifest):
            selected.append(_count_in_indexes(dataset, selection, read_index, keys_found))
        else:
            selected.append(_count_in_shard_table(dataset, selection))
    if selection.keys is not None:
        unknown = set(selection.keys.tolist()) - keys_found
        if unknown:
            how_many = counted(len(unknown), "of keys= is", "of keys= are")
            raise OptionError(f"{how_many} not in the dataset, such as {min(unknown).decode()!r}")
    # One dataset whose images have sizes of their own makes that so for the whole mix.
    if any(ANY_SIZE_CODE in one.size_codes for one in selected):
        return [_in_one_bucket(one.counts, ANY_SIZE) for one in selected]
    return selected


def _in_one_bucket(counts: np.ndarray, size: Size) -> _Selected:
    return _Selected([size_code(size)], counts.sum(axis=1, keepdims=True, dtype=np.uint32))


def _count_in_shard_table(dataset: StoredDataset, selection: Selection) -> _Selected:
    table = dataset.table
    if selection.geometry and selection.geometry.size:
        return _in_one_bucket(table.counts, selection.geometry.size)
    return _Selected([size_code(size) for size in table.buckets.tolist()], table.counts)


def _count_in_indexes(
    dataset: StoredDataset, selection: Selection, read_index: ReadIndex, keys_found: set[bytes]
) -> _Selected:
    """Reads every index of the dataset. Those of the selection's keys that it meets are added to `keys_found`."""
    if selection.where is not None:
        try:  # A bad filter should fail before any index is read.
            selection.filter_for(dataset.manifest)
        except OptionError as error:
            raise OptionError(f"{dataset.shards}: {error}") from None

    def count(shard: int) -> tuple[np.ndarray, np.ndarray]:
        rows = read_index(dataset, shard).rows
        if selection.keys is not None:
            keys_found.update(rows["key"][selection.among_keys(rows["key"])].tolist())
        return np.unique(selection.apply(rows, dataset.manifest).size_codes, return_counts=True)

    thread_count = REMOTE_INDEX_THREADS if dataset.indexes.remote else LOCAL_INDEX_THREADS
    per_shard = list(map_on_threads(count, range(len(dataset.table.shards)), thread_count))
    size_codes = np.unique(np.concatenate([its_codes for its_codes, _ in per_shard]))
    counts = np.zeros((len(per_shard), len(size_codes)), np.uint32)
    for shard, (its_codes, its_counts) in enumerate(per_shard):
        counts[shard, np.searchsorted(size_codes, its_codes)] = its_counts
    return _Selected(size_codes.tolist(), counts)
