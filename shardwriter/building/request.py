"""A build's arguments, checked and set against what the destination already is. Nothing is written."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from shardwriter.building import references, refusals
from shardwriter.building.destination import Destination
from shardwriter.building.inherit import with_stored_sizes
from shardwriter.building.listing import Listing
from shardwriter.building.recipe import geometry_of
from shardwriter.config import read_config
from shardwriter.errors import OptionError
from shardwriter.options import CLASSES, BuildOptions, layered
from shardwriter.sources import open_sources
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
        stored = None
        if old and inherits:
            stored = references.inherited_settings(old.settings, self._old_inputs.get("paths", {}), given, self.store)
        options = self.options = BuildOptions.parse(given, stored)
        geometry = geometry_of(options)
        self.settings = references.public_settings(options)
        self.may_change = old is None or (options.update and not options.append)
        if old and not self.may_change:
            refusals.same_settings(self.store, old.settings, self.settings)

        self.sources = open_sources(source, options, self.store)
        self.geometry = with_stored_sizes(geometry, self.sources)
        if options.vae and not self.geometry.bucketed:
            raise OptionError("--vae needs --size or --buckets, so that images batch (and not --fit short-side)")
        same_classes = old and all(old.settings.get(name) == self.settings[name] for name in options.settings(CLASSES))
        classes = dict(zip(old.class_ids, old.class_names)) if old and same_classes else {}
        self.listing = Listing(self.sources, options, classes)

    def inputs(self) -> dict[str, Any]:
        """In brief, what the dataset is built from. Complete once every source has been read to its end."""
        earlier = self._old_inputs.get("sources", {}) if self.options.append else {}
        listed = {
            source.name: {"fingerprint": self.listing.fingerprints.get(source.name), "notes": +source.notes}
            for source in self.sources
        }
        models, paths = references.model_stamps(self.options), references.ways_back(self.options, self.store)
        return {"sources": earlier | listed, "models": models, "paths": paths}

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
        return now == then and not self.destination.lost_shards()

    def up_to_date(self) -> bool:
        """This loads no model. An update always has work where there are rejects, since it tries them again."""
        old = self.old
        if not old or old.settings != self.settings or (self.options.update and old.rejects) or not self.same_sources():
            return False
        same_names = list(self.listing.classes.names.values()) == old.class_names
        return same_names and self.inputs()["models"] == self._old_inputs["models"]
