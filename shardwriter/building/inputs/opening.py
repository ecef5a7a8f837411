"""Opens the sources of a command, each with its own stored options and the flags on top of those.

This goes in a circle: a source's options depend on which of the dataset's sources it is, that depends on its name, and
its name is known only once it is open. So it is opened with the options of the record that it most likely has, and
opened again in the rare case that it turns out to have others.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwriter.building.inputs.given_sources import GivenSource, GivenSources
from shardwriter.building.inputs.regularisation import open_regularisation
from shardwriter.building.inputs.source_matching import SourceMatcher
from shardwriter.building.inputs.stamps import stamp_of_command, stamp_of_source
from shardwriter.building.settings import local_paths, source_locations
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.revision import DEFAULT_SETTINGS
from shardwriter.building.stored.source_records import PER_SOURCE, REGULARISATION_SOURCE, Place, SourceRecord, place_of
from shardwriter.errors import OptionError, ShardwriterError, did_you_mean
from shardwriter.options import BuildOptions
from shardwriter.sources import Found, check_use, find_sources, found_files
from shardwriter.sources.files import FilesSource
from shardwriter.sources.source import SourceLike
from shardwriter.storage import redact

_log = logging.getLogger(__name__)


class FoundSources(NamedTuple):
    """The sources of a command, of which none is open yet."""

    named: Sequence[tuple[Found, str | None]]  # each with its name in the dataset, where that is known
    remembered: Mapping[str, Sequence[str]]  # by name, the locations of those that the dataset itself has given


class Unopened(NamedTuple):
    """What can be told of a command's sources without opening them."""

    stamp: str | None
    records: Sequence[tuple[SourceRecord, SourceRecord]]  # of each source, the stored one and this command's


