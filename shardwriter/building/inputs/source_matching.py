"""Tells which of a dataset's sources each given one is, since that settles its keys and how it is read.

A source is known by the name under which it is found and, among sources of one name, by its place. That can go wrong
in two ways once a folder has moved, and the dataset's samples decide both:

- A folder with a known name may be another one. `SourceMatcher` sees that from its file names, before it is listed.
- A folder with a new name may be a known one. `refuse_known_under_another_name` sees that from its images, afterwards.
"""

import re
from collections.abc import Collection, Sequence

import numpy as np

from shardwriter.building.inputs.given_sources import GivenSource, GivenSources
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.listing import Listing
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.ledger import ROW
from shardwriter.building.stored.samples import StoredSamples, positions_among
from shardwriter.building.stored.source_records import (
    REGULARISATION_SOURCE,
    Place,
    SourceRecord,
    place_of,
    shared_ending,
)
from shardwriter.errors import BuildError
from shardwriter.format.names import sample_key
from shardwriter.options import RunOptions
from shardwriter.sources import Found, Source
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import archive_stem
from shardwriter.sources.trees.tar import TAR_SUFFIX
from shardwriter.storage import File

_COMPARED_IMAGES = 16


class SourceMatcher:
    """Hands each of the dataset's records to at most one of the given sources."""

    def __init__(
        self, records: Sequence[SourceRecord], given: Sequence[Found], options: RunOptions, destination: Destination
    ) -> None:
        self._records = records
        self._options = options
        self._destination = destination
        self._given_places = [place_of(found.store) for found in given]
        self._free = list(records)
        self._claimed: list[tuple[SourceRecord, Place]] = []
        self._names = {REGULARISATION_SOURCE, *(record.name for record in records)}

    def guess(self, found: Found, name: str | None) -> SourceRecord | None:
        """The record to open a source with, before its own name is known. `name` is its name in the dataset."""
        if name:
            return self._named(name)
        place = place_of(found.store)
        by_name = [record for record in self._free if record.own_name in found.names]
        by_place = [record for record in self._free if record.place == place]
        return _nearest(by_name or by_place, place)

    def split_archives(self, source: Source) -> list[list[File]]:
        """The groups of a source's tars that are to be opened as sources of their own. Empty if it stays whole.

        A tar that lies alone gives its own name to the keys, and beside others their folder does. So that a
        second tar changes no key, the first one stays apart.
        """
        if not source.archives or len(source.archives[1]) < 2:
            return []
        store, files = source.archives
        lone_tars = self._lone_tars_at(place_of(store)) - {source.name}
        apart = [one for one in sorted(files) if TAR_SUFFIX.search(one.name) and archive_stem(one.name) in lone_tars]
        if not apart:
            return []
        known = f"{store.describe(apart[0].name)} is a source of its own in the dataset, and stays one"
        if self._options.source_name:
            raise BuildError(f"{known}: leave out --source-name, which the dataset remembers")
        groups = [[file] for file in apart]
        if len(apart) == len(files):
            return groups
        if _are_one_series(files):
            return [*groups, [file for file in files if file not in apart]]
        # Together these may be classes or splits. An update can still read them as a fresh build does.
        if len(self._records) == 1 and not self._options.append:
            return []
        raise BuildError(f"{known}: add each new tar on its own with --append, or build into a new folder")

    def _lone_tars_at(self, place: Place) -> set[str]:
        """The own names of the dataset's sources that are single archives, and may lie in this folder."""
        records = [record for record, claimed_at in self._claimed if claimed_at == place]
        for record in self._free:
            in_such_a_folder = not record.place or record.place[-1:] == place[-1:]
            if in_such_a_folder and self._options.source_name in (None, record.name):
                records.append(record)
        return {record.own_name for record in records if record.archives == 1}

    def claim(self, found: Found, source: Source, name: str | None) -> SourceRecord | None:
        """The source's record, or None if it is new to the dataset."""
        place = place_of(found.store)
        record = self._named(name) if name else self._recognise(place, source)
        if not record:
            return None
        self._free.remove(record)
        self._claimed.append((record, place))
        if not name and self._is_another_folder(source, place, record):
            return None
        return record

    def new_name(self, wanted: str) -> str:
        """a/images and b/images may hold the same file names, so the second becomes images-2."""
        name, copies = wanted, 1
        while name in self._names:
            copies += 1
            name = f"{wanted}-{copies}"
        self._names.add(name)
        return name

    def _named(self, name: str) -> SourceRecord | None:
        return next((record for record in self._free if record.name == name), None)

    def _recognise(self, place: Place, source: Source) -> SourceRecord | None:
        same_name = [record for record in self._free if source.name in (record.own_name, record.name)]
        if not place and self._options.append:  # Iterables have no place, and all have the same own name.
            same_name = [record for record in same_name if record.name == source.name]
        here = [record for record in same_name if record.place == place]
        # A record whose old place is given too belongs to that source, and not to this one.
        candidates = here or [record for record in same_name if record.place not in self._given_places]
        best = _nearest(candidates, place)
        if not best:
            return self._under_another_name(place, source)
        if not self._options.append:
            return best
        if here and (len(here) == 1 or not best.renamed):
            return best
        # Given together, folders of one name are told apart as a fresh build does it: by their order.
        given_alike = sum(other[-1:] == place[-1:] for other in self._given_places)
        if not here and not best.renamed and len(candidates) <= max(given_alike, 1):
            return best
        raise _unsure(source, candidates)

    def _under_another_name(self, place: Place, source: Source) -> SourceRecord | None:
        options, records = self._options, self._records
        is_the_only_source = len(records) == len(self._given_places) == len(self._free) == 1
        if is_the_only_source and records[0].renamed and not options.append:
            return records[0]
        unplaced = [record for record in self._free if record.renamed and record.place is None]
        if options.update and unplaced:
            raise _unsure(source, unplaced)
        if options.append and isinstance(source, FilesSource) and source.archives:
            store, files = source.archives
            if any(one.place == place and one.own_name == store.name and one.archives > 1 for one in self._free):
                raise BuildError(
                    f"{store.describe(files[0].name)} may be one of the tars that the dataset has from {store}, and "
                    "on its own it gives other keys: give it together with the others, or pass --source-name "
                    f"{source.name} if it is new"
                )
        return None

    def _is_another_folder(self, source: Source, place: Place, record: SourceRecord) -> bool:
        """An append of 2024/photos beside 2023/photos. A folder that has only moved still has some of its files."""
        is_plain_append = self._options.append and not self._options.update
        if not is_plain_append or record.place in (None, place) or not isinstance(source, FilesSource):
            return False
        keys = np.sort(np.fromiter((sample_key(record.name, path) for path in source.file_paths()), ROW["key"]))
        return not any(len(positions_among(keys, ledger.rows["key"])) for ledger in self._destination.each_ledger())


