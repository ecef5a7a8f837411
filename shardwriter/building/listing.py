"""The inputs of a build, as jobs in the order in which they fill shards."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from shardwriter.building.work import Job
from shardwriter.errors import BuildError, Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.sample import NO_LABEL, string_code
from shardwriter.format.shard import shuffle_rank
from shardwriter.options import BuildOptions
from shardwriter.sources import Record, Source


class Listing:
    """Listed sources are shuffled together and come first. Streams follow, each in its own order."""

    def __init__(self, sources: Sequence[Source], options: BuildOptions, class_names: Sequence[str]) -> None:
        self.sources = sources
        self.fingerprints: dict[str, int] = {}  # of each source's records, once all have been seen
        self._limit = options.limit
        self._listed: list[tuple[Source, Sequence[Record]]] = []
        self._streams: list[tuple[Source, Iterator[Record]]] = []
        for source in sources:
            records = source.records()
            if not isinstance(records, Sequence):
                self._streams.append((source, iter(records)))
            elif records:
                self._listed.append((source, records))
            else:
                raise _empty(source)
        known = [*class_names, *(name for source in sources for name in source.class_names)]
        self._classes = {name: label for label, name in enumerate(dict.fromkeys(known))}

        ranks, counts = [np.empty(0, np.uint64)], [0]
        for source, records in self._listed:
            taken = islice(records, self._limit and self._limit - sum(counts))
            ranks.append(np.fromiter((shuffle_rank(j.key, options.seed) for j in self._jobs(source, taken)), "u8"))
            counts.append(len(ranks[-1]))
        self._starts = np.cumsum(counts)
        self._ranks = np.concatenate(ranks)

    @property
    def class_names(self) -> list[str]:
        return list(self._classes)

    @property
    def repeatable(self) -> bool:
        """Whether `jobs` can be called more than once."""
        return not self._streams

    @property
    def total(self) -> int | None:
        totals = [source.total for source, _ in self._streams]
        if None in totals:
            return self._limit
        total = len(self._ranks) + sum(filter(None, totals))
        return min(total, self._limit or total)

    def jobs(self) -> Iterator[Job]:
        order = np.argsort(self._ranks, kind="stable")
        previous = None
        for position, which in zip(order, np.searchsorted(self._starts, order, "right") - 1):
            source, records = self._listed[which]
            job = self._job(source, records[position - self._starts[which]])
            yield _duplicate(job) if job.key == previous else job  # equal keys sort side by side
            previous = job.key

        count = len(order)
        for source, stream in self._streams:
            seen: set[int] = set()
            room = self._limit and self._limit - count
            for job in self._jobs(source, islice(stream, room)):
                number = int(job.key, 16)
                yield _duplicate(job) if number in seen else job
                seen.add(number)
                count += 1
            if not seen and room != 0:
                raise _empty(source)

    def _jobs(self, source: Source, records: Iterator[Record]) -> Iterator[Job]:
        total = 0
        for record in records:
            job = self._job(source, record)
            total += job.stamp
            yield job
        self.fingerprints[source.name] = total % 2**64

    def _job(self, source: Source, record: Record) -> Job:
        label = NO_LABEL if record.label is None else record.label
        if isinstance(label, str):
            label = self._classes.setdefault(label, len(self._classes))
        key = sample_key(source.name, record.path)
        return Job(key, source.name, record, label, string_code(f"{key} {label} {record.stamp}"))


def _duplicate(job: Job) -> Job:
    job.loaded = Rejected("duplicate id", f"an earlier input is also called {job.record.path!r}")
    job.key = ""
    return job


def _empty(source: Source) -> BuildError:
    skipped = "".join(f"; {note}: {count:,}" for note, count in source.notes.items() if count)
    return BuildError(f"found no images in the {source.kind} {source.name!r}{skipped}")
