"""Reads a source of shards or Parquet files, and skips the files that have not changed since the last build.

For a skipped file, the counts of the last build stand in. Nothing says which stored samples came from which file, so
they are found by elimination: those of the source that no input has matched once the other files are read. They are
kept if their number and the sum of their stamps are exactly those of the skipped files.

Otherwise a sample has left the source, as when a shard was deleted. The skipped files are then read after all, which
shows which samples those are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.selection import Selector, Tally
from shardwriter.building.settings.local_paths import public_settings
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.file_counts import FileCounts, SourceFiles
from shardwriter.format.checksum import fingerprint
from shardwriter.options import settings_to_store
from shardwriter.sources import Record
from shardwriter.sources.file_by_file import FileByFileSource
from shardwriter.sources.source import MapFiles
from shardwriter.storage import File


class Keeper(Protocol):
    """What the plan knows of the stored samples."""

    def may_keep_all_of(self, source: str) -> bool: ...

    def keep_unmatched(self, source: str, count: int, stamps: int) -> bool:
        """Keeps the source's samples that no input has matched, if they are so many and their stamps have this sum."""


def unchanged_files(request: Request, sources: Sequence[GivenSource]) -> dict[str, SourceFiles]:
    """For each source that is read file by file, the stored counts of the files that need not be opened."""
    by_file = [one for one in sources if isinstance(one.source, FileByFileSource) and one.record.place]
    unchanged = {one.name: SourceFiles(_options_mark(one, request.revision)) for one in by_file}
    # Whether the entries of a list match, or two sources have a key in common, shows only in the records.
    needs_records = any(one.options.include or one.options.exclude or one.source.may_bring_keys for one in sources)
    # So does whether a glob of --repeats matches, and how many regularisation images it takes to match them.
    needs_records = needs_records or "repeats" in request.flags or bool(request.options.regularisation)
    if not by_file or needs_records or request.rereads:
        return unchanged
    rejects = request.destination.rejects()
    if rejects is None:
        return unchanged

    for given in by_file:
        assert isinstance(given.source, FileByFileSource)
        stored = SourceFiles.parse(request.old_inputs.sources.get(given.name, {}).get("files"))
        if given.options.positions or stored.options_mark != unchanged[given.name].options_mark:
            continue
        # Rejected inputs are tried again.
        with_rejects = {part for one in rejects if one.source == given.name for part in _starts_of(one.path)}
        stamps = {file.name: file.stamp for file in given.source.files if file.name not in with_rejects}
        counts = {name: some for name, some in stored.counts.items() if stamps.get(name) == some.stamp}
        unchanged[given.name] = replace(stored, counts=counts)
    return unchanged


def _options_mark(given: GivenSource, revision: int) -> str:
    return fingerprint([settings_to_store(public_settings(given.options)) | {"limit": None}, revision])


def _starts_of(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


class FileReader:
    """The one pass over a source's files."""

    def __init__(
        self, source: FileByFileSource, unchanged: SourceFiles, selector: Selector, map_files: MapFiles | None
    ) -> None:
        self._source = source
        self._unchanged = unchanged
        self._selector = selector
        self._map_files = map_files
        self._reading_mark = fingerprint([source.reading_mark, selector.classes.mark()])
        self._tallies: dict[str, Tally] = {}  # by file
        self._counts: dict[str, FileCounts] = {}  # of the files that have been read to their end, or skipped

    def jobs(self, keeper: Keeper) -> Iterator[Job]:
        """The `keeper` must have judged each job before the next is taken."""
        source, room = self._source, self._selector.room_for(self._source)
        skipped = self._to_skip(room) if keeper.may_keep_all_of(source.name) else {}
        opened = source.read_files([file for file in source.files if file.name not in skipped], self._map_files)
        has_same_labels = True
        read = 0
        for file in source.files:
            if room == 0:
                break
            if file.name in skipped:
                has_same_labels &= self._skip(file, skipped[file.name])
            else:
                yield from self._read(file, next(opened), read, room)
            read += self._tallies[file.name].read
            if room is not None:
                room -= self._tallies[file.name].taken

        if skipped and not (has_same_labels and source.files_stand_alone and self._keep(skipped, keeper)):
            files = [file for file in source.files if file.name in skipped]
            for file, records in zip(files, source.read_files(files, self._map_files)):
                yield from self._read(file, records, first_position=0, room=None)
        self._selector.finish(source, Tally.sum_of(self._tallies.values()))

    def counts(self) -> SourceFiles:
        """For the next build, once `jobs` has come to its end."""
        counts = self._counts if self._source.files_stand_alone else {}
        return SourceFiles(self._unchanged.options_mark, self._reading_mark, counts)

    def _to_skip(self, room: int | None) -> Mapping[str, FileCounts]:
        unchanged = self._unchanged.counts if self._unchanged.reading_mark == self._reading_mark else {}
        if room is None:
            return unchanged
        # How much of --limit is left after a changed file is not known ahead.
        leading = {}
        for file in self._source.files:
            if file.name not in unchanged or unchanged[file.name].taken >= room:
                break
            leading[file.name] = unchanged[file.name]
            room -= unchanged[file.name].taken
        return leading

    def _skip(self, file: File, counts: FileCounts) -> bool:
        """Returns whether its labels still mean the same. Bare numbers do not, once another file has named a class."""
        self._counts[file.name] = counts
        self._tallies[file.name] = Tally(counts.read, counts.taken, counts.fingerprint, dict(counts.left_out))
        self._source.add_notes(file.name, counts.notes)
        if not counts.numeric_label:
            return True
        label, number = counts.numeric_label
        resolved = self._selector.classes.resolve(label)
        return resolved is not None and resolved[0] == number

    def _keep(self, skipped: Mapping[str, FileCounts], keeper: Keeper) -> bool:
        jobs = sum(counts.jobs for counts in skipped.values())
        stamps = sum(counts.job_stamps for counts in skipped.values())
        return keeper.keep_unmatched(self._source.name, jobs, stamps)

    def _read(self, file: File, records: Iterator[Record], first_position: int, room: int | None) -> Iterator[Job]:
        tally = self._tallies[file.name] = Tally()
        jobs = job_stamps = 0
        numeric_label: Sequence[int] = ()
        keys: set[str] = set()
        for _, job in self._selector.take(self._source, records, tally, room, first_position):
            if job.key in keys:
                job = job.as_duplicate()
            elif self._source.paths_may_repeat_in_a_file:
                keys.add(job.key)
            jobs += 1
            job_stamps += job.stamp
            if not numeric_label and isinstance(job.record.label, int) and job.label >= 0:
                numeric_label = job.record.label, job.label
            yield job
        is_cut_short = tally.taken == room
        if is_cut_short or not file.version:  # A web server may give no ETag and no time.
            return
        self._counts[file.name] = FileCounts(
            stamp=file.stamp,
            read=tally.read,
            taken=tally.taken,
            fingerprint=tally.fingerprint % 2**64,
            left_out=tally.left_out,
            notes=self._source.notes_by_file.get(file.name, {}),
            jobs=jobs,
            job_stamps=job_stamps % 2**64,
            numeric_label=numeric_label,
        )
