"""Include and exclude lists."""

import fnmatch
import os
import re
from collections.abc import Sequence

from shardwriter.building.classes import parse_numbers
from shardwriter.errors import OptionError
from shardwriter.format.captions import lines_of
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.tables.read import text_of
from shardwriter.sources.trees.tree import clean_path
from shardwriter.storage import read_location


def is_list_file(value: str) -> bool:
    return "://" in value or (os.path.isfile(os.path.expanduser(value)) and not is_image_name(value))


class Sieve:
    def __init__(self, options: BuildOptions) -> None:
        self._include = _Names(options.include, "--include", options) if options.include else None
        self._exclude = _Names(options.exclude, "--exclude", options) if options.exclude else None
        self._positions = None
        if options.positions:
            self._positions = set(
                parse_numbers(" ".join(_lines(options.positions, "--positions", options)), "--positions")
            )

    def takes(self, root: str, path: str, position: int) -> bool:
        included, excluded = (names and names.has(root, path) for names in (self._include, self._exclude))
        return (self._positions is None or position in self._positions) and included is not False and not excluded

    def unmatched(self) -> int:
        return sum(len(names.unmatched) for names in (self._include, self._exclude) if names)


class _Names:
    """An entry is a path, a file name, either of those without its extension, a folder, or a glob. A path
    starts from the source, or is one that leads there from here."""

    def __init__(self, given: Sequence[str], flag: str, options: BuildOptions) -> None:
        self.unmatched = {line for value in given for line in _lines(value, flag, options)}
        self._exact = {
            clean_path(form).rstrip("/"): line for line in self.unmatched for form in (os.path.abspath(line), line)
        }
        # In a file's long list, a name with brackets is just a name.
        globs = {line for line in self.unmatched if "*" in line or (line in given and re.search(r"[?[]", line))}
        self._globs = [
            (re.compile(fnmatch.translate(form)), line) for form, line in self._exact.items() if line in globs
        ]

    def has(self, root: str, path: str) -> bool:
        parts, root = path.split("/"), clean_path(root)
        names = [path, stem_of(path), *("/".join(parts[:end]) for end in range(1, len(parts)))]
        names += [parts[-1], stem_of(parts[-1]), *(f"{root}/{name}" for name in names)]
        found = {self._exact[name] for name in names if name in self._exact}
        found.update(line for glob, line in self._globs if any(map(glob.match, (path, parts[-1], f"{root}/{path}"))))
        self.unmatched -= found
        return bool(found)


def _lines(value: str, flag: str, options: BuildOptions) -> list[str]:
    if is_list_file(value):
        return list(filter(None, lines_of(text_of(read_location(value, options.source_access), value, options))))
    if value.lower().endswith((".txt", ".lst", ".list", ".csv")):
        raise OptionError(f"{flag} {value}: there is no such file")
    return [value]
