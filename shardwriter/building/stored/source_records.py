"""What a dataset remembers of each of its sources: which one it is, and how it is read."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwriter.format.checksum import fingerprint
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import COMPANIONS
from shardwriter.options import CAPTIONS, INPUTS, LABEL_WORDS, BuildOptions
from shardwriter.storage import Store

# The options that each source has for itself. All others hold for the whole dataset.
PER_SOURCE = (*BuildOptions().settings(INPUTS, CAPTIONS), "labels", "label_column", *COMPANIONS)

Place = list[str]
"""A checksum of each part of a folder's path. That tells folders apart, and gives no path away."""


@dataclass
class SourceRecord:
    name: str  # in the dataset, and so in its keys
    own_name: str  # as it is found, which --source-name or a namesake may have changed
    place: Place | None  # None if an earlier release added it
    renamed: bool  # whether --source-name gave it its name
    settings: dict[str, Any]  # of PER_SOURCE, as a manifest stores them
    paths: dict[str, list[str | None]]  # the ways back to the local files among them
    list_marks: list[list[str]] = field(default_factory=list)  # for each --exclude, what it is known by if it moves
    borrowed: list[str] = field(default_factory=list)  # the options that nobody has given for this source in particular
    in_use: list[str] = field(default_factory=list)  # the options whose tables, folders or column gave it something
    limit_group: str = ""  # sources that one command added share its --limit
    former_places: list[Place] = field(default_factory=list)  # the entries of its lists may still lead there
    archives: int = 0  # how many tars or other archives hold it


def stored_records(manifest: Manifest, settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[SourceRecord]:
    """Oldest first. The first release kept one set of settings, which may have been meant for any of the sources."""
    if "records" in inputs:
        return [SourceRecord(**record) for record in inputs["records"]]
    own = {option: settings[option] for option in PER_SOURCE}
    paths = {option: ways for option, ways in inputs.get("paths", {}).items() if option in PER_SOURCE}
    several = len(manifest.sources) > 1
    # It added an append's --captions to the others, and put an append's --labels in place of the earlier one.
    in_use = [] if own["labels"] in LABEL_WORDS else ["labels"]
    if own["captions"] and not several:
        in_use.append("captions")
    records = []
    for name, description in manifest.sources.items():
        stem = re.sub(r"-\d+$", "", name)
        record = SourceRecord(name, name, None, name == inputs.get("source_name"), dict(own), paths, in_use=in_use)
        if stem in manifest.sources:
            record.own_name = stem
        if several:
            record.borrowed = list(PER_SOURCE)
        if "kohya" in description:
            record.settings["source_type"] = "kohya"
        elif own["source_type"] == "kohya":
            record.settings["source_type"] = "auto"
        if re.match(r"(ImageNet )?tar\b", description):
            record.archives = 1  # or several, but those have their folder's name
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
