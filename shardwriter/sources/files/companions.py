"""Masks, conditioning images and captions that lie in a folder of their own, or go by a pattern such as *_mask.png.

Such a folder may lie inside the source or anywhere else, and its paths need not start where the images' do. So pairing
tries several ways to turn an image's path into the companion's, best first, and then refuses what is ambiguous.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources.files.sidecars import NO_FILE, ByName, pair
from shardwriter.sources.tables.match import split_named_in, split_word
from shardwriter.sources.trees.folder import FolderTree, path_in
from shardwriter.sources.trees.tree import Tree, clean_path, stem_of
from shardwriter.storage import Store, open_store, redact
from shardwriter.storage.hidden import is_hidden

# By option.
ONETRAINER_SUFFIXES = {"mask": "-masklabel", "conditioning": "-condlabel"}
PLURALS = {
    "mask": "masks",
    "conditioning": "conditioning images",
    "reference": "references",
    "captions": "caption files",
}


class CompanionFolder:
    """The files that one value of --mask, --conditioning, --reference or --captions names."""

    def __init__(self, option: str, location: str, source: Tree, options: SourceOptions) -> None:
        self.option = option
        self.location = location
        self.tree = source  # or a tree of its own, if it lies elsewhere
        self.prefix = ""  # what the paths of its files start with in that tree
        self.is_source = False  # whether it is the folder that the images themselves lie in
        self.by_extension: dict[str, ByName] = {}  # Pictures of any format are under "image".
        self.found = np.empty((0, 0), np.int32)  # a row for each image, with its file of each extension or NO_FILE
        self._source = source
        self._shown = f"{flag_of(option)} {redact(location)}"

        folder, _, pattern = location.rpartition("/")
        if option == "captions" or pattern.count("*") != 1:
            folder, pattern = location, ""
        if folder:
            self._locate(folder, open_store(folder, options.source_access))
        else:
            self.is_source = True
        if option == "captions":
            self._list_captions()
        else:
            self._list_images(pattern)

    @property
    def has_files(self) -> bool:
        """It has none if `location` is no such folder, but a table or a column of one."""
        return bool(self.by_extension)

    @property
    def is_inside(self) -> bool:
        """Whether its files are files of the source's tree."""
        return self.tree is self._source

    @property
    def files(self) -> np.ndarray:
        return np.unique(np.concatenate([by_name.files for by_name in self.by_extension.values()]))

    def pair_with(self, images: np.ndarray) -> None:
        """Fills `found`."""
        columns = list(self.by_extension.values())
        self.found = np.full((len(images), len(columns)), NO_FILE, np.int32)
        for rename in self._renamings(images):
            candidates = pair(self._source, images, columns, rename)
            # An image and a file that a better way has paired stay so.
            image_is_free = (self.found == NO_FILE).all(axis=1, keepdims=True)
            both_are_free = image_is_free & ~np.isin(candidates, self.found)
            self.found[both_are_free] = candidates[both_are_free]
            if (self.found != NO_FILE).any(axis=1).all():
                break

    def has_file_for(self, at: int) -> bool:
        return bool((self.found[at] != NO_FILE).any())

    def example_of(self, unused: np.ndarray) -> str:
        """The end of the note that counts these files. None is needed where a misspelt name rejects its image."""
        return ""

    def refuse_doubtful_pairs(self, images: np.ndarray, taken: np.ndarray, split: str | None) -> None:
        """A file must not fit an image of another split too, unless the folder's name says which split it is for."""
        own_split = split_named_in(self.location.rstrip("/"))
        is_for_this_split = not split or (own_split and split_word(own_split) == split_word(split))
        for by_name, found in zip(self.by_extension.values(), self.found.T):
            rivals = taken if is_for_this_split else np.flatnonzero(np.isin(found, found[taken]))
            rivals = rivals[found[rivals] != NO_FILE]
            files = found[rivals]
            duplicates = {} if self.option == "captions" else by_name.duplicates()
            is_shared = np.bincount(files)[files] > 1
            doubtful = rivals[is_shared | np.isin(files, list(duplicates))]
            self._refuse_among(images[doubtful], found[doubtful], duplicates)

    def _refuse_among(self, images: np.ndarray, files: np.ndarray, duplicates: dict[int, int]) -> None:
        """a.jpg and a.png may share a mask. Of the masks a.jpg and a.png, an image may take the one of its own name."""
        first_image_of: dict[int, str] = {}
        for image_file, file in zip(images.tolist(), files.tolist()):
            image, path = self._source.path(image_file), self.tree.path(file)
            first_image = first_image_of.setdefault(file, image)
            if stem_of(first_image) != stem_of(image):
                raise OptionError(
                    f"{path} of {self._shown} could go with {first_image} or {image}: "
                    "give it the same subfolders as the images"
                )
            if file in duplicates and path.rpartition("/")[2] != image.rpartition("/")[2]:
                raise OptionError(
                    f"{image} could go with {path} or {self.tree.path(duplicates[file])} of {self._shown}: remove one"
                )

    def _locate(self, location: str, store: Store) -> None:
        """The location is a folder within the source's own, or a path inside its archive, or a folder elsewhere."""
        source = self._source
        within = path_in(source, store)
        if within is None:
            prefix = clean_path(location) + "/"
        elif within:
            prefix = within + "/"
        else:
            prefix = ""

        def source_paths() -> Iterator[str]:
            return map(source.path, range(len(source)))

        is_listed = within == "" or any(path.startswith(prefix) for path in source_paths())
        if within is not None or is_listed:
            self.is_source = all(path.startswith(prefix) for path in source_paths() if is_image_name(path))
        if is_listed:
            self.prefix = prefix
        else:
            # Even a folder within the source's is not in its tree where a glob gave only some of the files.
            self.tree = FolderTree(store, store.walk(is_hidden))

    def _paths(self) -> Iterator[tuple[int, str]]:
        """Each of its files, with the path from the folder down."""
        for file in range(len(self.tree)):
            path = self.tree.path(file)
            if path.startswith(self.prefix):
                yield file, path.removeprefix(self.prefix)

    def _list_captions(self) -> None:
        if self.is_source:
            return  # They are sidecars, which are read anyway.
        by_extension = {extension: ByName() for extension in (*SIDECAR_EXTENSIONS, "json")}
        for file, path in self._paths():
            stem, _, extension = path.rpartition(".")
            if stem and extension.lower() in by_extension:
                by_extension[extension.lower()].add(stem, file, preferred=extension.islower())
        self.by_extension = {extension: files for extension, files in by_extension.items() if files}

    def _list_images(self, given_pattern: str) -> None:
        suffix = ONETRAINER_SUFFIXES.get(self.option, f"_{self.option}")
        pattern = given_pattern
        if self.is_source and not pattern:
            pattern = f"*{suffix}"
        files = self._by_pattern(pattern) if pattern else self._by_name(suffix)
        if not files and self.is_source and isinstance(self.tree, FolderTree):
            # The source may be only some of a folder's files, as a glob gives them.
            self.tree = FolderTree(self.tree.store, self.tree.store.walk(is_hidden))
            files = self._by_pattern(pattern)

        if files:
            self.by_extension = {"image": files}
        elif given_pattern:
            raise OptionError(f"{self._shown} matches no image")
        elif self.is_source:
            raise OptionError(
                f"{self._shown} is the folder of the images themselves: say how the {PLURALS[self.option]} are named, "
                f"as in {flag_of(self.option)} '*_{self.option}.png', where * is the image's name without its extension"
            )

    def _by_name(self, suffix: str) -> ByName:
        """Each picture under its whole name, and under its name without the extension and OneTrainer's suffix."""
        files = ByName()
        for file, path in self._paths():
            if is_image_name(path):
                files.add(path, file)
                files.add(stem_of(path).removesuffix(suffix), file)
        return files

    def _by_pattern(self, pattern: str) -> ByName:
        """Each picture that matches, under what the * stands for. A pattern may leave out the extension."""
        files = ByName()
        before, after = clean_path(pattern).split("*")
        has_extension = is_image_name(after)
        for file, path in self._paths():
            folder, slash, name = (path if has_extension else stem_of(path)).rpartition("/")
            if is_image_name(path) and name.startswith(before) and name.lower().endswith(after.lower()):
                files.add(folder + slash + name[len(before) : len(name) - len(after)], file)
        return files

    def _renamings(self, images: np.ndarray) -> Iterator[Callable[[str], str]]:
        """The ways to turn an image's path into its companion's path in this folder, best first."""
        if self.is_source:
            yield lambda path: path.removeprefix(self.prefix)
            return
        yield lambda path: path
        if self.prefix:
            above, slash, _ = self.prefix.removesuffix("/").rpartition("/")
            parent = above + slash
            if parent:
                # set/images/a.jpg goes with set/masks/images/a.png, and then with set/masks/a.png.
                yield lambda path: path.removeprefix(parent)
                yield lambda path: path.removeprefix(parent).partition("/")[2] if path.startswith(parent) else ""
            # images/a.jpg goes with masks/a.png.
            yield lambda path: path.partition("/")[2]
        # The images are sorted, so the first and the last tell which folders they all lie in.
        first, last = (self._source.path(file).split("/")[:-1] for file in (images[0], images[-1]))
        for count in range(1, len(os.path.commonprefix([first, last])) + 1):
            yield partial(_without_first_folders, count)


def _without_first_folders(count: int, path: str) -> str:
    return path.split("/", count)[-1]
