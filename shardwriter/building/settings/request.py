"""A build's arguments, checked and set against what the destination already is. Nothing is written."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from shardwriter.building.inputs.given_sources import GivenSources
from shardwriter.building.inputs.inherited_fields import with_stored_sizes
from shardwriter.building.inputs.listing import Listing
from shardwriter.building.planning import refusals
from shardwriter.building.settings import carry_over
from shardwriter.building.settings import local_paths as references
from shardwriter.building.stored import revision
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.recipe import geometry_of
from shardwriter.building.stored.source_records import PER_SOURCE, stored_records
from shardwriter.errors import BuildError, OptionError
from shardwriter.options import CLASSES, BuildOptions
from shardwriter.storage import Location, OptionsFor, open_store

_NO_FINGERPRINT = -1  # of a source that does not list all of its samples in the dataset


class Request:
    def __init__(self, source: Any, dest: Location, given: Mapping[str, Any]) -> None:
        afresh = carry_over.forgets_lists(given)
        self.given = given = carry_over.without_none(given)
        inherits = given.get("update") or given.get("append")
        # As far as they can be, the options are checked before a slow store is asked anything.
        access = BuildOptions.parse({"storage_options": given.get("storage_options")} if inherits else given)
        self.store = open_store(dest, access.storage_options)
        self.destination = Destination(self.store)
        old = self.old = self.destination.manifest
        self._old_inputs = self.destination.inputs()
        self.old_settings = revision.stored_settings(old, given) if old else {}
        stored: dict[str, Any] = {}
        if old and inherits:
            ways = self._old_inputs.get("paths", {})
            wanted = {name: some for name, some in ways.items() if name not in given and name not in PER_SOURCE}
            stored = carry_over.carried_over(references.found_again(self.old_settings, wanted, self.store), given)
        options = BuildOptions.parse(given, stored)
        if self.store.remote and options.storage_options and options.source_storage_options is None:
            options = replace(options, source_storage_options=OptionsFor(self.store.url, options.storage_options))
        self.options = options  # for those of PER_SOURCE, see `options_of`
        geometry = geometry_of(options)
        self.settings = references.public_settings(options)
        self._paths = references.ways_back(options, self.store, self.settings.keys() - PER_SOURCE)
        self.may_change = old is None or (options.update and not options.append)
        if old and not self.may_change:
            fixed = carry_over.fixed_for_an_append(self.settings, self.old_settings)
            refusals.same_settings(self, fixed if options.append else self.settings)

        self.revision = self.destination.revision()
        # Whether every input is read again, changed or not.
        self.rereads = options.update and self.revision != revision.PRESENT
        if self.rereads and self.may_change:
            self.revision = revision.PRESENT
        records = stored_records(old, self.old_settings, self._old_inputs) if old else []
        self.given_sources = GivenSources(records, options, given, afresh, self.destination)
        try:
            self._list_inputs(source)
        except (OptionError, BuildError) as error:
            inherited = {
                name for name in stored.keys() - given.keys() - {*PER_SOURCE} if stored[name] != _default(name)
            }
            raise refusals.with_inherited(error, self, sorted(inherited | self.given_sources.inherited)) from None
        self.geometry = with_stored_sizes(geometry, self.sources)
        if options.vae and not self.geometry.bucketed:
            raise OptionError("--vae needs --size or --buckets, so that images batch (and not --fit short-side)")

    def _list_inputs(self, source: Any) -> None:
        given = self.given_sources
        self.sources = given.open(source)
        self.options_of = {one.source.name: one.options for one in given.all}
        if self.options.update or self.options.append:
            self.settings |= given.records()[0].settings  # a manifest shows those of the oldest source
        doubts_classes = self.rereads and self.may_change
        self.listing = Listing(
            given.all, self.options, self._stored_classes(), self.revision, doubts_classes, given.lists_to_match()
        )
        given.check_tables()

    def _stored_classes(self) -> dict[str, str]:
        """They keep their numbers unless an update changes how classes are found."""
        if not self.old:
            return {}
        compared = [(self.old_settings, self.settings)]
        compared += [(one.earlier.settings, one.record.settings) for one in self.given_sources.all if one.earlier]
        same = all(old.get(name) == new.get(name) for old, new in compared for name in self.options.settings(CLASSES))
        return dict(zip(self.old.class_ids, self.old.class_names)) if same or not self.may_change else {}

    def inputs(self, outlived: Collection[str] = ()) -> dict[str, Any]:
        """In brief, what the dataset is built from. Complete once every source has been read to its end.

        `outlived` are the sources that no longer list some of their samples.
        """
        earlier = self._old_inputs.get("sources", {}) if self.options.append else {}
        fingerprints = self.listing.fingerprints | dict.fromkeys(outlived, _NO_FINGERPRINT)
        listed = {one.name: {"fingerprint": fingerprints.get(one.name), "notes": +one.notes} for one in self.sources}
        models = references.model_stamps(self.options)
        records = list(map(asdict, self.given_sources.records()))
        return {"sources": earlier | listed, "models": models, "paths": self._paths, "records": records}

    def had_own_encoder(self, name: str) -> bool:
        return references.own_encoder_name(name) in self._old_inputs.get("models", {})

    def metadata_types(self) -> dict[str, str]:
        dropped = self.options.drop or ()
        known = {key: kind for source in self.sources for key, kind in source.metadata_types.items()}
        return {key: kind for key, kind in known.items() if key not in dropped and "metadata" not in dropped}

    def source_kinds(self) -> dict[str, str]:
        earlier = self.old.sources if self.old and self.options.append else {}
        return earlier | {source.name: source.description for source in self.sources}

    def sources_not_given(self) -> list[str]:
        given = {source.name for source in self.sources}
        return [name for name in (self.old.sources if self.old else ()) if name not in given]

    def source_notes(self) -> Counter[str]:
        return sum((Counter(source["notes"]) for source in self.inputs()["sources"].values()), Counter())

    def same_sources(self) -> bool:
        now, then = (
            {name: source["fingerprint"] for name, source in inputs.get("sources", {}).items()}
            for inputs in (self.inputs(), self._old_inputs)
        )
        same_names = self.old and list(self.listing.classes.names.values()) == self.old.class_names
        return now == then and bool(same_names) and not self.destination.lost_files()

    def up_to_date(self) -> bool:
        """This loads no model. An update always has work where there are rejects, since it tries them again."""
        old = self.old
        if not old or self.old_settings != self.settings or self.rereads:
            return False
        if self.options.update and (old.rejects or self.destination.has_damaged_files()):
            return False
        # A list or a table that has moved must be found in its new place next time.
        old_paths = {name: ways for name, ways in self._old_inputs.get("paths", {}).items() if name not in PER_SOURCE}
        remembered = self._paths == old_paths and self.given_sources.are_remembered()
        if (self.options.update or self.options.append) and not remembered:
            return False
        return self.same_sources() and self.inputs()["models"] == self._old_inputs["models"]


def _default(name: str) -> Any:
    return BuildOptions().settings().get(name)
