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
_SHORT_FORMS = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


def canonical(split: str) -> str:
    """One spelling for each split, so that `validation` is `val`."""
    return _SHORT_FORMS.get(split.lower(), split.lower())


def choose_split(available: Collection[str], asked: str | None, source: str) -> str:
    """The split asked for. Otherwise train, or the only one that there is."""
    if asked is None and len(available) == 1:
        return next(iter(available))
    wanted = asked or "train"
    if wanted in available:
        return wanted
    matches = [name for name in available if canonical(word_of(name) or name) == canonical(wanted)]
    if len(matches) == 1:
        return matches[0]
    how_many = "more than one" if matches else "no"
    advice = f"pass --split with one of {', '.join(sorted(available))}" if available else "it has no splits"
    raise OptionError(f"{source} has {how_many} split {wanted!r}: {advice}")


def word_of(folder: str) -> str | None:
    """The word for a split in a folder's name, such as `val` in val2017."""
    match = _FOLDER.fullmatch(folder)
    return match["word"] if match else None


def split_folders(names: Collection[str]) -> set[str]:
    """Those of these sibling folders that are splits. One `train` among other names is a class."""
    by_surroundings: dict[tuple[str | None, str | None], list[re.Match[str]]] = {}
    for match in filter(None, map(_FOLDER.fullmatch, names)):
        by_surroundings.setdefault((match["before"], match["after"]), []).append(match)

    splits = set()
    for (before, after), alike in by_surroundings.items():
        name_several_splits = len({canonical(match["word"]) for match in alike}) > 1
        all_are_plain_words = len(alike) == len(names) and not before and not after
        if name_several_splits or all_are_plain_words:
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
    """The paths that belong to the chosen split, and its name, which is None if they name no splits."""
    if asked == EVERY_SPLIT:
        return list(paths), asked
    by_split: dict[str, list[str]] = {}
    for path in paths:
        by_split.setdefault(split_of_file(path), []).append(path)
    if by_split.keys() == {""} and asked is None:
        return by_split[""], None
    if "" in by_split and len(by_split) > 1:  # Beside test.tar, shards without such a name are for training.
        train = next((name for name in by_split if canonical(name) == "train"), "train")
        by_split[train] = sorted([*by_split.get(train, ()), *by_split.pop("")])
    try:
        split = choose_split(by_split.keys() - {""}, asked, source)
    except OptionError as error:
        raise OptionError(f"{error}; --split {EVERY_SPLIT} takes every file") from None
    return by_split[split], split
