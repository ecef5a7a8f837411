"""The samples that a destination already holds, from a finished build or an interrupted one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from shardwriter.building.ledger import ROW, Ledger
from shardwriter.building.recipe import Layout, Recipe
from shardwriter.building.work import Draft
from shardwriter.format.index import Index
from shardwriter.format.sample import Sample
from shardwriter.storage import Store


class Held(NamedTuple):
    ledger: Ledger
    row: int


class Holdings:
    """Rows of all ledgers, sorted by key. A key that an interrupted update left in two shards counts
    once: as made by the present recipe if it was, and otherwise as the later one."""

    def __init__(self, store: Store, ledgers: Mapping[int, Ledger], published_below: int, recipe: Recipe) -> None:
        self._store, self.ledgers, self.recipe = store, ledgers, recipe
        self._published_below = published_below
        self._index = lru_cache(maxsize=64)(self._read_index)

        preferred = sorted(ledgers.values(), key=lambda ledger: (ledger.recipe != recipe, -ledger.number))
        sizes = [len(ledger.rows) for ledger in preferred]
        rows = np.concatenate([np.empty(0, ROW), *(ledger.rows for ledger in preferred)])
        numbers = np.repeat([ledger.number for ledger in preferred], sizes).astype(np.int64)
        self._keys, first = np.unique(rows["key"], return_index=True)
        self.rows, self.numbers = rows[first], numbers[first]
        self.positions = np.concatenate([np.empty(0, int), *map(np.arange, sizes)])[first]
        self.current = np.repeat([ledger.recipe == recipe for ledger in preferred], sizes).astype(bool)[first]
        self.published = np.isin(self._keys, rows["key"][numbers < published_below])
        self._by_digest = np.argsort(self.rows["digest"], kind="stable")
        self._digests = self.rows["digest"][self._by_digest]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def layout(self) -> Layout | None:
        return next((held.layout for held in self.ledgers.values() if held.entry and held.recipe == self.recipe), None)

    def placed_rejects(self) -> Counter[str]:
        """Rejected inputs that already took their place in a shard of the interrupted build."""
        pending = [held for held in self.ledgers.values() if held.number >= self._published_below]
        return Counter(key for held in pending if held.recipe == self.recipe for key in held.rejected)

    def free_numbers(self) -> Iterator[int]:
        return (number for number in count(self._published_below) if number not in self.ledgers)

    def find(self, key: str) -> int | None:
        return _search(self._keys, key)

    def held(self, at: int) -> Held:
        return Held(self.ledgers[self.numbers[at]], int(self.positions[at]))

    def twin(self, key: str, digest: str) -> Held | None:
        """A sample made from the same image: the one with this key if possible, since its captions may match."""
        at = self.find(key)
        if at is not None and self.rows["digest"][at] == digest.encode():
            return self.held(at)
        at = _search(self._digests, digest)
        return None if at is None else self.held(self._by_digest[at])

    def read(self, held: Held, members: Sequence[str] | None = None) -> Sample:
        return self._index(held.ledger.number).read_sample(self._store, held.row, members)

    def copy(self, held: Held) -> Draft:
        notes = Counter({note: int(counts[held.row]) for note, counts in held.ledger.notes.items()})
        return Draft(self.read(held), held.ledger.origin(held.row), notes)

    def _read_index(self, number: int) -> Index:
        entry = self.ledgers[number].entry
        assert entry
        return Index.read(self._store, entry.name, entry.index_checksum)


def _search(ordered: np.ndarray, text: str) -> int | None:
    if not len(ordered):
        return None
    value = text.encode()
    at = int(ordered.searchsorted(value))
    return at if at < len(ordered) and ordered[at] == value else None
