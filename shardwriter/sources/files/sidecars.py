"""Finds the files that go with each image by name, such as a.txt or a.jpg.txt with a.jpg.

There is no object or string per file. A name is its 64-bit hash, which is called its code, and a lookup is a binary
search for the codes of all images at once.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.format.sample import string_code
from shardwriter.sources.trees.tree import Read, Tree, stem_of

NO_FILE = -1


class Sidecar(NamedTuple):
    path: str
    size: int
    stamp: int
    read: Read
    is_json: bool


class Sidecars:
    """The text and JSON files of each image, from beside it and from folders of captions."""

    def __init__(self) -> None:
        # For each extension of each tree: the tree, whether it is JSON, and the file of each image.
        self._columns: list[tuple[Tree, bool, np.ndarray]] = []
        self.has_json = False
        self.remote = False

    def add(self, tree: Tree, extensions: Sequence[str], found: np.ndarray) -> None:
        """`found` is what `pair` gives for these extensions."""
        self._columns += [(tree, extension == "json", files) for extension, files in zip(extensions, found.T)]
        self.has_json |= "json" in extensions
        self.remote |= tree.remote

    def of(self, at: int) -> list[Sidecar]:
        sidecars = []
        for tree, is_json, files in self._columns:
            file = files.item(at)
            if file != NO_FILE:
                sidecar = Sidecar(tree.path(file), tree.sizes[file], tree.stamps[file], tree.reader(file), is_json)
                sidecars.append(sidecar)
        return sidecars


class ByName:
    """File numbers by a name, such as the path without its extension."""

    def __init__(self) -> None:
        self._codes = array("Q")
        self._files = array("q")
        self._preferred = array("b")

    def __len__(self) -> int:
        return len(self._files)

    @property
    def files(self) -> np.ndarray:
        return np.frombuffer(self._files, np.int64)

    def add(self, name: str, file: int, preferred: bool = True) -> None:
        """Of several files with one name, a `preferred` one wins."""
        self._codes.append(string_code(name))
        self._files.append(file)
        self._preferred.append(preferred)

    def find(self, codes: np.ndarray, earliest: bool = False) -> np.ndarray:
        """The file for each code, or NO_FILE.

        Of several equally preferred files it is the last, since a file that was appended to a tar replaces the earlier
        one, or else the `earliest`.
        """
        if not self._files:
            return np.full(len(codes), NO_FILE, np.int32)
        known = np.frombuffer(self._codes, np.uint64)
        tie_break = -self.files if earliest else self.files
        # This sorts by code, then by preference, then by the tie break, so the last entry of a code is the winner.
        order = np.lexsort((tie_break, np.frombuffer(self._preferred, np.int8), known))
        winners = order[known.searchsorted(codes, side="right", sorter=order) - 1]
        return np.where(known[winners] == codes, self.files[winners], NO_FILE).astype(np.int32)

    def duplicates(self) -> dict[int, int]:
        """For each file that shares its name, one of the others."""
        codes = np.frombuffer(self._codes, np.uint64)
        order = np.argsort(codes)
        same_as_next = np.flatnonzero(codes[order[:-1]] == codes[order[1:]])
        first = self.files[order[same_as_next]].tolist()
        second = self.files[order[same_as_next + 1]].tolist()
        return dict(zip(first + second, second + first))


def name_codes(tree: Tree, files: np.ndarray, rename: Callable[[str], str] = str) -> np.ndarray:
    """The code of each file's path, or of what `rename` makes of it."""
    return np.fromiter(map(string_code, map(rename, tree.paths(files))), np.uint64, len(files))


def pair(
    tree: Tree, images: np.ndarray, columns: Sequence[ByName], rename: Callable[[str], str] | None = None
) -> np.ndarray:
    """A row for each image, with its file from each of `columns`, or NO_FILE.

    `rename` turns an image's path into the one to look for.
    """
    found = np.full((len(images), len(columns)), NO_FILE, np.int32)
    if not columns:
        return found
    if rename:
        names = name_codes(tree, images, rename)
        stems = name_codes(tree, images, lambda path: stem_of(rename(path)))
    else:
        names = name_codes(tree, images)
        stems = name_codes(tree, images, stem_of)
    # Of an image that an archive holds twice, the first is built, and so it gets the first sidecar.
    twice = np.flatnonzero(names[:-1] == names[1:])
    for column, files in enumerate(columns):
        found[:, column] = _by_name_or_stem(files, names, stems, earliest=False)
        if len(twice):
            found[twice, column] = _by_name_or_stem(files, names[twice], stems[twice], earliest=True)
    return found


def _by_name_or_stem(files: ByName, names: np.ndarray, stems: np.ndarray, earliest: bool) -> np.ndarray:
    """a.jpg.txt comes before a.txt, so that a.jpg and a.png can differ."""
    by_name = files.find(names, earliest)
    return np.where(by_name != NO_FILE, by_name, files.find(stems, earliest))
