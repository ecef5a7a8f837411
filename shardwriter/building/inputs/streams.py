"""The one pass over a listing's streams.

A key has its source's name in it, so the keys of two sources cannot clash, and neither can those of two shards or
Parquet files. Nothing is therefore held for each input, unless paths may repeat or some source brings its own keys.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwriter.building.inputs.input_files import FileReader, Keeper
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.key_clashes import NEW_KEY_NOTE, KeyClashes
from shardwriter.building.inputs.listing import Listing
from shardwriter.building.inputs.selection import ListingReport
from shardwriter.building.stored.file_counts import SourceFiles
from shardwriter.sources import Record, Source
from shardwriter.sources.file_by_file import FileByFileSource
from shardwriter.sources.kinds.own import OwnSource
from shardwriter.sources.kinds.webdataset import WebDatasetSource
from shardwriter.sources.source import MapFiles

_TAKEN_ONCE_NOTE = "samples that another source has too, taken once"


class Streams(NamedTuple):
    """How they are read. That depends on the models and the engine, which the listing came before."""

    members_to_read: Mapping[str, Sequence[str]]  # by name, for each source that is one of our datasets or has columns
    map_files: MapFiles | None


class StreamReader:
    def __init__(self, listing: Listing, streams: Streams) -> None:
        self._listing = listing
        self._streams = streams
        self._selector = listing.selector.copy()
        self._clashes = KeyClashes(listing.sources)
        self._stamps: dict[int, int] = {}  # by each key so far, as a number; 0 unless the record brought its key
        self._files: dict[str, SourceFiles] = {}  # by source
        self._taken_once: Counter[str] = Counter()
        self._new_keys: Counter[str] = Counter()

    def jobs(self, keeper: Keeper) -> Iterator[Job]:
        """The `keeper` must have judged each job before the next is taken."""
        sources = self._listing.sources
        merging = len(sources) > 1 and any(one.source.may_bring_keys for one in sources)
        for source, records in self._listing.streams:
            for job in self._jobs_of(source, records, keeper):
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

    def _jobs_of(self, source: Source, records: Iterator[Record], keeper: Keeper) -> Iterator[Job]:
        if isinstance(source, WebDatasetSource):
            source.arrays_to_copy = self._streams.members_to_read.get(source.name, ())
        if isinstance(source, FileByFileSource):
            unchanged = self._listing.unchanged_files.get(source.name, SourceFiles())
            reader = FileReader(source, unchanged, self._selector, self._streams.map_files)
            yield from reader.jobs(keeper)
            self._files[source.name] = reader.counts()
            return
        if isinstance(source, OwnSource):
            records = source.records(self._streams.members_to_read[source.name])
        for _, job in self._selector.select(source, records):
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
            sources[name] = replace(
                counts, left_out=left_out, notes={**counts.notes, **more}, files=self._files.get(name)
            )
        return replace(report, sources=sources)
