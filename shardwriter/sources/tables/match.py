"""Finds the image that a name in a table stands for."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.sample import string_code
from shardwriter.sources.splits import canonical, word_of
from shardwriter.sources.tables.table import without_caption_number
from shardwriter.sources.trees.tree import Tree, clean_path, stem_of


class Match(NamedTuple):
    images: Sequence[int] = ()
    above: str = ""  # the folders of the name that lie above the source


class Matcher:
    """A name may be a whole path from another machine, a part of the path, or lack the extension."""

    def __init__(self, tree: Tree, images: np.ndarray, source: str, other_sources: Collection[str]) -> None:
        self._other_sources = {name.casefold() for name in other_sources}
        self._tree, self._images, self._source = tree, images, source
        stems = (string_code(stem_of(tree.path(file).rpartition("/")[2]).casefold()) for file in images)
        codes = np.fromiter(stems, np.uint64, len(images))
        order = np.argsort(codes, kind="stable")
        self._order, self._codes = order.data, codes[order].data

    def find_all(self, names: Sequence[str], splits: Sequence[str], table: str, folder: str | None) -> np.ndarray:
        """Pairs of a name's number and an image, in order. val/a.jpg is not the a.jpg of the source train/,
        although it ends with that path."""
        found, aboves = array("i"), {"": 0}
        for number, name in enumerate(names):
            match = self.find(name, splits[number], table, folder)
            for at in match.images:
                found.extend((number, at, aboves.setdefault(match.above, len(aboves))))
        triples = np.frombuffer(found, np.int32).reshape(-1, 3)
        parents = {number: above.rpartition("/")[2] for above, number in aboves.items() if above}
        own = {above for above, parent in parents.items() if parent.casefold() == self._source.casefold()}
        if not own:
            split = canonical(word_of(self._source) or "")
            parents = {above: one for above, one in parents.items() if one.casefold() not in self._other_sources}
            own = {
                above for above, parent in parents.items() if not split or canonical(word_of(parent) or split) == split
            }
            first: dict[int, tuple[int, int]] = {}
            for number, at, above in triples.tolist() if len(own) > 1 else ():
                if above in own and first.setdefault(at, (above, number))[0] != above:
                    raise OptionError(
                        f"{names[first[at][1]]!r} and {names[number]!r} in {table} could both be {self._path(at)}: "
                        "build from the folder above them"
                    )
        return triples[np.isin(triples[:, 2], [0, *own]), :2]

    def find(self, name: str, split: str, table: str, folder: str | None) -> Match:
        """Where each split has an image of that name, it is the one in `split`."""
        found, above = self.best(name, folder)
        if self._are_several(found) and all(any(map(word_of, self._folders(at))) for at in found):
            exactly = [at for at in found if split in self._folders(at)]
            found = exactly or [at for at in found if split_word(split) in map(split_word, self._folders(at))]
        if self._are_several(found):
            paths = self._path(found[0]), self._path(found[-1])
            raise OptionError(
                f"{name!r} in {table} could be {paths[0]} or {paths[1]}: give the folder in the table too"
            )
        return Match(found, above)

    def best(self, name: str, folder: str | None) -> Match:
        """All the images that a name fits best."""
        name = clean_path(name.strip())
        if "#" in name:
            name = without_caption_number(name)
        last = name.rpartition("/")[2].casefold()
        nearby = dict.fromkeys([*self._with_stem(last), *self._with_stem(stem_of(last))])
        scored = {at: _agreement(name, self._path(at), folder) for at in nearby}
        if not (best := max(filter(None, scored.values()), default=None)):
            return Match()
        found = [at for at, score in scored.items() if score == best]
        return Match(found, "" if folder else "/".join(name.split("/")[: -best[0]]))

    def _are_several(self, found: Sequence[int]) -> bool:
        """a.jpg and a.png may share a row."""
        return len(found) > 1 and len({stem_of(self._path(at)) for at in found}) > 1

    def _folders(self, at: int) -> list[str]:
        return self._path(at).split("/")[:-1]

    def _with_stem(self, stem: str) -> Sequence[int]:
        code = string_code(stem)
        return self._order[bisect_left(self._codes, code) : bisect_right(self._codes, code)]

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


def _agreement(name: str, path: str, folder: str | None) -> tuple[int, bool, bool, bool] | None:
    """How well a name fits a path, if one ends with the other. The first is the number of parts in common."""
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
