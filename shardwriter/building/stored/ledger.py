"""A shard's ledger: what it was made from, and how. Writing it is what commits the shard.

Readers never need a ledger. It keeps modification times out of the shards and indexes, so that
those are the same wherever the source was copied to.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwriter.building.pipeline.items import Origin
from shardwriter.building.stored.recipe import Layout, Recipe
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.format.names import KEY_LENGTH, ledger_name
from shardwriter.format.packing import pack, unpack
from shardwriter.format.table import ShardEntry
from shardwriter.storage import Store

ROW = np.dtype([("key", f"S{KEY_LENGTH}"), ("source", "<u8"), ("stamp", "<u8"), ("digest", "S16")])


@dataclass(frozen=True)
class Ledger:
    number: int
    recipe: Recipe
    layout: Layout
    entry: ShardEntry | None  # None if every input was rejected
    rows: np.ndarray  # in the order of the shard's
    notes: Mapping[str, np.ndarray]  # a count per row
    aspect_error: float  # the sum over the rows
    rejected: Sequence[str]  # the keys of the inputs that took a place in this shard and were rejected

    @property
    def samples(self) -> int:
        return sum(count for *_, count in self.entry.counts) if self.entry else 0

    def brief(self) -> "Ledger":
        """Enough to publish, without anything per sample."""
        notes = {note: counts.sum(keepdims=True) for note, counts in self.notes.items()}
        return replace(self, rows=np.empty(0, ROW), notes=notes)

    def origin(self, row: int) -> Origin:
        _, source, stamp, digest = self.rows[row].item()
        return Origin(source, stamp, digest)

    def write(self, store: Store) -> None:
        data = pack({**vars(self), "layout": vars(self.layout)})
        store.write(ledger_name(self.number), sealed(data), exclusive=True)

    @classmethod
    def read(cls, store: Store, number: int) -> "Ledger | None":
        """None if it is damaged."""
        if (data := unsealed(store.read(ledger_name(number)))) is None:
            return None
        stored = unpack(data)
        entry = stored["entry"] and ShardEntry(*stored["entry"])
        return cls(**{**stored, "layout": Layout(**stored["layout"]), "entry": entry})
