"""Sets inputs against the stored samples, by one rule for a fresh build, a resume, an update and an append.

A stored sample whose input and recipe are unchanged is *kept*, and every other input is made into a sample. A shard
*stands* if all of its samples are kept. The kept samples of any other shard are copied to new ones.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from shardwriter.building.frozen import FrozenArrays
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.key_clashes import KeyClashes
from shardwriter.building.inputs.listing import Listing
from shardwriter.building.stored.samples import StoredSamples, pieces
from shardwriter.format.sample import string_code


@dataclass(frozen=True)
class Rule:
    """How a command treats the stored samples."""

    update: bool = False
    append: bool = False  # It keeps the samples of other sources and, without `update`, all of the given ones too.
    rereads: bool = False  # It keeps no published sample of the given sources.


class Action(Enum):
    KEEP = auto()
    MAKE = auto()
    # Every run tries rejected inputs again. One that took a place in a shard of an interrupted run comes after all the
    # others, so that those fill the shards exactly as they would have in an unbroken run.
    RETRY = auto()


@dataclass(frozen=True, eq=False)
class Diff(FrozenArrays):
    """How some inputs compare with the stored samples. A row is one of `StoredSamples`."""

    is_kept: np.ndarray  # by row
    has_input: np.ndarray  # by row: whether one of the inputs has its key
    standing_shards: tuple[int, ...]
    rows_to_copy: np.ndarray  # in the order in which they lie in their shards

    unread: int  # the samples of other sources that an append keeps, and that have no row
    jobs: int  # the inputs to make or to retry
    new: int  # those of them whose key is not stored
    changed: int  # those of them that differ from the input of a published sample
    missing: int  # the published samples that have no input and are not kept
    left_alone: int  # the samples of other sources that an append keeps
    kept_inputs: Mapping[str, int]  # by source
    new_keys: Mapping[str, int]  # by source, the inputs whose own key a sample of another source has
    partial_sources: tuple[str, ...]  # the given sources of which an append keeps samples that they no longer list
    rejects_to_come: Mapping[str, int]  # by key, the rejects of an interrupted run that are not among the inputs

    @property
    def kept(self) -> int:
        return int(self.is_kept.sum()) + self.unread


class Differ:
    """Judges inputs one at a time, and gives the `Diff` of all that it has judged."""

    def __init__(
        self, stored: StoredSamples, sources: Sequence[GivenSource], rule: Rule, after: Diff | None = None
    ) -> None:
        """With `after`, it goes on from the inputs of that diff."""
        self._stored = stored
        self._stamps = stored.rows["stamp"]
        self._codes = {given.name: string_code(given.name) for given in sources}
        self._clashes = KeyClashes(sources)
        self._is_given = stored.is_from(self._codes)
        self._may_keep = stored.is_current
        if rule.rereads:
            self._may_keep = stored.is_current & ~stored.in_published_shard

        kept_without_input = np.zeros(len(stored), bool)
        if rule.append:
            kept_without_input = stored.has_published_key & stored.is_current
            if rule.update:
                kept_without_input &= ~self._is_given
        self._is_left_alone = kept_without_input & ~self._is_given

        self._is_kept = after.is_kept.copy() if after else kept_without_input
        self._has_input = after.has_input.copy() if after else np.zeros(len(stored), bool)
        self._jobs, self._new, self._changed = (after.jobs, after.new, after.changed) if after else (0, 0, 0)
        self._kept_inputs = Counter(after.kept_inputs if after else {})
        self._new_keys = Counter(after.new_keys if after else {})
        self._rejects_to_come = Counter(after.rejects_to_come if after else stored.unpublished_rejects())

    def judge(self, job: Job) -> tuple[Action, Job]:
        """What becomes of an input. The job comes back with a new key if another source's image has its own."""
        row = self._stored.find(job.key)
        if row is not None and self._clashes_with_other_source(job, row):
            if self._clashes.is_stored_as(job, self._stored.sample(row)):
                self._has_input[row] = True
                self._kept_inputs[job.source] += 1
                return Action.KEEP, job
            job = job.with_new_key()
            self._new_keys[job.source] += 1
            row = self._stored.find(job.key)

        if row is None:
            self._new += 1
        else:
            unchanged = self._is_unchanged(job, row)
            self._has_input[row] = True
            self._is_kept[row] = unchanged and self._may_keep[row]
            if self._is_kept[row]:
                self._kept_inputs[job.source] += 1
                return Action.KEEP, job
            if not unchanged and self._stored.has_published_key[row]:
                self._changed += 1

        self._jobs += 1
        if self._rejects_to_come and self._rejects_to_come[job.key] > 0:
            self._rejects_to_come[job.key] -= 1
            return Action.RETRY, job
        return Action.MAKE, job

    def keep_unchanged(self, listing: Listing) -> np.ndarray:
        """Does at once what `judge` would do for most listed inputs, and gives the numbers of those that are left."""
        is_left = np.ones(len(listing), bool)
        if not len(listing.stamps) or not len(self._stored):
            return np.flatnonzero(is_left)
        may_be_kept = np.ones(len(listing), bool)
        may_be_kept[list(listing.duplicates)] = False
        names = [source.name for source, _ in listing.listed]
        codes = np.array([self._codes[name] for name in names], np.uint64)
        for piece in pieces(len(listing)):
            rows = self._stored.first_rows_from(listing.key_starts[piece])
            source_numbers = listing.source_numbers[piece]
            # A stamp is made from the whole key, so the two keys are equal if the stamps are.
            is_unchanged = self._stamps[rows] == listing.stamps[piece]
            is_own = self._stored.rows["source"][rows] == codes[source_numbers]
            is_kept = is_unchanged & is_own & self._may_keep[rows] & may_be_kept[piece]
            for source_number in np.unique(source_numbers).tolist():
                self._keep(rows[is_kept & (source_numbers == source_number)], names[source_number])
            is_left[piece] = ~is_kept
        return np.flatnonzero(is_left)

    def may_keep_all_of(self, source: str) -> bool:
        return bool(self._may_keep[self._published_rows_of(source)].all())

    def keep_unmatched(self, source: str, count: int, stamps: int) -> bool:
        """Keeps the source's samples that no input has matched, if they are so many and their stamps have this sum."""
        rows = self._published_rows_of(source)
        rows = rows[~self._has_input[rows]]
        if len(rows) != count or int(self._stamps[rows].sum()) != stamps % 2**64:
            return False
        self._keep(rows, source)
        return True

    def _published_rows_of(self, source: str) -> np.ndarray:
        return np.flatnonzero(self._stored.is_from([source]) & self._stored.has_published_key)

    def _keep(self, rows: np.ndarray, source: str) -> None:
        self._has_input[rows] = self._is_kept[rows] = True
        self._kept_inputs[source] += len(rows)

    def count_as_new(self, jobs: int) -> None:
        """For a destination that holds nothing, where every input is made and none needs a look."""
        self._jobs += jobs
        self._new += jobs

    def _clashes_with_other_source(self, job: Job, row: int) -> bool:
        """Only a sample of one of our datasets brings its own key. Every other key has its source's name in it."""
        return bool(job.record.key and self._is_left_alone[row] and int(self._stamps[row]) != job.stamp)

    def _is_unchanged(self, job: Job, row: int) -> bool:
        if int(self._stamps[row]) != job.stamp:
            return False
        if not job.record.key or self._is_left_alone[row]:
            return True
        # A sample of one of our datasets has the same key and stamp whatever that dataset is called.
        return int(self._stored.rows["source"][row]) == self._codes[job.source]

    def diff(self) -> Diff:
        stored, is_kept, has_input = self._stored, self._is_kept.copy(), self._has_input.copy()
        shards, counts = np.unique(stored.shards[is_kept], return_counts=True)
        standing = [
            shard for shard, kept in zip(shards.tolist(), counts.tolist()) if kept == stored.ledgers[shard].samples
        ]
        to_copy = np.flatnonzero(is_kept & ~stored.is_in(standing))
        partial = set(np.unique(stored.rows["source"][is_kept & ~has_input]).tolist())
        return Diff(
            is_kept=is_kept,
            has_input=has_input,
            standing_shards=tuple(standing),
            rows_to_copy=to_copy[np.lexsort((stored.positions[to_copy], stored.shards[to_copy]))],
            unread=stored.unread.samples,
            jobs=self._jobs,
            new=self._new,
            changed=self._changed,
            missing=int((stored.has_published_key & ~is_kept & ~has_input).sum()),
            left_alone=int((self._is_left_alone & ~has_input).sum()) + stored.unread.samples,
            kept_inputs=dict(self._kept_inputs),
            new_keys=dict(self._new_keys),
            partial_sources=tuple(name for name, code in self._codes.items() if code in partial),
            rejects_to_come=dict(+self._rejects_to_come),
        )
