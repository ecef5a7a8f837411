"""Finds the files that go with each image by name, without an object per file."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.format.sample import string_code
from shardwriter.sources.trees.tree import Read, Tree, stem_of


class Sidecar(NamedTuple):
    path: str
    size: int
    stamp: int
    read: Read
    is_json: bool


class Sidecars:
    """The text and JSON files of each image, from beside it and from folders of captions."""

    def __init__(self) -> None:
        self._kinds: list[tuple[Tree, bool, np.ndarray]] = []
        self.has_json = self.remote = False

    def add(self, tree: Tree, extensions: Sequence[str], found: np.ndarray) -> None:
        """`found` is what `pair` gives for these extensions."""
        self._kinds += [(tree, extension == "json", files) for extension, files in zip(extensions, found.T)]
        self.has_json |= "json" in extensions
        self.remote |= tree.remote

    def of(self, at: int) -> list[Sidecar]:
        return [
            Sidecar(tree.path(file), tree.sizes[file], tree.stamps[file], tree.reader(file), is_json)
            for tree, is_json, files in self._kinds
            if (file := files.item(at)) >= 0
        ]


class ByName:
    """File numbers by a name, such as the path without its extension."""

    def __init__(self) -> None:
        self._codes, self._files, self._preferred = array("Q"), array("q"), array("b")

    def __len__(self) -> int:
        return len(self._files)

    @property
    def files(self) -> np.ndarray:
        return np.frombuffer(self._files, np.int64)

    def add(self, name: str, file: int, preferred: bool = True) -> None:
        self._codes.append(string_code(name))
        self._files.append(file)
        self._preferred.append(preferred)

    def find(self, codes: np.ndarray, earliest: bool = False) -> np.ndarray:
        """The file for each name's `string_code`, or -1. Of several, it is the last preferred one, since a file that
        was appended to a tar replaces the earlier one, or else the `earliest`."""
        if not self._files:
            return np.full(len(codes), -1, np.int32)
        own = np.frombuffer(self._codes, np.uint64)
        order = np.lexsort((-self.files if earliest else self.files, np.frombuffer(self._preferred, np.int8), own))
        at = order[own.searchsorted(codes, side="right", sorter=order) - 1]
        return np.where(own[at] == codes, self.files[at], -1).astype(np.int32)

    def namesakes(self) -> dict[int, int]:
        """For each file that shares its name, one of the others."""
        own = np.frombuffer(self._codes, np.uint64)
        order = np.argsort(own)
        same = np.flatnonzero(own[order[1:]] == own[order[:-1]])
        first, second = self.files[order[same]].tolist(), self.files[order[same + 1]].tolist()
        return dict(zip(first + second, second + first))


def name_codes(tree: Tree, images: np.ndarray, form: Callable[[str], str]) -> np.ndarray:
    return np.fromiter((string_code(form(tree.path(file))) for file in images), np.uint64, len(images))


def pair(
    tree: Tree, images: np.ndarray, kinds: Sequence[ByName], form: Callable[[str], str] | None = None
) -> np.ndarray:
    """For each image, its file of each kind, or -1. `form` turns the image's path into the one to look for."""
    found = np.full((len(images), len(kinds)), -1, np.int32)
    if kinds:
        names = name_codes(tree, images, form or str)
        stems = name_codes(tree, images, (lambda path: stem_of(form(path))) if form else stem_of)
        # Of an image that an archive holds twice, the first is built, and so it gets the first sidecar.
        twice = np.flatnonzero(names[:-1] == names[1:])
        for number, kind in enumerate(kinds):
            found[:, number] = _own_or_shared(kind, names, stems, earliest=False)
            if len(twice):
                found[twice, number] = _own_or_shared(kind, names[twice], stems[twice], earliest=True)
    return found


def _own_or_shared(kind: ByName, names: np.ndarray, stems: np.ndarray, earliest: bool) -> np.ndarray:
    """a.jpg.txt comes before a.txt, so that a.jpg and a.png can differ."""
    own = kind.find(names, earliest)
    return np.where(own >= 0, own, kind.find(stems, earliest))
