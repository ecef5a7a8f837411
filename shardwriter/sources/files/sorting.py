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
from shardwriter.sources.trees.tree import Read, Tree, stem_of

_ARCHIVES = ("zip", "tar", "tgz", "gz", "7z", "rar")
_COMPANION_SUFFIXES = (*ONETRAINER_SUFFIXES.values(), "_mask")


class SortedFiles(NamedTuple):
    images: np.ndarray  # in the order of their paths
    sidecars: dict[str, ByName]  # by extension
    tables: list[int]
    like_companions: list[int]  # images that are named like another's mask
    shard_folders: set[str]  # those that img2dataset has written statistics for


def sort_files(
    tree: Tree,
    named: Sequence[FoundTable],
    folders: Sequence[CompanionFolder],
    options: SourceOptions,
    count: FileCount,
) -> SortedFiles:
    """The `named` tables and the files of these `folders` are spoken for. Files of no use are counted as skipped."""
    reads_metadata = "none" not in (options.captions or ())
    images, tables, like_companions, shard_folders, longest = array("q"), [], [], set(), 1
    sidecars = {extension: ByName() for extension in SIDECAR_EXTENSIONS}
    if reads_metadata:
        sidecars["json"] = ByName()
    skipped: dict[str, array[int]] = defaultdict(lambda: array("q"))
    spoken_for = np.zeros(len(tree), bool)
    spoken_for[[one.file for one in named if one.file is not None]] = True
    inside = [folder for folder in folders if folder.tree is tree]
    for folder in inside:
        spoken_for[folder.files] = True
    # Whatever else lies in a folder of masks is no sample either.
    apart = tuple(one.inside for one in inside if one.option != "captions" and not one.is_source)

    for file in np.flatnonzero(~spoken_for).data:
        path = tree.path(file)
        stem = stem_of(path)
        if apart and path.startswith(apart):
            skipped["other files skipped"].append(file)
        elif is_image_name(path) or (stem == path and not tree.sequential and _is_image(tree.reader(file))):
            images.append(file)
            longest = max(longest, len(_sortable(path)))
            if stem.endswith(_COMPANION_SUFFIXES):
                like_companions.append(file)
        elif (extension := path[len(stem) + 1 :].lower()) in SIDECAR_EXTENSIONS:
            sidecars[extension].add(stem, file, path.endswith(extension))
        elif reads_metadata and is_own_table(path):
            tables.append(file)
        elif extension in sidecars:
            sidecars[extension].add(stem, file, path.endswith(extension))
        else:
            skipped["archives skipped" if extension in _ARCHIVES else "other files skipped"].append(file)
        if path.endswith("_stats.json"):
            shard_folders.add(path.removesuffix("_stats.json").rpartition("/")[2])

    for note, files in skipped.items():
        count.skip(files, note)
    paths = np.fromiter((_sortable(tree.path(file)) for file in images), f"S{longest}", len(images))
    in_order_of_paths = np.array(images, np.int32)[np.argsort(paths, kind="stable")]
    sidecars = {extension: some for extension, some in sidecars.items() if some}
    return SortedFiles(in_order_of_paths, sidecars, sorted(tables, key=tree.path), like_companions, shard_folders)


def _sortable(path: str) -> bytes:
    return path.encode(errors="surrogatepass")


def _is_image(read: Read) -> bool:
    try:
        return is_image(read())
    except Rejected:
        return False
