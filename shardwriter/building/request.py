"""A build's arguments, checked and set against what the destination already is. Nothing is written."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from shardwriter.building import carry_over, references, refusals, revision
from shardwriter.building.destination import Destination
from shardwriter.building.inherit import with_stored_sizes
from shardwriter.building.listing import Listing
from shardwriter.building.recipe import geometry_of
from shardwriter.config import read_config
from shardwriter.errors import BuildError, OptionError
from shardwriter.options import CLASSES, BuildOptions, layered
from shardwriter.sources import check_tables, open_sources
from shardwriter.storage import Location, OptionsFor, open_store

# Stored options that say how one kind of source is read. An append goes without those that its source cannot follow.
_FOR_SOME_SOURCES = (
    "source_type",
    "image_column",
    "file_column",
    "label_column",
    "rows",
    "caption_per",
    "captions",
    "labels",
)
_NO_FINGERPRINT = -1  # of a source that does not list all of its samples in the dataset


class Request:
    def __init__(self, source: Any, dest: Location, given: Mapping[str, Any]) -> None:
        given = _with_config(given)
        self._added = carry_over.added_to(given)
        self.given = given = carry_over.without_none(given)
        inherits = given.get("update") or given.get("append")
        # As far as they can be, the options are checked before a slow store is asked anything.
        access = BuildOptions.parse({"storage_options": given.get("storage_options")} if inherits else given)
        self.store = open_store(dest, access.storage_options)
        self.destination = Destination(self.store)
        old = self.old = self.destination.manifest
        self._old_inputs = self.destination.inputs()
        self.old_settings = revision.stored_settings(old, given) if old else {}
        self._stored: dict[str, Any] = {}
        if old and inherits:
            ways = self._old_inputs.get("paths", {})
            stored = references.inherited_settings(self.old_settings, ways, given, self._added, self.store)
            source_name = self._old_inputs.get("source_name") if len(old.sources) == 1 else None
            self._stored, given = carry_over.carried_over(stored, given, self._added, source_name)
        options = BuildOptions.parse(given, self._stored)
        if self.store.remote and options.storage_options and options.source_storage_options is None:
            options = replace(options, source_storage_options=OptionsFor(self.store.url, options.storage_options))
        self.options = options
        geometry = geometry_of(options)
        self.settings = references.public_settings(options)
        self._paths = references.ways_back(options, self.store)
        self.may_change = old is None or (options.update and not options.append)
        if old and not self.may_change:
            self._keep_settings()

        self.revision = self.destination.revision()
        # Whether every input is read again, changed or not.
        self.rereads = options.update and self.revision != revision.PRESENT
        if self.rereads and self.may_change:
            self.revision = revision.PRESENT
        self._list_inputs(source)
        self.geometry = with_stored_sizes(geometry, self.sources)
        if options.vae and not self.geometry.bucketed:
            raise OptionError("--vae needs --size or --buckets, so that images batch (and not --fit short-side)")

    def _keep_settings(self) -> None:
        compared = self.settings
        if self.options.append:
            self.settings, compared = carry_over.after_append(self.settings, self.old_settings, self._added)
            own, earlier = carry_over.own_affairs(self._added), self._old_inputs.get("paths", {})
            self._paths = {name: ways for name, ways in self._paths.items() if name not in own}
            self._paths |= {name: ways for name, ways in earlier.items() if name in own}
        refusals.same_settings(self, compared)

    def _list_inputs(self, source: Any) -> None:
        options = self.options
        inherited = [name for name in self._stored if name not in self.given and self._stored[name] != _default(name)]
        try:
            self._open(source, options)
        except (OptionError, BuildError) as error:
            optional = [name for name in _FOR_SOME_SOURCES if name in inherited] if options.append else []
            for count in range(1, len(optional) + 1):
                for names in combinations(optional, count):
                    with suppress(OptionError, BuildError):
                        self._open(source, replace(options, **{name: _default(name) for name in names}))
                        return
            raise refusals.with_inherited(error, self, inherited) from None

    def _open(self, source: Any, options: BuildOptions) -> None:
        self.sources = open_sources(source, options, self.store)
        doubts_classes = self.rereads and self.may_change
        self.listing = Listing(
            self.sources, options, self._stored_classes(), self.revision, doubts_classes, self._lists_to_match()
        )
        stored_tables = [*self._stored.get("captions", ()), self._stored.get("labels", "")]
        check_tables(self.sources, options, may_miss=stored_tables if options.append else [])

    def _stored_classes(self) -> dict[str, str]:
        """They keep their numbers unless an update changes how classes are found."""
        if not self.old:
            return {}
        same = all(self.old_settings[name] == self.settings[name] for name in self.options.settings(CLASSES))
        return dict(zip(self.old.class_ids, self.old.class_names)) if same or not self.may_change else {}

    def _lists_to_match(self) -> list[str]:
        """Those given for this run. A stored list may have been meant for another source, or for files now gone."""
        options = self.options
        lists = [*(options.include or ()), *(options.exclude or ())]
        if not self.old:
            return lists
        if not options.update and not options.append:
            return []
        stored = [*self._stored.get("include", ()), *self._stored.get("exclude", ())]
        given_again = [] if options.append else self._added.get("exclude", [])
        return [value for value in lists if value not in stored or value in given_again]

    def inputs(self, outlived: Collection[str] = ()) -> dict[str, Any]:
        """In brief, what the dataset is built from. Complete once every source has been read to its end.

        `outlived` are the sources that no longer list some of their samples.
        """
        earlier = self._old_inputs.get("sources", {}) if self.options.append else {}
        fingerprints = self.listing.fingerprints | dict.fromkeys(outlived, _NO_FINGERPRINT)
        listed = {one.name: {"fingerprint": fingerprints.get(one.name), "notes": +one.notes} for one in self.sources}
        models = references.model_stamps(self.options)
        name = self._old_inputs.get("source_name") if self.old and self.options.append else self.options.source_name
        return {"sources": earlier | listed, "models": models, "paths": self._paths, "source_name": name}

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
        if (self.options.update or self.options.append) and self._paths != self._old_inputs.get("paths"):
            return False
        return self.same_sources() and self.inputs()["models"] == self._old_inputs["models"]


def _with_config(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if not given.get("config"):
        return given
    access = BuildOptions.parse({name: given.get(name) for name in ("storage_options", "source_storage_options")})
    return layered(read_config(given["config"], access.storage_options or access.source_storage_options), given)


def _default(name: str) -> Any:
    return BuildOptions().settings().get(name)
