"""Globs and brace ranges, such as shards/*.tar and shards/{00000..00099}.tar."""

import os
import re
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from shardwriter.errors import OptionError
from shardwriter.parallel import map_on_threads
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden

_MAGIC = re.compile(r"[*?[{]")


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
        return bool(re.search(r"\*|\{.*(\.\.|,).*\}", store.root))
    return bool(_MAGIC.search(store.url)) and not os.path.exists(store.root)


def matching(store: Store) -> tuple[Store, list[File]]:
    """The folder above the pattern, and the files in it that match."""
    parts = store.root.split("/")
    plain = next(
        at
        for at, part in enumerate(parts)
        if _MAGIC.search(part) and (store.remote or not os.path.isdir("/".join(parts[: at + 1])))
    )
    folder, pattern = store.above("/".join(parts[:plain])), "/".join(parts[plain:])
    try:
        patterns = list(braceexpand(pattern))
    except ValueError as error:
        raise OptionError(f"{store} does not exist, and is no pattern either: {error}") from None
    if not re.search(r"[*?[]", pattern):  # a brace range needs no listing, which HTTP does not have
        files = list(map_on_threads(folder.stat, patterns, 16))
        if None in files:
            raise OptionError(f"{folder.describe(patterns[files.index(None)])} does not exist")
        return folder, list(filter(None, files))
    depth = pattern.count("/") if "**" not in pattern else 1 << 30

    def skipped(name: str) -> bool:
        if is_hidden(name):
            return True
        parent = "/".join(name.split("/")[: depth + 1])
        if parent != name and any(_matches(parent, one) for one in patterns):
            raise OptionError(f"{store} matches the folder {parent}: pass each folder by name")
        return parent != name

    if found := [file for file in folder.walk(skipped) if any(_matches(file.name, one) for one in patterns)]:
        return folder, found
    raise OptionError(f"nothing matches {store}")


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)