class SourceOpener:
    """Serves for one call of `open`. If that fails, `so_far` still tells which sources and options were involved."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._options = request.options
        self._store = request.store
        self._records = [record for record in request.old_inputs.records if record.name != REGULARISATION_SOURCE]
        self._flags = request.flags.intersection(PER_SOURCE)
        self._inherits = bool(self._records) and not request.only_checks
        self._opened: list[GivenSource] = []
        self._inherited: set[str] = set()

    def so_far(self) -> GivenSources:
        records = self._request.old_inputs.records
        return GivenSources(tuple(self._opened), records, self._options.append, frozenset(self._inherited))

    def find(self, given: SourceLike | None) -> FoundSources:
        """`given` is the `source` of `build`. None stands for the sources that the dataset remembers."""
        if given is None:
            return self._find_remembered()
        return FoundSources([(one, self._options.source_name) for one in self._find(given)], {})

    def look_at(self, found: FoundSources) -> Unopened | None:
        """None unless each is one of the dataset's sources, in its old place, and held by archives."""
        stamps, records = [], []
        try:
            matcher = self._matcher(found)
            for one, name in found.named:
                earlier = matcher.guess(one, name)
                if not earlier or not earlier.archives or earlier.place != place_of(one.store):
                    return None
                options, _ = self._options_for(one, earlier, is_sure=True)
                stamps.append(stamp_of_source(earlier.name, one.archives(options), options))
                record = self._record_of(earlier.name, one, earlier.own_name, earlier.archives, options, earlier)
                records.append((earlier, record))
        except ShardwriterError:
            return None  # Opening the sources reports this, with advice.
        return Unopened(stamp_of_command(stamps), records)

    def open(self, found: FoundSources) -> GivenSources:
        matcher = self._matcher(found)
        for one, name in found.named:
            self._open(one, matcher, name, may_repeat=bool(found.remembered))

        opened = self.so_far()
        for record in opened.not_given():
            if record.name in found.remembered:
                cause = f"it is no longer found at {source_locations.shown(found.remembered[record.name])}"
                raise source_locations.refusal(record, self._store, cause)
        names = {record.name for record in opened.records()}
        for source in opened.sources:
            if isinstance(source, FilesSource):
                source.other_sources = sorted(names - {source.name})
        unflagged = {name: DEFAULT_SETTINGS[name] for name in PER_SOURCE if name not in self._flags}
        check_use(opened.sources, replace(self._options, **unflagged))
        if self._options.regularisation and not (self._options.append and self._request.old):
            self._opened.append(open_regularisation(self._request, self._opened))
            opened = self.so_far()
        return replace(opened, given=tuple(_with_former_places(one, opened.dropped()) for one in opened.given))

    def _find(self, given: SourceLike) -> list[Found]:
        options = self._options
        if "source_type" not in self._flags:
            options = replace(options, source_type="auto")  # The stored one may be another source's.
        stored_types = [record.settings["source_type"] for record in self._records] if self._inherits else []
        return find_sources(given, options, self._store, stored_types)

    def _matcher(self, found: FoundSources) -> SourceMatcher:
        if len(found.named) > 1 and self._options.source_name:
            raise OptionError("--source-name names one source, and there are several")
        return SourceMatcher(self._records, [one for one, _ in found.named], self._options, self._request.destination)

    def _find_remembered(self) -> FoundSources:
        records = self._records_to_update()
        locations = {record.name: source_locations.locations_of(record, self._store) for record in records}
        # Several sources may have been given as one pattern, which is then looked up once.
        found_at = {some: self._find(list(some)) for some in dict.fromkeys(locations.values())}
        to_open: dict[tuple[Found, str | None], None] = {}
        for record in records:
            _log.info(f"Reading {record.name} from {source_locations.shown(locations[record.name])}")
            found = found_at[locations[record.name]]
            for one in found:
                needs_its_name = record.renamed and (len(found) == 1 or record.own_name in one.names)
                to_open[one, record.name if needs_its_name else self._options.source_name] = None
        return FoundSources(list(to_open), locations)

    def _records_to_update(self) -> list[SourceRecord]:
        """All of them, or with --append the one that --source-name chooses."""
        name = self._options.source_name
        if not name:
            return self._records
        named = [record for record in self._records if record.name == name]
        if not named:
            known = [record.name for record in self._records]
            raise OptionError(f"{self._store} has no source {name!r}{did_you_mean(name, known)}")
        if len(self._records) > 1 and not self._options.append:
            raise OptionError(f"{self._store} has other sources than {name}: pass --append as well to leave them alone")
        return named

    def _open(self, found: Found, matcher: SourceMatcher, name: str | None, may_repeat: bool = False) -> None:
        """`name` says which of the dataset's sources it is, where that is known.

        `may_repeat` is for remembered locations. They may overlap, so a source that is open already is passed over.
        """
        guessed, _ = self._options_for(found, matcher.guess(found, name), is_sure=False)
        source = found.open(guessed)
        if groups := matcher.split_archives(source):
            assert source.archives
            for files in groups:
                part = found_files(source.archives[0], files, "tar", found.locations)
                self._open(part, matcher, None, may_repeat)
            return

        earlier = matcher.claim(found, source, name)
        if may_repeat and not earlier and self._is_open(source.name, place_of(found.store)):
            return
        options, stored = self._options_for(found, earlier, is_sure=True)
        if may_repeat and earlier and earlier.place != place_of(found.store):
            source_locations.refuse_a_stranger(found.open(options), earlier, self._request.destination)
        if options.settings() != guessed.settings():
            source = found.open(options)
        name = earlier.name if earlier else matcher.new_name(options.source_name or source.name)
        archives = len(source.archives[1]) if source.archives else 0
        record = self._record_of(name, found, source.name, archives, options, earlier)
        stamp = stamp_of_source(name, source.archives, options) if found.store else None
        source.name = name
        options = replace(options, source_name=name if record.renamed else None)
        self._opened.append(GivenSource(source, options, stored, earlier, record, stamp))

    def _is_open(self, own_name: str, place: Place) -> bool:
        return any((one.record.own_name, one.record.place) == (own_name, place) for one in self._opened)

    def _record_of(
        self, name: str, found: Found, own_name: str, archives: int, options: BuildOptions, earlier: SourceRecord | None
    ) -> SourceRecord:
        public = local_paths.public_settings(options)
        borrowed: Sequence[str] = ()
        if earlier:
            borrowed = earlier.borrowed
        elif self._inherits:
            borrowed = PER_SOURCE
        # Naming one of our datasets gives its samples new keys, but not where the name only says which source it is.
        renamed = bool(options.source_name)
        if earlier and (earlier.place is not None or not renamed):
            renamed = earlier.renamed
        return SourceRecord(
            name=name,
            own_name=own_name,
            place=place_of(found.store),
            renamed=renamed,
            settings={option: public[option] for option in PER_SOURCE},
            paths=local_paths.ways_back(options, self._store, PER_SOURCE),
            list_marks=[local_paths.marks_of(value) for value in options.exclude or ()],
            borrowed=[one for one in borrowed if one not in self._flags and public[one] != DEFAULT_SETTINGS[one]],
            limit_group=self._limit_group(name, earlier),
            archives=archives,
            locations=self._locations(found, earlier),
        )

    def _limit_group(self, name: str, earlier: SourceRecord | None) -> str:
        """A --limit counts the inputs of all the sources that it was given for, and the first one names the group."""
        if earlier and "limit" not in self._flags:
            return earlier.limit_group
        for other in self._opened:
            if not other.earlier or "limit" in self._flags or not self._options.append:
                return other.record.limit_group
        return name

    def _locations(self, found: Found, earlier: SourceRecord | None) -> list[list[str]] | None:
        given = [source_locations.ways_to(location, self._store) for location in found.locations]
        if not earlier or self._options.update:
            return given
        # A plain append may give just a few more files of a source, whose other samples stay.
        if earlier.locations is None:
            return None
        known = {tuple(ways) for ways in earlier.locations}
        return earlier.locations + [ways for ways in given if tuple(ways) not in known]

    def _options_for(
        self, found: Found, record: SourceRecord | None, is_sure: bool
    ) -> tuple[BuildOptions, dict[str, Any]]:
        """The options to open a source with, and the stored values among them. `record` is None for a new source.

        A new source borrows the options of the oldest, and the --exclude of them all.
        """
        options = self._options
        if not self._inherits:
            return options, {}
        names = [name for name in PER_SOURCE if name not in self._flags and name != "exclude"]
        if options.append and not (options.update and record):
            names = [name for name in names if name not in ("limit", "positions")]
        stored = self._stored_values(found, record or self._records[0], names)
        has_own_type = is_sure and record and "source_type" not in record.borrowed
        if not has_own_type and not found.holds(stored.get("source_type", "auto")):
            del stored["source_type"]
        self._inherited.update(name for name, value in stored.items() if value != DEFAULT_SETTINGS[name])
        parsed = BuildOptions.parse({}, stored)
        own = {name: getattr(options if name in self._flags else parsed, name) for name in PER_SOURCE}

        for name, records in self._joined_options(record).items():
            given = local_paths.absolute(name, own[name])
            stored[name] = []
            for one in records:
                stored[name] += self._stored_values(found, one, [name], given)[name] or ()
            # A URL that is given again, with its signature, takes the place of the stored one.
            by_public_form = {redact(value): value for value in (*stored[name], *given)}
            own[name] = list(by_public_form.values()) or None
        return replace(options, **own), stored

    def _joined_options(self, record: SourceRecord | None) -> dict[str, Sequence[SourceRecord]]:
        """The options whose flags add to the stored values, each with the records that hold those values."""
        joined: dict[str, Sequence[SourceRecord]] = {}
        # What a list has removed must not come back because another list is given.
        if not self._request.forgets_lists:
            joined["exclude"] = [record] if record else self._records
        # The images that a plain append leaves alone still need the table that they have.
        captions = self._options.captions
        adds_table = "captions" in self._flags and captions and "none" not in captions
        if record and adds_table and not self._options.update and "captions" not in record.borrowed:
            joined["captions"] = [record]
        return joined

    def _stored_values(
        self, found: Found, record: SourceRecord, names: Sequence[str], passed: Sequence[str] = ()
    ) -> dict[str, Any]:
        """With their full paths. A file that has moved may be among those `passed` again."""
        settings = {name: record.settings[name] for name in names}
        former = source_locations.former_folder(record, found)
        try:
            return local_paths.found_again(settings, record.paths, self._store, passed, record.list_marks, former)
        except OptionError as error:
            if len(self._records) == 1:
                raise
            # A flag holds for every source of its command.
            raise OptionError(f"{error}. It is for {record.name}: give that alone, with --update --append") from None


def _with_former_places(given: GivenSource, dropped: Sequence[SourceRecord]) -> GivenSource:
    """The entries of a list may name the folder where a source lay before. A new one may be a dropped one, renamed."""
    if not given.options.include and not given.options.exclude:
        return given
    predecessors = [given.earlier] if given.earlier else dropped
    places = []
    for record in predecessors:
        for place in (*record.former_places, record.place):
            if place and place != given.record.place and place not in places:
                places.append(place)
    return replace(given, record=replace(given.record, former_places=places))
