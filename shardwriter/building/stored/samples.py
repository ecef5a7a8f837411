"""The samples that a destination already holds, from a finished build or an interrupted one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from shardwriter.building.pipeline.items import Job
from shardwriter.building.stored.ledger import ROW, Ledger
from shardwriter.building.stored.recipe import Layout, Recipe
from shardwriter.building.stored.reuse import Copy, Twin
from shardwriter.errors import DamagedError
from shardwriter.format.index import Index
from shardwriter.storage import Store


class Holdings:
    """Rows of all ledgers, sorted by key. A key that an interrupted update left in two shards counts
    once: as made by the present recipe if it was, and otherwise as the later one."""

    def __init__(self, store: Store, ledgers: Mapping[int, Ledger], published_below: int, recipe: Recipe) -> None:
        self._store, self.ledgers, self.recipe = store.for_scanning(), ledgers, recipe
        self._published_below = published_below
        self._index = lru_cache(maxsize=64)(self._read_index)

        preferred = sorted(ledgers.values(), key=lambda ledger: (ledger.recipe != recipe, -ledger.number))
        sizes = [len(ledger.rows) for ledger in preferred]
        rows = np.concatenate([np.empty(0, ROW), *(ledger.rows for ledger in preferred)])
        numbers = np.repeat([ledger.number for ledger in preferred], sizes).astype(np.int64)
        self._keys, first = np.unique(rows["key"], return_index=True)
        self.rows, self.numbers = rows[first], numbers[first]
        self.positions = np.concatenate([np.empty(0, int), *map(np.arange, sizes)])[first]
        current = np.repeat([ledger.recipe == recipe for ledger in preferred], sizes).astype(bool)
        self.current = current[first]
        # The rows as they were published, by key, since an interrupted update's may have taken their places above.
        old = np.flatnonzero(numbers < published_below)
        old = old[np.unique(rows["key"][old], return_index=True)[1]]
        self.published = np.isin(self._keys, rows["key"][old])
        self.published_rows = self.rows if len(old) == len(rows) else rows[old]
        self.published_current = current[old]
        self.in_published_shard = self.numbers < published_below
        self._by_digest = np.argsort(self.rows["digest"], kind="stable")
        self._digests = self.rows["digest"][self._by_digest]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def layout(self) -> Layout | None:
        return next((held.layout for held in self.ledgers.values() if held.entry and held.recipe == self.recipe), None)

    def without_placed(self, jobs: Iterable[Job], retried: list[Job]) -> Iterator[Job]:
        """Every run tries rejected inputs again. One that took a place in a shard of the interrupted build
        goes to `retried`, so that the others are dealt exactly as an unbroken build would deal them."""
        pending = [held for held in self.ledgers.values() if held.number >= self._published_below]
        placed = Counter(key for held in pending if held.recipe == self.recipe for key in held.rejected)
        for job in jobs:
            if placed and placed[job.key] > 0:
                placed[job.key] -= 1
                retried.append(job)
            else:
                yield job

    def find(self, key: str) -> int | None:
        return _search(self._keys, key.encode())

    def with_twin(self, job: Job) -> Job:
        """Load the job, and find a sample of the same image. Its own comes first, since the captions may match."""
        _, digest = job.identify()
        at = self.find(job.key)
        if at is None or self.rows["digest"][at] != digest:
            place = _search(self._digests, digest)
            at = None if place is None else self._by_digest[place]
        job.twin = None if at is None or not self.ledgers[self.numbers[at]].recipe else self.twin(at)
        return job

    def copy(self, at: int) -> Copy:
        ledger, row = self.ledgers[self.numbers[at]], self.positions[at]
        notes = Counter({note: int(counts[row]) for note, counts in ledger.notes.items()})
        return Copy(self.twin(at), ledger.origin(row), notes)

    def twin(self, at: int) -> Twin:
        ledger = self.ledgers[self.numbers[at]]
        return Twin(self._store, self._index(ledger.number).only(self.positions[at]), ledger.recipe)

    def _read_index(self, number: int) -> Index:
        entry = self.ledgers[number].entry
        assert entry
        try:
            return Index.read(self._store, entry.name, entry.index_checksum)
        except DamagedError as error:
            remedy = "`shardwriter index` rebuilds it" if number < self._published_below else "delete it, and run again"
            raise DamagedError(f"{error}; {remedy}") from None


def _search(ordered: np.ndarray, value: bytes) -> int | None:
    if not len(ordered):
        return None
    at = int(ordered.searchsorted(value))
    return at if at < len(ordered) and ordered[at] == value else None
