"""--repeats: how often an epoch delivers the inputs that a glob matches."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from shardwriter.errors import OptionError
from shardwriter.values import glob_and_count


def matching_rules(rules: Sequence[str], source: str, path: str) -> list[str]:
    """A glob may match the file's name, its path or one of its folders, with or without the source's name in front."""
    return [rule for rule in rules if _matches(glob_and_count(rule)[0], source, path)]


def refuse_unmatched(rules: Collection[str]) -> None:
    if rules:
        raise OptionError(
            f"--repeats {min(rules)} matches no input: a glob is for a file's name, or for its path or folder from the "
            "source, as in 'faces/*=3'. Correct it, or leave it out"
        )


def _matches(glob: str, source: str, path: str) -> bool:
    """No wildcard stands for the source's name, or `dog*` would take the cats in dogs_and_cats/ too."""
    glob = glob.removeprefix("./").rstrip("/")
    if glob == source:
        return True
    parts = path.split("/")
    paths = list(accumulate(parts, lambda folder, part: f"{folder}/{part}"))
    return _fits(glob, [parts[-1], *paths]) or _fits(glob.removeprefix(f"{source}/"), paths)


def _fits(glob: str, names: Sequence[str]) -> bool:
    """A name may have brackets in it, and `**/` may stand for no folder at all."""
    patterns = {glob, glob.replace("**/", "")}
    return glob in names or any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
