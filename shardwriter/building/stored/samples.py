"""The samples that a destination already holds, from a finished build or an interrupted one.

`StoredSamples` joins the rows of the ledgers into arrays that are sorted by key, and a sample is known by its row in
those. No shard or index is read until a single `StoredSample` is asked for.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwriter.building.stored.ledger import ROW, Layout, Ledger, Origin
from shardwriter.building.stored.recipe import Recipe, recipe_at
from shardwriter.building.stored.totals import ShardSum
from shardwriter.errors import DamagedError
from shardwriter.format.checksum import checksum
from shardwriter.format.index import Index
from shardwriter.format.names import moved_to
from shardwriter.format.packing import narrowed
from shardwriter.format.resolutions import RESOLUTION, index_at
from shardwriter.format.sample import Sample, string_code
from shardwriter.memory import release_freed_memory
from shardwriter.storage import Store

_NO_ROWS = np.empty(0, ROW)
_PIECE_ROWS = 1 << 15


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

    def at_resolution(self, resolution: int) -> "StoredSample | None":
        """What it has of this resolution, with the recipe of that. A sample without any stays as it is."""
        if RESOLUTION not in self.index.more_facts:
            return self
        index = index_at(self.index, resolution)
        return replace(self, index=index, recipe=recipe_at(self.recipe, resolution)) if index else None

    def has(self, member: str, data: bytes) -> bool:
        """Whether the member holds these bytes, as far as its checksum tells."""
        return int(self.index.checksums(member)[0]) == checksum(data)


class ReadLedgers(NamedTuple):
    """Ledgers whose rows have been moved into one array, so that no row is held twice."""

    ledgers: dict[int, Ledger]  # by number, in the order of the rows
    rows: np.ndarray
    codes_by_shard: dict[int, Collection[int]]  # those of the sources that each shard holds

    @classmethod
    def of(cls, ledgers: Iterable[Ledger]) -> "ReadLedgers":
        release_freed_memory()  # The listing has left gaps, and the rows are the largest array of a build.
        by_number, rows = {}, bytearray()
        codes_by_shard: dict[int, Collection[int]] = {}
        last = None
        for ledger in ledgers:
            # Thousands of ledgers say the same of how they were made, and then share one copy of that.
            alike = last if last and (last.recipe, last.layout) == (ledger.recipe, ledger.layout) else ledger
            notes = {note: narrowed(counts) for note, counts in ledger.notes.items()}
            last = replace(ledger, rows=_NO_ROWS, recipe=alike.recipe, layout=alike.layout, notes=notes)
            by_number[ledger.number] = last
            rows += ledger.rows.tobytes()
            codes_by_shard[ledger.number] = tuple(set(ledger.rows["source"].tolist()))
        release_freed_memory()  # So has their growing.
        return cls(by_number, np.frombuffer(rows, ROW), codes_by_shard)


class StoredSamples:
    """A row for each stored key. `recipe` is that of the present build, and a sample made by it is *current*.

    An interrupted update leaves some keys in two shards. Such a key gets the row that is current, or else the later.
    The samples of `unread` shards have no rows. They are all current, and no input can have one of their keys.
    """

    def __init__(self, store: Store, read: ReadLedgers, unread: ShardSum, published_below: int, recipe: Recipe) -> None:
        """It takes the rows of `read` over."""
        self.ledgers = read.ledgers
        self.codes_by_shard = read.codes_by_shard
        self.unread = unread
        self.recipe = recipe
        self._store = store.following(moved_to).for_scanning()  # A dry run reads tars that are set aside.
        self._published_below = published_below
        self._index = lru_cache(maxsize=64)(self._read_index)
        self._digest_order: np.ndarray | None = None
        self._sorting_digests = threading.Lock()

        ledgers, rows = list(read.ledgers.values()), read.rows
        sizes = np.array([ledger.samples for ledger in ledgers], np.int64)
        order = _order_of_keys(rows)
        for words in _words_of(rows).T:  # in place, 8 bytes at a time
            words[:] = words[order]
        positions = np.arange(len(rows), dtype=np.int32)
        positions -= np.repeat((np.cumsum(sizes) - sizes).astype(np.int32), sizes)
        positions = positions[order]
        shards = np.repeat(np.array([ledger.number for ledger in ledgers], np.int32), sizes)[order]
        is_current = np.repeat(np.array([ledger.recipe == recipe for ledger in ledgers], bool), sizes)[order]
        del order
        is_published = shards < published_below

        chosen = _one_row_per_key(rows["key"], shards, is_current, among=np.ones(len(rows), bool))
        self.rows = rows[chosen]
        self.shards = shards[chosen]  # the number of each row's shard
        self.positions = positions[chosen]  # within that shard
        self.is_current = is_current[chosen]
        self.in_published_shard = is_published[chosen]
        self._keys = self.rows["key"]

        # Above, the row of an interrupted update may stand for a published key. These are the rows as published.
        published = _one_row_per_key(rows["key"], shards, is_current, among=is_published)
        self.published_rows = rows[published]
        self.published_is_current = is_current[published]
        self.has_published_key = self.in_published_shard
        if len(self.published_rows) > self.in_published_shard.sum():
            self.has_published_key = np.isin(self._keys, self.published_rows["key"])

    def __len__(self) -> int:
        return len(self.rows)

    def layout(self) -> Layout | None:
        """That of the current samples, if there are any."""
        if self.unread.layout:
            return self.unread.layout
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
        is_from, codes = np.empty(len(self), bool), _codes_of(sources)
        for piece in pieces(len(self)):
            is_from[piece] = np.isin(self.rows["source"][piece], codes)
        return is_from

    def is_in(self, shards: Sequence[int]) -> np.ndarray:
        """For each row, whether it lies in a shard with one of these numbers."""
        is_among = np.zeros(max(self.ledgers, default=0) + 1, bool)
        is_among[list(shards)] = True
        return np.asarray(is_among[self.shards])

    def find(self, key: str) -> int | None:
        return _search(self._keys, key.encode())

    def first_rows_from(self, key_starts: np.ndarray) -> np.ndarray:
        """For each start of a key, the first row whose key has it, or else any row. There must be some."""
        return np.asarray(self._keys.searchsorted(key_starts.astype(self._keys.dtype)).clip(max=len(self) - 1))

    def with_image(self, digest: bytes, key: str) -> StoredSample | None:
        """A sample of this source image. The one under `key` is preferred, since its captions may match too."""
        row = self.find(key)
        if row is None or self.rows["digest"][row] != digest:
            row = self._row_with_digest(digest)
            if row is None:
                return None
        is_lost = not self.ledgers[self.shards[row]].recipe
        return None if is_lost else self.sample(row)

    def _row_with_digest(self, digest: bytes) -> int | None:
        digests = self.rows["digest"]
        with self._sorting_digests:
            if self._digest_order is None:
                self._digest_order = np.argsort(digests, kind="stable")
        at = bisect_left(self._digest_order, digest, key=digests.item)
        row = int(self._digest_order[at]) if at < len(self) else None
        return row if row is not None and digests[row] == digest else None

    def sample(self, row: int) -> StoredSample:
        ledger = self.ledgers[self.shards[row]]
        position = self.positions[row]
        notes = {note: int(counts[position]) for note, counts in ledger.notes.items()}
        index = self._index(ledger.number).only(position)
        return StoredSample(self._store, index, ledger.recipe, Origin(*self.rows[row].item()[1:]), notes)

    def _read_index(self, number: int) -> Index:
        entry = self.ledgers[number].entry
        assert entry
        try:
            return Index.read(self._store, entry.name, entry.index_checksum)
        except DamagedError as error:
            remedy = "`shardwriter index` rebuilds it" if number < self._published_below else "delete it, and run again"
            raise DamagedError(f"{error}; {remedy}") from None


def ledgers_for_append(
    published: Iterable[Ledger], unpublished: Iterable[Ledger], sources: Collection[str], update: bool
) -> Iterator[Ledger]:
    """The published ledgers, and those of an interrupted run that an append of `sources` may go on with.

    A change to other sources is not the append's to finish. Nor is an update, unless the append has --update too.
    """
    own = [ledger for ledger in unpublished if np.isin(ledger.rows["source"], _codes_of(sources)).all()]
    own_keys = np.sort(np.concatenate([_NO_ROWS["key"], *(ledger.rows["key"] for ledger in own if not update)]))
    is_published = np.zeros(len(own_keys), bool)
    for ledger in published:
        if len(own_keys):
            is_published[positions_among(own_keys, ledger.rows["key"])] = True
        yield ledger
    rewritten = own_keys[is_published]
    yield from (ledger for ledger in own if not len(positions_among(rewritten, ledger.rows["key"])))


def positions_among(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where those of the values lie that are there."""
    if not len(ordered):
        return np.empty(0, int)
    at = ordered.searchsorted(values).clip(max=len(ordered) - 1)
    return np.asarray(at[ordered[at] == values])


