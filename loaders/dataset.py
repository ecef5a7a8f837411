"""Random access to samples."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch

from shardwriter import values
from shardwriter.loaders.io.descriptors import most_requests
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.io.reader import Reader
from shardwriter.loaders.pipeline import Data, Feed
from shardwriter.loaders.plan.epoch_plan import Stretch
from shardwriter.parallel import threads


class _Keys(NamedTuple):
    epoch: int
    keys: np.ndarray  # sorted
    positions: np.ndarray


class Dataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Samples by position or by key, for any DataLoader. The keywords are in docs/loading.md."""

    def __init__(self, data: Data, **reading: Any) -> None:
        self._feed = Feed(data, **reading)
        self._starts = np.concatenate([[0], np.cumsum(self._feed.view.counts.sum(axis=1, dtype=np.int64))])
        self._shared_epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # persistent workers see it too
        self._keys: _Keys | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared_epoch.share_memory_()  # a plain pickle or a deep copy has made it private

    @property
    def class_names(self) -> list[str]:
        return list(self._feed.datasets[0].manifest.class_names)

    def set_epoch(self, epoch: int) -> None:
        """Random transforms draw anew for each epoch."""
        self._shared_epoch.fill_(values.checked("epoch", epoch, values.whole(0)))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, which: SupportsIndex | str) -> dict[str, Any]:
        return self.__getitems__([which])[0]

    def __getitems__(self, several: Sequence[SupportsIndex | str]) -> list[dict[str, Any]]:
        """A DataLoader calls this with a whole batch, whose reads can then overlap."""
        if not len(several):
            return []
        epoch = int(self._shared_epoch)  # once, since another process may set it at any moment
        numbers = np.array([self._number(which, epoch) for which in several], np.int64)
        shards = np.searchsorted(self._starts, numbers, "right") - 1
        feed = self._feed
        # Samples that must all have one size are made as one batch, which costs less than a batch for each.
        alike = len(feed.view.buckets) == 1 and not feed.view.any_size and not feed.assembler.transforms
        sizes = np.array([len(numbers)] if alike else [1] * len(numbers))
        stretch = Stretch(shards, numbers - self._starts[shards], sizes, buckets=0 * sizes, padding=sizes < 0)
        with threads(most_requests()) as requests, waiting_out(feed.datasets, feed.retry_seconds) as datasets:
            opened = Reader(feed, datasets, epoch, requests).open(stretch)
            batches = [opened.batch(step, feed.assembler) for step in range(len(sizes))]
        for batch in batches:
            batch.pop("padding", None)
        return [dict(zip(batch, row)) for batch in batches for row in zip(*batch.values())]

    def _number(self, which: SupportsIndex | str, epoch: int) -> int:
        if isinstance(which, str):
            _, keys, positions = self._keys_in(epoch)
            at = int(np.searchsorted(keys, which.encode()))
            if at == len(keys) or keys[at] != which.encode():
                raise KeyError(f"no sample has the key {which!r}")
            return int(positions[at])
        number = operator.index(which)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no sample {number} among {len(self):,}")
        return number % len(self)

    def _keys_in(self, epoch: int) -> _Keys:
        """This reads all indexes: once, or once an epoch for a weighted mix, whose samples change places."""
        if not self._feed.weights:
            epoch = 0
        known = self._keys
        if known is None or known.epoch != epoch:
            feed, parts = self._feed, []
            with waiting_out(feed.datasets, feed.retry_seconds) as datasets:
                for shard, count in enumerate(np.diff(self._starts).tolist()):
                    places = feed.view.resolve(np.full(count, shard), np.arange(count), epoch)
                    parts.append(feed.rows.take(datasets, *places, None)["key"].copy())
            known = self._keys = _Keys(epoch, *np.unique(np.concatenate(parts), return_index=True))
        return known
