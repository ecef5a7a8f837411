"""Tells which of a dataset's sources each given one is, since that settles its keys and how it is read."""

import re
from collections.abc import Sequence

from shardwriter.building.stored.source_records import Place, SourceRecord, place_of, shared_ending
from shardwriter.errors import BuildError
from shardwriter.options import BuildOptions
from shardwriter.sources import Found, Source
from shardwriter.sources.files import FilesSource
from shardwriter.sources.recognise import archive_stem
from shardwriter.sources.trees.tar import TAR_SUFFIX
from shardwriter.storage import File


class SourceMatcher:
    """A source is known by the name under which it is found and, among namesakes, by its place."""

    def __init__(self, records: Sequence[SourceRecord], given: Sequence[Found], options: BuildOptions) -> None:
        self._records, self._options = records, options
        self._free = list(records)
        self._places = [place_of(found.store) for found in given]
        self._names = {record.name for record in records}

    def guess(self, found: Found) -> SourceRecord | None:
        """The record to open a source with, before its name is known."""
        if self._options.source_name:
            return self._named(self._options.source_name)
        place = place_of(found.store)
        likely = [record for record in self._free if record.own_name in found.names]
        return _nearest(likely or [record for record in self._free if record.place == place], place)

    def earlier_archives(self, source: Source) -> list[File]:
        """Those of a source's tars that are sources of their own in the dataset.

        A tar that lies alone gives its own name to the keys, and beside others their folder does. So that a
        second tar changes no key, the first one stays apart.
        """
        if not source.archives or len(source.archives[1]) < 2:
            return []
        store, files = source.archives
        name, ending = self._options.source_name, place_of(store)[-1:]
        alone = {
            record.own_name
            for record in self._free
            if record.archives == 1 and name in (None, record.name) and (record.place or ending)[-1:] == ending
        }
        alone.discard(source.name)
        apart = [file for file in sorted(files) if TAR_SUFFIX.search(file.name) and archive_stem(file.name) in alone]
        if not apart:
            return []
        known = f"{store.describe(apart[0].name)} is a source of its own in the dataset, and stays one"
        if name:
            raise BuildError(f"{known}: leave out --source-name, which the dataset remembers")
        if len(apart) == len(files) or _are_one_series(files):
            return apart
        # Together these may be classes or splits. An update can still read them as a fresh build does.
        if len(self._records) == 1 and not self._options.append:
            return []
        raise BuildError(f"{known}: add each new tar on its own with --append, or build into a new folder")

    def claim(self, found: Found, source: Source) -> SourceRecord | None:
        """The source's record, or None if it is new to the dataset."""
        name = self._options.source_name
        record = self._named(name) if name else self._recognise(place_of(found.store), source)
        if record:
            self._free.remove(record)
        return record

    def new_name(self, wanted: str) -> str:
        name, copies = wanted, 1
        while name in self._names:  # a/images and b/images may hold the same file names
            copies += 1
            name = f"{wanted}-{copies}"
        self._names.add(name)
        return name

    def _named(self, name: str) -> SourceRecord | None:
        return next((record for record in self._free if record.name == name), None)

    def _recognise(self, place: Place, source: Source) -> SourceRecord | None:
        namesakes = [record for record in self._free if source.name in (record.own_name, record.name)]
        if not place and self._options.append:  # iterables have no place, and all have one name of their own
            namesakes = [record for record in namesakes if record.name == source.name]
        here = [record for record in namesakes if record.place == place]
        # One that is given in its old place too is not this one.
        candidates = here or [record for record in namesakes if record.place not in self._places]
        if not candidates:
            return self._under_another_name(place, source)
        best = _nearest(candidates, place)
        assert best
        if not self._options.append:
            return best
        if here and (len(here) == 1 or not best.renamed):
            return best
        # Given together, namesakes are told apart as a fresh build does it: by their order.
        alike = sum(other[-1:] == place[-1:] for other in self._places)
        if not here and not best.renamed and len(candidates) <= max(alike, 1):
            return best
        raise _unsure(source, candidates)

    def _under_another_name(self, place: Place, source: Source) -> SourceRecord | None:
        options, records = self._options, self._records
        if not options.append and len(records) == len(self._places) == len(self._free) == 1 and records[0].renamed:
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


def _are_one_series(files: Sequence[File]) -> bool:
    """Such as 00000.tar and 00001.tar. Tars named by synset are classes."""
    patterns = {re.sub(r"\d+", "0", file.name) for file in files}
    return len(patterns) == 1 and not re.search(r"n\d{8}\.tar$", files[0].name)


def _nearest(records: Sequence[SourceRecord], place: Place) -> SourceRecord | None:
    """Of equals, the first that has its own name."""
    return max(records, key=lambda record: (shared_ending(record.place, place), not record.renamed), default=None)


def _unsure(source: Source, records: Sequence[SourceRecord]) -> BuildError:
    names = " or ".join(f"--source-name {record.name}" for record in records)
    return BuildError(
        f"cannot tell whether the dataset has {source.name} already, or as which of its sources: give it on its own, "
        f"with --append (and --update to update it) and {names} if it is that source, or with another name if it is new"
    )
