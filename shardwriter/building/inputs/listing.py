"""The inputs of a build, as jobs in the order in which they fill shards."""

import logging
import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from shardwriter.building.inputs.classes import Classes
from shardwriter.building.inputs.filters import Sieve
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.key_clashes import Namesakes
from shardwriter.building.pipeline.items import Job
from shardwriter.building.stored.revision import reading_of
from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.sample import NO_LABEL, string_code
from shardwriter.format.shard_writer import shuffle_rank
from shardwriter.options import BuildOptions
from shardwriter.sources import Record, Source

_log = logging.getLogger(__name__)


class Listing:
    """Listed sources are shuffled together and come first. Streams follow, each in its own order."""

    def __init__(
        self,
        given_sources: Sequence[GivenSource],
        options: BuildOptions,
        stored_classes: Mapping[str, str],
        revision: int,
        doubts_classes: bool,
        must_match: Collection[str],
    ) -> None:
        """`doubts_classes` says that an earlier revision found the stored classes, and may have misread them.
        `must_match` are the values of --include and --exclude that are a slip if they match nothing."""
        sources = self.sources = [one.source for one in given_sources]
        self._options, self._must_match = options, must_match
        self._options_of = {one.source.name: one.options for one in given_sources}
        self._limit_groups = {one.source.name: one.record.limit_group for one in given_sources}
        self._taken_by_group: Counter[str] = Counter()
        self.fingerprints: dict[str, int] = {}  # of each source's records, once all have been seen
        self.listed: Counter[str] = Counter()  # the records of each source
        self.left_out: Counter[str] = Counter()  # those of them that are no jobs, which the source's notes count too
        self.namesakes = Namesakes(sources)
        self._sieve = Sieve(self._options_of, {one.source.root: one.record.former_places for one in given_sources})
        self._reading = {name: reading_of(own, revision) for name, own in self._options_of.items()}
        given = [(source, source.records()) for source in sources]
        for source, records in given:
            if isinstance(records, Sequence) and not records:
                raise _empty(source)
            if (split := self._options_of[source.name].split) and source.split is None:
                raise OptionError(f"{source.name} has no split {split!r}: it has no splits")
        self._listed = [(source, records) for source, records in given if isinstance(records, Sequence)]
        self._streams = [(source, records) for source, records in given if not isinstance(records, Sequence)]
        labelled = [source for source in sources if self._options_of[source.name].labels != "none"]
        self.classes = Classes(labelled, options, stored_classes)
        if doubts_classes:
            fresh = Classes(labelled, options, {})
            known_ahead = fresh.names or not self._streams
            if known_ahead and (gone := stored_classes.keys() - fresh.names.keys()):
                _log.warning(f"The sources have no class {min(gone)!r}, so the classes are numbered afresh")
                self.classes = fresh

        ranks, positions, which = array("Q"), array("I"), array("H")
        for number, (source, records) in enumerate(self._listed):
            for position, job in self._taken(source, records):
                ranks.append(shuffle_rank(job.key, options.seed))
                positions.append(position)
                which.append(number)
        order = np.argsort(np.frombuffer(ranks, np.uint64), kind="stable")
        self._ranks, self._positions, self._which = (np.asarray(column)[order] for column in (ranks, positions, which))

    @property
    def repeatable(self) -> bool:
        """Whether `jobs` can be called more than once."""
        return not self._streams

    @property
    def total(self) -> int | None:
        total = len(self._ranks)
        for source, _ in self._streams:
            own = self._options_of[source.name]
            if source.total is None or own.include or own.exclude or own.positions or own.classes:
                return own.limit
            total += source.total
        limits = {own.limit for own in self._options_of.values()}
        limit = limits.pop() if len(limits) == len(set(self._limit_groups.values())) == 1 else None
        return min(total, limit or total)

    def jobs(self) -> Iterator[Job]:
        previous = None
        for which, position in zip(self._which.data, self._positions.data):
            source, listed = self._listed[which]
            job = self._job(source, listed[position])
            assert job
            repeated, previous = job.key == previous, job.key  # equal keys sort side by side
            yield _duplicate(job) if repeated else job

        seen: dict[int, int] = {}
        merging = len(self.sources) > 1
        for source, stream in self._streams:
            for _, job in self._taken(source, stream):
                if merging and job.record.key and self._is_taken_already(job, seen):
                    self._leave_out(source, "samples that another source has too, taken once")
                    continue
                if merging or source.paths_may_repeat:
                    if (number := int(job.key, 16)) in seen:
                        _duplicate(job)
                    seen[number] = job.stamp if job.record.key else 0
                yield job

    def some_jobs(self, name: str, count: int) -> list[Job]:
        """At most so many, from all over a listed source. A stream gives none."""
        for source, records in self._listed:
            if source.name == name:
                step = math.ceil(len(records) / count)
                return list(filter(None, (self._job(source, record) for record in records[::step])))
        return []

    def _taken(self, source: Source, records: Iterable[Record]) -> Iterator[tuple[int, Job]]:
        """The one pass over a source that counts what is left out, and takes its fingerprint."""
        limit, group = self._options_of[source.name].limit, self._limit_groups[source.name]
        room = limit and max(0, limit - self._taken_by_group[group])
        total, taken, read = 0, 0, 0
        for read, record in enumerate(() if room == 0 else records, 1):
            if not self._sieve.takes(source, record.path, read - 1):
                self._leave_out(source, "images left out by a list")
            elif job := self._job(source, record):
                total += job.stamp
                taken += 1
                yield read - 1, job
                if taken == room:
                    break
            else:
                self._leave_out(source, "images outside --classes")
        if not taken and room != 0:
            raise _empty(source)

        self._taken_by_group[group] += taken
        listed = len(records) if isinstance(records, Sequence) else read
        if taken == room:
            listed = max(listed, source.total or 0)
            self._leave_out(source, "inputs left out by --limit", listed - read)
        self.listed[source.name] = listed
        self.fingerprints[source.name] = total % 2**64
        if len(self.fingerprints) == len(self.sources) and taken != room:
            # A list may name what a source has left out already, such as another split or a folder of masks.
            for one in self.sources if self._sieve.unmatched() else ():
                for path in one.other_paths():
                    self._sieve.takes(one, path, -1)
            self._sieve.refuse_idle_lists(self._must_match)
            source.notes["entries of --include or --exclude that match no input"] = self._sieve.unmatched()

    def _leave_out(self, source: Source, note: str, count: int = 1) -> None:
        source.notes[note] += count
        self.left_out[source.name] += count

    def _job(self, source: Source, record: Record) -> Job | None:
        key, options = record.key, self._options_of[source.name]
        if key is None or options.source_name:
            key = sample_key(source.name, key or record.path)
        try:
            resolved = self.classes.resolve(None if options.labels == "none" else record.label)
        except Rejected as rejected:
            return Job(key, source.name, record, NO_LABEL, "", string_code(f"{key} {rejected}"), rejected)
        if resolved is None:
            return None
        label, name = resolved
        # A synset without a name is no caption.
        as_caption = options.class_captions or (source.captions_are_classes and name != record.label)
        caption = name if as_caption else ""
        stamp = string_code(f"{key} {label} {record.repeats} {caption} {record.stamp} {self._reading[source.name]}")
        return Job(key, source.name, record, label, caption, stamp)

    def _is_taken_already(self, job: Job, seen: Mapping[int, int]) -> bool:
        """For a sample that has a key. It gets a new one if a different sample has taken that."""
        if (stamp := seen.get(int(job.key, 16))) == job.stamp:
            return True
        if stamp is not None:
            self.namesakes.set_apart(job)
            return False
        rank = np.uint64(shuffle_rank(job.key, self._options.seed))
        at = self._ranks.searchsorted(rank)
        if at == len(self._ranks) or self._ranks[at] != rank:
            return False
        source, records = self._listed[self._which[at]]
        listed = self._job(source, records[int(self._positions[at])])
        assert listed
        return self.namesakes.was_made_from(job, listed)


def _duplicate(job: Job) -> Job:
    job.loaded = Rejected("duplicate id", f"an earlier input is also called {job.record.path!r}")
    job.key = ""
    return job


def _empty(source: Source) -> BuildError:
    skipped = "".join(f"; {note}: {count:,}" for note, count in source.notes.items() if count)
    return BuildError(f"found no images in {source.name!r}, taken for a {source.description}{skipped}")
