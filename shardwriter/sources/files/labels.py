"""The labels of image files that no table gives: from synsets, folders or JSON sidecars."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from shardwriter.format.foreign import Reading
from shardwriter.options import SourceOptions
from shardwriter.sources.files import folders, json_sidecars
from shardwriter.sources.files.sidecars import Sidecars
from shardwriter.sources.files.sorting import SortedFiles
from shardwriter.sources.tables.join import Joined
from shardwriter.sources.trees.tree import Tree, stem_of

_SYNSET = re.compile(r"n\d{8}(?=$|_)")


def synset_of(name: str) -> str | None:
    match = _SYNSET.match(name)
    return match and match[0]


class FileLabels:
    def __init__(
        self, tree: Tree, files: SortedFiles, sidecars: Sidecars, options: SourceOptions, notes: Counter[str]
    ) -> None:
        self._tree, self._files, self._sidecars, self._options, self._notes = tree, files, sidecars, options, notes
        self._by_synset = False
        self.has_label_column = False  # whether a table or JSON gave labels
        self._from_json: list[int | str | None] = []
        self.by_folder: Mapping[str, str | None] = {}
        self.reading = replace(Reading.of(options), label_column="none")  # for loading the sidecars

    def settle(
        self, taken: np.ndarray, parts: folders.Parts, meanings: Mapping[str, folders.Folder], joined: Joined
    ) -> set[int | str]:
        """Decide where the labels come from, and give all that there are."""
        options = self._options
        self.has_label_column = bool(joined.labels)
        if options.labels in ("folders", "subfolders"):
            classes = folders.class_folders(parts, options.labels)
            # kohya's 3_fox and 10_fox are one class.
            self.by_folder = {folder: meanings[folder].caption or label for folder, label in classes.items()}
            return set(filter(None, self.by_folder.values()))
        if joined.has_labels or options.labels != "auto":
            return joined.labels
        if options.label_column not in (None, "none") and (labels := self._by_json()):
            self.has_label_column = True
            return labels
        if options.source_type != "kohya" and (labels := self._by_names(taken, parts)):
            return labels
        return self._by_json() if options.label_column is None else set()

    def of(self, at: int, folder: str, name: str) -> int | str | None:
        if self._from_json:
            return self._from_json[at]
        label = self.by_folder.get(folder)
        return synset_of(label or name) if self._by_synset else label

    def _by_json(self) -> set[int | str]:
        if self._sidecars.has_json:
            reading = Reading.of(self._options)
            labels = json_sidecars.read_labels(len(self._files.images), self._sidecars, reading)
            if any(label is not None for label in labels):
                self._from_json, self.reading = labels, reading
        return {label for label in self._from_json if label is not None}

    def _by_names(self, taken: np.ndarray, parts: folders.Parts) -> set[int | str]:
        self.by_folder = folders.class_folders(parts, "auto")
        classes = set(filter(None, self.by_folder.values()))
        if classes and self._are_shards(classes, taken):
            self._notes["numbered folders taken for shards, which --labels folders would make classes"] = len(classes)
            self.by_folder, classes = {}, set()
        note = "classes made of subfolders, which --labels subfolders would tell apart"
        self._notes[note] = folders.classes_with_subfolders(parts, self.by_folder)

        synsets: set[int | str] = set()
        for label, name in self._classes_and_names(taken):
            if not (synset := synset_of(label or name)):
                return set(classes)
            synsets.add(synset)
        self._by_synset = True
        return synsets

    def _are_shards(self, classes: set[str], taken: np.ndarray) -> bool:
        if not all(map(str.isdecimal, classes)):
            return False
        return bool(classes & self._files.shard_folders) or all(
            folders.is_numbered_after_its_folder(label, stem_of(name)) for label, name in self._classes_and_names(taken)
        )

    def _classes_and_names(self, taken: np.ndarray) -> Iterator[tuple[str, str]]:
        for at in taken.data:
            folder, _, name = self._tree.path(self._files.images[at]).rpartition("/")
            yield self.by_folder.get(folder) or "", name
