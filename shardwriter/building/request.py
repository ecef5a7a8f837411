"""A build's arguments, checked and set against what the destination already is. Nothing is written."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from shardwriter.building import references, refusals, revision
from shardwriter.building.carry_over import after_append, carried_over
from shardwriter.building.destination import Destination
from shardwriter.building.inherit import with_stored_sizes
from shardwriter.building.listing import Listing
from shardwriter.building.recipe import geometry_of
from shardwriter.config import read_config
from shardwriter.errors import OptionError
from shardwriter.options import CLASSES, BuildOptions, layered
from shardwriter.sources import check_tables, open_sources
from shardwriter.storage import Location, open_store


class Request:
    def __init__(self, source: Any, dest: Location, given: Mapping[str, Any]) -> None:
        if given.get("config"):
            given = layered(read_config(given["config"]), given)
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
            stored = references.inherited_settings(self.old_settings, ways, given, self.store)
            stored, given = carried_over(
                stored, given, self._old_inputs.get("source_name") if len(old.sources) == 1 else None
            )
        options = self.options = BuildOptions.parse(given, stored)
        geometry = geometry_of(options)
        self.settings = references.public_settings(options)
        self.may_change = old is None or (options.update and not options.append)
        if old and not self.may_change:
            compared = self.settings
            if options.append:
                self.settings, compared = after_append(self.settings, self.old_settings, options)
            refusals.same_settings(self.store, self.old_settings, compared, options.append)
        self.revision = self.destination.revision()
        # Whether every input is read again, changed or not.
        self.rereads = options.update and self.revision != revision.PRESENT
        if self.rereads and self.may_change:
            self.revision = revision.PRESENT

        self.sources = open_sources(source, options, self.store)
        self.geometry = with_stored_sizes(geometry, self.sources)
        if options.vae and not self.geometry.bucketed:
            raise OptionError("--vae needs --size or --buckets, so that images batch (and not --fit short-side)")
        same_classes = old and all(self.old_settings[name] == self.settings[name] for name in options.settings(CLASSES))
        classes = dict(zip(old.class_ids, old.class_names)) if old and same_classes else {}
        self.listing = Listing(self.sources, options, classes, self.revision, self.rereads and self.may_change)
        check_tables(
            self.sources, may_miss=[*stored.get("captions", ()), stored.get("labels", "")] if options.append else []
        )

    def inputs(self) -> dict[str, Any]:
        """In brief, what the dataset is built from. Complete once every source has been read to its end."""
        earlier = self._old_inputs.get("sources", {}) if self.options.append else {}
        listed = {
            source.name: {"fingerprint": self.listing.fingerprints.get(source.name), "notes": +source.notes}
            for source in self.sources
        }
        models, paths = references.model_stamps(self.options), references.ways_back(self.options, self.store)
        name = self._old_inputs.get("source_name") if self.options.append else self.options.source_name
        return {"sources": earlier | listed, "models": models, "paths": paths, "source_name": name}

    def metadata_types(self) -> dict[str, str]:
        dropped = self.options.drop or ()
        known = {key: kind for source in self.sources for key, kind in source.metadata_types.items()}
        return {key: kind for key, kind in known.items() if key not in dropped and "metadata" not in dropped}

    def source_kinds(self) -> dict[str, str]:
        earlier = self.old.sources if self.old and self.options.append else {}
        return earlier | {source.name: source.description for source in self.sources}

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
        if not old or self.old_settings != self.settings or self.rereads or (self.options.update and old.rejects):
            return False
        return self.same_sources() and self.inputs()["models"] == self._old_inputs["models"]
