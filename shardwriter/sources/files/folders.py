"""What the folders of a tree mean: splits, shards, classes, or kohya's repeats."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.sources.splits import choose_split, split_folders

KOHYA_FOLDER = re.compile(r"(\d+)_(.*)", re.DOTALL)
MAX_REPEATS = 1000  # a larger number is a year or a date

_SHARD_NUMBER = re.compile(r"[_ .-]*\d+(?:[_-]of[_-]\d+)?")

Parts = dict[str, list[str]]  # for each folder of images, the parts of its path that may mean something


class Folder(NamedTuple):
    repeats: int = 1
    caption: str = ""


def parts_of(folders: Iterable[str]) -> Parts:
    return {folder: folder.split("/") if folder else [] for folder in folders}


def without_shard_numbers(parts: Parts, archives: Collection[str]) -> Parts:
    """Several tars are folders of their names. But 000.tar and 001.tar are no classes, and train-0.tar and
    train-1.tar are one split. ImageNet's tars, whose numbers are classes, stay apart."""
    plain = {}
    for archive in archives:
        *above, name = archive.split("/")
        if not re.fullmatch(r"n\d{8}", name):
            plain[archive] = (*above, _SHARD_NUMBER.sub("", name))
    series: dict[tuple[str, ...], list[str]] = {}
    for archive, form in plain.items():
        series.setdefault(form, []).append(archive.rpartition("/")[2])
    if len(series) == len(plain) or not all(map(_is_series_of_shards, series.values())):
        return parts
    renamed = dict(parts)
    for folder, some in parts.items():
        for depth in range(1, len(some) + 1):
            if above_and_name := plain.get("/".join(some[:depth])):
                repeats_its_name = some[depth : depth + 1] == [some[depth - 1]]  # 000.tar holds 000/
                renamed[folder] = [*filter(None, above_and_name), *some[depth + repeats_its_name :]]
    return renamed


def _is_series_of_shards(names: list[str]) -> bool:
    """Shards are counted, and F-16 beside F-22 is not. Nor is class_1 a shard."""
    if len(names) == 1:
        return True
    if re.search("class|label|categor", names[0], re.IGNORECASE):
        return False
    numbers = [re.findall(r"\d+", re.sub(r"[_-]of[_-]\d+", "", name))[-1:] or ["0"] for name in names]
    counted = sorted(int(number) for (number,) in numbers)
    is_padded = any(len(number) > 2 and number.startswith("0") for (number,) in numbers)
    return is_padded or counted == list(range(counted[0], counted[0] + len(names)))


def in_split(parts: Parts, asked: str | None, source: str) -> tuple[Parts, str | None]:
    """The folders of the chosen split, each without the split's own name."""
    for depth in range(max(map(len, parts.values()), default=0)):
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


def class_folders(parts: Parts, labels: str) -> dict[str, str | None]:
    """A class is the first folder in which paths differ, or with `labels="subfolders"` all from there on.
    With "auto" there are classes only where that gives every image one."""
    shared = len(os.path.commonprefix(list(parts.values())))
    if labels != "auto" and len(parts) == 1:
        shared = max(shared - 1, 0)
    below = {folder: some[shared:] for folder, some in parts.items()}
    if labels == "auto" and not all(below.values()):
        return dict.fromkeys(parts)
    whole = labels == "subfolders" or (labels == "auto" and all(map(_is_under_its_initial, below.values())))
    return {folder: "/".join(some if whole else some[:1]) or None for folder, some in below.items()}


def _is_under_its_initial(parts: list[str]) -> bool:
    """Places and SUN sort their classes by letter: a/abbey, b/bakery/shop."""
    return len(parts) > 1 and bool(re.match(r"([a-z])/\1[a-z]", "/".join(parts)))


def classes_with_subfolders(parts: Parts, classes: Mapping[str, str | None]) -> int:
    """How many classes have their images in several folders, and none in their own."""
    paths = {("/" + "/".join(parts[folder]), label) for folder, label in classes.items() if label}
    sizes = Counter(label for _, label in paths)
    direct = {label for path, label in paths if path.endswith(f"/{label}")}
    return sum(size > 1 and label not in direct for label, size in sizes.items())


def is_numbered_after_its_folder(folder: str, stem: str) -> bool:
    """Tools fill numbered folders with numbered files: img2dataset 00001/000010000, StyleGAN 00001/img00001000
    and FFHQ 01000/01234. Numbered classes, such as GTSRB's 00001/00000_00000, do not look like that."""
    number = stem.removeprefix("img")
    if len(folder) != 5 or not number.isdecimal():
        return False
    return number.startswith(folder) if len(number) > 5 else number[:-3] + "000" == folder


def kohya_folders(parts: Parts, source: str) -> dict[str, Folder]:
    """`10_red fox` repeats its images 10 times, and captions those that have no caption."""
    folders = {}
    own = [] if any(KOHYA_FOLDER.fullmatch(part) for some in parts.values() for part in some) else [source]
    for folder, some in parts.items():
        matches = list(filter(None, map(KOHYA_FOLDER.fullmatch, [*reversed(some), *own])))
        match = next((one for one in matches if float(one[1]) <= MAX_REPEATS), None)
        if matches and not match:
            raise OptionError(
                f"the folder {matches[0][0]!r:.100} would repeat its images more than {MAX_REPEATS:,} times, which is "
                f"the limit: if its name starts with a date, put the repeats in front, as in 1_{matches[0][0]:.100}"
            )
        folders[folder] = Folder(int(match[1]), match[2].strip()) if match else Folder()
    if set(folders.values()) == {Folder()}:
        raise OptionError(f"{source} has no folder named like 10_name, so it is not --source-type kohya")
    return folders
