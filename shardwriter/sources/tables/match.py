"""Finds the image that a name in a table stands for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.splits import canonical, word_of
from shardwriter.sources.trees.tree import Tree, clean_path


class Match(NamedTuple):
    images: Sequence[int] = ()
    above: str = ""  # the folders of the name that lie above the source


class Matcher:
    """A name may be a whole path from another machine, a part of the path, or lack the extension."""

    def __init__(self, tree: Tree, images: np.ndarray, source: str) -> None:
        self._tree, self._images, self._source = tree, images, source
        self._by_stem: dict[str, list[int]] = {}
        for at, file in enumerate(images):
            self._by_stem.setdefault(stem_of(tree.path(file).rpartition("/")[2]).casefold(), []).append(at)

    def find_all(self, names: Sequence[str], table: str, folder: str | None) -> list[Sequence[int]]:
        """val/a.jpg is not the a.jpg of the source train/, although it ends with that path."""
        matches = [self.find(name, table, folder) for name in names]
        parents = {match.above: match.above.rpartition("/")[2] for match in matches if match.above}
        own = {above for above, parent in parents.items() if parent.casefold() == self._source.casefold()}
        if not own:
            split = canonical(word_of(self._source) or "")
            own = {
                above for above, parent in parents.items() if not split or canonical(word_of(parent) or split) == split
            }
            first: dict[int, tuple[str, str]] = {}
            for name, match in zip(names, matches):
                for at in match.images if match.above in own else ():
                    if first.setdefault(at, (match.above, name))[0] != match.above:
                        raise OptionError(
                            f"{first[at][1]!r} and {name!r} in {table} could both be {self._path(at)}: "
                            "build from the folder above them"
                        )
        return [match.images if not match.above or match.above in own else () for match in matches]

    def find(self, name: str, table: str, folder: str | None) -> Match:
        name = clean_path(name.strip())
        last = name.rpartition("/")[2].casefold()
        nearby = dict.fromkeys([*self._by_stem.get(last, ()), *self._by_stem.get(stem_of(last), ())])
        scored = {at: _agreement(name, self._path(at), folder) for at in nearby}
        if not (best := max(filter(None, scored.values()), default=None)):
            return Match()
        found = [at for at, score in scored.items() if score == best]
        if len({stem_of(self._path(at)) for at in found}) > 1:
            paths = self._path(found[0]), self._path(found[-1])
            raise OptionError(
                f"{name!r} in {table} could be {paths[0]} or {paths[1]}: give the folder in the table too"
            )
        return Match(found, "" if folder else "/".join(name.split("/")[: -best[0]]))

    def _path(self, at: int) -> str:
        return self._tree.path(self._images[at])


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