def pieces(rows: int) -> Iterator[slice]:
    """For going through so many rows without temporary arrays of their whole length."""
    return (slice(start, start + _PIECE_ROWS) for start in range(0, rows, _PIECE_ROWS))


def _words_of(rows: np.ndarray) -> np.ndarray:
    """A view of each row as numbers of 8 bytes, which compare as their bytes do."""
    return rows.view(">u8").reshape(len(rows), ROW.itemsize // 8)


def _order_of_keys(rows: np.ndarray) -> np.ndarray:
    """A stable argsort by key. It copies only the first 8 bytes of each, which tell nearly all keys apart."""
    starts = _words_of(rows)[:, 0].astype(np.uint64)
    order = np.argsort(starts)
    starts.sort()
    before_equal = np.flatnonzero(starts[:-1] == starts[1:])
    del starts
    tied = np.union1d(before_equal, before_equal + 1)
    tied_rows = np.sort(order[tied])
    order[tied] = tied_rows[np.argsort(rows["key"][tied_rows], kind="stable")]
    return order.astype(np.int32)


def _one_row_per_key(keys: np.ndarray, shards: np.ndarray, is_current: np.ndarray, among: np.ndarray) -> Any:
    """An index into rows that are sorted by key. Where it takes them all, it is a slice, which copies nothing."""
    if among.all() and not (keys[1:] == keys[:-1]).any():
        return slice(None)
    rows = np.flatnonzero(among)
    is_first = np.ones(len(rows), bool)
    is_first[1:] = keys[rows[1:]] != keys[rows[:-1]]
    best_first = np.lexsort((-shards[rows], ~is_current[rows], np.cumsum(is_first)))
    return rows[best_first[is_first]]


def _codes_of(sources: Iterable[str]) -> np.ndarray:
    return np.array([string_code(name) for name in sources], np.uint64)


def _search(ordered: np.ndarray, value: bytes) -> int | None:
    if not len(ordered):
        return None
    at = int(ordered.searchsorted(value))
    return at if at < len(ordered) and ordered[at] == value else None
