"""One rule for a fresh build, a resume, an update and an append.

A held sample whose input and recipe are unchanged is kept, and every other input is a job. A shard
stands if all of its samples are kept. The kept samples of any other are copied to new shards.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from shardwriter.building.holdings import Held, Holdings
from shardwriter.building.ledger import Ledger
from shardwriter.building.listing import Listing
from shardwriter.building.work import Job
from shardwriter.format.sample import string_code
from shardwriter.options import BuildOptions


class Comparison:
    """Everything but `jobs` is valid once that has run to its end."""

    def __init__(self, listing: Listing, holdings: Holdings, options: BuildOptions) -> None:
        self._listing, self._holdings = listing, holdings
        self.changed = 0
        self.new: Counter[bool] = Counter()  # by whether the input is known as a reject
        self._seen = np.zeros(len(holdings), bool)
        self._kept = np.zeros(len(holdings), bool)
        if options.append:
            # Only the given sources can lose samples, and only with --update.
            names = [string_code(source.name) for source in listing.sources if options.update]
            self._kept = holdings.published & ~np.isin(holdings.rows["source"], np.array(names, np.uint64))

    def jobs(self, known_rejects: Collection[str] = ()) -> Iterator[Job]:
        holdings = self._holdings
        stamps = holdings.rows["stamp"]
        for job in self._listing.jobs():
            at = holdings.find(job.key)
            if at is None:
                self.new[job.key in known_rejects] += 1
            else:
                unchanged = int(stamps[at]) == job.stamp
                self.changed += not unchanged
                self._seen[at] = True
                self._kept[at] = unchanged and holdings.current[at]
                if self._kept[at]:
                    continue
            yield job

    def missing(self) -> int:
        """Published samples that the sources no longer list."""
        return int((self._holdings.published & ~self._kept & ~self._seen).sum())

    def lost(self, keys: Iterable[np.ndarray], digests: Iterable[np.ndarray]) -> int:
        """Published samples that are not kept and not made again, under their name or another."""
        rows = self._holdings.rows[self._holdings.published & ~self._kept]
        for column, made in (("key", keys), ("digest", digests)):
            rows = rows[~np.isin(rows[column], np.concatenate([rows[column][:0], *made]))]
        return len(rows)

    def standing(self) -> list[Ledger]:
        kept = Counter(self._holdings.numbers[self._kept].tolist())
        return [held for held in self._holdings.ledgers.values() if held.entry and kept[held.number] == len(held.rows)]

    def survivors(self) -> Iterator[Held]:
        holdings = self._holdings
        moving = np.flatnonzero(self._kept & ~np.isin(holdings.numbers, [held.number for held in self.standing()]))
        yield from map(holdings.held, moving[np.lexsort((holdings.positions[moving], holdings.numbers[moving]))])
