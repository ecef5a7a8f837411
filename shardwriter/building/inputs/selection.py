"""Turns a source's records into jobs, and counts the ones that filters, --classes and --limit leave out."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from shardwriter.building.inputs.classes import Classes
from shardwriter.building.inputs.filters import Filters
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.namesakes import Namesakes
from shardwriter.building.inputs.regularisation import SURPLUS, balanced
from shardwriter.building.inputs.removed import REMOVED, is_removed, with_free_key
from shardwriter.building.inputs.repeats import matching_rules, refuse_unmatched
from shardwriter.building.stored.file_counts import SourceFiles
from shardwriter.building.stored.revision import reading_of
from shardwriter.errors import BuildError, Rejected
from shardwriter.format.names import sample_key
from shardwriter.format.removals import Removals
from shardwriter.format.sample import NO_LABEL, string_code
from shardwriter.sources import Record, Source
from shardwriter.sources.source import load_flagged
from shardwriter.values import glob_and_count


@dataclass(slots=True)
class Tally:
    """What has become of some of a source's records."""

    read: int = 0
    taken: int = 0  # towards --limit
    fingerprint: int = 0  # the sum of the stamps of those
    left_out: dict[str, int] = field(default_factory=dict)  # by the reason

    def leave_out(self, reason: str, count: int = 1) -> None:
        self.left_out[reason] = self.left_out.get(reason, 0) + count

    @classmethod
    def sum_of(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.read += tally.read
            total.taken += tally.taken
            total.fingerprint += tally.fingerprint
            for reason, count in tally.left_out.items():
                total.leave_out(reason, count)
        return total


@dataclass(frozen=True)
class SourceCounts:
    """What reading one source to its end has shown."""

    records: int
    left_out: int  # those of the records that became no job
    fingerprint: int  # of the jobs, whatever their order
    notes: Mapping[str, int]  # for the summary, beside the source's own
    files: SourceFiles | None = None  # for a source that is read file by file


@dataclass(frozen=True)
class ListingReport:
    sources: Mapping[str, SourceCounts]  # by name, for those that have been read
    class_ids: tuple[str, ...]  # in label order
    class_names: tuple[str, ...]


class Selector:
    """Each source goes through `select` once. Sources share the classes, the lists and perhaps a --limit."""

    def __init__(
        self,
        sources: Sequence[GivenSource],
        filters: Filters,
        classes: Classes,
        revision: int,
        must_match: Collection[str],
        removals: Removals,
    ) -> None:
        """`must_match` are the values of --include, --exclude and --repeats that are a slip if they match nothing."""
        self._sources = {one.name: one for one in sources}
        self._readings = {one.name: reading_of(one.options, revision) for one in sources}
        self._must_match = must_match
        self._removals = removals
        self._namesakes = Namesakes([one.source for one in sources], removals)
        self.classes = classes
        self._filters = filters
        self._taken_by_group: Counter[str] = Counter()
        self._counts: dict[str, SourceCounts] = {}
        self._unmatched_repeats = {rule for one in sources for rule in one.options.repeats or () if rule in must_match}
        self._occurrences = 0  # of the inputs so far, in one epoch
        self._balanced_repeats: dict[str, int] = {}  # of the regularisation images, by path

    def copy(self) -> "Selector":
        """One that goes on from here, and leaves this one as it is."""
        other = copy.copy(self)
        other.classes = self.classes.copy()
        other._filters = self._filters.copy()
        other._taken_by_group = self._taken_by_group.copy()
        other._counts = self._counts.copy()
        other._unmatched_repeats = self._unmatched_repeats.copy()
        return other

    def report(self) -> ListingReport:
        classes = self.classes.names
        return ListingReport(dict(self._counts), tuple(classes), tuple(classes.values()))

    def job(self, source: Source, record: Record) -> Job | None:
        """None if its class is not taken. For a record that `select` has seen, this changes nothing."""
        given = self._sources[source.name]
        options = given.options
        if options.repeats or options.regularisation:
            record = self._weighted(given, record)
        key = record.key
        if key is None or options.source_name:
            key = sample_key(source.name, key or record.path)
        try:
            label_id = None if options.labels == "none" else record.label
            resolved = (NO_LABEL, "") if given.is_regularisation else self.classes.resolve(label_id)
        except Rejected as rejected:
            return Job(key, source.name, record, NO_LABEL, "", string_code(f"{key} {rejected}"), rejected)
        if resolved is None:
            return None
        label, class_name = resolved
        # A synset without a name is no caption.
        as_caption = options.class_captions or (source.captions_are_classes and class_name != record.label)
        caption = class_name if as_caption else ""
        stamp = string_code(f"{key} {label} {record.repeats} {caption} {record.stamp} {self._readings[source.name]}")
        return with_free_key(self._removals, Job(key, source.name, record, label, caption, stamp))

    def _weighted(self, given: GivenSource, record: Record) -> Record:
        """With the repeats that the options give it, and with the flag that tells regularisation images apart."""
        if rules := matching_rules(given.options.repeats or (), given.name, record.path):
            self._unmatched_repeats.difference_update(rules)
            record = replace(record, repeats=glob_and_count(rules[-1])[1])
        if given.is_regularisation:
            record = replace(record, repeats=self._balanced_repeats.get(record.path, record.repeats))
        if given.options.regularisation:
            load = partial(load_flagged, record.load, given.is_regularisation)
            record = replace(record, load=load, stamp=f"{record.stamp} flagged")
        return record

    def _balance(self, source: Source, records: Sequence[Record]) -> None:
        """For the regularisation images, once every other source has been counted."""
        jobs = filter(None, (self.job(source, record) for record in records))
        present = [job.record for job in jobs if not is_removed(self._removals, job)]
        repeats = balanced([record.repeats for record in present], self._occurrences)
        self._balanced_repeats = {record.path: count for record, count in zip(present, repeats)}

    def select(self, source: Source, records: Iterable[Record]) -> Iterator[tuple[int, Job]]:
        """The job of each record that is taken, with the record's position in the source."""
        if self._sources[source.name].is_regularisation:
            records = list(records)
            self._balance(source, records)
        tally = Tally()
        yield from self.take(source, records, tally, self.room_for(source))
        self.finish(source, tally, len(records) if isinstance(records, Sequence) else None)

    def room_for(self, source: Source) -> int | None:
        """How many of its inputs --limit allows."""
        given = self._sources[source.name]
        if not given.options.limit:
            return None
        return max(0, given.options.limit - self._taken_by_group[given.record.limit_group])

    def take(
        self, source: Source, records: Iterable[Record], tally: Tally, room: int | None, first_position: int = 0
    ) -> Iterator[tuple[int, Job]]:
        """What `select` does for some of a source's records. It counts them in an empty `tally`."""
        has_filters, has_removals = self._filters.apply_to(source), bool(self._removals)
        for position, record in enumerate(() if room == 0 else records, first_position):
            tally.read += 1
            if has_filters and not self._filters.takes(source, record.path, position):
                tally.leave_out("images left out by a list")
                continue
            job = self.job(source, record)
            if job is None:
                tally.leave_out("images outside --classes")
                continue
            if self._balanced_repeats and not job.record.repeats:
                tally.leave_out(SURPLUS)
                continue
            tally.fingerprint += job.stamp
            tally.taken += 1
            # A removed sample counts as taken, so that the source looks unchanged and --limit lets no other in for it.
            if has_removals and is_removed(self._removals, job):
                job = self._namesakes.other_picture(job)
            if job is None:
                tally.leave_out(REMOVED)
            else:
                self._occurrences += job.record.repeats
                yield position, job
            if tally.taken == room:
                break

    def finish(self, source: Source, tally: Tally, total: int | None = None) -> None:
        """After the source's last record. `total` is the number of its records, if they are a sequence."""
        room = self.room_for(source)
        if not tally.taken and room != 0:
            raise no_images_in(source, tally.left_out)

        self._taken_by_group[self._sources[source.name].record.limit_group] += tally.taken
        total = total or tally.read
        left_out = dict(tally.left_out)
        is_cut_short = tally.taken == room
        if is_cut_short:
            total = max(total, source.total or 0)
            left_out["inputs left out by --limit"] = total - tally.read
        notes = {reason: count for reason, count in left_out.items() if reason != REMOVED}  # The manifest counts those.
        training_sources = sum(not given.is_regularisation for given in self._sources.values())
        is_last_source = len(self._counts) + 1 == training_sources
        if is_last_source and not is_cut_short:
            notes["entries of --include or --exclude that match no input"] = self._check_lists()
        if is_last_source:
            refuse_unmatched(self._unmatched_repeats)
        self._counts[source.name] = SourceCounts(total, sum(left_out.values()), tally.fingerprint % 2**64, notes)

    def _check_lists(self) -> int:
        """Once every record has been seen. Returns how many entries have matched nothing."""
        if self._filters.unmatched():
            # A list may name what a source has left out already, such as another split or a folder of masks.
            for given in self._sources.values():
                for path in given.source.other_paths():
                    self._filters.note_matches(given.source, path)
        self._filters.refuse_unmatched_lists(self._must_match)
        return self._filters.unmatched()


def no_images_in(source: Source, left_out: Mapping[str, int]) -> BuildError:
    skipped = "".join(f"; {note}: {count:,}" for note, count in {**source.notes, **left_out}.items() if count)
    return BuildError(f"found no images in {source.name!r}, taken for a {source.description}{skipped}")
