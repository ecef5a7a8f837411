"""The third stage: a shard being filled, and the ledger that commits it."""

from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from shardwriter.building.pipeline.items import Outcome
from shardwriter.building.pipeline.prepare import Preparer
from shardwriter.building.stored.ledger import ROW, Ledger
from shardwriter.format.names import shard_name
from shardwriter.format.packing import RowBuffer
from shardwriter.format.rejects import Reject
from shardwriter.format.shard_writer import ShardWriter
from shardwriter.storage import Store


class Committed(NamedTuple):
    ledger: Ledger
    rejects: list[Reject]
    sources: Counter[int]  # how many samples each source has in it, by the code of its name


class OpenShard:
    def __init__(self, store: Store, number: int, preparer: Preparer) -> None:
        self._store, self._number, self._preparer = store, number, preparer
        members, bucketed = preparer.layout.members, preparer.geometry.bucketed
        self._writer = ShardWriter(store, shard_name(number), members, bucketed, preparer.options.seed)
        self._rejects: list[Reject] = []
        self._rows = RowBuffer(ROW)
        self._notes: dict[str, array[int]] = {}  # a row, then its count, and so on

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Reject):
            self._rejects.append(outcome)
            return
        for note, count in outcome.notes.items():
            if count:
                self._notes.setdefault(note, array("I")).extend((len(self._rows), count))
        self._writer.add(outcome.sample)
        self._rows.append((outcome.sample.key.encode(), *outcome.origin))

    def commit(self) -> Committed:
        preparer, rows = self._preparer, self._rows.array()
        entry, notes, aspect_error = None, {}, 0.0
        try:
            if len(rows):
                entry, facts, order = self._writer.commit()
                rows = rows.take(order)
                for note, pairs in sorted(self._notes.items()):
                    notes[note] = np.bincount(pairs[::2], pairs[1::2], len(rows)).astype("<u4")[order]
                aspects = facts["width"] / facts["height"], facts["original_width"] / facts["original_height"]
                aspect_error = float(np.abs(aspects[0] - aspects[1]).sum())
        finally:
            self.close()
        rejected = [reject.key for reject in self._rejects]
        ledger = Ledger(self._number, preparer.recipe, preparer.layout, entry, rows, notes, aspect_error, rejected)
        ledger.write(self._store)
        compared = preparer.options.update or preparer.options.append
        return Committed(ledger if compared else ledger.brief(), self._rejects, Counter(rows["source"].tolist()))

    def close(self) -> None:
        self._writer.close()
