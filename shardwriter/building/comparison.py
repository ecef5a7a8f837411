"""One rule for a fresh build, a resume, an update and an append.

A held sample whose input and recipe are unchanged is kept, and every other input is a job. A shard
stands if all of its samples are kept. The kept samples of any other are copied to new shards.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from shardwriter.building.holdings import Holdings
from shardwriter.building.ledger import Ledger
from shardwriter.building.request import Request
from shardwriter.building.reuse import Copy
from shardwriter.building.work import Job
from shardwriter.format.sample import string_code


class Comparison:
    """Everything but `jobs` is valid once that has run to its end."""

    def __init__(self, request: Request, holdings: Holdings) -> None:
        listing, options = request.listing, request.options
        self._listing, self._holdings = listing, holdings
        self._current = holdings.current & ~holdings.in_published_shard if request.rereads else holdings.current
        self.changed = 0
        self.new: Counter[bool] = Counter()  # by whether the input is known as a reject
        self._seen = np.zeros(len(holdings), bool)
        self._kept = np.zeros(len(holdings), bool)
        given = np.isin(
            holdings.rows["source"], np.array([string_code(one.name) for one in listing.sources], np.uint64)
        )
        if options.append:  # only the given sources can lose samples, and only with --update
            self._kept = holdings.published & holdings.current & ~(given & options.update)
        self._others = self._kept & ~given

    @property
    def left_alone(self) -> int:
        return int((self._others & ~self._seen).sum())

    def jobs(self, known_rejects: Collection[str] = ()) -> Iterator[Job]:
        holdings = self._holdings
        stamps = holdings.rows["stamp"]
        for job in self._listing.jobs():
            at = holdings.find(job.key)
            if at is not None and job.record.key and self._others[at] and int(stamps[at]) != job.stamp:
                job.set_apart()
                at = holdings.find(job.key)
            if at is None:
                self.new[job.key in known_rejects] += 1
            else:
                unchanged = int(stamps[at]) == job.stamp
                self.changed += not unchanged
                self._seen[at] = True
                self._kept[at] = unchanged and self._current[at]
                if self._kept[at]:
                    continue
            yield job

    def missing(self) -> int:
        """Published samples that the sources no longer list."""
        return int((self._holdings.published & ~self._kept & ~self._seen).sum())

    def lost(self, made: Sequence[tuple[bytes, bytes]]) -> np.ndarray:
        """Published samples that are not kept, and whose key or image digest is not among those `made`."""
        rows, (keys, digests) = self._holdings.rows, np.array(made, "S").reshape(-1, 2).T
        gone = ~np.isin(rows["key"], keys) & ~np.isin(rows["digest"], digests)
        return np.flatnonzero(self._holdings.published & ~self._kept & gone)

    def kept_count(self) -> int:
        return int(self._kept.sum())

    def standing(self) -> list[Ledger]:
        kept = Counter(self._holdings.numbers[self._kept].tolist())
        return [held for held in self._holdings.ledgers.values() if held.entry and kept[held.number] == len(held.rows)]

    def survivors(self) -> Iterator[Copy]:
        holdings, moving = self._holdings, self._moving()
        yield from map(holdings.copy, moving[np.lexsort((holdings.positions[moving], holdings.numbers[moving]))])

    def survivor_count(self) -> int:
        return len(self._moving())

    def _moving(self) -> np.ndarray:
        return np.flatnonzero(self._kept & ~np.isin(self._holdings.numbers, [held.number for held in self.standing()]))
