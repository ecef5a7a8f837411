"""The inputs of a build, as jobs in the order in which they fill shards."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from shardwriter.building.classes import Classes
from shardwriter.building.namesakes import NEW_KEY
from shardwriter.building.revision import reading_of
from shardwriter.building.sieve import Sieve
from shardwriter.building.work import Job
from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.sample import NO_LABEL, string_code
from shardwriter.format.shard import shuffle_rank
from shardwriter.options import BuildOptions
from shardwriter.progress import say
from shardwriter.sources import Record, Source


class Listing:
    """Listed sources are shuffled together and come first. Streams follow, each in its own order."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: BuildOptions,
        stored_classes: Mapping[str, str],
        revision: int,
        doubts_classes: bool,
        must_match: Collection[str],
    ) -> None:
        """`doubts_classes` says that an earlier revision found the stored classes, and may have misread them.
        `must_match` are the values of --include and --exclude that are a slip if they match nothing."""
        self.sources, self._options, self._must_match = sources, options, must_match
        self.fingerprints: dict[str, int] = {}  # of each source's records, once all have been seen
        self.listed: Counter[str] = Counter()  # the records of each source
        self.left_out: Counter[str] = Counter()  # those of them that are no jobs, which the source's notes count too
        self._sieve = Sieve(options)
        self._reading = reading_of(options, revision)
        given = [(source, source.records()) for source in sources]
        for source, records in given:
            if isinstance(records, Sequence) and not records:
                raise _empty(source)
            if options.split and source.split is None:
                raise OptionError(f"{source.name} has no split {options.split!r}: it has no splits")
        self._listed = [(source, records) for source, records in given if isinstance(records, Sequence)]
        self._streams = [(source, records) for source, records in given if not isinstance(records, Sequence)]
        self.classes = Classes(sources, options, stored_classes)
        if doubts_classes:
            fresh = Classes(sources, options, {})
            known_ahead = fresh.names or not self._streams
            if known_ahead and (gone := stored_classes.keys() - fresh.names.keys()):
                say(f"The sources have no class {min(gone)!r}, so the classes are numbered afresh", options.quiet)
                self.classes = fresh

        ranks, positions, which = array("Q"), array("I"), array("H")
        for number, (source, records) in enumerate(self._listed):
            for position, job in self._taken(source, records, len(ranks)):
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
        options, totals = self._options, [source.total for source, _ in self._streams]
        if None in totals or (totals and (options.include or options.exclude or options.positions or options.classes)):
            return options.limit
        total = len(self._ranks) + sum(filter(None, totals))
        return min(total, options.limit or total)

    def jobs(self) -> Iterator[Job]:
        previous = None
        for which, position in zip(self._which.data, self._positions.data):
            source, listed = self._listed[which]
            job = self._job(source, listed[position])
            assert job
            repeated, previous = job.key == previous, job.key  # equal keys sort side by side
            yield _duplicate(job) if repeated else job

        count, seen = len(self._ranks), dict[int, int]()
        merging = len(self.sources) > 1
        for source, stream in self._streams:
            for _, job in self._taken(source, stream, count):
                count += 1
                if merging and job.record.key and seen.get(int(job.key, 16)) == job.stamp:
                    self._leave_out(source, "samples that another source has too, taken once")
                    continue
                if merging and job.record.key and (int(job.key, 16) in seen or self._is_listed(job.key)):
                    job.set_apart()
                    source.notes[NEW_KEY] += 1
                if merging or source.paths_may_repeat:
                    if (number := int(job.key, 16)) in seen:
                        _duplicate(job)
                    seen[number] = job.stamp if job.record.key else 0
                yield job

    def _taken(self, source: Source, records: Iterable[Record], before: int) -> Iterator[tuple[int, Job]]:
        """The one pass over a source that counts what is left out, and takes its fingerprint."""
        room = self._options.limit and self._options.limit - before
        total, taken, read = 0, 0, 0
        for read, record in enumerate(() if room == 0 else records, 1):
            if not self._sieve.takes(source.root, record.path, read - 1):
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
                    self._sieve.takes(one.root, path, -1)
            self._sieve.refuse_idle_lists(self._must_match)
            source.notes["entries of --include or --exclude that match no input"] = self._sieve.unmatched()

    def _leave_out(self, source: Source, note: str, count: int = 1) -> None:
        source.notes[note] += count
        self.left_out[source.name] += count

    def _job(self, source: Source, record: Record) -> Job | None:
        key = record.key
        if key is None or self._options.source_name:
            key = sample_key(source.name, key or record.path)
        try:
            resolved = self.classes.resolve(None if self._options.labels == "none" else record.label)
        except Rejected as rejected:
            return Job(key, source.name, record, NO_LABEL, "", string_code(f"{key} {rejected}"), rejected)
        if resolved is None:
            return None
        label, name = resolved
        # A synset without a name is no caption.
        as_caption = self._options.class_captions or (source.captions_are_classes and name != record.label)
        caption = name if as_caption else ""
        stamp = string_code(f"{key} {label} {record.repeats} {caption} {record.stamp} {self._reading}")
        return Job(key, source.name, record, label, caption, stamp)

    def _is_listed(self, key: str) -> bool:
        rank = np.uint64(shuffle_rank(key, self._options.seed))
        at = self._ranks.searchsorted(rank)
        return bool(at < len(self._ranks) and self._ranks[at] == rank)


def _duplicate(job: Job) -> Job:
    job.loaded = Rejected("duplicate id", f"an earlier input is also called {job.record.path!r}")
    job.key = ""
    return job


def _empty(source: Source) -> BuildError:
    skipped = "".join(f"; {note}: {count:,}" for note, count in source.notes.items() if count)
    return BuildError(f"found no images in {source.name!r}, taken for a {source.description}{skipped}")
