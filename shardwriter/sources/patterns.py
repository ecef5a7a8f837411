"""Globs and brace ranges, such as shards/*.tar and shards/{00000..00099}.tar."""

import os
import re
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from shardwriter.errors import OptionError
from shardwriter.parallel import map_on_threads
from shardwriter.storage import File, Store, redact
from shardwriter.storage.hidden import is_hidden

_SPECIAL = re.compile(r"[*?[{]")
_WILDCARD = re.compile(r"[*?[]")
_REMOTE_PATTERN = re.compile(r"\*|\{.*(\.\.|,).*\}")  # In a URL, ? and [ are no wildcards by themselves.


def locate(store: Store) -> tuple[Store, list[File] | None]:
    """What a path names: a folder and None, or the folder of a file or pattern and the files that it names there."""
    if is_pattern(store):
        return matching(store)
    file = store.stat("")
    if file:
        return store.parent, [file._replace(name=store.name)]
    return store, None


def is_pattern(store: Store) -> bool:
    """A name that exists is never taken for one."""
    if store.remote:
        return bool(_REMOTE_PATTERN.search(store.root))
    return bool(_SPECIAL.search(store.url)) and not os.path.exists(store.root)


def matching(store: Store) -> tuple[Store, list[File]]:
    """The folder above the pattern, and the files in it that match."""
    parts = store.root.split("/")
    start = _first_part_of_pattern(parts, store.remote)
    folder = store.above("/".join(parts[:start]))
    pattern = "/".join(parts[start:])
    try:
        globs = list(braceexpand(pattern))
    except ValueError as error:
        raise OptionError(f"{store} does not exist, and is no pattern either: {error}") from None
    if not _WILDCARD.search(pattern):
        return folder, _look_up(folder, globs)  # A brace range needs no listing, which HTTP does not have.

    levels = None if "**" in pattern else pattern.count("/") + 1  # how many parts a path that matches has

    def matches(name: str) -> bool:
        return any(_matches(name, glob) for glob in globs)

    def is_skipped(name: str) -> bool:
        if is_hidden(name):
            return True
        shortened = "/".join(name.split("/")[:levels])
        is_too_deep = shortened != name
        if is_too_deep and matches(shortened):
            raise OptionError(f"{store} matches the folder {shortened}: pass each folder by name")
        return is_too_deep

    files = sorted(file for file in folder.walk(is_skipped) if matches(file.name))
    if not files:
        raise OptionError(f"nothing matches {store}")
    return folder, files


def _first_part_of_pattern(parts: list[str], remote: bool) -> int:
    """A local folder that exists is no part of it, even if it has brackets in its name."""
    for at, part in enumerate(parts):
        if _SPECIAL.search(part) and (remote or not os.path.isdir("/".join(parts[: at + 1]))):
            return at
    raise OptionError(f"{redact('/'.join(parts))} does not exist")


def _look_up(folder: Store, names: list[str]) -> list[File]:
    files = []
    for name, file in zip(names, list(map_on_threads(folder.stat, names, 16))):
        if file is None:
            raise OptionError(f"{folder.describe(name)} does not exist")
        files.append(file)
    return files


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
