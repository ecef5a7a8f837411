"""The inputs of a build, in the order in which they fill shards.

A source gives its records either as a sequence or as a stream:

- The sequences of all such *listed* sources are read through at once, and shuffled together. A listed input is then
  known by its number in that order. The listing keeps a few bytes for each, and makes its job again when asked.
- A *stream* can be read only once and may be larger than memory, so the listing leaves it unread. Streams follow the
  listed inputs, each in its own order, when a `StreamReader` goes through them.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwriter.building.frozen import FrozenArrays
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.key_clashes import NEW_KEY_NOTE, KeyClashes
from shardwriter.building.inputs.selection import ListingReport, Selector
from shardwriter.format.shard_writer import shuffle_rank
from shardwriter.sources import Record, Source
from shardwriter.sources.kinds.own import OwnSource
from shardwriter.sources.source import MapFiles
from shardwriter.sources.user_records import checked_spread

_TAKEN_ONCE_NOTE = "samples that another source has too, taken once"

Records = Sequence[Record] | Iterator[Record]


@dataclass(frozen=True, eq=False)
class Listing(FrozenArrays):
    sources: Sequence[GivenSource]
    listed: Sequence[tuple[Source, Sequence[Record]]]
    streams: Sequence[tuple[Source, Iterator[Record]]]
    seed: int
    selector: Selector  # It has seen the listed sources, and only copies of it see anything else.

    # For each listed input, by its number:
    source_numbers: np.ndarray  # into `listed`
    positions: np.ndarray  # among that source's records
    ranks: np.ndarray  # what its key is shuffled by; empty without streams, since only they look keys up
    duplicates: frozenset[int]  # the numbers of those whose key an earlier one has

    def __len__(self) -> int:
        return len(self.positions)

    def report(self) -> ListingReport:
        """Of the listed sources."""
        return self.selector.report()

    def jobs(self, numbers: Iterable[int]) -> Iterator[Job]:
        # A memoryview gives plain ints, several times faster than an array gives its own.
        source_numbers, positions = self.source_numbers.data, self.positions.data
        for number in numbers:
            source, records = self.listed[source_numbers[number]]
            job = self.selector.job(source, records[positions[number]])
            assert job
            yield job.as_duplicate() if number in self.duplicates else job

    def job_with_key(self, key: str) -> Job | None:
        rank = np.uint64(shuffle_rank(key, self.seed))
        number = int(self.ranks.searchsorted(rank))
        if number == len(self.ranks) or self.ranks[number] != rank:
            return None
        return next(self.jobs([number]))

    def spread_jobs(self, name: str, count: int) -> list[Job]:
        """At most so many, from all over a listed source, whether or not a filter takes them. A stream gives none."""
        for source, records in self.listed:
            if source.name == name:
                selector = self.selector.copy()
                jobs = [selector.job(source, record) for record in records[:: math.ceil(len(records) / count)]]
                return [job for job in jobs if job]
        return []

    def expected_jobs(self) -> int | None:
        """With those of the streams, as far as that can be told ahead."""
        options_of = {one.name: one.options for one in self.sources}
        total = len(self)
        for source, _ in self.streams:
            own = options_of[source.name]
            if source.total is None or own.include or own.exclude or own.positions or own.classes:
                return own.limit
            total += source.total
        limits = {(one.options.limit, one.record.limit_group) for one in self.sources}
        shared_limit = limits.pop()[0] if len(limits) == 1 else None
        return min(total, shared_limit or total)


def list_inputs(sources: Sequence[GivenSource], records: Sequence[Records], selector: Selector, seed: int) -> Listing:
    """`records` are those of each source. The listing takes `selector` over."""
    listed = [(one.source, some) for one, some in zip(sources, records) if isinstance(some, Sequence)]
    streams = [(one.source, some) for one, some in zip(sources, records) if not isinstance(some, Sequence)]

    ranks, source_numbers, positions = array("Q"), array("H"), array("I")
    for source_number, (source, some) in enumerate(listed):
        for position, job in selector.select(source, some):
            ranks.append(shuffle_rank(job.key, seed))
            source_numbers.append(source_number)
            positions.append(position)
    order = np.argsort(np.asarray(ranks), kind="stable")
    listing = Listing(
        sources=sources,
        listed=listed,
        streams=streams,
        seed=seed,
        selector=selector,
        source_numbers=np.asarray(source_numbers)[order],
        positions=np.asarray(positions)[order],
        ranks=np.asarray(ranks)[order],
        duplicates=frozenset(),
    )
    needed_ranks = listing.ranks if streams else np.empty(0, np.uint64)
    return replace(listing, duplicates=_duplicates_in(listing), ranks=needed_ranks)


def _duplicates_in(listing: Listing) -> frozenset[int]:
    """Equal keys have equal ranks, and so stand side by side."""
    duplicates = set()
    for number in np.flatnonzero(listing.ranks[:-1] == listing.ranks[1:]).tolist():
        first, second = listing.jobs([number, number + 1])
        if first.key == second.key:
            duplicates.add(number + 1)
    return frozenset(duplicates)


def open_streams(
    listing: Listing, members_to_read: Mapping[str, Sequence[str]], map_files: MapFiles | None
) -> Iterator[tuple[Source, Iterator[Record]]]:
    """The streams, to be read in a way that depends on the models and the engine, which the listing came before."""
    for source, records in listing.streams:
        if isinstance(source, OwnSource):
            yield source, source.records(members_to_read[source.name])
        elif map_files:
            yield source, checked_spread(source, records, map_files)
        else:
            yield source, records


class StreamReader:
    """The one pass over a listing's streams."""

    def __init__(self, listing: Listing, streams: Iterable[tuple[Source, Iterator[Record]]]) -> None:
        """`streams` come from `open_streams`."""
        self._listing = listing
        self._streams = streams
        self._selector = listing.selector.copy()
        self._clashes = KeyClashes(listing.sources)
        self._stamps: dict[int, int] = {}  # by each key so far, as a number; 0 unless the record brought its key
        self._taken_once: Counter[str] = Counter()  # by source
        self._new_keys: Counter[str] = Counter()

    def jobs(self) -> Iterator[Job]:
        merging = len(self._listing.sources) > 1
        for source, records in self._streams:
            for _, job in self._selector.select(source, records):
                if merging and job.record.key:
                    merged = self._merged(job)
                    if merged is None:
                        self._taken_once[source.name] += 1
                        continue
                    job = merged
                if merging or source.paths_may_repeat:
                    key = int(job.key, 16)
                    if key in self._stamps:
                        job = job.as_duplicate()
                    self._stamps[key] = job.stamp if job.record.key else 0
                yield job

    def _merged(self, job: Job) -> Job | None:
        """For a sample that brings its key. None if it is taken already, and a new key if another image has its own."""
        stamp = self._stamps.get(int(job.key, 16))
        if stamp == job.stamp:
            return None
        if stamp is None:
            listed = self._listing.job_with_key(job.key)
            if listed is None:
                return job
            if self._clashes.was_made_from(job, listed):
                return None
        self._new_keys[job.source] += 1
        return job.with_new_key()

    def report(self) -> ListingReport:
        """Of the listed sources, and of the streams that `jobs` has come to the end of."""
        report = self._selector.report()
        sources = {}
        for name, counts in report.sources.items():
            more: Mapping[str, int] = {_TAKEN_ONCE_NOTE: self._taken_once[name], NEW_KEY_NOTE: self._new_keys[name]}
            left_out = counts.left_out + self._taken_once[name]
            sources[name] = replace(counts, left_out=left_out, notes={**counts.notes, **more})
        return replace(report, sources=sources)
