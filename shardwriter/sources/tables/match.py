"""Finds the image that a name in a table stands for.

A table was often written on another machine, so `/data/train/cats/a.jpg`, `cats/a.jpg` and `a` may all mean the
source's `cats/a.jpg`. A name fits a path if one ends with the other, and the longest fit wins. Images go by their
positions in the `images` that a `Matcher` is given.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.sample import string_code
from shardwriter.sources.splits import canonical, word_of
from shardwriter.sources.tables.table import without_caption_number
from shardwriter.sources.trees.tree import Tree, clean_path, stem_of

_NO_IMAGE = -1


class Match(NamedTuple):
    images: Sequence[int] = ()
    above: str = ""  # the folders of the name that lie above the source


class _Fit(NamedTuple):
    """How well a name fits a path. The greater of two is the better."""

    shared_parts: int
    has_extension: bool
    is_whole_path: bool
    same_case: bool


class Matcher:
    def __init__(self, tree: Tree, images: np.ndarray, source: str, other_sources: Collection[str]) -> None:
        """`source` is the name of the tree's source, and `other_sources` are those of the same build."""
        self._tree = tree
        self._images = images
        self._source = source
        self._other_sources = {name.casefold() for name in other_sources}

    @cached_property
    def _by_stem(self) -> tuple[memoryview, memoryview]:
        """The sorted checksums of the images' stems, which take far less memory than a dict, and the image of each."""
        stems = (stem_of(path.rpartition("/")[2]).casefold() for path in self._tree.paths(self._images))
        codes = np.fromiter(map(string_code, stems), np.uint64, len(self._images))
        order = np.argsort(codes, kind="stable")
        return codes[order].data, order.data  # Bisecting a memoryview is faster than an array.

    def find_all(self, names: Sequence[str], splits: Sequence[str], table: str, folder: str | None) -> np.ndarray:
        """Pairs of a name's number and an image, in order. `splits` has the split of each name's row.

        val/a.jpg is not the a.jpg of the source train/, although it ends with that path. So the part of a name that
        lies above the source, its prefix, must fit the source too."""
        exact = self._exact_images(names, folder)
        flat = array("i")
        prefix_numbers = {"": 0}
        for number in np.flatnonzero(exact == _NO_IMAGE).data:
            match = self.find(names[number], splits[number], table, folder)
            for at in match.images:
                flat.extend((number, at, prefix_numbers.setdefault(match.above, len(prefix_numbers))))
        matches = np.frombuffer(flat, np.int32).reshape(-1, 3)  # a name, an image and a prefix in each row

        last_folders = {number: prefix.rpartition("/")[2] for prefix, number in prefix_numbers.items() if prefix}
        fitting = {number for number, last in last_folders.items() if last.casefold() == self._source.casefold()}
        if not fitting:  # The source has been renamed since the table was written.
            fitting = {number for number, last in last_folders.items() if self._may_be_earlier_name(last)}
            if len(fitting) > 1:
                self._refuse_two_prefixes(matches, fitting, names, table)
        kept = np.isin(matches[:, 2], [prefix_numbers[""], *fitting])
        with_exact = np.flatnonzero(exact != _NO_IMAGE).astype(np.int32)
        pairs = np.concatenate([matches[kept, :2], np.column_stack([with_exact, exact[with_exact]])])
        return pairs[np.argsort(pairs[:, 0], kind="stable")]

    def _exact_images(self, names: Sequence[str], folder: str | None) -> np.ndarray:
        """For each name, the one image of which it is the whole path to the letter. No other image could fit better.

        Most tables are like that, and this finds their images all at once.
        """
        prefix = f"{folder}/" if folder else ""
        paths = np.fromiter(map(string_code, self._tree.paths(self._images)), np.uint64, len(self._images))
        known, first, counts = np.unique(paths, return_index=True, return_counts=True)
        # `best` would look for something else than a name with a caption's number, or with spaces around it.
        wanted = ("" if "#" in name or name != name.strip() or name[:2] == ".." else prefix + name for name in names)
        codes = np.fromiter(map(string_code, wanted), np.uint64, len(names))
        at = known.searchsorted(codes).clip(max=len(known) - 1)
        return np.where((known[at] == codes) & (counts[at] == 1), first[at], _NO_IMAGE).astype(np.int32)

    def _may_be_earlier_name(self, folder: str) -> bool:
        """Whether the source may have been called so. It was not if that is another source, or another split."""
        if folder.casefold() in self._other_sources:
            return False
        own_split, its_split = word_of(self._source), word_of(folder)
        return not own_split or not its_split or canonical(own_split) == canonical(its_split)

    def _refuse_two_prefixes(self, matches: np.ndarray, prefixes: set[int], names: Sequence[str], table: str) -> None:
        """Raise if names with two of these prefixes fit one image."""
        first_by_image: dict[int, tuple[int, int]] = {}
        for number, at, prefix in matches.tolist():
            if prefix not in prefixes:
                continue
            first_prefix, first_number = first_by_image.setdefault(at, (prefix, number))
            if first_prefix != prefix:
                raise OptionError(
                    f"{names[first_number]!r} and {names[number]!r} in {table} could both be {self._path(at)}: "
                    "build from the folder above them"
                )

    def find(self, name: str, split: str, table: str, folder: str | None) -> Match:
        """The image that a name stands for. If each split has one of that name, it is the one in `split`."""
        found, above = self.best(name, folder)
        if self._are_several(found) and all(map(self._lies_in_a_split, found)):
            exactly = [at for at in found if split in self._folders(at)]
            found = exactly or [at for at in found if split_word(split) in map(split_word, self._folders(at))]
        if self._are_several(found):
            one, other = self._path(found[0]), self._path(found[-1])
            raise OptionError(f"{name!r} in {table} could be {one} or {other}: give the folder in the table too")
        return Match(found, above)

    def best(self, name: str, folder: str | None) -> Match:
        """All the images that a name fits best."""
        name = clean_path(name.strip())
        if "#" in name:
            name = without_caption_number(name)
        last = name.rpartition("/")[2].casefold()
        candidates = dict.fromkeys([*self._with_stem(last), *self._with_stem(stem_of(last))])
        fits = {at: _fit(name, self._path(at), folder) for at in candidates}
        best = max(filter(None, fits.values()), default=None)
        if best is None:
            return Match()
        found = [at for at, fit in fits.items() if fit == best]
        above = "" if folder else "/".join(name.split("/")[: -best.shared_parts])
        return Match(found, above)

    def _are_several(self, found: Sequence[int]) -> bool:
        """a.jpg and a.png may share a row."""
        return len(found) > 1 and len({stem_of(self._path(at)) for at in found}) > 1

    def _lies_in_a_split(self, at: int) -> bool:
        return any(map(word_of, self._folders(at)))

    def _folders(self, at: int) -> list[str]:
        return self._path(at).split("/")[:-1]

    def _with_stem(self, stem: str) -> Sequence[int]:
        code = string_code(stem)
        codes, images = self._by_stem
        return images[bisect_left(codes, code) : bisect_right(codes, code)]

    def _path(self, at: int) -> str:
        return self._tree.path(self._images[at])


def split_named_in(table: str) -> str | None:
    """The split that a table is for by its name, such as captions_val2017.json or val/captions.csv."""
    for part in reversed(table.split("/")[-2:]):
        words = [word for word in re.split(r"[\W_]+", part) if word_of(word)]
        if len(words) == 1:
            return str(words[0])
    return None


def split_word(name: str) -> str:
    return canonical(word_of(name) or name)


def _fit(name: str, path: str, folder: str | None) -> _Fit | None:
    """None unless one ends with the other. `folder` is that of the tree from which the table's names start."""
    if folder and not name.startswith(".."):
        if not path.startswith(folder + "/"):
            return None
        path = path[len(folder) + 1 :]
    named = name.split("/")
    for has_extension in (True, False):
        parts = (path if has_extension else stem_of(path)).split("/")
        shared = min(len(named), len(parts))
        if [one.casefold() for one in named[-shared:]] == [one.casefold() for one in parts[-shared:]]:
            return _Fit(shared, has_extension, len(named) == len(parts), named[-shared:] == parts[-shared:])
    return None
