"""Train, validation and test splits: telling them from classes, and choosing one."""

import re
from collections.abc import Collection, Iterable

from shardwriter.errors import OptionError

EVERY_SPLIT = "all"  # for shards whose names only look like splits

_WORDS = "train|training|val|valid|validation|dev|eval|test|testing"
# "train", "val2017", "seg_test" and "DIV2K_valid_HR", but not "steam_train" unless a sibling is "steam_test".
_FOLDER = re.compile(
    rf"(?:(?P<before>.+)[_ -])?(?P<word>{_WORDS})(?:[_ -]?(?:set|data|images|\d+))?(?P<after>[_ -].+|(?-i:[AB]))?",
    re.IGNORECASE,
)
_IN_FILE_NAME = re.compile(rf"(?:^|[/_. -])({_WORDS})(?=[/_. \d-])", re.IGNORECASE)
_SAME = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


def canonical(split: str) -> str:
    return _SAME.get(split.lower(), split.lower())


def choose_split(available: Collection[str], asked: str | None, source: str) -> str:
    """The split asked for. Otherwise train, or the only one that there is."""
    if asked is None and len(available) == 1:
        return next(iter(available))
    wanted = asked or "train"
    if wanted in available:
        return wanted
    matches = [name for name in available if canonical(word_of(name) or name) == canonical(wanted)]
    if len(matches) != 1:
        has = f"pass --split with one of {', '.join(sorted(available))}" if available else "it has no splits"
        raise OptionError(f"{source} has {'more than one' if matches else 'no'} split {wanted!r}: {has}")
    return matches[0]


def word_of(folder: str) -> str | None:
    match = _FOLDER.fullmatch(folder)
    return match and match["word"]


def split_folders(names: Collection[str]) -> set[str]:
    """Those of these sibling folders that are splits. One `train` among other names is a class."""
    matches = [match for name in names if (match := _FOLDER.fullmatch(name))]
    splits = set()
    for form in {match.group("before", "after") for match in matches}:
        alike = [match for match in matches if match.group("before", "after") == form]
        if len({canonical(match["word"]) for match in alike}) > 1 or (len(alike) == len(names) and not any(form)):
            splits |= {match.string for match in alike}
    return splits


def split_of_file(path: str) -> str:
    """Shard files name their split, as in data/train-00000-of-00004.parquet. Empty for one that does not."""
    # That form is the Hugging Face hub's, where a split can have any name.
    match = re.search(r"([^/]+)-\d{5}-of-\d{5}", path)
    if match and match[1] not in ("data", "shard", "part"):
        return match[1]
    words = _IN_FILE_NAME.findall(path)
    return str(words[-1]) if words else ""


def files_of_split(paths: Iterable[str], asked: str | None, source: str) -> tuple[list[str], str | None]:
    if asked == EVERY_SPLIT:
        return list(paths), asked
    by_split: dict[str, list[str]] = {}
    for path in paths:
        by_split.setdefault(split_of_file(path), []).append(path)
    if by_split.keys() == {""} and asked is None:
        return by_split[""], None
    if "" in by_split and len(by_split) > 1:  # beside test.tar, shards without such a name are for training
        train = next((name for name in by_split if canonical(name) == "train"), "train")
        by_split[train] = sorted([*by_split.get(train, ()), *by_split.pop("")])
    try:
        split = choose_split(by_split.keys() - {""}, asked, source)
    except OptionError as error:
        raise OptionError(f"{error}; --split {EVERY_SPLIT} takes every file") from None
    return by_split[split], split
