"""References that lie in a folder: a.png for the image a.jpg, or a_0.png, a_1.png and so on.

They are paired as masks are, with a column of files for each number. The file a_1.png stands in two columns, since it
may be the second reference of a.jpg or the only one of a_1.jpg. The other files of those two images settle which.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions
from shardwriter.sources.files.companions import CompanionFolder
from shardwriter.sources.files.sidecars import NO_FILE, ByName
from shardwriter.sources.references import BAD_REFERENCE, UNNUMBERED, in_numeric_order, shown
from shardwriter.sources.source import Content, Record
from shardwriter.sources.trees.tree import Read, Tree, stem_of

# Larger numbers are part of a name, as in IMG_1234.png. Each would cost a column.
_NUMBERED = re.compile(r"(.+)_0*([12]?[0-9])")


class ReferenceFolder(CompanionFolder):
    """The keys of `by_extension` are the references' numbers here, with `UNNUMBERED` first."""

    def __init__(self, location: str, source: Tree, options: SourceOptions) -> None:
        super().__init__("reference", location, source, options)
        self._numbers = [int(number) for number in self.by_extension]
        self._first_number = 0
        self._disputed: set[int] = set()  # files that two images could have

    def _list_images(self, given_pattern: str) -> None:
        if given_pattern or self.is_source:
            super()._list_images(given_pattern)
            self.by_extension = {str(UNNUMBERED): self.by_extension["image"]}
            return
        columns = {UNNUMBERED: self._by_name(suffix="")}
        for file, path in self._paths():
            if is_image_name(path) and (match := _NUMBERED.fullmatch(stem_of(path))):
                columns.setdefault(int(match[2]), ByName()).add(match[1], file)
        self.by_extension = {str(number): files for number, files in sorted(columns.items()) if files}

    def pair_with(self, images: np.ndarray) -> None:
        super().pair_with(images)
        self._settle_rivals()
        # A folder counts from 0 or from 1, but in one way for all of its images.
        in_use = [number for number, files in zip(self._numbers, self.found.T) if (files != NO_FILE).any()]
        self._first_number = 0 if 0 in in_use else 1

    def _settle_rivals(self) -> None:
        """Gives a_1.png either to a.jpg or to a_1.jpg."""
        unnumbered, numbered = self.found[:, 0], self.found[:, 1:]
        is_rival = np.isin(numbered, unnumbered) & (numbered != NO_FILE)
        # An image that has numbered files of its own needs no other. That may free a file for the next image.
        while is_rival.any():
            has_own = ((numbered != NO_FILE) & ~is_rival).any(axis=1)
            gives_way = has_own & np.isin(unnumbered, numbered[is_rival])
            if not gives_way.any():
                break
            is_rival &= ~np.isin(numbered, unnumbered[gives_way])
            unnumbered[gives_way] = NO_FILE
        has_own = ((numbered != NO_FILE) & ~is_rival).any(axis=1, keepdims=True)
        self._disputed = set(numbered[is_rival & has_own].tolist())
        numbered[is_rival & ~has_own] = NO_FILE

    def example_of(self, unused: np.ndarray) -> str:
        """Nothing else shows that a-1.png was meant to follow a_0.png."""
        return f", such as {min(map(self.tree.path, unused.tolist()))}" if len(unused) else ""

    def files_of(self, at: int) -> list[int]:
        """Those of one image, in order. Raises Rejected if one is missing among them, or may be another image's."""
        by_number = {number: file for number, file in zip(self._numbers, self.found[at].tolist()) if file != NO_FILE}
        for file in self._disputed.intersection(by_number.values()):
            stem = stem_of(self.tree.path(file).removeprefix(self.prefix))
            raise Rejected(
                BAD_REFERENCE,
                f"{self.tree.path(file)} of {shown(self.location)} could go with the image {stem} or "
                f"{stem.rpartition('_')[0]}: number the references of {stem} too, from {stem}_{self._first_number}",
            )
        return in_numeric_order(by_number, self._first_number, self.location)


def with_reference_files(record: Record, files: Sequence[tuple[Tree, int]]) -> Record:
    """The record of an image with these references, which may come from folders and from tables."""
    # Two files may have the same size and time, so their names are a part of the stamp.
    stamps = [(tree.path(file), tree.stamps[file]) for tree, file in files]
    reads = [(tree.path(file), tree.reader(file)) for tree, file in files]
    size = record.size + sum(tree.sizes[file] for tree, file in files)
    return replace(record, stamp=f"{record.stamp} {stamps!a}", load=partial(_load, record.load, reads), size=size)


def _load(load_image: Callable[[], Content], reads: Sequence[tuple[str, Read]]) -> Content:
    content, references = load_image(), []
    for path, read in reads:
        try:
            references.append(read())
        except Rejected as rejected:
            raise Rejected(BAD_REFERENCE, f"{path}: {rejected}") from rejected
    return replace(content, references=references)
