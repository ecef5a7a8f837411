"""The labels of image files that no table gives: from folders, from ImageNet's synsets, or from JSON sidecars."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardwriter.format.foreign import Reading
from shardwriter.options import SourceOptions
from shardwriter.sources.files import folders, json_sidecars
from shardwriter.sources.files.choose import Choice
from shardwriter.sources.files.sidecars import Sidecars
from shardwriter.sources.files.sorting import SortedFiles
from shardwriter.sources.tables.join import Joined
from shardwriter.sources.trees.tree import Tree, stem_of

_SYNSET = re.compile(r"n\d{8}(?=$|_)")


def synset_of(name: str) -> str | None:
    """The id of an ImageNet class that a folder's or file's name starts with, such as n01440764."""
    match = _SYNSET.match(name)
    return match[0] if match else None


class FileLabels:
    """`settle` decides where the labels come from. After that, `of` gives each image's."""

    def __init__(
        self, tree: Tree, files: SortedFiles, sidecars: Sidecars, options: SourceOptions, notes: Counter[str]
    ) -> None:
        self._tree, self._files, self._sidecars = tree, files, sidecars
        self._options, self._notes = options, notes
        self._by_synset = False
        self._by_image: list[int | str | None] = []  # from JSON
        self.by_folder: Mapping[str, str | None] = {}
        self.has_label_column = False  # whether a table or JSON gave labels
        # How the sidecars are to be loaded. Unless the labels come from there, a label in them stays metadata.
        self.reading = replace(Reading.of(options), label_column="none")

    def settle(self, choice: Choice, joined: Joined) -> set[int | str]:
        """Returns all the labels that there are. The first of the places below that has any gives them."""
        options = self._options
        self.has_label_column = bool(joined.labels)
        if options.labels in ("folders", "subfolders"):
            classes = folders.class_folders(choice.parts, options.labels)
            # kohya's 3_fox and 10_fox are one class.
            self.by_folder = {folder: choice.folders[folder].caption or label for folder, label in classes.items()}
            return set(filter(None, self.by_folder.values()))
        if joined.has_labels or options.labels != "auto":
            return joined.labels

        if options.label_column not in (None, "none"):
            labels = self._from_json()
            if labels:
                self.has_label_column = True
                return labels
        if options.source_type != "kohya":
            labels = self._from_names(choice)
            if labels:
                return labels
        return self._from_json() if options.label_column is None else set()

    def of(self, at: int, folder: str, name: str) -> int | str | None:
        if self._by_image:
            return self._by_image[at]
        label = self.by_folder.get(folder)
        return synset_of(label or name) if self._by_synset else label

    def _from_json(self) -> set[int | str]:
        if not self._sidecars.has_json:
            return set()
        reading = Reading.of(self._options)
        by_image = json_sidecars.read_labels(len(self._files.images), self._sidecars, reading)
        labels = {label for label in by_image if label is not None}
        if labels:
            self._by_image, self.reading = by_image, reading
        return labels

    def _from_names(self, choice: Choice) -> set[int | str]:
        """Synsets, if each image has one in the name of its folder or else in its own, and otherwise the folders."""
        self.by_folder = folders.class_folders(choice.parts, "auto")
        classes = set(filter(None, self.by_folder.values()))
        if classes and self._are_shards(classes, choice):
            self._notes["numbered folders taken for shards, which --labels folders would make classes"] = len(classes)
            self.by_folder, classes = {}, set()
        note = "classes made of subfolders, which --labels subfolders would tell apart"
        self._notes[note] = folders.classes_with_subfolders(choice.parts, self.by_folder)

        synsets: set[int | str] = set()
        for label, name in self._classes_and_names(choice):
            synset = synset_of(label or name)
            if synset is None:
                return set(classes)
            synsets.add(synset)
        self._by_synset = True
        return synsets

    def _are_shards(self, classes: set[str], choice: Choice) -> bool:
        """Whether these folders only hold a dataset's files some thousands at a time."""
        if not all(map(str.isdecimal, classes)):
            return False
        if classes & self._files.shard_folders:
            return True
        images = self._classes_and_names(choice)
        return all(folders.is_numbered_after_its_folder(label, stem_of(name)) for label, name in images)

    def _classes_and_names(self, choice: Choice) -> Iterator[tuple[str, str]]:
        """For each image that is taken, its folder's class (empty if that has none) and its file's name."""
        for at in choice.taken.data:
            folder, _, name = self._tree.path(self._files.images[at]).rpartition("/")
            yield self.by_folder.get(folder) or "", name
