"""Gives each image of a tree what the tables say of it."""

import json
import re
import sys
import unicodedata
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format import columns
from shardwriter.format.checksum import checksum
from shardwriter.format.sample import COMPANIONS, add_types
from shardwriter.options import LABEL_WORDS, SourceOptions
from shardwriter.sources.splits import word_of
from shardwriter.sources.tables.entries import is_companion_column
from shardwriter.sources.tables.find import FoundTable
from shardwriter.sources.tables.json_tables import is_stylegans
from shardwriter.sources.tables.match import Matcher, split_named_in
from shardwriter.sources.tables.read import read_labels, read_table
from shardwriter.sources.tables.table import Entry, NoFileColumnError, names_an_image
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.tree import Tree


class Row(NamedTuple):
    captions: Sequence[str] = ()
    label: int | str | None = None
    metadata: Mapping[str, Any] = {}
    companions: Mapping[str, int] = {}  # file numbers
    stamp: int = 0


class TableUse(NamedTuple):
    matched: np.ndarray  # for each row
    complaint: str  # for when no source matches any


class _Outcome(NamedTuple):
    found: FoundTable
    images: np.ndarray  # those that it has rows for
    error: OptionError | None = None


class Joined:
    """Images go by their positions in `images`. Tables are joined to those of every split, so that all splits
    number their classes alike. `settle` then checks them against the split that is built."""

    def __init__(
        self, tree: Tree, images: np.ndarray, source: str, options: SourceOptions, notes: Counter[str]
    ) -> None:
        self._tree, self._images, self._source, self._options, self._notes = tree, images, source, options, notes
        self._rows: list[bytes] = []  # as JSON, which takes a fraction of the memory of objects
        self._outcomes: list[_Outcome] = []
        self._not_tables: list[int] = []
        self._labelled = np.zeros(len(images), bool)
        self._is_stylegans = False
        self._companions: set[int] = set()  # images that the column of --mask or --conditioning names
        self._named_by: dict[int, str] = {}  # images that another column names, with that column
        self.uses: dict[str, TableUse] = {}  # of the tables that options name
        self.other_sources: Collection[str] = ()  # of the same build, which a table's paths may name
        self.names: list[str] = []
        self.types: dict[str, str] = {}
        self.has_labels = False
        self.labels: set[int | str] = set()
        self.companion_options: set[str] = set()  # "mask" and "conditioning", if they name a column

    def join(self, tables: Iterable[FoundTable]) -> None:
        for found in tables:
            try:
                self._join_table(found)
            except MemoryError:
                raise OptionError(f"{found.name} does not fit in memory: split it into several tables") from None
            except OptionError as error:
                if found.option:
                    raise
                self._outcomes.append(_Outcome(found, np.empty(0, int), error))
        vars(self).pop("_matcher", None)

    @property
    def has_tables(self) -> bool:
        return bool(self._outcomes)

    def row(self, at: int) -> Row:
        stored = self._rows[at] if self._rows else None
        return Row(*json.loads(stored))._replace(stamp=checksum(stored)) if stored else Row()

    def companions(self) -> list[int]:
        """The images that serve only as masks or conditioning. In a chain of edits, one is also a sample."""
        return [at for at in self._companions if not self.row(at).companions]

    def named_by_other_columns(self) -> dict[str, list[int]]:
        """By column, the images that it names and that have no row of their own."""
        by_column: dict[str, list[int]] = {}
        for at, column in self._named_by.items():
            if not self._rows[at] and at not in self._companions:
                by_column.setdefault(column, []).append(at)
        return by_column

    def settle(self, in_split: np.ndarray, split: str | None, count: FileCount) -> None:
        """`in_split` says of each image whether it is."""
        self.has_labels = self._is_stylegans or bool(self._labelled[in_split].any())
        count.skip(self._not_tables, "other files skipped")
        serving = {one.found.option for one in self._outcomes if in_split[one.images].any()}
        for found, images, error in self._outcomes:
            files = [] if found.file is None else [found.file]
            folders = (found.folder or "").split("/")
            if error and split and split not in folders and any(map(word_of, folders)):
                count.skip(files, f"tables outside the split {split}")
            elif error and not files and isinstance(error, NoFileColumnError | _NoMatchError):
                self._notes["tables beside the archive that name none of its images"] += 1
            elif error:
                raise OptionError(f"{error}; --captions none ignores this table")
            else:
                count.companions(files)
            if found.location and len(images) and found.option not in serving and split:
                example = self._tree.path(self._images[images[0]])
                other = next(filter(word_of, example.split("/")), None)
                self.uses[found.location] = TableUse(
                    np.zeros_like(self.uses[found.location].matched),
                    f"{found.name} names only images outside the split {split}, such as {example}: "
                    + (f"pass --split {other}" if other else "build from that image's folder"),
                )

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self._tree, self._images, self._source, self.other_sources)

    def _join_table(self, found: FoundTable) -> None:
        data, options = found.read(), self._options
        if found.file is not None and found.base_name.lower() == "dataset.json":
            if is_stylegans(data):
                self._is_stylegans = True  # even if its labels are null, its numbered folders are no classes
            elif not found.option:
                self._not_tables.append(found.file)
                return
        entries: Iterable[Entry]
        if found.option == "labels":
            entries = read_labels(data, found.name, options, self._notes)
        else:
            if options.labels not in LABEL_WORDS and options.label_column:
                options = replace(options, label_column="none")  # that column is in the file of labels
            entries = read_table(data, found.name, options, found.option is not None, self._notes)
        del data
        self._outcomes.append(_Outcome(found, self._join_entries(entries, found)))

    def _join_entries(self, entries: Iterable[Entry], found: FoundTable) -> np.ndarray:
        table, folder = found.name, found.folder
        tables_split = split_named_in(table) or self._options.split or "train"
        names, splits, packed = [], [], deque[bytes]()
        for entry in entries:
            names.append(entry.file)
            splits.append(_split_of_row(entry.metadata) or tables_split)
            packed.append(json.dumps(entry[1:]).encode())
        if not names:
            return np.empty(0, int)
        self._rows = self._rows or [b""] * len(self._images)
        pairs = self._matcher.find_all(names, splits, table, folder)
        bounds = pairs[:, 0].searchsorted(np.arange(len(names) + 1))
        matched, example = np.diff(bounds) > 0, self._tree.path(self._images[0])
        complaint = (
            f"{table} matches no image: it names {names[0]!r:.200}, and {self._source} has paths such as {example!r}"
        )
        if found.location:
            self.uses[found.location] = TableUse(matched, complaint)
        elif not matched.any():
            raise _NoMatchError(complaint)
        else:
            self._notes["table rows without an image"] += int((~matched).sum())

        called = {}  # what the table calls each image that has a row
        if self._options.mask or self._options.conditioning:
            called = {at: names[number] for number, at in pairs.tolist()}
        for name, split, start, stop in zip(names, splits, bounds, bounds[1:]):
            entry, images = Entry(name, *json.loads(packed.popleft())), pairs[start:stop, 1].tolist()
            metadata = dict(entry.metadata)
            companions = self._take_companions(metadata, images, called, found, split)
            self._add(entry._replace(metadata=metadata), images, companions, found)
        class_ids = sorted((label for label in self.labels if isinstance(label, str)), key=_spelt_plainly)
        for _, ids in groupby(class_ids, _spelt_plainly):
            if len(spellings := sorted(ids)) > 1:
                raise OptionError(
                    f"{table} has the labels {spellings[0]!r} and {spellings[1]!r}: spell a class one way"
                )
        self.names.append(found.base_name)
        return np.array(pairs[:, 1])

    def _add(self, entry: Entry, images: Sequence[int], companions: Mapping[str, int], found: FoundTable) -> None:
        table, metadata = found.name, entry.metadata
        for column in filter(_names_other_images, metadata):
            value = metadata[column]
            for name in filter(names_an_image, value if isinstance(value, list) else [value]):
                self._named_by.update(dict.fromkeys(self._matcher.best(name, found.folder)[0], column))
        add_types(self.types, metadata)
        label = None if self._options.labels in ("none", "folders", "subfolders") else entry.label
        for at in images:
            row = self.row(at)
            if None not in (label, row.label) and label != row.label:
                raise OptionError(f"{table} gives {entry.file} two labels, {row.label!r} and {label!r}")
            captions = list(dict.fromkeys([*row.captions, *entry.captions]))
            merged = [captions, row.label if label is None else label, {**metadata, **row.metadata}]
            self._rows[at] = json.dumps([*merged, {**row.companions, **companions}]).encode()
            if label is not None:
                self._labelled[at] = True
                self.labels.add(label)

    def _take_companions(
        self, metadata: dict[str, Any], images: Sequence[int], called: Mapping[int, str], found: FoundTable, split: str
    ) -> dict[str, int]:
        """The files that the columns of --mask and --conditioning name. Those columns leave the metadata."""
        companions = {}
        for option in COMPANIONS:
            given = getattr(self._options, option)
            for column in [one for one in metadata if is_companion_column(one, given)] if given else ():
                self.companion_options.add(option)
                name = str(metadata.pop(column))
                for at in self._matcher.find(name, split, found.name, found.folder).images:
                    if called.get(at, name) != name:
                        continue  # masks/a.jpg is not there, and the image a.jpg must not stand in for it
                    if at in images and option == "mask":
                        raise OptionError(
                            f"{found.name} makes {name} its own mask: pass --mask with the column of the masks, "
                            "or --mask alpha for an image's transparency"
                        )
                    companions[option] = int(self._images[at])
                    self._companions.add(at)
        return companions


class _NoMatchError(OptionError):
    pass


def _spelt_plainly(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _split_of_row(metadata: Mapping[str, Any]) -> str | None:
    for column, value in metadata.items():
        if column.lower() in ("split", "set", "subset", "partition") and isinstance(value, str) and word_of(value):
            return sys.intern(value)
    return None


@lru_cache(maxsize=1024)
def _names_other_images(column: str) -> bool:
    """Hugging Face's columns of images end in _file_name."""
    return bool(re.search(r"filenames?$|mask|conditioning", columns.plain(column)))
