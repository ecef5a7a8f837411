"""What the folders of a tree mean: splits, classes, or kohya's repeats."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.sources.splits import choose_split, split_folders

KOHYA_FOLDER = re.compile(r"(\d+)_(.*)", re.DOTALL)


class Folder(NamedTuple):
    label: str | None = None
    repeats: int = 1
    caption: str = ""


def in_split(folders: Collection[str], asked: str | None, source: str) -> tuple[dict[str, list[str]], str | None]:
    """The folders of the chosen split, each as its parts without the split's own name."""
    parts = {folder: folder.split("/") if folder else [] for folder in folders}
    for depth in range(max(map(len, parts.values()))):
        splits = split_folders({some[depth] for some in parts.values() if len(some) > depth})
        # Deeper down, as in cats/train and dogs/train, they are splits only if every folder has one.
        above = {tuple(some[:depth]) for some in parts.values() if len(some) > depth}
        split_above = {tuple(some[:depth]) for some in parts.values() if len(some) > depth and some[depth] in splits}
        # A lone train/ beside loose images is a folder like any other.
        if splits and above == split_above and (len(splits) > 1 or all(len(some) > depth for some in parts.values())):
            split = choose_split(splits, asked, source)
            chosen = {folder: some for folder, some in parts.items() if some[depth : depth + 1] == [split]}
            return {folder: some[:depth] + some[depth + 1 :] for folder, some in chosen.items()}, split
    if asked:
        choose_split((), asked, source)
    return parts, None


def class_folders(parts: dict[str, list[str]], insist: bool) -> dict[str, Folder]:
    """A class is the first folder in which paths differ. Unless asked for, there are classes only
    where that gives every image one."""
    shared = len(os.path.commonprefix(list(parts.values())))
    if insist and len(parts) == 1:
        shared -= 1
    labels = {folder: some[shared] if 0 <= shared < len(some) else None for folder, some in parts.items()}
    return {
        folder: Folder(label if insist or None not in labels.values() else None) for folder, label in labels.items()
    }


def kohya_folders(parts: dict[str, list[str]], source: str) -> dict[str, Folder]:
    """`10_red fox` repeats its images 10 times, and captions those that have no caption."""
    folders = {}
    own = [] if any(KOHYA_FOLDER.fullmatch(part) for some in parts.values() for part in some) else [source]
    for folder, some in parts.items():
        match = next(filter(None, map(KOHYA_FOLDER.fullmatch, [*reversed(some), *own])), None)
        folders[folder] = Folder(None, int(match[1]), match[2].strip()) if match else Folder()
    if set(folders.values()) == {Folder()}:
        raise OptionError(f"{source} has no folder named like 10_name, so it is not --source-type kohya")
    return folders
