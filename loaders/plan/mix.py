"""One or more datasets as the plan sees them after selection and weighting: a count per shard and bucket.

The *stored shards* of all datasets are numbered end to end. Without weights, those are the shards of the plan too.

With weights, a dataset that is too small for its share is repeated. Each of its stored shards then supplies more
samples than it has, going round and round its own. That supply is cut into several *planned shards*, none larger than
the largest stored shard, so that the shuffle spreads the repetitions over the epoch. `Mix.resolve` leads from a
planned sample back to a stored one.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.removals import Removals, contains
from shardwriter.format.table import ANY_SIZE
from shardwriter.imaging.buckets import Size
from shardwriter.loaders.plan.arithmetic import ceil_div, numbered_within, parts_holding
from shardwriter.loaders.plan.blocks import ShuffleSizes
from shardwriter.loaders.plan.bucket import NO_RESOLUTION, Bucket
from shardwriter.loaders.plan.selection import Selection
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads

MOST_ADDED_COUNTS = 1 << 25  # that weights may add to the array of shards × buckets
LOCAL_INDEX_THREADS = 2
REMOTE_INDEX_THREADS = 16

_log = logging.getLogger(__name__)


class _Selected(NamedTuple):
    """What the selection takes from one dataset."""

    buckets: list[Bucket]  # ascending
    counts: np.ndarray  # shards × buckets
    # For each shard, a checksum of which rows are taken and in which order. It is 0 where all are, as they are stored.
    choices: np.ndarray


class _Repetition(NamedTuple):
    """How planned shards are cut from what the stored shards supply."""

    supplied: np.ndarray  # stored shards × buckets: how many samples each supplies in an epoch
    stored_shards: np.ndarray  # for each planned shard, the one that it is cut from
    starts: np.ndarray  # planned shards × buckets: where each begins in that supply
    counts: np.ndarray  # planned shards × buckets


class Mix:
    """The counts that an epoch is planned from.

    Attributes:
        buckets: The buckets of all the datasets, ascending.
        resolutions: The resolution of each bucket.
        counts: The number of samples for each planned shard and bucket.
        stored_counts: The same for each stored shard, before any weights.
        totals: The number of samples in each bucket.
        sample_bytes: For each dataset, the mean stored size of a sample.
        shuffle_sizes: How finely samples of those sizes are shuffled.
        fingerprint: It stands for all that the order of samples depends on, apart from the loader's own settings.
    """

    def __init__(
        self,
        datasets: Sequence[StoredDataset],
        weights: Sequence[float] | None,
        selection: Selection,
    ) -> None:
        selected = _select_from_all(datasets, selection)
        numbers = _numbered(one.buckets for one in selected)
        self.buckets = list(numbers)
        self.resolutions = np.array([bucket.resolution for bucket in self.buckets])

        self._first_shards = [0, *accumulate(len(one.counts) for one in selected)]  # of each dataset
        self.stored_counts = np.zeros((self._first_shards[-1], len(numbers)), np.uint32)
        for first, one in zip(self._first_shards, selected):
            columns = [numbers[bucket] for bucket in one.buckets]
            self.stored_counts[first : first + len(one.counts), columns] = one.counts
        samples = np.array([one.counts.sum(dtype=np.int64) for one in selected])  # of each dataset
        if not samples.any() or (weights and not samples.all()):
            raise OptionError(f"the selection leaves no sample of {datasets[int(samples.argmin())].shards}")

        self._repetition = self._repeat(np.array(weights, float), samples) if weights else None
        self.counts = self._repetition.counts if self._repetition else self.stored_counts
        self.totals = self.counts.sum(axis=0, dtype=np.int64)

        # These go by the stored sizes and not by the fields asked for, so that the order is the same for any fields.
        self.sample_bytes = np.array([dataset.manifest.bytes / dataset.manifest.samples for dataset in datasets])
        mean_sample_bytes = float(np.average(self.sample_bytes, weights=weights or samples))
        shard_samples = max(dataset.manifest.samples / dataset.manifest.shards for dataset in datasets)
        self.shuffle_sizes = ShuffleSizes.suited_to(mean_sample_bytes, shard_samples)

        # An index's checksum stands for its keys, and so for which samples the counts and the choices mean.
        arrays = [dataset.table.shards["index_checksum"] for dataset in datasets]
        arrays += [one.choices for one in selected]
        arrays.append(self.stored_counts)
        checksums = [checksum(array.tobytes()) for array in arrays]
        self.fingerprint = fingerprint([checksums, astuple(self.shuffle_sizes)])

    @property
    def samples(self) -> int:
        return int(self.totals.sum())

    @property
    def any_size(self) -> bool:
        """Whether the images keep sizes of their own, which their buckets do not tell."""
        return self.buckets[0].size == ANY_SIZE

    def datasets_of(self, stored_shards: np.ndarray) -> np.ndarray:
        """The number of each stored shard's dataset."""
        return parts_holding(np.array(self._first_shards), stored_shards)

    def locate(self, stored_shard: int) -> tuple[int, int]:
        """The number of a stored shard's dataset, and the shard's own number there."""
        dataset = bisect_right(self._first_shards, stored_shard) - 1
        return dataset, stored_shard - self._first_shards[dataset]

    def stored_shard(self, dataset: int, shard: int) -> int:
        """The reverse of `locate`."""
        return self._first_shards[dataset] + shard

    def first_planned(self, stored_shard: int, positions: np.ndarray, epoch: int) -> tuple[int, int]:
        """The planned shard and position of the first sample that resolves to one of these ascending positions."""
        if self._repetition is None:
            return stored_shard, int(positions[0])
        for shard in np.flatnonzero(self._repetition.stored_shards == stored_shard).tolist():
            count = int(self.counts[shard].sum())
            _, resolved = self.resolve(np.full(count, shard), np.arange(count), epoch)
            matches = np.flatnonzero(np.isin(resolved, positions))
            if len(matches):
                return shard, int(matches[0])
        raise AssertionError("an epoch has every selected sample at least once")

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
        stored_counts = self.stored_counts[stored_shards, buckets].astype(np.int64)
        stored_ends = np.cumsum(self.stored_counts[stored_shards], axis=1, dtype=np.int64)[samples, buckets]
        stored_starts = stored_ends - stored_counts
        # The last round of a supply is seldom whole, so some samples come once more than the others. Each epoch goes
        # on where the one before it stopped, so that it is not always the same ones.
        last_round = repetition.supplied[stored_shards, buckets] % stored_counts
        return stored_shards, stored_starts + (in_supply + epoch * last_round) % stored_counts

    def _repeat(self, weights: np.ndarray, samples: np.ndarray) -> _Repetition:
        """Plans the shortest epoch that has the weights' proportions and every sample at least once."""
        epoch_scale = (samples / weights).max()
        rounds = weights / samples * epoch_scale  # how often each dataset is gone through, which is 1 for one of them
        largest_shard = int(self.stored_counts.sum(axis=1).max())
        added_samples = float(((rounds - 1) * samples).sum())
        if added_samples / largest_shard * len(self.buckets) > MOST_ADDED_COUNTS:
            raise OptionError(
                f"with the weights {weights.tolist()}, an epoch that has every sample once would have "
                f"{added_samples + samples.sum():.3g} samples, too many to plan: bring the weights closer together"
            )
        counts_of_datasets = np.split(self.stored_counts, self._first_shards[1:-1])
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


