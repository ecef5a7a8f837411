"""Sorts the files of a tree into images, sidecars and tables, by their names."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.imaging.formats import is_image, is_image_name
from shardwriter.options import SourceOptions
from shardwriter.sources.files.companions import ONETRAINER_SUFFIXES, CompanionFolder
from shardwriter.sources.files.sidecars import ByName
from shardwriter.sources.tables.find import FoundTable, is_own_table
from shardwriter.sources.trees.file_count import FileCount
from shardwriter.sources.trees.tree import Tree, stem_of

_ARCHIVE_EXTENSIONS = ("zip", "tar", "tgz", "gz", "7z", "rar")
_COMPANION_SUFFIXES = (*ONETRAINER_SUFFIXES.values(), "_mask")


class SortedFiles(NamedTuple):
    """Files go by their numbers in the tree."""

    images: np.ndarray  # in the order of their paths
    sidecars: dict[str, ByName]  # by extension
    tables: list[int]  # those that are found without an option
    named_like_companions: list[int]  # the images whose names end as a mask's or a conditioning image's do
    shard_folders: set[str]  # the names of the folders that img2dataset has written statistics for


def sort_files(
    tree: Tree,
    named: Sequence[FoundTable],
    folders: Sequence[CompanionFolder],
    options: SourceOptions,
    count: FileCount,
) -> SortedFiles:
    """Passes over the `named` tables and the files of `folders`. Files of no use are counted as skipped."""
    reads_metadata = "none" not in (options.captions or ())
    sidecars = {extension: ByName() for extension in SIDECAR_EXTENSIONS}
    if reads_metadata:
        sidecars["json"] = ByName()
    images = array("q")
    tables, named_like_companions, shard_folders = [], [], set()
    skipped: dict[str, array[int]] = defaultdict(lambda: array("q"))
    longest_path = 1
    # Whatever else lies in a folder of masks is no sample either.
    mask_folders = tuple(
        one.prefix for one in folders if one.is_inside and one.option != "captions" and not one.is_source
    )

    to_sort = _files_not_named_by_options(tree, named, folders)
    for file, path in zip(to_sort.data, tree.paths(to_sort)):
        stem = stem_of(path)
        if mask_folders and path.startswith(mask_folders):
            skipped["other files skipped"].append(file)
        elif is_image_name(path) or (stem == path and _is_image_by_content(tree, file)):
            images.append(file)
            if len(path) > longest_path or not path.isascii():
                longest_path = max(longest_path, len(_sortable(path)))
            if stem.endswith(_COMPANION_SUFFIXES):
                named_like_companions.append(file)
        else:
            extension = path[len(stem) + 1 :].lower()
            if extension not in SIDECAR_EXTENSIONS and reads_metadata and is_own_table(path):
                tables.append(file)
            elif extension in sidecars:
                sidecars[extension].add(stem, file, preferred=path.endswith(extension))  # a.txt wins over a.TXT.
            elif extension in _ARCHIVE_EXTENSIONS:
                skipped["archives skipped"].append(file)
            else:
                skipped["other files skipped"].append(file)
        if path.endswith("_stats.json"):
            shard_folders.add(path.removesuffix("_stats.json").rpartition("/")[2])

    for note, files in skipped.items():
        count.skip(files, note)
    unsorted = np.array(images, np.int32)
    paths = np.fromiter(map(_sortable, tree.paths(unsorted)), f"S{longest_path}", len(images))
    return SortedFiles(
        images=unsorted[np.argsort(paths, kind="stable")],
        sidecars={extension: files for extension, files in sidecars.items() if files},
        tables=sorted(tables, key=tree.path),
        named_like_companions=named_like_companions,
        shard_folders=shard_folders,
    )


def _files_not_named_by_options(
    tree: Tree, named: Sequence[FoundTable], folders: Sequence[CompanionFolder]
) -> np.ndarray:
    is_named = np.zeros(len(tree), bool)
    is_named[[table.file for table in named if table.file is not None]] = True
    for folder in folders:
        if folder.is_inside:
            is_named[folder.files] = True
    return np.flatnonzero(~is_named)


def _sortable(path: str) -> bytes:
    return path.encode("utf-8", "surrogatepass")


def _is_image_by_content(tree: Tree, file: int) -> bool:
    """For a file without an extension, in a tree that can read one file by itself."""
    if tree.sequential:
        return False
    try:
        return is_image(tree.reader(file)())
    except Rejected:
        return False
