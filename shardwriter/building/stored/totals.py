"""What the ledgers of all published shards come to together. With that, an append need not read them.

An append leaves the samples of other sources alone, and a key has its source's name in it, so theirs cannot clash with
the new ones. Shards that hold nothing else stay *unread*: the shard table and these totals say all that the next
version needs of them. The names of the fields of `Totals` are part of the stored format.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwriter.building.stored.ledger import Layout, Ledger
from shardwriter.building.stored.recipe import Recipe
from shardwriter.format.checksum import checksum
from shardwriter.format.sample import string_code
from shardwriter.format.table import ShardEntry, ShardTable


@dataclass(frozen=True)
class Totals:
    shards: int  # `mark_of` the shard table. The rest holds only for those shards, and `remove` makes others.
    recipe: Recipe
    layout: Layout
    notes: Mapping[str, int]
    aspect_error: float
    spans: Mapping[str, Sequence[int]]  # by source, the numbers of the first and the last shard that may hold it
    with_own_keys: Sequence[str]  # the sources whose keys may have any name in them, such as one of our datasets

    @classmethod
    def parse(cls, content: Mapping[str, Any] | None) -> "Totals | None":
        return cls(**{**content, "layout": Layout(**content["layout"])}) if content else None

    def shards_without(self, sources: Collection[str], numbers: Iterable[int]) -> set[int]:
        """Those of these shards that hold no key which one of the sources could give."""
        spans = [self.spans[name] for name in {*sources, *self.with_own_keys} if name in self.spans]
        return set(numbers).difference(*(range(first, last + 1) for first, last in spans))


@dataclass(frozen=True)
class ShardSum:
    """Some shards, with as much of their ledgers as a manifest needs."""

    numbers: Sequence[int] = ()  # first those of the `lines`, and then those of the `entries`
    lines: ShardTable | None = None  # those of the unread shards, as the published table has them
    entries: Sequence[ShardEntry] = ()
    samples: int = 0
    notes: Mapping[str, int] = field(default_factory=dict)
    aspect_error: float = 0.0
    layout: Layout | None = None

    def plus(self, ledgers: Sequence[Ledger]) -> "ShardSum":
        """`ledgers` are in order, and each has a shard."""
        notes = Counter(self.notes)
        for ledger in ledgers:
            notes.update({note: int(counts.sum()) for note, counts in ledger.notes.items()})
        return ShardSum(
            numbers=[*self.numbers, *(ledger.number for ledger in ledgers if ledger.entry)],
            lines=self.lines,
            entries=[*self.entries, *(ledger.entry for ledger in ledgers if ledger.entry)],
            samples=self.samples + sum(ledger.samples for ledger in ledgers),
            notes=dict(sorted((+notes).items())),
            aspect_error=sum((ledger.aspect_error for ledger in ledgers), self.aspect_error),
            layout=self.layout or (ledgers[0].layout if ledgers else None),
        )

    def table(self, bucketed: bool, empty_caption: Mapping[str, np.ndarray]) -> ShardTable:
        """In the order of the shards' numbers."""
        return ShardTable.of(self.entries, bucketed, empty_caption, after=self.lines).only(np.argsort(self.numbers))


def mark_of(table: ShardTable) -> int:
    return checksum(table.shards["checksum"].tobytes())


def unread_shards(totals: Totals, table: ShardTable, numbers: Sequence[int], read: Sequence[Ledger]) -> ShardSum:
    """The published shards, which have this `table` and these `numbers`, without those whose ledgers were `read`."""
    others = ShardSum().plus(read)
    unread = np.flatnonzero(~np.isin(numbers, others.numbers))
    lines = table.only(unread)
    return ShardSum(
        numbers=np.array(numbers)[unread].tolist(),
        lines=lines,
        samples=int(lines.counts.sum()),
        notes=Counter(totals.notes) - Counter(others.notes),
        aspect_error=totals.aspect_error - others.aspect_error,
        layout=totals.layout,
    )


def spans_of(
    sources: Iterable[str], codes_by_shard: Mapping[int, Collection[int]], earlier: Mapping[str, Sequence[int]]
) -> dict[str, Sequence[int]]:
    """A source's code is the `string_code` of its name. The `earlier` spans stand for the unread shards."""
    numbers: dict[int, list[int]] = {}  # by code
    for number, codes in codes_by_shard.items():
        for code in codes:
            numbers.setdefault(code, []).append(number)
    spans: dict[str, Sequence[int]] = {}
    for name in sources:
        holding = [*earlier.get(name, ()), *numbers.get(string_code(name), ())]
        if holding:
            spans[name] = min(holding), max(holding)
    return spans
