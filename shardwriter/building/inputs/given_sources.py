"""The sources of one command, each opened with its own stored options and the flags on top of those."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.building.inputs.source_matching import SourceMatcher
from shardwriter.building.settings import local_paths as references
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.source_records import PER_SOURCE, SourceRecord, place_of
from shardwriter.errors import OptionError
from shardwriter.format.names import sample_key
from shardwriter.options import LABEL_WORDS, BuildOptions, flag_of
from shardwriter.sources import Found, Source, check_tables, check_use, find_sources, found_files
from shardwriter.sources.files import FilesSource
from shardwriter.storage import redact

_DEFAULTS = BuildOptions().settings()


@dataclass
class GivenSource:
    source: Source
    options: BuildOptions
    stored: dict[str, Any]  # the stored values that the flags went on top of
    earlier: SourceRecord | None  # None if it is new to the dataset
    record: SourceRecord


class GivenSources:
    def __init__(
        self,
        records: Sequence[SourceRecord],
        options: BuildOptions,
        flags: Mapping[str, Any],
        afresh: bool,
        destination: Destination,
    ) -> None:
        """`afresh` says that the stored --exclude is to be forgotten."""
        self._records, self._options, self._afresh, self._destination = records, options, afresh, destination
        self._flags = {name for name in PER_SOURCE if name in flags}
        self._inherits = bool(records) and (options.update or options.append)
        self.all: list[GivenSource] = []
        self.inherited: set[str] = set()  # the options that some source has without a flag

    def open(self, given: Any) -> list[Source]:
        stored_types = [record.settings["source_type"] for record in self._records if self._inherits]
        own = replace(self._options, source_type="auto") if "source_type" not in self._flags else self._options
        found = find_sources(given, own, self._destination.store, stored_types)
        if len(found) > 1 and self._options.source_name:
            raise OptionError("--source-name names one source, and there are several")
        matcher = SourceMatcher(self._records, found, self._options)
        for one in found:
            self._open(one, matcher)
        self._note_former_places()
        sources = [one.source for one in self.all]
        names = {record.name for record in self.records()}
        for source in sources:
            if isinstance(source, FilesSource):
                source.other_sources = sorted(names - {source.name})
        check_use(sources, replace(self._options, **{name: _DEFAULTS[name] for name in {*PER_SOURCE} - self._flags}))
        return sources

    def _note_former_places(self) -> None:
        """A new source that comes as another goes may be that one, renamed."""
        for one in self.all:
            if not one.options.include and not one.options.exclude:
                continue
            for old in [one.earlier] if one.earlier else self._dropped():
                places = [*old.former_places, old.place]
                one.record.former_places += [place for place in places if place and place != one.record.place]

    def _open(self, found: Found, matcher: SourceMatcher) -> None:
        guess = matcher.guess(found)
        options, _ = self._options_for(found, guess, is_sure=False)
        source = found.open(options)
        if source.archives and (apart := matcher.earlier_archives(source)):
            store, files = source.archives
            rest = [file for file in files if file not in apart]
            for some in filter(None, [*([file] for file in apart), rest]):
                self._open(found_files(store, some, "tar"), matcher)
            return

        earlier = matcher.claim(found, source)
        if earlier and self._is_another_folder(found, options, earlier):
            earlier = None
        final, stored = self._options_for(found, earlier, is_sure=True)
        if final.settings() != options.settings():
            source = found.open(final)
        record = self._record_of(found, source, final, earlier)
        record.name = source.name = earlier.name if earlier else matcher.new_name(record.name)
        if not earlier or "limit" in self._flags:
            record.limit_group = next(
                (one.record.limit_group for one in self.all if self._shares_limit(one)), record.name
            )
        final = replace(final, source_name=record.name if record.renamed else None)
        self.all.append(GivenSource(source, final, stored, earlier, record))

    def _is_another_folder(self, found: Found, options: BuildOptions, record: SourceRecord) -> bool:
        """An append of 2024/photos beside 2023/photos. A folder that has only moved still has some of its images."""
        if options.update or not options.append or options.source_name or record.place in (None, place_of(found.store)):
            return False
        source = found.open(options)
        if not isinstance(source, FilesSource):
            return False
        held = {key for ledger in self._destination.ledgers().values() for key in ledger.rows["key"].tolist()}
        return not any(sample_key(record.name, one.path).encode() in held for one in source.records())

    def _shares_limit(self, one: GivenSource) -> bool:
        return not one.earlier or "limit" in self._flags or not self._options.append

    def _record_of(self, found: Found, source: Source, options: BuildOptions, old: SourceRecord | None) -> SourceRecord:
        public = references.public_settings(options)
        borrowed = old.borrowed if old else PER_SOURCE if self._inherits else ()
        # Naming one of our datasets gives its samples new keys, but not where the name only says which source it is.
        renamed = bool(options.source_name)
        if old and (old.place is not None or not renamed):
            renamed = old.renamed
        return SourceRecord(
            name=options.source_name or source.name,
            own_name=source.name,
            place=place_of(found.store),
            renamed=renamed,
            settings={name: public[name] for name in PER_SOURCE},
            paths=references.ways_back(options, self._destination.store, PER_SOURCE),
            list_marks=[references.marks_of(value) for value in options.exclude or ()],
            borrowed=[name for name in borrowed if name not in self._flags and public[name] != _DEFAULTS[name]],
            limit_group=old.limit_group if old else "",
            archives=len(source.archives[1]) if source.archives else 0,
        )

    def _options_for(
        self, found: Found, record: SourceRecord | None, is_sure: bool
    ) -> tuple[BuildOptions, dict[str, Any]]:
        """A new source borrows the options of the oldest, and the --exclude of them all."""
        options = self._options
        if not self._inherits:
            return options, {}
        names = [name for name in PER_SOURCE if name not in self._flags and name != "exclude"]
        if options.append and not (options.update and record):
            names = [name for name in names if name not in ("limit", "positions")]
        stored = self._stored(record or self._records[0], names)
        is_own = is_sure and record and "source_type" not in record.borrowed
        if not is_own and not found.holds(stored.get("source_type", "auto")):
            del stored["source_type"]
        self.inherited.update(name for name, value in stored.items() if value != _DEFAULTS[name])
        parsed = BuildOptions.parse({}, stored)
        own = {name: getattr(options if name in self._flags else parsed, name) for name in PER_SOURCE}

        # What a list has removed must not come back because another list is given.
        joined = {} if self._afresh else {"exclude": [record] if record else self._records}
        # The images that a plain append leaves alone still need the table that they have.
        adds_table = "captions" in self._flags and own["captions"] and "none" not in own["captions"]
        if record and adds_table and not options.update and "captions" not in record.borrowed:
            joined["captions"] = [record]
        for name, records in joined.items():
            given = references.absolute(name, own[name])
            stored[name] = [value for one in records for value in self._stored(one, [name], given)[name] or ()]
            own[name] = list({redact(value): value for value in (*stored[name], *given)}.values()) or None
        return replace(options, **own), stored

    def _stored(self, record: SourceRecord, names: Sequence[str], again: Sequence[str] = ()) -> dict[str, Any]:
        settings = {name: record.settings.get(name, _DEFAULTS[name]) for name in names}
        try:
            return references.found_again(settings, record.paths, self._destination.store, again, record.list_marks)
        except OptionError as error:
            if len(self._records) == 1:
                raise
            # A flag holds for every source of its command.
            raise OptionError(f"{error}. It is for {record.name}: give that alone, with --update --append") from None

    def lists_to_match(self) -> list[str]:
        """Those that are new in this run. A stored list may be for another source, or for files that are gone."""
        if self._records and not self._inherits:
            return []
        known = {value for one in self.all for value in one.stored.get("exclude", ())}
        lists = {value for one in self.all for value in one.options.exclude or ()} - known
        repeated = all(
            one.earlier and one.earlier.settings["include"] == one.record.settings["include"] for one in self.all
        )
        if "include" in self._flags and not repeated:
            lists.update(self._options.include or ())
        return list(lists)

    def check_tables(self) -> None:
        """Once the sources are listed. What a flag names must fit one of them, and what has served one must still."""
        for one in self.all:
            one.record.in_use = one.source.options_in_use() if isinstance(one.source, FilesSource) else []
        label_column = self._options.label_column if "label_column" in self._flags else None
        stored = [
            value for one in self.all for value in (*(one.stored.get("captions") or ()), one.stored.get("labels"))
        ]
        check_tables([one.source for one in self.all], label_column, may_miss=stored if self._options.append else [])
        for one in self.all:
            if one.earlier and self._options.update:
                self._refuse_idle(one, one.earlier)
            elif one.earlier and self._options.append:  # the samples that it keeps still need what has served them
                one.record.in_use = sorted({*one.record.in_use, *one.earlier.in_use})
            if not self._options.append:  # beside all the others, it has been seen to take none of their rows
                one.record.borrowed = [name for name in one.record.borrowed if name not in one.record.in_use]

    def _refuse_idle(self, one: GivenSource, earlier: SourceRecord) -> None:
        """Its samples would lose their captions or labels, to a table that is broken or is another source's."""
        for name in ("captions", "labels", "label_column"):
            value = one.record.settings[name]
            shown = ", ".join(value) if isinstance(value, list) else value
            if name not in earlier.in_use or name in one.record.in_use or shown in (None, *LABEL_WORDS):
                continue
            unsetting = f"{flag_of(name)} {'auto' if name == 'labels' else 'none'}"
            raise OptionError(
                f"{flag_of(name)} {shown} matches no image of {one.source.name}: correct it, or give {one.source.name} "
                f"alone, with --update --append and its own {flag_of(name)}, or {unsetting}"
            )

    def borrowed_for_namesakes(self, is_held: Callable[[str, str], bool]) -> Iterator[tuple[str, str, str, str]]:
        """Each option, source, other source and path where a borrowed table or folder fits two different images.

        `is_held` says whether the dataset has a sample of a source and a path.
        """
        names = {one.record.name for one in self.all}
        others = [record for record in self._records if record.name not in names]
        for one in self.all:
            if not isinstance(one.source, FilesSource):
                continue
            for option in one.record.borrowed:
                owners = [other.name for other in others if _values(other, option) & _values(one.record, option)]
                for path in one.source.described_by(option) if owners else ():
                    yield from ((option, one.record.name, owner, path) for owner in owners if is_held(owner, path))

    def might_be(self, one: GivenSource) -> list[str]:
        """The other sources that it could be, where it would then be read otherwise or held twice."""
        if one.earlier and one.earlier.place == one.record.place:
            return []
        others = [record for record in self._records if record.name != one.record.name]
        suspects = []
        if (len(self._records) > 1 or self._options.append) and not (one.earlier and one.earlier.place is not None):
            suspects += [record for record in others if record.place is None]  # of these only the name is known
        if one.earlier:
            suspects += [record for record in others if record.own_name == one.record.own_name]
        elif not self._options.append:
            suspects += [record for record in self._dropped() if _read_otherwise(record, one.record, self._flags)]
        return [record.name for record in suspects]

    def possible_rename(self) -> tuple[str, str] | None:
        """The names of a source that comes and of one that goes."""
        new, dropped = [one.record.name for one in self.all if not one.earlier], self._dropped()
        return (new[0], dropped[0].name) if new and dropped else None

    def _dropped(self) -> list[SourceRecord]:
        kept = {record.name for record in self.records()}
        return [record for record in self._records if record.name not in kept]

    def records(self) -> list[SourceRecord]:
        """Those of the dataset that this command makes, oldest first."""
        given = {one.record.name: one.record for one in self.all}
        kept = {one.name: one for one in self._records if self._options.append or one.name in given}
        return list((kept | given).values())

    def are_remembered(self) -> bool:
        """Whether the next command would find and read each source as this one does, with nothing written."""
        for one in self.all:
            old, new = one.earlier, one.record
            if not old or (old.settings, old.paths) != (new.settings, new.paths) or self._flags & {*old.borrowed}:
                return False
            if self._options.update and self._options.source_name and old.place != new.place:
                return False
        return True


def _read_otherwise(old: SourceRecord, new: SourceRecord, flags: Collection[str]) -> bool:
    """In a way that no flag asks for. A new source has the --exclude of all the others."""
    names = new.settings.keys() - {*flags, "exclude"}
    return any(
        (old.settings.get(name), old.paths.get(name)) != (new.settings[name], new.paths.get(name)) for name in names
    )


def _values(record: SourceRecord, option: str) -> set[Any]:
    value = record.settings[option]
    return set(value) if isinstance(value, list) else {value}
