"""Include and exclude lists."""

import fnmatch
import os
import re
from collections.abc import Collection, Sequence

from shardwriter.building.classes import parse_numbers
from shardwriter.errors import OptionError
from shardwriter.format.captions import lines_of
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.tables.read import text_of
from shardwriter.sources.trees.tree import clean_path
from shardwriter.storage import read_location, redact


def is_list_file(value: str) -> bool:
    return "://" in value or (os.path.isfile(os.path.expanduser(value)) and not is_image_name(value))


class Sieve:
    def __init__(self, options: BuildOptions) -> None:
        self._include = _lists(options.include or (), "--include", options)
        self._exclude = _lists(options.exclude or (), "--exclude", options)
        self._positions = None
        if options.positions:
            self._positions = set(
                parse_numbers(" ".join(_lines(options.positions, "--positions", options)), "--positions")
            )

    def takes(self, root: str, path: str, position: int) -> bool:
        takes = self._positions is None or position in self._positions
        # Every list is asked, because each keeps track of its entries that have matched.
        if self._include:
            takes &= sum(names.has(root, path) for names in self._include) > 0
        if self._exclude:
            takes &= sum(names.has(root, path) for names in self._exclude) == 0
        return takes

    def unmatched(self) -> int:
        return sum(len(names.unmatched) for names in (*self._include, *self._exclude))

    def refuse_idle_lists(self, must_match: Collection[str]) -> None:
        """Once every input has been seen."""
        for names in (*self._include, *self._exclude):
            names.refuse_if_idle(must_match)


def _lists(given: Sequence[str], flag: str, options: BuildOptions) -> list["_Names"]:
    """Each file is a list, and the entries that are given directly make one more."""
    files = [value for value in given if is_list_file(value)]
    direct = [value for value in given if value not in files]
    groups = [[file] for file in files]
    if direct:
        groups.append(direct)
    return [_Names(group, flag, options) for group in groups]


class _Names:
    """An entry is a path, a file name, either of those without its extension, a folder, or a glob. A path
    starts from the source, or is one that leads there from here."""

    def __init__(self, given: Sequence[str], flag: str, options: BuildOptions) -> None:
        self._given, self._flag = given, flag
        self.unmatched = {line for value in given for line in _lines(value, flag, options)}
        self._entries = len(self.unmatched)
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

    def refuse_if_idle(self, must_match: Collection[str]) -> None:
        """A pattern on its own is let through: scripts pass one such as `*_thumb.jpg` in case it matches."""
        checked = [value for value in self._given if value in must_match]
        if checked and is_list_file(checked[0]):
            if self.unmatched and len(self.unmatched) == self._entries:
                raise self._idle(f"{redact(checked[0])}: none of its entries, such as {min(self.unmatched)!r}, matches")
            return
        names = [value for value in checked if not re.search(r"[*?[]", value)]
        if names and self.unmatched.issuperset(checked):
            raise self._idle(f"{names[0]} does not match")

    def _idle(self, what: str) -> OptionError:
        return OptionError(
            f"{self._flag} {what} an input: an entry is a file's name, or its path from the source. "
            "Correct it, or leave it out"
        )


def _lines(value: str, flag: str, options: BuildOptions) -> list[str]:
    if is_list_file(value):
        return list(filter(None, lines_of(text_of(read_location(value, options.source_access), value, options))))
    if value.lower().endswith((".txt", ".lst", ".list", ".csv")):
        raise OptionError(f"{flag} {value}: there is no such file")
    return [value]
