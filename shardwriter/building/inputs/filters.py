"""Include and exclude lists."""

import fnmatch
import os
import re
from collections.abc import Collection, Mapping, Sequence

from shardwriter.building.inputs.classes import parse_numbers
from shardwriter.building.stored.source_records import Place, place_at
from shardwriter.errors import OptionError
from shardwriter.format.captions import lines_of
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources import Source
from shardwriter.sources.tables.read import text_of
from shardwriter.sources.trees.tree import clean_path, stem_of
from shardwriter.storage import read_location, redact


def is_list_file(value: str) -> bool:
    return "://" in value or (os.path.isfile(os.path.expanduser(value)) and not is_image_name(value))


class Sieve:
    def __init__(self, options_of: Mapping[str, BuildOptions], former_places: Mapping[str, list[Place]]) -> None:
        """Each source has its own lists. One that several have is read once, and may match in any of them.

        `former_places` says, by a source's root, where it lay before."""
        self._former_places = {clean_path(root): places for root, places in former_places.items()}
        self._all: dict[tuple[str, ...], _Names] = {}
        self._include = {name: self._lists(own.include or (), "--include", own) for name, own in options_of.items()}
        self._exclude = {name: self._lists(own.exclude or (), "--exclude", own) for name, own in options_of.items()}
        self._positions = {
            name: set(parse_numbers(" ".join(_lines(own.positions, "--positions", own)), "--positions"))
            for name, own in options_of.items()
            if own.positions
        }

    def _lists(self, given: Sequence[str], flag: str, options: BuildOptions) -> list["_Names"]:
        """Each file is a list, and the entries that are given directly make one more."""
        files = [value for value in given if is_list_file(value)]
        direct = [value for value in given if value not in files]
        groups = [[file] for file in files]
        if direct:
            groups.append(direct)
        for group in groups:
            if (flag, *group) not in self._all:
                self._all[flag, *group] = _Names(group, flag, options, self._former_places)
        return [self._all[flag, *group] for group in groups]

    def takes(self, source: Source, path: str, position: int) -> bool:
        name = source.name
        takes = name not in self._positions or position in self._positions[name]
        # Every list is asked, because each keeps track of its entries that have matched.
        if include := self._include[name]:
            takes &= sum(names.has(source.root, path) for names in include) > 0
        if exclude := self._exclude[name]:
            takes &= sum(names.has(source.root, path) for names in exclude) == 0
        return takes

    def unmatched(self) -> int:
        return sum(len(names.unmatched) for names in self._all.values())

    def refuse_idle_lists(self, must_match: Collection[str]) -> None:
        """Once every input has been seen."""
        for names in self._all.values():
            names.refuse_if_idle(must_match)


class _Names:
    """An entry is a path, a file name, either of those without its extension, a folder, or a glob. A path
    starts from the source, or leads there from any folder, so that it holds wherever an update is run."""

    def __init__(
        self, given: Sequence[str], flag: str, options: BuildOptions, former_places: Mapping[str, list[Place]]
    ) -> None:
        self._given, self._flag, self._former_places = given, flag, former_places
        self.unmatched = {line for value in given for line in _lines(value, flag, options)}
        self._entries = len(self.unmatched)
        self._forms = {
            clean_path(form).rstrip("/"): line for line in self.unmatched for form in (os.path.abspath(line), line)
        }
        # In a file's long list, a name with brackets is just a name.
        self._glob_lines = {
            line for line in self.unmatched if "*" in line or (line in given and re.search(r"[?[]", line))
        }
        self._by_root: dict[str, tuple[dict[str, str], list[tuple[re.Pattern[str], str]]]] = {}

    def _seen_from(self, root: str) -> tuple[dict[str, str], list[tuple[re.Pattern[str], str]]]:
        """The entries and the globs, also as full paths where they start with the last folders of `root`, or of
        where it lay before."""
        if root not in self._by_root:
            parts, exact = root.split("/"), dict(self._forms)
            endings = tuple("/".join(parts[start:]) + "/" for start in range(len(parts))) if root else ()
            for form, line in self._forms.items():
                inner = re.sub(r"^(\.\./)+", "", form) if form.startswith("../") else form
                if inner.startswith(endings):
                    exact |= {f"{root}/{inner.removeprefix(one)}": line for one in endings if inner.startswith(one)}
                for place in self._former_places.get(root, ()):
                    exact |= {f"{root}/{rest}": line for rest in _below(place, inner)}
            globs = [
                (re.compile(fnmatch.translate(one)), line) for one, line in exact.items() if line in self._glob_lines
            ]
            self._by_root[root] = exact, globs
        return self._by_root[root]

    def has(self, root: str, path: str) -> bool:
        parts, root = path.split("/"), clean_path(root)
        exact, globs = self._seen_from(root)
        names = [path, stem_of(path), *("/".join(parts[:end]) for end in range(1, len(parts)))]
        names += [parts[-1], stem_of(parts[-1]), *(f"{root}/{name}" for name in names)]
        found = {exact[name] for name in names if name in exact}
        found.update(line for glob, line in globs if any(map(glob.match, (path, parts[-1], f"{root}/{path}"))))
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


def _below(place: Place, path: str) -> list[str]:
    """What is left of a path that starts with the last folders of a place."""
    parts, marks = path.split("/"), place_at(path)
    return ["/".join(parts[count:]) for count in range(1, len(parts)) if marks[:count] == place[-count:]]


def _lines(value: str, flag: str, options: BuildOptions) -> list[str]:
    if is_list_file(value):
        return list(filter(None, lines_of(text_of(read_location(value, options.source_access), value, options))))
    if value.lower().endswith((".txt", ".lst", ".list", ".csv")):
        raise OptionError(f"{flag} {value}: there is no such file")
    return [value]