def _select_from_all(datasets: Sequence[StoredDataset], selection: Selection) -> list[_Selected]:
    keys_found: set[bytes] = set()
    selected = []
    for dataset in datasets:
        if selection.needs_counting(dataset.manifest):
            selected.append(_count_each_shard(dataset, selection, keys_found))
        else:
            selected.append(_count_in_shard_table(dataset, selection))
    if selection.keys is not None:
        _check_absent_keys(datasets, set(selection.keys.tolist()) - keys_found)
    # One dataset whose images have sizes of their own makes that so for the whole mix.
    if any(bucket.size == ANY_SIZE for one in selected for bucket in one.buckets):
        return [_at_one_size(one, ANY_SIZE) for one in selected]
    return selected


def _check_absent_keys(datasets: Sequence[StoredDataset], absent: set[bytes]) -> None:
    """The key of a removed sample is no error, or a removal would keep a job from starting again with its state."""
    if not absent:
        return
    removed = Removals.union(Removals.read(dataset.indexes, dataset.manifest.removed) for dataset in datasets).keys
    if unknown := {key for key in absent if not contains(removed, key)}:
        how_many = counted(len(unknown), "of keys= is", "of keys= are")
        raise OptionError(f"{how_many} not in the dataset, such as {min(unknown).decode()!r}")
    _log.warning("%s been removed from the dataset", counted(len(absent), "of keys= has", "of keys= have"))


