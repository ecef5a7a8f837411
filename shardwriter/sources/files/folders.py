"""What the folders of a tree mean: splits, shards, classes, or kohya's repeats.

Each folder that holds images starts with the parts of its path. A step that finds a meaning for a part takes it out,
and classes are told from what remains:

    photos/train/owl    ["photos", "train", "owl"]    `parts_of`
                        ["photos", "owl"]             `in_split`, which also drops the folders of other splits
                        "owl"                         `class_folders`, since all paths share "photos"
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.sources.splits import choose_split, split_folders
from shardwriter.values import MAX_REPEATS

_KOHYA_FOLDER = re.compile(r"(?P<repeats>\d+)_(?P<caption>.*)", re.DOTALL)
_SHARD_NUMBER = re.compile(r"[_ .-]*\d+(?:[_-]of[_-]\d+)?")

Parts = dict[str, list[str]]  # for each folder of images, the parts of its path that may still mean something


class Folder(NamedTuple):
    """What a folder's name says about its images."""

    repeats: int = 1
    caption: str = ""  # for those that have none
    is_regularisation: bool = False


def parts_of(folders: Iterable[str]) -> Parts:
    return {folder: folder.split("/") if folder else [] for folder in folders}


def without_shard_numbers(parts: Parts, tars: Collection[str]) -> Parts | None:
    """Takes the numbers out of the names of tars that are shards, or returns None if they are not.

    Each of several tars is a folder of its name. But 000.tar and 001.tar are no classes, and train-0.tar and
    train-1.tar are one split. ImageNet's tars, whose numbers are classes, stay apart.
    """
    unnumbered: dict[str, tuple[str, ...]] = {}  # the parts of each tar's path, without its number
    series: dict[tuple[str, ...], list[str]] = {}  # the names of the tars that differ only in their numbers
    for tar in tars:
        *above, name = tar.split("/")
        if not re.fullmatch(r"n\d{8}", name):
            unnumbered[tar] = (*above, _SHARD_NUMBER.sub("", name))
            series.setdefault(unnumbered[tar], []).append(name)
    if len(series) == len(unnumbered) or not all(map(_is_series_of_shards, series.values())):
        return None

    renamed = dict(parts)
    for folder, path in parts.items():
        for depth, name in enumerate(path, 1):
            tar = "/".join(path[:depth])
            if tar not in unnumbered:
                continue
            inside = path[depth:]
            if inside[:1] == [name]:  # 000.tar holds a folder 000/.
                inside = inside[1:]
            renamed[folder] = [*filter(None, unnumbered[tar]), *inside]
    return renamed


def _is_series_of_shards(names: list[str]) -> bool:
    """Shards have padded or consecutive numbers, unlike F-16 beside F-22. Nor is class_1 a shard."""
    if len(names) == 1:
        return True
    if re.search("class|label|categor", names[0], re.IGNORECASE):
        return False
    digits = [_last_number_in(name) for name in names]
    if any(len(number) > 2 and number.startswith("0") for number in digits):
        return True
    numbers = sorted(map(int, digits))
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _last_number_in(name: str) -> str:
    """The count in 3-of-8 is not the tar's own number."""
    numbers = re.findall(r"\d+", re.sub(r"[_-]of[_-]\d+", "", name))
    return str(numbers[-1]) if numbers else "0"


def in_split(parts: Parts, asked: str | None, source: str) -> tuple[Parts, str | None]:
    """The folders of the chosen split, each without the split's own name, and that name."""
    for depth in range(max(map(len, parts.values()), default=0)):
        splits = _splits_at(depth, parts.values())
        if splits:
            split = choose_split(splits, asked, source)
            chosen = {folder: path for folder, path in parts.items() if len(path) > depth and path[depth] == split}
            return {folder: path[:depth] + path[depth + 1 :] for folder, path in chosen.items()}, split
    if asked:
        choose_split((), asked, source)  # This raises, and says that there are no splits.
    return parts, None


