"""--repeats: how often an epoch delivers the inputs that a glob matches."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from shardwriter.errors import OptionError
from shardwriter.values import glob_and_count


def matching_rules(rules: Sequence[str], source: str, path: str) -> list[str]:
    """A glob may match the file's name, its path or one of its folders, with or without the source's name in front."""
    parts = path.split("/")
    names = [parts[-1], *_paths_along(parts), *_paths_along([source, *parts])]
    return [rule for rule in rules if any(_matches(name, glob_and_count(rule)[0]) for name in names)]


def refuse_unmatched(rules: Iterable[str]) -> None:
    for rule in sorted(rules):
        raise OptionError(
            f"--repeats {rule} matches no input: a glob is for a file's name, or for its path or folder from the "
            "source, as in 'faces/*=3'. Correct it, or leave it out"
        )


def _paths_along(parts: Sequence[str]) -> list[str]:
    return list(accumulate(parts, lambda folder, part: f"{folder}/{part}"))


def _matches(name: str, glob: str) -> bool:
    glob = glob.removeprefix("./").rstrip("/")
    return name == glob or fnmatchcase(name, glob)  # A name may have brackets in it.
