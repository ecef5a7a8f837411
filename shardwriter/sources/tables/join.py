"""Gives each image of a tree what the tables say of it."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format import headers
from shardwriter.format.sample import COMPANIONS, add_types
from shardwriter.options import LABEL_WORDS, SourceOptions
from shardwriter.sources.packed import PackedTexts
from shardwriter.sources.splits import word_of
from shardwriter.sources.tables.entries import is_companion_column
from shardwriter.sources.tables.find import FoundTable
from shardwriter.sources.tables.image_rows import ImageRows, Row, RowContent
from shardwriter.sources.tables.json_tables import is_stylegans
from shardwriter.sources.tables.match import Matcher, split_named_in
from shardwriter.sources.tables.read import read_labels, read_table
from shardwriter.sources.tables.references import NamedReferences
from shardwriter.sources.tables.table import Entry, NoFileColumnError, names_an_image
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.tree import Tree


class TableUse(NamedTuple):
    """What one source made of a table that an option names. A build's sources may share such a table."""

    matched: np.ndarray  # for each row, whether it names an image of this source
    complaint: str  # the error to raise if no source matches any row


class _JoinedTable(NamedTuple):
    found: FoundTable
    images: np.ndarray  # those that it has rows for
    error: OptionError | None = None


class _ReadEntries(NamedTuple):
    """A table's entries, before they are matched with images."""

    first_entry: int  # the number that the first of them has in `ImageRows`
    names: Sequence[str]
    splits: Sequence[str]
    names_others: np.ndarray  # for each, whether its metadata may name other images, such as a mask
    types: dict[str, str]  # of the metadata