def refuse_known_under_another_name(
    request: Request, sources: GivenSources, listing: Listing, stored: StoredSamples
) -> None:
    """Where names and places do not show which source is which, a few of their images do."""
    if request.options.source_name:
        return

    def count_stored(name: str, jobs: Sequence[Job]) -> int:
        """How many of these the dataset holds as images of the source `name`."""
        count = 0
        for job in jobs:
            row = stored.find(sample_key(name, job.record.path))
            if row is not None and stored.rows["digest"][row] == job.image_digest():
                count += 1
        return count

    for given in sources.given:
        others = could_also_be(given, sources, request.flags)
        jobs = listing.spread_jobs(given.name, _COMPARED_IMAGES) if others else []
        for other in others:
            matches = count_stored(other.name, jobs)
            if matches > len(jobs) // 4 and matches > count_stored(given.name, jobs):
                raise BuildError(
                    f"{request.store} has the images of {given.source.root or given.name} as its source {other.name}: "
                    f"give that alone with --update --append --source-name {other.name}, which is remembered, or add "
                    "it as a new source with --append and another --source-name"
                )


def could_also_be(given: GivenSource, sources: GivenSources, flags: Collection[str]) -> list[SourceRecord]:
    """The other records that could be this source's, where it would then be read otherwise or stored twice."""
    earlier = given.earlier
    if given.is_regularisation or (earlier and earlier.place == given.record.place):
        return []
    others = [record for record in sources.old_records if record.name not in (given.name, REGULARISATION_SOURCE)]
    suspects = []
    had_a_place = earlier is not None and earlier.place is not None
    if not had_a_place and (len(sources.old_records) > 1 or sources.keeps_others):
        suspects += [record for record in others if record.place is None]  # Of these, only the name is known.
    if earlier:
        suspects += [record for record in others if record.own_name == given.record.own_name]
    else:
        suspects += [record for record in sources.dropped() if _is_read_otherwise(record, given.record, flags)]
    return suspects


def _is_read_otherwise(old: SourceRecord, new: SourceRecord, flags: Collection[str]) -> bool:
    """In a way that no flag asks for. A new source has the --exclude of all the others."""
    for name in new.settings.keys() - {*flags, "exclude"}:
        if old.settings.get(name) != new.settings[name] or old.paths.get(name) != new.paths.get(name):
            return True
    return False


def _are_one_series(files: Sequence[File]) -> bool:
    """Such as 00000.tar and 00001.tar. Tars named by synset are classes."""
    patterns = {re.sub(r"\d+", "0", file.name) for file in files}
    return len(patterns) == 1 and not re.search(r"n\d{8}\.tar$", files[0].name)


def _nearest(records: Sequence[SourceRecord], place: Place) -> SourceRecord | None:
    """The one whose place ends most like this one. Of equals, the first that still has its own name."""
    return max(records, key=lambda record: (shared_ending(record.place, place), not record.renamed), default=None)


def _unsure(source: Source, records: Sequence[SourceRecord]) -> BuildError:
    names = " or ".join(f"--source-name {record.name}" for record in records)
    return BuildError(
        f"cannot tell whether the dataset has {source.name} already, or as which of its sources: give it on its own, "
        f"with --append (and --update to update it) and {names} if it is that source, or with another name if it is new"
    )
