"""Writes our own shards again without some of their samples, as an update does when it copies samples.

Each new shard takes the place of one old shard, and has that one's recipe and layout. So to a later build, its ledger
says just what the old one said of the samples that remain.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from shardwriter.building.pipeline.prepare import REPEATS, copy_of
from shardwriter.building.pipeline.write import OpenShard
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.pictures import ledger_of
from shardwriter.building.stored.samples import StoredSample
from shardwriter.errors import BuildError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.table import ShardEntry
from shardwriter.messages import counted
from shardwriter.options import ShardOptions
from shardwriter.parallel import map_on_threads
from shardwriter.progress import Progress

_log = logging.getLogger(__name__)

_SHARDS_AT_A_TIME = 4  # Each takes a scratch file of its own size.


class Rewriter:
    """`doomed` has a boolean for each row, by the position in the shard table of each shard that loses a sample."""

    def __init__(self, dataset: StoredDataset, doomed: Mapping[int, np.ndarray]) -> None:
        self._dataset = dataset.for_scanning()
        self._doomed = doomed
        self._destination = destination = Destination(dataset.indexes)
        self._standing = [shard for shard in range(dataset.manifest.shards) if shard not in doomed]
        unread = {destination.published_numbers[shard] for shard in self._standing}
        self._ledgers = dict(zip(sorted(doomed), destination.published_ledgers(unread)))
        self._written: list[Ledger] = []
        for shard in doomed:
            if not self._ledgers[shard].recipe:
                lost = dataset.shards.describe(dataset.table.name(shard))
                raise BuildError(f"{lost} is missing or cut short: `shardwriter build --update` makes it again")

    def write(self, quiet: bool) -> tuple[Manifest, list[ShardEntry]]:
        """The manifest but for its shard table, and the entries for that."""
        survivors = {shard: np.flatnonzero(~rows) for shard, rows in self._doomed.items() if not rows.all()}
        self._written = self._take_finished(survivors)
        numbers = self._destination.claim()
        work = [(shard, rows, next(numbers)) for shard, rows in survivors.items()]
        with closing(Progress(len(work), quiet, unit="shard")) as progress:
            for ledger in map_on_threads(lambda one: self._copy(*one), work, _SHARDS_AT_A_TIME):
                self._written.append(ledger)
                progress.advance()

        entries = {self._destination.published_numbers[at]: self._dataset.table.entry(at) for at in self._standing}
        entries |= {ledger.number: ledger.entry for ledger in self._written if ledger.entry}
        numbers_in_use = sorted(entries)
        return self._describe(numbers_in_use), [entries[number] for number in numbers_in_use]

    def end(self, committed: Manifest) -> None:
        self._destination.end_change(committed, self._written)

    def _take_finished(self, survivors: dict[int, np.ndarray]) -> list[Ledger]:
        """The shards that an interrupted run of this command wrote. Their work is taken out of `survivors`."""
        unpublished = {
            ledger.rows.tobytes(): ledger for ledger in self._destination.unpublished_ledgers.values() if ledger.entry
        }
        finished = []
        for shard in list(survivors) if unpublished else ():
            old = self._ledgers[shard]
            rows = old.rows[survivors[shard]].tobytes()
            if rows in unpublished and unpublished[rows].recipe == old.recipe:
                finished.append(unpublished.pop(rows))
                del survivors[shard]
        if unpublished:
            _log.warning(
                f"Dropping {counted(len(unpublished), 'shard')} of another change that was interrupted, which may "
                "hold removed samples; that command will write them again"
            )
        return finished

    def _copy(self, shard: int, rows: np.ndarray, number: int) -> Ledger:
        dataset, old = self._dataset, self._ledgers[shard]
        index = dataset.index(shard)
        seed = dataset.manifest.settings.get("seed", ShardOptions.seed)
        with closing(OpenShard(dataset.indexes, number, old.layout, old.recipe, self._is_bucketed, seed)) as new:
            for row in rows.tolist():
                notes = {note: int(counts[row]) for note, counts in old.notes.items()}
                new.add(copy_of(StoredSample(dataset.shards, index.only(row), old.recipe, old.origin(row), notes)))
            return new.commit(returns_rows=True).ledger

    @property
    def _is_bucketed(self) -> bool:
        return self._dataset.manifest.mean_aspect_error is not None

    def _describe(self, numbers: Sequence[int]) -> Manifest:
        manifest = self._dataset.manifest
        notes = Counter(manifest.notes)
        for shard, rows in self._doomed.items():
            notes -= Counter({note: int(counts[rows].sum()) for note, counts in self._ledgers[shard].notes.items()})
        return replace(
            manifest,
            pattern=names.brace_pattern(numbers),
            next_shard=self._destination.next_shard_after(self._written),
            mean_aspect_error=self._mean_aspect_error() if self._is_bucketed else None,
            notes=dict(notes),
            repeats=notes[REPEATS] > 0,
        )

    def _mean_aspect_error(self) -> float:
        """The manifest's own is rounded, so the sums come from the ledgers."""
        standing = self._dataset.map_reads(partial(ledger_of, self._dataset), self._standing)
        errors, samples = 0.0, 0
        for ledger in chain(filter(None, standing), self._written):
            errors += ledger.aspect_error
            samples += ledger.samples
        return round(errors / samples, 6)


def lost_ledger_error(dataset: StoredDataset, shard: int) -> BuildError:
    """The advice is not to build from the source, since that would bring back all that was removed before."""
    return BuildError(
        f"{dataset.shards} has no sound ledger for {dataset.table.name(shard)}, so nothing was removed. Copy "
        f"it with `shardwriter build {dataset.shards} NEW_FOLDER`, run `remove` on the copy, and delete the original"
    )
