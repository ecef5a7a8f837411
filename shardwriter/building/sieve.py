"""Include and exclude lists."""

import fnmatch
import os
import re
from collections.abc import Sequence

from shardwriter.building.classes import parse_numbers
from shardwriter.errors import OptionError
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources.captions import lines_of
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.tables.read import text_of
from shardwriter.sources.trees.tree import clean_path
from shardwriter.storage import read_location


def is_list_file(value: str) -> bool:
    return "://" in value or (os.path.isfile(os.path.expanduser(value)) and not is_image_name(value))


class Sieve:
    def __init__(self, options: BuildOptions) -> None:
        self._include = options.include and _Names(options.include, "--include", options)
        self._exclude = options.exclude and _Names(options.exclude, "--exclude", options)
        self._positions = None
        if options.positions:
            self._positions = set(
                parse_numbers(" ".join(_lines(options.positions, "--positions", options)), "--positions")
            )

    def takes(self, path: str, position: int) -> bool:
        if self._positions is not None and position not in self._positions:
            return False
        return (not self._include or self._include.has(path)) and not (self._exclude and self._exclude.has(path))


class _Names:
    """An entry is a path, a file name, either of those without its extension, a folder, or a glob."""

    def __init__(self, given: Sequence[str], flag: str, options: BuildOptions) -> None:
        self._exact = {clean_path(line).rstrip("/") for value in given for line in _lines(value, flag, options)}
        globs = [fnmatch.translate(entry) for entry in self._exact if re.search(r"[*?[]", entry)]
        self._globs = re.compile("|".join(globs)) if globs else None

    def has(self, path: str) -> bool:
        parts = path.split("/")
        names = [
            path,
            stem_of(path),
            parts[-1],
            stem_of(parts[-1]),
            *("/".join(parts[:end]) for end in range(1, len(parts))),
        ]
        return not self._exact.isdisjoint(names) or bool(self._globs and any(map(self._globs.match, (path, parts[-1]))))


def _lines(value: str, flag: str, options: BuildOptions) -> list[str]:
    if is_list_file(value):
        return list(filter(None, lines_of(text_of(read_location(value, options.source_access), value, options))))
    if value.lower().endswith((".txt", ".lst", ".list", ".csv")):
        raise OptionError(f"{flag} {value}: there is no such file")
    return [value]
