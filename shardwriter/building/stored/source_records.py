"""The inputs ledger: what a published dataset as a whole was built from.

It has a record of each source, which says which source that is, where it lies and how it is read. With the
fingerprints of the sources and the stamps of the models, that is enough to see that a dataset is up to date without
reading a shard's ledger or loading a model. The names of the fields are part of the stored format.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from shardwriter.building.stored.revision import DEFAULT_SETTINGS
from shardwriter.building.stored.totals import Totals
from shardwriter.format.checksum import fingerprint, sealed
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import CAPTIONS, INPUTS, LABEL_WORDS, BuildOptions, settings_to_store
from shardwriter.storage import Store

# The options that each source has for itself. All others hold for the whole dataset.
_OTHER_OWN_OPTIONS = ("labels", "label_column", *COMPANIONS, "reference", "optional_references")
PER_SOURCE = (*BuildOptions().settings(INPUTS, CAPTIONS), *_OTHER_OWN_OPTIONS)
REGULARISATION_SOURCE = "regularisation images"  # the name of the source that --regularisation gives
NO_FINGERPRINT = -1  # for a source that does not list all of its samples, and so is never up to date

Place = list[str]
"""A checksum of each part of a folder's path. That tells folders apart, and gives no path away."""

Ways = dict[str, list[str | list[str] | None]]
"""By option, the way or ways to each value, or None if it is no local path. See `settings/local_paths.py`."""


@dataclass(frozen=True)
class SourceRecord:
    name: str  # in the dataset, and so in its keys
    own_name: str  # as it is found; `name` differs after --source-name, or where another source had that name
    place: Place | None  # empty for an iterable, and None if the first release added it
    renamed: bool  # whether --source-name gave it its name
    settings: dict[str, Any]  # of PER_SOURCE, as a manifest stores them
    paths: Ways  # for those settings
    list_marks: list[list[str]] = field(default_factory=list)  # for each --exclude, what it is known by if it moves
    borrowed: list[str] = field(default_factory=list)  # the options that nobody has given for this source in particular
    in_use: list[str] = field(default_factory=list)  # the options whose table, folder, column or filter has served it
    limit_group: str = ""  # Sources that one command added share its --limit.
    former_places: list[Place] = field(default_factory=list)  # The entries of its lists may still lead there.
    archives: int = 0  # how many tars or other archives hold it
    # For each path, pattern or URL that it was given as, the ways to it. None if an earlier release added it.
    locations: list[list[str]] | None = None


@dataclass(frozen=True)
class InputsLedger:
    # By name, the "fingerprint" and "notes" of each, and the "files" of one that is read file by file.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)  # a stamp of each
    paths: Ways = field(default_factory=dict)  # for the settings that hold for the whole dataset
    records: list[SourceRecord] = field(default_factory=list)  # oldest first
    stamp: str | None = None  # of all that the last command read; see `inputs/stamps.py`
    totals: Totals | None = None

    @classmethod
    def parse(cls, content: Mapping[str, Any], manifest: Manifest, settings: Mapping[str, Any]) -> "InputsLedger":
        """`content` is empty if the file is lost. The manifest and its `settings` make up for missing records."""
        if "records" in content:
            defaults = {option: DEFAULT_SETTINGS[option] for option in PER_SOURCE}
            records = [SourceRecord(**one | {"settings": defaults | one["settings"]}) for one in content["records"]]
        else:
            records = _records_from_manifest(content, manifest, settings)
        paths = {option: ways for option, ways in content.get("paths", {}).items() if option not in PER_SOURCE}
        totals = Totals.parse(content.get("totals"))
        return cls(content.get("sources", {}), content.get("models", {}), paths, records, content.get("stamp"), totals)

    def to_bytes(self) -> bytes:
        content = {**vars(self), "records": [asdict(record) for record in self.records]}
        content["totals"] = self.totals and {**asdict(self.totals), "layout": self.totals.layout.to_stored()}
        for record in content["records"]:
            record["settings"] = settings_to_store(record["settings"])
        return sealed(json.dumps(content, sort_keys=True).encode())

    def fingerprints(self) -> dict[str, int | None]:
        return {name: source["fingerprint"] for name, source in self.sources.items()}


def _records_from_manifest(
    content: Mapping[str, Any], manifest: Manifest, settings: Mapping[str, Any]
) -> list[SourceRecord]:
    """The first release kept one set of settings, which may have been meant for any of the sources."""
    paths = {option: ways for option, ways in content.get("paths", {}).items() if option in PER_SOURCE}
    several = len(manifest.sources) > 1
    # It added an append's --captions to the others, and put an append's --labels in place of the earlier one.
    in_use = []
    if settings["labels"] not in LABEL_WORDS:
        in_use.append("labels")
    if settings["captions"] and not several:
        in_use.append("captions")

    records = []
    for name, description in manifest.sources.items():
        own_settings = {option: settings[option] for option in PER_SOURCE}
        if "kohya" in description:
            own_settings["source_type"] = "kohya"
        elif settings["source_type"] == "kohya":
            own_settings["source_type"] = "auto"
        unnumbered = re.sub(r"-\d+$", "", name)  # The second source that was called "images" became "images-2".
        is_tar = re.match(r"(ImageNet )?tar\b", description)
        record = SourceRecord(
            name=name,
            own_name=unnumbered if unnumbered in manifest.sources else name,
            place=None,
            renamed=name == content.get("source_name"),
            settings=own_settings,
            paths=paths,
            borrowed=list(PER_SOURCE) if several else [],
            in_use=in_use,
            archives=1 if is_tar else 0,  # There may be several, but those have their folder's name.
        )
        records.append(record)
    return records


def place_of(store: Store | None) -> Place:
    if store is None:
        return []
    path = store.url if store.remote else os.path.realpath(store.root)
    return place_at(path)


def place_at(path: str) -> Place:
    return [fingerprint(part)[:8] for part in path.split("/") if part]


def shared_ending(first: Place | None, second: Place) -> int:
    """How many of their last parts two places have in common. A folder that has moved keeps some."""
    count = 0
    for ours, theirs in zip(reversed(first or []), reversed(second)):
        if ours != theirs:
            break
        count += 1
    return count
