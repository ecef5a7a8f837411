"""The third stage: a shard being filled, and the ledger that commits it."""

from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardwriter.building.pipeline.prepare import Draft
from shardwriter.building.pipeline.resolutions import placeholders
from shardwriter.building.stored.ledger import ROW, Layout, Ledger
from shardwriter.building.stored.recipe import Recipe
from shardwriter.format.names import shard_name
from shardwriter.format.packing import RowBuffer
from shardwriter.format.rejects import Reject
from shardwriter.format.shard_writer import ShardWriter
from shardwriter.storage import Store


class Committed(NamedTuple):
    ledger: Ledger
    rejects: list[Reject]
    sources: Counter[int]  # how many samples each source has in the shard, by the `string_code` of its name


class OpenShard:
    def __init__(self, store: Store, number: int, layout: Layout, recipe: Recipe, bucketed: bool, seed: int) -> None:
        self._store = store
        self._number = number
        self._layout = layout
        self._recipe = recipe
        self._writer = ShardWriter(store, shard_name(number), layout.members, bucketed, seed)
        self._rejects: list[Reject] = []
        self._rows = RowBuffer(ROW)
        self._notes: dict[str, array[int]] = {}  # for each note: a row, its count, another row, its count, and so on

    def add(self, draft: Draft | Reject) -> None:
        if isinstance(draft, Reject):
            self._rejects.append(draft)
            return
        for note, count in draft.notes.items():
            if count:
                self._notes.setdefault(note, array("I")).extend((len(self._rows), count))
        draft.sample.members |= placeholders(draft.sample.members, self._layout.repeated_members)
        self._writer.add(draft.sample)
        self._rows.append((draft.sample.key.encode(), *draft.origin))

    def commit(self, returns_rows: bool) -> Committed:
        """A shard of nothing but rejects gets a ledger, and no tar."""
        rows = self._rows.array()
        entry, notes, aspect_error = None, {}, 0.0
        try:
            if len(rows):
                entry, facts, order = self._writer.commit()
                rows = rows.take(order)
                notes = {note: self._counts_by_row(note)[order] for note in sorted(self._notes)}
                aspect_error = _aspect_error(facts)
        finally:
            self.close()
        rejected = [reject.key for reject in self._rejects]
        ledger = Ledger(self._number, self._recipe, self._layout, entry, rows, notes, aspect_error, rejected)
        ledger.write(self._store)
        sources = Counter(rows["source"].tolist())
        return Committed(ledger if returns_rows else ledger.without_rows(), self._rejects, sources)

    def _counts_by_row(self, note: str) -> np.ndarray:
        rows, counts = self._notes[note][::2], self._notes[note][1::2]
        return np.bincount(rows, counts, len(self._rows)).astype("<u4")

    def close(self) -> None:
        self._writer.close()


def _aspect_error(facts: np.ndarray) -> float:
    stored = facts["width"] / facts["height"]
    original = facts["original_width"] / facts["original_height"]
    return float(np.abs(stored - original).sum())
