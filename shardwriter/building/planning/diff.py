"""One rule for a fresh build, a resume, an update and an append.

A held sample whose input and recipe are unchanged is kept, and every other input is a job. A shard
stands if all of its samples are kept. The kept samples of any other are copied to new shards.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from shardwriter.building.pipeline.items import Job
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.reuse import Copy
from shardwriter.building.stored.samples import Holdings
from shardwriter.format.manifest import Changes
from shardwriter.format.sample import string_code


class Comparison:
    """Everything but `jobs` is valid once that has run to its end."""

    def __init__(self, request: Request, holdings: Holdings) -> None:
        self._request, self._holdings = request, holdings
        self.changed = 0
        self.new: Counter[bool] = Counter()  # by whether the input is known as a reject
        self.kept_inputs: Counter[str] = Counter()  # by source
        self._codes = {source.name: string_code(source.name) for source in request.sources}
        self._given = np.isin(holdings.rows["source"], np.array(list(self._codes.values()), np.uint64))
        self._current = holdings.current & ~holdings.in_published_shard if request.rereads else holdings.current
        self._seen = np.zeros(len(holdings), bool)
        self._kept = np.zeros(len(holdings), bool)
        if request.options.append:  # only the given sources can lose samples, and only with --update
            self._kept = holdings.published & holdings.current & ~(self._given & request.options.update)
        self._others = self._kept & ~self._given

    @property
    def left_alone(self) -> int:
        return int((self._others & ~self._seen).sum())

    def jobs(self, known_rejects: Collection[str] = ()) -> Iterator[Job]:
        holdings = self._holdings
        stamps = holdings.rows["stamp"]
        for job in self._request.listing.jobs():
            at = holdings.find(job.key)
            if at is not None and job.record.key and self._others[at] and int(stamps[at]) != job.stamp:
                if self._request.listing.namesakes.is_held_already(job, holdings.twin(at)):
                    self._seen[at] = True
                    self.kept_inputs[job.source] += 1
                    continue
                at = holdings.find(job.key)
            if at is None:
                self.new[job.key in known_rejects] += 1
            else:
                unchanged = int(stamps[at]) == job.stamp and self._stays_with_its_source(job, at)
                self.changed += not unchanged and bool(holdings.published[at])
                self._seen[at] = True
                self._kept[at] = unchanged and self._current[at]
                if self._kept[at]:
                    self.kept_inputs[job.source] += 1
                    continue
            yield job

    def _stays_with_its_source(self, job: Job, at: int) -> bool:
        """A sample of one of our datasets has the same key and stamp whatever that dataset is called."""
        if not job.record.key or self._others[at]:
            return True
        return int(self._holdings.rows["source"][at]) == self._codes[job.source]

    def missing(self) -> int:
        """Published samples that the sources no longer list."""
        return int((self._holdings.published & ~self._kept & ~self._seen).sum())

    def outlived_sources(self) -> list[str]:
        """The given sources of which an append keeps samples that they no longer list."""
        codes = set(self._holdings.rows["source"][self._kept & ~self._seen & self._given].tolist())
        return [name for name, code in self._codes.items() if code in codes]

    def lost(self, made: Sequence[tuple[bytes, bytes]]) -> np.ndarray:
        """The published samples that would be gone, given the key and image digest of each that is `made`.

        A sample whose key is gone was renamed, and is not lost, if its image has turned up under another key.
        Each such arrival stands for one sample, and renaming never makes the samples fewer.
        """
        before, kept = self._holdings.published_rows, self._holdings.rows[self._kept]
        made_keys, made_digests = np.array(made, "S").reshape(-1, 2).T
        keys, digests = np.concatenate([kept["key"], made_keys]), np.concatenate([kept["digest"], made_digests])
        gone = np.flatnonzero(~np.isin(before["key"], keys))
        if not len(gone):
            return gone
        earlier = before[before["key"].searchsorted(keys).clip(max=len(before) - 1)]
        is_new = earlier["key"] != keys
        arrivals = Counter(digests[is_new | (earlier["digest"] != digests)].tolist())
        new_keys = int(is_new.sum())
        lost = []
        for at, digest in zip(gone.tolist(), before["digest"][gone].tolist()):
            if new_keys and arrivals[digest]:
                new_keys -= 1
                arrivals[digest] -= 1
            else:
                lost.append(at)
        return np.flatnonzero(self._holdings.published)[lost]

    def changes(self, ledgers: Sequence[Ledger]) -> Changes:
        """How a dataset of these shards differs from the published one."""
        holdings = self._holdings
        before, after = holdings.published_rows, np.concatenate([ledger.rows for ledger in ledgers])
        _, then, now = np.intersect1d(before["key"], after["key"], assume_unique=True, return_indices=True)
        outdated = ~holdings.published_current
        if self._request.rereads:
            outdated |= self._given[holdings.published]
        changed = (before["stamp"][then] != after["stamp"][now]) | outdated[then]
        return Changes(added=len(after) - len(now), changed=int(changed.sum()), removed=len(before) - len(then))

    def kept_count(self) -> int:
        return int(self._kept.sum())

    def standing(self) -> list[Ledger]:
        kept = Counter(self._holdings.numbers[self._kept].tolist())
        return [held for held in self._holdings.ledgers.values() if held.entry and kept[held.number] == len(held.rows)]

    def survivors(self) -> Iterator[Copy]:
        holdings, moving = self._holdings, self._moving()
        yield from map(holdings.copy, moving[np.lexsort((holdings.positions[moving], holdings.numbers[moving]))])

    def survivors_by_source(self) -> Counter[int]:
        """By the code of each source's name."""
        return Counter(self._holdings.rows["source"][self._moving()].tolist())

    def _moving(self) -> np.ndarray:
        return np.flatnonzero(self._kept & ~np.isin(self._holdings.numbers, [held.number for held in self.standing()]))