def _numbered(lists_of_buckets: Iterable[list[Bucket]]) -> dict[Bucket, int]:
    """All of these buckets in ascending order, each with its number."""
    distinct = {bucket for buckets in lists_of_buckets for bucket in buckets}
    return {bucket: number for number, bucket in enumerate(sorted(distinct))}


def _at_one_size(selected: _Selected, size: Size) -> _Selected:
    """Merges the buckets that differ only in their size."""
    resized = [bucket._replace(size=size) for bucket in selected.buckets]
    merged = list(dict.fromkeys(resized))
    firsts = np.array([bisect_left(resized, bucket) for bucket in merged], np.int64)
    return _Selected(merged, np.add.reduceat(selected.counts, firsts, axis=1, dtype=np.uint32), selected.choices)


def _count_in_shard_table(dataset: StoredDataset, selection: Selection) -> _Selected:
    table = dataset.table
    buckets = [Bucket(NO_RESOLUTION, (), size) for size in table.sizes()]
    selected = _Selected(buckets, table.counts, np.zeros(len(table.counts), np.uint64))
    if selection.geometry and selection.geometry.size:
        return _at_one_size(selected, selection.geometry.size)
    return selected


def _count_each_shard(dataset: StoredDataset, selection: Selection, keys_found: set[bytes]) -> _Selected:
    """Applies the selection to every shard. Those of its keys that are met are added to `keys_found`."""
    if selection.where is not None:
        try:  # A bad filter should fail before any shard is counted.
            selection.filter_for(dataset)
        except OptionError as error:
            raise OptionError(f"{dataset.shards}: {error}") from None

    def count(shard: int) -> tuple[list[Bucket], np.ndarray, int]:
        index = None
        if selection.keys is not None:
            index = dataset.index(shard)
            keys = index.rows["key"]
            keys_found.update(keys[selection.among_keys(keys)].tolist())
        occurrences = selection.apply(dataset, shard, index)
        return occurrences.buckets, occurrences.counts, checksum(occurrences.rows.astype("<i8").tobytes())

    thread_count = REMOTE_INDEX_THREADS if dataset.indexes.remote else LOCAL_INDEX_THREADS
    shards = range(len(dataset.table.shards))
    first = count(0)  # It goes alone, or each thread would read the part tables that the filter needs.
    buckets_of_shards, counts_of_shards, choices = zip(first, *map_on_threads(count, shards[1:], thread_count))
    numbers = _numbered(buckets_of_shards)
    counts = np.zeros((len(shards), len(numbers)), np.uint32)
    for shard, its_buckets, its_counts in zip(shards, buckets_of_shards, counts_of_shards):
        counts[shard, [numbers[bucket] for bucket in its_buckets]] = its_counts
    return _Selected(list(numbers), counts, np.array(choices, np.uint64))
