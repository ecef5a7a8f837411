"""--include, --exclude and --positions: which of a source's records are taken."""

import copy
import fnmatch
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardwriter.building.inputs.classes import parse_numbers
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.settings.local_paths import is_list_file
from shardwriter.building.stored.source_records import Place, place_at
from shardwriter.errors import OptionError
from shardwriter.format.captions import lines_of
from shardwriter.options import SourceOptions
from shardwriter.sources import Source
from shardwriter.sources.tables.read import text_of
from shardwriter.sources.trees.tree import clean_path, stem_of
from shardwriter.storage import read_location, redact


class Filters:
    """The lists of every source. One that several have is read once, and may match in any of them.

    It notes which entries have matched, since a list of which none does is most likely a slip.
    """

    def __init__(self, sources: Sequence[GivenSource]) -> None:
        self._former_places = {clean_path(one.source.root): one.record.former_places for one in sources}
        self._read: dict[tuple[str, ...], _PathList] = {}
        self._include = {one.name: self._lists("--include", one.options.include, one.options) for one in sources}
        self._exclude = {one.name: self._lists("--exclude", one.options.exclude, one.options) for one in sources}
        self._unmatched = {paths: set(paths.entries) for paths in self._read.values()}
        self._positions: dict[str, set[int]] = {}
        for one in sources:
            if one.options.positions:
                lines = _entries(one.options.positions, "--positions", one.options)
                self._positions[one.name] = set(parse_numbers(" ".join(lines), "--positions"))

    def _lists(self, flag: str, values: Sequence[str] | None, options: SourceOptions) -> list["_PathList"]:
        """Each file is a list, and the entries that are given directly make one more."""
        files = [value for value in values or () if is_list_file(value)]
        direct = [value for value in values or () if value not in files]
        groups = [[file] for file in files]
        if direct:
            groups.append(direct)
        for group in groups:
            if (flag, *group) not in self._read:
                self._read[flag, *group] = _PathList(flag, group, options, self._former_places)
        return [self._read[flag, *group] for group in groups]

    def copy(self) -> "Filters":
        """One that notes its further matches apart from this one."""
        other = copy.copy(self)
        other._unmatched = {paths: set(entries) for paths, entries in self._unmatched.items()}
        return other

    def apply_to(self, source: Source) -> bool:
        return bool(source.name in self._positions or self._include[source.name] or self._exclude[source.name])

    def takes(self, source: Source, path: str, position: int) -> bool:
        name = source.name
        takes = name not in self._positions or position in self._positions[name]
        # Every list is asked even if the answer is known, so that all matches are noted.
        if self._include[name] and not self._is_in(self._include[name], source.root, path):
            takes = False
        if self._exclude[name] and self._is_in(self._exclude[name], source.root, path):
            takes = False
        return takes

    def note_matches(self, source: Source, path: str) -> None:
        """For a file that is no input, which a list may name all the same."""
        self._is_in([*self._include[source.name], *self._exclude[source.name]], source.root, path)

    def _is_in(self, lists: Sequence["_PathList"], root: str, path: str) -> bool:
        found = False
        for paths in lists:
            if entries := paths.entries_for(root, path):
                self._unmatched[paths] -= entries
                found = True
        return found

    def unmatched(self) -> int:
        return sum(map(len, self._unmatched.values()))

    def refuse_unmatched_lists(self, must_match: Collection[str]) -> None:
        """Once every input has been seen. `must_match` are the values of the flags that this goes for."""
        for paths, unmatched in self._unmatched.items():
            paths.refuse_if_unmatched(unmatched, must_match)


class _Lookup(NamedTuple):
    """The entries of a list, in every form that they may take in one source."""

    exact: dict[str, str]  # the entry, by form
    globs: list[tuple[re.Pattern[str], str]]  # each with its entry


