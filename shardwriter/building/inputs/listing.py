"""The inputs of a build, in the order in which they fill shards.

A source gives its records either as a sequence or as a stream:

- The sequences of all such *listed* sources are read through at once, and shuffled together. A listed input is then
  known by its number in that order. The listing keeps a few bytes for each, and makes its job again when asked.
- A *stream* can be read only once and may be larger than memory, so the listing leaves it unread. Streams follow the
  listed inputs, each in its own order, when the reader in `streams.py` goes through them.
"""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwriter.building.frozen import FrozenArrays
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.selection import ListingReport, Selector
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.file_counts import SourceFiles
from shardwriter.format.shard_writer import shuffle_rank
from shardwriter.sources import Record, Source

_KEY_START_BYTES = 10  # Few keys share as many, even among a billion.

Records = Sequence[Record] | Iterator[Record]


@dataclass(frozen=True, eq=False)
class Listing(FrozenArrays):
    sources: Sequence[GivenSource]
    listed: Sequence[tuple[Source, Sequence[Record]]]
    streams: Sequence[tuple[Source, Iterator[Record]]]
    unchanged_files: Mapping[str, SourceFiles]  # by name, for the streams that are read file by file
    seed: int
    selector: Selector  # It has seen the listed sources, and only copies of it see anything else.

    # For each listed input, by its number:
    source_numbers: np.ndarray  # into `listed`
    positions: np.ndarray  # among that source's records
    ranks: np.ndarray  # what its key is shuffled by; empty without streams, since only they look keys up
    key_starts: np.ndarray  # These two are empty unless there is a published dataset to compare them with.
    stamps: np.ndarray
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


def list_inputs(
    request: Request,
    sources: Sequence[GivenSource],
    records: Sequence[Records],
    selector: Selector,
    unchanged_files: Mapping[str, SourceFiles],
) -> Listing:
    """`records` are those of each source. The listing takes `selector` over."""
    seed, keeps_keys = request.options.seed, request.old is not None
    if sources[-1].is_regularisation and not all(isinstance(some, Sequence) for some in records):
        records = [*records[:-1], iter(records[-1])]  # It has to wait for the count of the streams.
    listed = [(one.source, some) for one, some in zip(sources, records) if isinstance(some, Sequence)]
    streams = [(one.source, some) for one, some in zip(sources, records) if not isinstance(some, Sequence)]

    ranks, source_numbers, positions = array("Q"), array("H"), array("I")
    keys, stamps = bytearray(), array("Q")
    for source_number, (source, some) in enumerate(listed):
        for position, job in selector.select(source, some):
            ranks.append(shuffle_rank(job.key, seed))
            source_numbers.append(source_number)
            positions.append(position)
            if keeps_keys:
                keys += job.key.encode()[:_KEY_START_BYTES].ljust(_KEY_START_BYTES, b"\0")
                stamps.append(job.stamp)
    order = np.argsort(np.asarray(ranks), kind="stable")
    order_of_keys = order[: len(stamps)]
    listing = Listing(
        sources=sources,
        listed=listed,
        streams=streams,
        unchanged_files=unchanged_files,
        seed=seed,
        selector=selector,
        source_numbers=np.asarray(source_numbers)[order],
        positions=np.asarray(positions)[order],
        ranks=np.asarray(ranks)[order],
        key_starts=np.frombuffer(keys, f"S{_KEY_START_BYTES}")[order_of_keys],
        stamps=np.asarray(stamps)[order_of_keys],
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