class Joined:
    """Images go by their positions in `images`. Tables are joined to those of every split, so that all splits
    number their classes alike. `settle` then checks them against the split that is built."""

    def __init__(
        self, tree: Tree, images: np.ndarray, source: str, options: SourceOptions, notes: Counter[str]
    ) -> None:
        self._tree = tree
        self._images = images
        self._source = source
        self._options = options
        self._notes = notes
        self._rows = ImageRows(len(images))
        self._tables: list[_JoinedTable] = []
        self._not_tables: list[int] = []  # files called dataset.json that are not StyleGAN's
        self._labelled = np.zeros(len(images), bool)
        self._is_stylegans = False
        self._companions: set[int] = set()  # images that the column of --mask or --conditioning names
        self._named_by: dict[int, str] = {}  # images that another column names, with that column
        self.uses: dict[str, TableUse] = {}  # of the tables that options name
        self.other_sources: Collection[str] = ()  # of the same build, which a table's paths may name
        self.names: list[str] = []  # of the tables that were joined
        self.types: dict[str, str] = {}  # of the metadata
        self.has_labels = False
        self.labels: set[int | str] = set()
        self.companion_options: set[str] = set()  # "mask" and "conditioning", if they name a column
        self.references = NamedReferences(options.reference or ())

    def join(self, tables: Iterable[FoundTable]) -> None:
        """A fault in a table that no option names waits for `settle`, since the table may belong to another split."""
        for found in tables:
            try:
                self._join_table(found)
            except MemoryError:
                raise OptionError(f"{found.name} does not fit in memory: split it into several tables") from None
            except OptionError as error:
                if found.option:
                    raise
                self._tables.append(_JoinedTable(found, np.empty(0, int), error))
        vars(self).pop("_matcher", None)  # This frees the cached matcher, which has an entry for every image.

    @property
    def has_tables(self) -> bool:
        return bool(self._tables)

    def row(self, at: int) -> Row:
        return self._rows.row(at)

    def companions(self) -> list[int]:
        """The images that serve only as masks, conditioning or references. In a chain of edits, one is a sample."""
        named = self._companions | self.references.images
        return [at for at in named if not self.row(at).companions and not self.references.has_row(at)]

    def named_by_other_columns(self) -> dict[str, list[int]]:
        """By column, the images that it names and that have no row of their own."""
        by_column: dict[str, list[int]] = {}
        for at, column in self._named_by.items():
            if not self.row(at).text and at not in self._companions and at not in self.references.images:
                by_column.setdefault(column, []).append(at)
        return by_column

    def settle(self, in_split: np.ndarray, split: str | None, count: FileCount) -> None:
        """Count the tables' files, and raise their faults. `in_split` says of each image whether it is built."""
        self.has_labels = self._is_stylegans or bool(self._labelled[in_split].any())
        count.skip(self._not_tables, "other files skipped")
        options_in_use = {table.found.option for table in self._tables if in_split[table.images].any()}
        for table in self._tables:
            self._count_or_raise(table, split, count)
            if split and len(table.images) and table.found.option not in options_in_use:
                self._mark_as_unused(table, split)

    def _count_or_raise(self, table: _JoinedTable, split: str | None, count: FileCount) -> None:
        files = [] if table.found.file is None else [table.found.file]
        folders = (table.found.folder or "").split("/")
        if table.error is None:
            count.companions(files)
        elif split and split not in folders and any(map(word_of, folders)):
            count.skip(files, f"tables outside the split {split}")
        elif not files and isinstance(table.error, NoFileColumnError | _NoMatchError):
            self._notes["tables beside the archive that name none of its images"] += 1
        else:
            raise OptionError(f"{table.error}; --captions none ignores this table")

    def _mark_as_unused(self, table: _JoinedTable, split: str) -> None:
        """The table names only images of other splits, so it has matched nothing that is built."""
        location = table.found.location
        if not location:
            return
        example = self._tree.path(self._images[table.images[0]])
        its_split = next(filter(word_of, example.split("/")), None)
        remedy = f"pass --split {its_split}" if its_split else "build from that image's folder"
        self.uses[location] = TableUse(
            np.zeros_like(self.uses[location].matched),
            f"{table.found.name} names only images outside the split {split}, such as {example}: {remedy}",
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
        del data  # The reader can then free it once it has the text.
        self._tables.append(_JoinedTable(found, self._join_entries(entries, found)))

    def _join_entries(self, entries: Iterable[Entry], found: FoundTable) -> np.ndarray:
        """Add the entries to their images' rows, and give those images."""
        # Which image a name means can depend on all the other names, so all entries are read first.
        read = self._read_entries(entries, found)
        names = read.names
        if not names:
            return np.empty(0, int)
        pairs = self._matcher.find_all(names, read.splits, found.name, found.folder)
        name_of_pair, image_of_pair = pairs.T
        self._note_use(found, np.bincount(name_of_pair, minlength=len(names)) > 0, names[0])

        # An image's first entry is its row as it stands, unless that entry names other images.
        is_first = np.zeros(len(pairs), bool)
        is_first[np.unique(image_of_pair, return_index=True)[1]] = True
        is_whole = is_first & self._rows.are_without_row(image_of_pair) & ~read.names_others[name_of_pair]
        self._assign(image_of_pair[is_whole], read.first_entry + name_of_pair[is_whole])
        self._merge_entries(read, pairs[~is_whole], found)
        self.references.end_table()

        self.types |= {key: kind for key, kind in read.types.items() if key not in self.types}
        _refuse_two_spellings(self.labels, found.name)
        self.names.append(found.base_name)
        return np.array(image_of_pair)

    def _read_entries(self, entries: Iterable[Entry], found: FoundTable) -> _ReadEntries:
        options, first_entry = self._options, self._rows.entry_count
        names, names_others = PackedTexts(), bytearray()
        splits: list[str] = []
        types: dict[str, str] = {}
        split_of_table = split_named_in(found.name) or options.split or "train"
        takes_labels = options.labels not in ("none", "folders", "subfolders")
        has_companions = bool(options.mask or options.conditioning or options.reference)
        for name, captions, label, metadata in entries:
            names.append(name)
            self._rows.add_entry(captions, label if takes_labels else None, metadata)
            if not metadata:
                splits.append(split_of_table)
                names_others.append(has_companions)
                continue
            splits.append(_split_of_row(metadata) or split_of_table)
            names_others.append(has_companions or any(map(_names_other_images, metadata)))
            if not has_companions:  # Their columns leave the metadata.
                add_types(types, metadata)
        return _ReadEntries(first_entry, names, splits, np.frombuffer(names_others, bool), types)

    def _assign(self, images: np.ndarray, entries: np.ndarray) -> None:
        self._rows.assign(images, entries)
        labels = self._rows.labels_of(entries)
        self._labelled[images] = [label is not None for label in labels]
        self.labels.update(label for label in set(labels) if label is not None)

    def _merge_entries(self, read: _ReadEntries, pairs: np.ndarray, found: FoundTable) -> None:
        """One at a time, those of these `pairs`, and those that name other images even if they have none themselves."""
        name_of_pair, image_of_pair = pairs.T
        numbers = np.union1d(name_of_pair, np.flatnonzero(read.names_others))
        starts, stops = name_of_pair.searchsorted(numbers), name_of_pair.searchsorted(numbers, side="right")
        name_of_image = {}
        if self._options.mask or self._options.conditioning or self._options.reference:
            name_of_image = {at: read.names[number] for number, at in pairs.tolist()}
        for number, start, stop in zip(numbers.data, starts.data, stops.data):
            captions, label, metadata, _ = self._rows.entry(read.first_entry + number)
            metadata = dict(metadata)
            images = image_of_pair[start:stop].tolist()
            companions = self._take_companions(metadata, images, name_of_image, found, read.splits[number])
            find = partial(self._named_images, name_of_image, found, read.splits[number])
            self.references.take(metadata, images, find)
            add_types(read.types, metadata)
            self._note_named_images(metadata, found)
            content = RowContent(captions, label, metadata, companions)
            for at in images:
                self._merge(at, read, number, content, found)

    def _note_use(self, found: FoundTable, matched: np.ndarray, first_name: str) -> None:
        example = self._tree.path(self._images[0])
        complaint = (
            f"{found.name} matches no image: it names {first_name!r:.200}, "
            f"and {self._source} has paths such as {example!r}"
        )
        if found.location:  # The rows that are left may be for another source.
            self.uses[found.location] = TableUse(matched, complaint)
        elif matched.any():
            self._notes["table rows without an image"] += int((~matched).sum())
        else:
            raise _NoMatchError(complaint)

    def _note_named_images(self, metadata: Mapping[str, Any], found: FoundTable) -> None:
        for column in filter(_names_other_images, metadata):
            value = metadata[column]
            for name in filter(names_an_image, value if isinstance(value, list) else [value]):
                self._named_by.update(dict.fromkeys(self._matcher.best(name, found.folder).images, column))

    def _merge(self, at: int, read: _ReadEntries, number: int, new: RowContent, found: FoundTable) -> None:
        """Adds the entry of this `number` to the row of the image `at`."""
        old = RowContent.parse(self.row(at).text)
        if new.label is not None and old.label is not None and new.label != old.label:
            raise OptionError(f"{found.name} gives {read.names[number]} two labels, {old.label!r} and {new.label!r}")
        merged = RowContent(
            captions=list(dict.fromkeys([*old.captions, *new.captions])),
            label=old.label if new.label is None else new.label,
            metadata={**new.metadata, **old.metadata},
            companions={**old.companions, **new.companions},
        )
        self._rows.replace(at, read.first_entry + number, merged)
        if new.label is not None:
            self._labelled[at] = True
            self.labels.add(new.label)

    def _take_companions(
        self,
        metadata: dict[str, Any],
        images: Sequence[int],
        name_of_image: Mapping[int, str],
        found: FoundTable,
        split: str,
    ) -> dict[str, int]:
        """The files that the columns of --mask and --conditioning name. Those columns leave the metadata."""
        companions = {}
        for option in COMPANIONS:
            given = getattr(self._options, option)
            if not given:
                continue
            for column in [one for one in metadata if is_companion_column(one, given)]:
                self.companion_options.add(option)
                name = str(metadata.pop(column))
                for at in self._named_images(name_of_image, found, split, name):
                    if at in images and option == "mask":
                        raise OptionError(
                            f"{found.name} makes {name} its own mask: pass --mask with the column of the masks, "
                            "or --mask alpha for an image's transparency"
                        )
                    companions[option] = int(self._images[at])
                    self._companions.add(at)
        return companions

    def _named_images(self, name_of_image: Mapping[int, str], found: FoundTable, split: str, name: str) -> list[int]:
        """If masks/a.jpg is not there, the image a.jpg must not stand in for it."""
        images = self._matcher.find(name, split, found.name, found.folder).images
        return [at for at in images if name_of_image.get(at, name) == name]


class _NoMatchError(OptionError):
    pass


def _refuse_two_spellings(labels: Iterable[int | str], table: str) -> None:
    class_ids = sorted((label for label in labels if isinstance(label, str)), key=_spelt_plainly)
    for _, alike in groupby(class_ids, _spelt_plainly):
        spellings = sorted(alike)
        if len(spellings) > 1:
            raise OptionError(f"{table} has the labels {spellings[0]!r} and {spellings[1]!r}: spell a class one way")


def _spelt_plainly(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _split_of_row(metadata: Mapping[str, Any]) -> str | None:
    for column, value in metadata.items():
        if column.lower() in ("split", "set", "subset", "partition") and isinstance(value, str) and word_of(value):
            return sys.intern(value)  # Millions of rows then share a few strings.
    return None


@lru_cache(maxsize=1024)
def _names_other_images(column: str) -> bool:
    """Hugging Face's columns of images end in _file_name."""
    return bool(re.search(r"filenames?$|mask|conditioning", headers.plain(column)))
