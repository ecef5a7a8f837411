"""Matches the entries of tables to the images of a tree."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.checksum import checksum
from shardwriter.format.sample import COMPANIONS, add_types
from shardwriter.options import BuildOptions
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.tables import columns
from shardwriter.sources.tables.read import Entry, read_labels, read_table
from shardwriter.sources.trees.tree import Tree, clean_path
from shardwriter.storage import read_location

_OWN_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "dataset.json")


class Row(NamedTuple):
    captions: Sequence[str] = ()
    label: int | str | None = None
    metadata: Mapping[str, Any] = {}
    companions: Mapping[str, int] = {}  # file numbers
    stamp: int = 0


def is_own_table(path: str) -> bool:
    """Hugging Face's and StyleGAN's, which are found without a flag."""
    return path.rpartition("/")[2].lower() in _OWN_TABLES


class Joined:
    def __init__(
        self, tree: Tree, images: np.ndarray, own_tables: Sequence[int], options: BuildOptions, notes: Counter[str]
    ) -> None:
        self._tree, self._images, self._options, self._notes = tree, images, options, notes
        self._rows: list[bytes] = []  # as JSON, which takes a fraction of the memory of objects
        self._by_stem: dict[str, list[int]] = {}
        self.names: list[str] = []
        self.types: dict[str, str] = {}
        self.has_labels = False
        self.class_ids: set[str] = set()
        self.companion_columns: set[str] = set()
        self.companion_files: set[int] = set()
        for file in own_tables:
            path, data = tree.path(file), tree.reader(file)()
            if path.lower().endswith("dataset.json"):
                if b'"labels"' not in data:
                    notes["other files skipped"] += 1
                    continue
                self.has_labels = True  # even if they are null: StyleGAN's numbered folders are not classes
            self._join(read_table(data, path, options, False), path, path.rpartition("/")[0])
        for location in options.captions or ():
            self._join(read_table(read_location(location, options.source_access), location, options, True), location)
        if options.labels not in ("auto", "folders", "none"):
            data = read_location(options.labels, options.source_access)
            self._join(read_labels(data, options.labels, options), options.labels)
        self._by_stem.clear()

    def row(self, at: int) -> Row:
        stored = self._rows[at] if self._rows else None
        return Row(*json.loads(stored))._replace(stamp=checksum(stored)) if stored else Row()

    def _join(self, entries: Sequence[Entry], table: str, folder: str | None = None) -> None:
        """The names in a table that lies in the tree start from its `folder`."""
        if not self._rows:
            self._rows = [b""] * len(self._images)
            for at, file in enumerate(self._images):
                self._by_stem.setdefault(stem_of(self._tree.path(file).rpartition("/")[2]).casefold(), []).append(at)
        missed = [entry for entry in entries if not self._add(entry, table, folder)]
        if entries and len(missed) == len(entries):
            raise OptionError(
                f"{table} matches no image: it names {missed[0].file!r}, and the images have paths such as "
                f"{self._tree.path(self._images[0])!r}"
            )
        for ids in groupby(sorted(self.class_ids, key=str.casefold), str.casefold):
            if len(spellings := sorted(ids[1])) > 1:
                raise OptionError(
                    f"{table} has the labels {spellings[0]!r} and {spellings[1]!r}: spell a class one way"
                )
        self._notes["table rows without an image"] += len(missed)
        self.names.append(table.rpartition("/")[2].partition("?")[0])

    def _add(self, entry: Entry, table: str, folder: str | None) -> bool:
        metadata, companions = dict(entry.metadata), {}
        for name in COMPANIONS:
            given = getattr(self._options, name)
            for column in [one for one in metadata if given and columns.plain(one) == columns.plain(given)]:
                self.companion_columns.add(given)
                for at in self._find(str(metadata.pop(column)), table, folder):
                    companions[name] = int(self._images[at])
        self.companion_files.update(companions.values())
        add_types(self.types, metadata)
        label = None if self._options.labels == "none" else entry.label
        found = self._find(entry.file, table, folder)
        for at in found:
            row = self.row(at)
            if None not in (label, row.label) and label != row.label:
                raise OptionError(f"{table} gives {entry.file} two labels, {row.label!r} and {label!r}")
            captions = list(dict.fromkeys([*row.captions, *entry.captions]))
            merged = [captions, row.label if label is None else label, {**metadata, **row.metadata}]
            self._rows[at] = json.dumps([*merged, {**row.companions, **companions}]).encode()
            self.has_labels |= label is not None
            self.class_ids.update([label] if isinstance(label, str) else [])
        return bool(found)

    def _find(self, name: str, table: str, folder: str | None) -> list[int]:
        """A name may be a whole path from another machine, a part of the path, or lack the extension."""
        name = clean_path(name.strip())
        last = name.rpartition("/")[2].casefold()
        nearby = dict.fromkeys([*self._by_stem.get(last, ()), *self._by_stem.get(stem_of(last), ())])
        scored = {at: _agreement(name, self._tree.path(self._images[at]), folder) for at in nearby}
        best = max(filter(None, scored.values()), default=None)
        found = [at for at, score in scored.items() if best and score == best]
        paths = [self._tree.path(self._images[at]) for at in found]
        if len(set(map(stem_of, paths))) > 1:
            raise OptionError(
                f"{name!r} in {table} could be {paths[0]} or {paths[-1]}: give the folder in the table too"
            )
        return found


def _agreement(name: str, path: str, folder: str | None) -> tuple[int, bool, bool, bool] | None:
    """How well a table's name fits a path: one must end with the other."""
    if folder and not name.startswith(".."):
        if not path.startswith(folder + "/"):
            return None
        path = path[len(folder) + 1 :]
    named = name.split("/")
    for whole in (True, False):
        parts = (path if whole else stem_of(path)).split("/")
        shared = min(len(named), len(parts))
        if [one.casefold() for one in named[-shared:]] == [one.casefold() for one in parts[-shared:]]:
            return shared, whole, len(named) == len(parts), named[-shared:] == parts[-shared:]
    return None
