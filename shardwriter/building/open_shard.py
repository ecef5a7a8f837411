"""The third stage: a shard being filled, and the ledger that commits it."""

from collections import Counter

import numpy as np

from shardwriter.building.ledger import ROW, Ledger
from shardwriter.building.prepare import Preparer
from shardwriter.building.work import Outcome, Reject
from shardwriter.format.names import shard_name
from shardwriter.format.shard import ShardWriter
from shardwriter.storage import Store


class OpenShard:
    def __init__(self, store: Store, number: int, preparer: Preparer, seed: int) -> None:
        self._store, self._number, self._preparer = store, number, preparer
        members, bucketed = preparer.layout.members, preparer.geometry.bucketed
        self.writer = ShardWriter(store, shard_name(number), members, bucketed, seed)
        self.rejects: list[Reject] = []
        self._rows: list[tuple[str, int, int, str]] = []
        self._notes: list[Counter[str]] = []

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Reject):
            self.rejects.append(outcome)
        else:
            self.writer.add(outcome.sample)
            self._rows.append((outcome.sample.key, *outcome.origin))
            self._notes.append(outcome.notes)

    def commit(self) -> Ledger:
        rows = np.array(self._rows, ROW)
        entry, notes, aspect_error = None, {}, 0.0
        if self._rows:
            entry, index = self.writer.commit()
            by_key = np.argsort(rows["key"])
            order = by_key[np.searchsorted(rows["key"], index.rows["key"], sorter=by_key)]
            rows = rows[order]
            for note in sorted({note for counts in self._notes for note, count in counts.items() if count}):
                notes[note] = np.array([counts.get(note, 0) for counts in self._notes], "<u2")[order]
            facts = index.rows
            aspects = facts["width"] / facts["height"], facts["original_width"] / facts["original_height"]
            aspect_error = float(np.abs(aspects[0] - aspects[1]).sum())
        recipe, rejected = self._preparer.holdings.recipe, [reject.key for reject in self.rejects]
        ledger = Ledger(self._number, recipe, self._preparer.layout, entry, rows, notes, aspect_error, rejected)
        ledger.write(self._store)
        return ledger
