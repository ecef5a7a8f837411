"""Accounts for every file of a tree, so that none is lost in silence."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shardwriter.errors import BuildError
from shardwriter.sources.trees.tree import Tree

Files = Sequence[int] | np.ndarray


class FileCount:
    """Each file is exactly one of: an image to build from, a companion of images, or counted as skipped."""

    def __init__(self, tree: Tree, notes: Counter[str]) -> None:
        self._tree, self._notes = tree, notes
        self._settled = np.zeros(len(tree), bool)
        self._images = self._companions = self._skipped = 0

    def images(self, files: Files) -> None:
        self._images += self._settle(files)

    def companions(self, files: Files) -> None:
        """Sidecars, masks and tables. One may serve many images, or be an image in its own right."""
        self._companions += self._settle(self.unsettled(files))

    def skip(self, files: Files, note: str) -> None:
        if len(files):
            self._notes[note] += len(files)
            self._skipped += self._settle(files)

    def unsettled(self, files: Files) -> np.ndarray:
        """The distinct ones among these that are not yet accounted for. -1 is no file."""
        numbers = np.asarray(files, np.int64)
        among = np.zeros(len(self._settled), bool)
        among[numbers[numbers >= 0]] = True
        return np.flatnonzero(among & ~self._settled)

    def check(self, source: str) -> None:
        if self._images + self._companions + self._skipped == len(self._tree) and self._settled.all():
            return
        lost = np.flatnonzero(~self._settled)
        example = f"{self._tree.path(lost[0])} is none of them" if len(lost) else "a file is counted twice"
        raise BuildError(
            f"{source} has {len(self._tree):,} files, but {self._images:,} images, {self._companions:,} companions "
            f"and {self._skipped:,} skipped files, and {example}. That is a fault in shardwriter: please report it"
        )

    def _settle(self, files: Files) -> int:
        self._settled[np.asarray(files, np.int64)] = True
        return len(files)
