"""Matches the entries of tables to the images of a tree."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format import columns
from shardwriter.format.checksum import checksum
from shardwriter.format.sample import COMPANIONS, add_types
from shardwriter.options import BuildOptions
from shardwriter.sources.tables.match import Matcher
from shardwriter.sources.tables.read import Entry, is_stylegans, read_labels, read_table
from shardwriter.sources.trees.tree import Tree
from shardwriter.storage import read_location

_OWN_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "dataset.json")


class Row(NamedTuple):
    captions: Sequence[str] = ()
    label: int | str | None = None
    metadata: Mapping[str, Any] = {}
    companions: Mapping[str, int] = {}  # file numbers
    stamp: int = 0


class TableUse(NamedTuple):
    matched: np.ndarray  # for each row
    complaint: str  # for when no source matches any


def is_own_table(path: str) -> bool:
    """Hugging Face's and StyleGAN's, which are found without a flag."""
    return path.rpartition("/")[2].lower() in _OWN_TABLES


class Joined:
    def __init__(
        self,
        tree: Tree,
        images: np.ndarray,
        own_tables: Sequence[int],
        source: str,
        options: BuildOptions,
        notes: Counter[str],
    ) -> None:
        self._tree, self._images, self._options, self._notes = tree, images, options, notes
        self._rows: list[bytes] = []  # as JSON, which takes a fraction of the memory of objects
        self._source = source
        self.uses: dict[str, TableUse] = {}  # of the tables that options name
        self.names: list[str] = []
        self.types: dict[str, str] = {}
        self.has_labels = False
        self.class_ids: set[str] = set()
        self.companion_columns: set[str] = set()
        self.companion_files: set[int] = set()
        for file in own_tables:
            path, data = tree.path(file), tree.reader(file)()
            if path.lower().endswith("dataset.json"):
                if not is_stylegans(data):
                    notes["other files skipped"] += 1
                    continue
                self.has_labels = True  # even if they are null: StyleGAN's numbered folders are not classes
            try:
                self._join(read_table(data, path, options, False), path, path.rpartition("/")[0])
            except OptionError as error:
                raise OptionError(f"{error}; --captions none ignores this table") from None
        for location in (one for one in options.captions or () if one != "none"):
            self._join(read_table(read_location(location, options.source_access), location, options, True), location)
        if options.labels not in ("auto", "folders", "none"):
            data = read_location(options.labels, options.source_access)
            self._join(read_labels(data, options.labels, options), options.labels)
        vars(self).pop("_matcher", None)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self._tree, self._images, self._source)

    def row(self, at: int) -> Row:
        stored = self._rows[at] if self._rows else None
        return Row(*json.loads(stored))._replace(stamp=checksum(stored)) if stored else Row()

    def _join(self, entries: Iterable[Entry], table: str, folder: str | None = None) -> None:
        """The names in a table that lies in the tree start from its `folder`."""
        names, packed = [], deque[bytes]()
        for entry in entries:
            names.append(entry.file)
            packed.append(json.dumps(entry[1:]).encode())
        if not names:
            return
        self._rows = self._rows or [b""] * len(self._images)
        pairs = self._matcher.find_all(names, table, folder)
        bounds = pairs[:, 0].searchsorted(np.arange(len(names) + 1))
        for name, start, stop in zip(names, bounds, bounds[1:]):
            self._add(Entry(name, *json.loads(packed.popleft())), pairs[start:stop, 1].tolist(), table, folder)
        matched, example = np.diff(bounds) > 0, self._tree.path(self._images[0])
        complaint = f"{table} matches no image: it names {names[0]!r}, and {self._source} has paths such as {example!r}"
        if folder is None:
            self.uses[table] = TableUse(matched, complaint)
        elif not matched.any():
            raise OptionError(complaint)
        else:
            self._notes["table rows without an image"] += int((~matched).sum())
        for ids in groupby(sorted(self.class_ids, key=str.casefold), str.casefold):
            if len(spellings := sorted(ids[1])) > 1:
                raise OptionError(
                    f"{table} has the labels {spellings[0]!r} and {spellings[1]!r}: spell a class one way"
                )
        self.names.append(table.rpartition("/")[2].partition("?")[0])

    def _add(self, entry: Entry, found: Sequence[int], table: str, folder: str | None) -> None:
        metadata, companions = dict(entry.metadata), {}
        for name in COMPANIONS:
            given = getattr(self._options, name)
            for column in [one for one in metadata if given and columns.plain(one) == columns.plain(given)]:
                self.companion_columns.add(given)
                for at in self._matcher.find(str(metadata.pop(column)), table, folder).images:
                    companions[name] = int(self._images[at])
        self.companion_files.update(companions.values())
        add_types(self.types, metadata)
        label = None if self._options.labels == "none" else entry.label
        for at in found:
            row = self.row(at)
            if None not in (label, row.label) and label != row.label:
                raise OptionError(f"{table} gives {entry.file} two labels, {row.label!r} and {label!r}")
            captions = list(dict.fromkeys([*row.captions, *entry.captions]))
            merged = [captions, row.label if label is None else label, {**metadata, **row.metadata}]
            self._rows[at] = json.dumps([*merged, {**row.companions, **companions}]).encode()
            self.has_labels |= label is not None
            self.class_ids.update([label] if isinstance(label, str) else [])