def _splits_at(depth: int, paths: Collection[list[str]]) -> set[str]:
    """The names at this depth of the paths, if they are splits."""
    deep_enough = [path for path in paths if len(path) > depth]
    splits = split_folders({path[depth] for path in deep_enough})
    # Deeper down, as in cats/train and dogs/train, they are splits only if every folder above has one.
    parents = {tuple(path[:depth]) for path in deep_enough}
    parents_with_a_split = {tuple(path[:depth]) for path in deep_enough if path[depth] in splits}
    if parents != parents_with_a_split:
        return set()
    # A lone train/ beside loose images is a folder like any other.
    if len(splits) == 1 and len(deep_enough) < len(paths):
        return set()
    return splits


def class_folders(parts: Parts, labels: str) -> dict[str, str | None]:
    """Each folder's class, for a value of --labels.

    A class is the first folder in which paths differ, or with "subfolders" all from there on. With "auto" there are
    classes only where that gives every image one.
    """
    shared = len(os.path.commonprefix(list(parts.values())))
    if labels != "auto" and len(parts) == 1:
        shared = max(shared - 1, 0)  # Classes were asked for, so the only folder is one.
    below = {folder: path[shared:] for folder, path in parts.items()}
    if labels == "auto" and not all(below.values()):
        return dict.fromkeys(parts)
    if labels == "subfolders" or (labels == "auto" and all(map(_is_under_its_initial, below.values()))):
        return {folder: "/".join(path) or None for folder, path in below.items()}
    return {folder: path[0] if path else None for folder, path in below.items()}


def _is_under_its_initial(path: list[str]) -> bool:
    """Places and SUN sort their classes by letter: a/abbey, b/bakery/shop."""
    return len(path) > 1 and bool(re.match(r"([a-z])/\1[a-z]", "/".join(path)))


def classes_with_subfolders(parts: Parts, classes: Mapping[str, str | None]) -> int:
    """How many classes have their images in several folders, and none in their own."""
    paths = {("/" + "/".join(parts[folder]), label) for folder, label in classes.items() if label}
    folder_counts = Counter(label for _, label in paths)
    with_own_images = {label for path, label in paths if path.endswith(f"/{label}")}
    return sum(count > 1 and label not in with_own_images for label, count in folder_counts.items())


def is_numbered_after_its_folder(folder: str, stem: str) -> bool:
    """Whether a tool has filled numbered folders with numbered files. GTSRB's classes, 00001/00000_00000, are not."""
    number = stem.removeprefix("img")
    if len(folder) != 5 or not number.isdecimal():
        return False
    if len(number) > len(folder):
        return number.startswith(folder)  # img2dataset has 00001/000010000, and StyleGAN 00001/img00001000.
    return number[:-3] + "000" == folder  # FFHQ has 01000/01234.


def kohya_folders(parts: Parts, source: str) -> dict[str, Folder]:
    """`10_red fox` repeats its images 10 times, and captions those that have no caption."""
    has_such_folders = any(_KOHYA_FOLDER.fullmatch(name) for path in parts.values() for name in path)
    top = [] if has_such_folders else [source]  # The source may itself be such a folder.
    folders = {folder: _kohya_folder([*top, *path]) for folder, path in parts.items()}
    if set(folders.values()) == {Folder()}:
        raise OptionError(f"{source} has no folder named like 10_name, so it is not --source-type kohya")
    return folders


def _kohya_folder(path: list[str]) -> Folder:
    """The innermost name that gives repeats counts. kohya's projects and our export have regularisation in reg/."""
    matches = list(filter(None, map(_KOHYA_FOLDER.fullmatch, reversed(path))))
    for match in matches:
        if float(match["repeats"]) <= MAX_REPEATS:  # Unlike `int`, `float` takes any number of digits.
            is_regularisation = "reg" in path[: path.index(match.string)]
            return Folder(int(match["repeats"]), match["caption"].strip(), is_regularisation)
    if matches:
        name = matches[0].string
        raise OptionError(
            f"the folder {name!r:.100} would repeat its images more than {MAX_REPEATS:,} times, which is "
            f"the limit: if its name starts with a date, put the repeats in front, as in 1_{name:.100}"
        )
    return Folder()
