"""Writes our own shards again without some of their samples, as an update does when it copies samples.

Each new shard takes the place of one old shard, and has that one's recipe and layout. So to a later build, its ledger
says just what the old one said of the samples that remain.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from shardwriter.building.pipeline.prepare import REPEATS, copy_of
from shardwriter.building.pipeline.write import OpenShard
from shardwriter.building.removing.history import source_digests
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.ledger import Ledger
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
        _require_ledgers(dataset)
        self._destination = Destination(dataset.indexes)
        self._ledgers = [self._destination.ledgers[_number_of(name)] for name in dataset.table.names()]
        self._written: list[Ledger] = []
        for shard in doomed:
            if not self._ledgers[shard].recipe:
                lost = dataset.shards.describe(dataset.table.name(shard))
                raise BuildError(f"{lost} is missing or cut short: `shardwriter build --update` makes it again")

    def digests_of(self, keys: np.ndarray) -> np.ndarray:
        """Those of the source images of these samples."""
        return np.concatenate([ledger.rows["digest"][np.isin(ledger.rows["key"], keys)] for ledger in self._ledgers])

    def keys_with(self, digests: np.ndarray) -> np.ndarray:
        """Those of all samples that were made from one of these source images."""
        rows = np.concatenate([ledger.rows for ledger in self._ledgers])
        return np.asarray(rows["key"][np.isin(rows["digest"], digests)])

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

        standing = [ledger for shard, ledger in enumerate(self._ledgers) if shard not in self._doomed]
        ledgers = sorted(standing + self._written, key=lambda ledger: ledger.number)
        return self._describe(ledgers), [ledger.entry for ledger in ledgers if ledger.entry]

    def end(self, committed: Manifest) -> None:
        self._destination.end_change(committed, self._written)

    def _take_finished(self, survivors: dict[int, np.ndarray]) -> list[Ledger]:
        """The shards that an interrupted run of this command wrote. Their work is taken out of `survivors`."""
        unpublished = {
            ledger.rows.tobytes(): ledger
            for ledger in self._destination.ledgers.values()
            if ledger.entry and ledger.number >= self._destination.published_below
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

    def _describe(self, ledgers: Sequence[Ledger]) -> Manifest:
        manifest = self._dataset.manifest
        notes = Counter(manifest.notes)
        for shard, rows in self._doomed.items():
            notes -= Counter({note: int(counts[rows].sum()) for note, counts in self._ledgers[shard].notes.items()})
        aspect_error = sum(ledger.aspect_error for ledger in ledgers) / sum(ledger.samples for ledger in ledgers)
        return replace(
            manifest,
            pattern=names.brace_pattern([ledger.number for ledger in ledgers]),
            next_shard=self._destination.next_shard_after(ledgers),
            mean_aspect_error=round(aspect_error, 6) if self._is_bucketed else None,
            notes=dict(notes),
            repeats=notes[REPEATS] > 0,
        )


def _require_ledgers(dataset: StoredDataset) -> None:
    """The advice is not to build from the source, since that would bring back all that was removed before."""
    for shard, is_lost in enumerate(dataset.map_shards(lambda shard: source_digests(dataset, shard) is None)):
        if is_lost:
            raise BuildError(
                f"{dataset.shards} has no sound ledger for {dataset.table.name(shard)}, so nothing was removed. Copy "
                f"it with `shardwriter build {dataset.shards} NEW_FOLDER`, run `remove` on the copy, and delete the "
                "original"
            )


def _number_of(shard: str) -> int:
    number = names.shard_number(shard)
    assert number is not None
    return number