class _PathList:
    """An entry is a path, a file name, either of those without its extension, a folder, or a glob.

    A path starts from the source, or leads there from any folder, so that it holds wherever an update is run.
    """

    def __init__(
        self, flag: str, values: Sequence[str], options: SourceOptions, former_places: Mapping[str, list[Place]]
    ) -> None:
        """`former_places` says, by a source's root, where it lay before."""
        self._flag = flag
        self._values = values
        self._former_places = former_places
        self.entries = {entry for value in values for entry in _entries(value, flag, options)}
        self._forms = {}
        self._globs = set()
        for entry in self.entries:
            for form in (os.path.abspath(entry), entry):
                self._forms[clean_path(form).rstrip("/")] = entry
            # In a file's long list, a name with brackets is just a name.
            if "*" in entry or (entry in values and re.search(r"[?[]", entry)):
                self._globs.add(entry)
        self._lookups: dict[str, _Lookup] = {}

    def entries_for(self, root: str, path: str) -> set[str]:
        """Those that match the file `path` of the source in the folder `root`."""
        root = clean_path(root)
        if root not in self._lookups:
            self._lookups[root] = self._lookup_for(root)
        exact, globs = self._lookups[root]

        parts = path.split("/")
        file_name = parts[-1]
        folders = ["/".join(parts[:end]) for end in range(1, len(parts))]
        from_source = [path, stem_of(path), *folders]
        forms = [*from_source, file_name, stem_of(file_name), *(f"{root}/{form}" for form in from_source)]
        found = {exact[form] for form in forms if form in exact}
        for glob, entry in globs:
            if glob.match(path) or glob.match(file_name) or glob.match(f"{root}/{path}"):
                found.add(entry)
        return found

    def _lookup_for(self, root: str) -> _Lookup:
        """An entry that starts with the last folders of `root`, or of where it lay before, also gets its full path."""
        parts = root.split("/") if root else []
        endings = tuple("/".join(parts[start:]) + "/" for start in range(len(parts)))
        exact = dict(self._forms)
        for form, entry in self._forms.items():
            while form.startswith("../"):
                form = form.removeprefix("../")
            if form.startswith(endings):
                exact |= {f"{root}/{form.removeprefix(one)}": entry for one in endings if form.startswith(one)}
            for place in self._former_places.get(root, ()):
                exact |= {f"{root}/{rest}": entry for rest in _below(place, form)}
        globs = [(re.compile(fnmatch.translate(form)), entry) for form, entry in exact.items() if entry in self._globs]
        return _Lookup(exact, globs)

    def refuse_if_unmatched(self, unmatched: set[str], must_match: Collection[str]) -> None:
        """A pattern on its own is let through: scripts pass one such as `*_thumb.jpg` in case it matches."""
        checked = [value for value in self._values if value in must_match]
        if checked and is_list_file(checked[0]):
            if unmatched and unmatched == self.entries:
                raise self._refusal(f"{redact(checked[0])}: none of its entries, such as {min(unmatched)!r}, matches")
            return
        names = [value for value in checked if not re.search(r"[*?[]", value)]
        if names and unmatched.issuperset(checked):
            raise self._refusal(f"{names[0]} does not match")

    def _refusal(self, what: str) -> OptionError:
        return OptionError(
            f"{self._flag} {what} an input: an entry is a file's name, or its path from the source. "
            "Correct it, or leave it out"
        )


def _below(place: Place, path: str) -> list[str]:
    """What is left of a path that starts with the last folders of a place."""
    parts, marks = path.split("/"), place_at(path)
    return ["/".join(parts[count:]) for count in range(1, len(parts)) if marks[:count] == place[-count:]]


def _entries(value: str, flag: str, options: SourceOptions) -> list[str]:
    if is_list_file(value):
        text = text_of(read_location(value, options.source_access), value, options)
        return [line for line in lines_of(text) if line]
    if value.lower().endswith((".txt", ".lst", ".list", ".csv")):
        raise OptionError(f"{flag} {value}: there is no such file")
    return [value]
