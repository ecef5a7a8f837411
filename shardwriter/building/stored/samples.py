"""The samples that a destination already holds, from a finished build or an interrupted one.

`StoredSamples` joins the rows of all ledgers into arrays that are sorted by key, and a sample is known by its row in
those. No shard or index is read until a single `StoredSample` is asked for.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardwriter.building.stored.ledger import ROW, Layout, Ledger, Origin
from shardwriter.building.stored.recipe import Recipe
from shardwriter.errors import DamagedError
from shardwriter.format.checksum import checksum
from shardwriter.format.index import Index
from shardwriter.format.sample import Sample, string_code
from shardwriter.storage import Store


@dataclass(frozen=True, slots=True)
class StoredSample:
    """A reference to one sample in a shard. It is small, so it can go to another machine."""

    store: Store
    index: Index  # with this sample's row alone
    recipe: Recipe
    origin: Origin
    notes: Mapping[str, int]

    def read(self, members: Sequence[str] | None = None) -> Sample:
        return self.index.read_sample(self.store, 0, members)

    def has(self, member: str, data: bytes) -> bool:
        """Whether the member holds these bytes, as far as its checksum tells."""
        return int(self.index.checksums(member)[0]) == checksum(data)


class StoredSamples:
    """A row for each stored key. `recipe` is that of the present build, and a sample made by it is *current*.

    An interrupted update leaves some keys in two shards. Such a key gets the row that is current, or else the later.
    """

    def __init__(self, store: Store, ledgers: Mapping[int, Ledger], published_below: int, recipe: Recipe) -> None:
        self.ledgers = ledgers
        self.recipe = recipe
        self._store = store.for_scanning()
        self._published_below = published_below
        self._index = lru_cache(maxsize=64)(self._read_index)

        preferred = sorted(ledgers.values(), key=lambda ledger: (ledger.recipe != recipe, -ledger.number))
        sizes = [len(ledger.rows) for ledger in preferred]
        rows = np.concatenate([np.empty(0, ROW), *(ledger.rows for ledger in preferred)])
        shards = np.repeat([ledger.number for ledger in preferred], sizes).astype(np.int64)
        is_current = np.repeat([ledger.recipe == recipe for ledger in preferred], sizes).astype(bool)

        self._keys, chosen = np.unique(rows["key"], return_index=True)
        self.rows = rows[chosen]
        self.shards = shards[chosen]  # the number of each row's shard
        self.positions = np.concatenate([np.empty(0, int), *map(np.arange, sizes)])[chosen]  # within that shard
        self.is_current = is_current[chosen]
        self.in_published_shard = self.shards < published_below

        # Above, the row of an interrupted update may stand for a published key. These are the rows as published.
        published = np.flatnonzero(shards < published_below)
        published = published[np.unique(rows["key"][published], return_index=True)[1]]
        self.has_published_key = np.isin(self._keys, rows["key"][published])
        self.published_rows = self.rows if len(published) == len(rows) else rows[published]
        self.published_is_current = is_current[published]

        self._rows_by_digest = np.argsort(self.rows["digest"], kind="stable")
        self._sorted_digests = self.rows["digest"][self._rows_by_digest]

    def __len__(self) -> int:
        return len(self.rows)

    def layout(self) -> Layout | None:
        """That of the current samples, if there are any."""
        for ledger in self.ledgers.values():
            if ledger.entry and ledger.recipe == self.recipe:
                return ledger.layout
        return None

    def unpublished_rejects(self) -> Counter[str]:
        """The keys of the rejects that took a place in the shards of an interrupted run with this recipe."""
        keys: Counter[str] = Counter()
        for ledger in self.ledgers.values():
            if ledger.number >= self._published_below and ledger.recipe == self.recipe:
                keys.update(ledger.rejected)
        return keys

    def is_from(self, sources: Iterable[str]) -> np.ndarray:
        """For each row, whether it came from one of these sources."""
        return np.isin(self.rows["source"], _codes_of(sources))

    def find(self, key: str) -> int | None:
        return _search(self._keys, key.encode())

    def find_all(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each key a row, and whether that is the key's own. There must be some rows."""
        rows = self._keys.searchsorted(keys).clip(max=len(self) - 1)
        return rows, self._keys[rows] == keys

    def with_image(self, digest: bytes, key: str) -> StoredSample | None:
        """A sample of this source image. The one under `key` is preferred, since its captions may match too."""
        row = self.find(key)
        if row is None or self.rows["digest"][row] != digest:
            at = _search(self._sorted_digests, digest)
            if at is None:
                return None
            row = self._rows_by_digest[at]
        is_lost = not self.ledgers[self.shards[row]].recipe
        return None if is_lost else self.sample(row)

    def sample(self, row: int) -> StoredSample:
        ledger = self.ledgers[self.shards[row]]
        position = self.positions[row]
        notes = {note: int(counts[position]) for note, counts in ledger.notes.items()}
        index = self._index(ledger.number).only(position)
        return StoredSample(self._store, index, ledger.recipe, ledger.origin(position), notes)

    def _read_index(self, number: int) -> Index:
        entry = self.ledgers[number].entry
        assert entry
        try:
            return Index.read(self._store, entry.name, entry.index_checksum)
        except DamagedError as error:
            remedy = "`shardwriter index` rebuilds it" if number < self._published_below else "delete it, and run again"
            raise DamagedError(f"{error}; {remedy}") from None


def ledgers_for_append(
    ledgers: Mapping[int, Ledger], published_below: int, sources: Collection[str], update: bool
) -> dict[int, Ledger]:
    """The published ledgers, and those of an interrupted run that an append of `sources` may go on with.

    A change to other sources is not the append's to finish. Nor is an update, unless the append has --update too.
    """
    published = {number: ledger for number, ledger in ledgers.items() if number < published_below}
    unpublished = [ledger for number, ledger in ledgers.items() if number >= published_below]
    own = [ledger for ledger in unpublished if np.isin(ledger.rows["source"], _codes_of(sources)).all()]
    if own and not update:
        rewritten = np.intersect1d(_keys_in(published.values()), _keys_in(own))
        own = [ledger for ledger in own if not np.isin(ledger.rows["key"], rewritten).any()]
    return published | {ledger.number: ledger for ledger in own}


def _keys_in(ledgers: Iterable[Ledger]) -> np.ndarray:
    return np.concatenate([ledger.rows["key"] for ledger in ledgers])


def _codes_of(sources: Iterable[str]) -> np.ndarray:
    return np.array([string_code(name) for name in sources], np.uint64)


def _search(ordered: np.ndarray, value: bytes) -> int | None:
    if not len(ordered):
        return None
    at = int(ordered.searchsorted(value))
    return at if at < len(ordered) and ordered[at] == value else None
