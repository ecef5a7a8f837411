"""Reads --class-names: a list of classes, in the forms that datasets publish.

It may be one of our datasets, JSON, a table with a header, or plain lines. Each `_from_` function reads one form, and
gives either a list of names alone or pairs of ids and names.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from shardwriter.errors import OptionError
from shardwriter.format import cells, headers
from shardwriter.format.captions import lines_of
from shardwriter.format.json_values import parse_json
from shardwriter.format.manifest import find_manifest
from shardwriter.format.names import MANIFEST
from shardwriter.options import SourceOptions
from shardwriter.sources.source import classes_named
from shardwriter.sources.tables.read import read_bytes, text_of
from shardwriter.storage import open_store

_START_OF_JSON = re.compile(r'\s*(\{|\[\s*["[{])')
# The id is a synset, a number with something after it, or whatever stands before a tab.
_ID_AND_NAME = re.compile(r"(n\d{8}|\d+(?=\s*[:,;|\t ]\s*\S)|[^\t]+(?=\t))\s*[:,;|\t ]?\s*(.*)")
_NAME_AND_NUMBER = re.compile(r"(.*[^\s:,;|])\s*[:,;|\s]\s*(\d{1,9})")
_TOP_LINES = 5  # A header is looked for in these.
_HEADER_WORDS = (
    "name",
    "names",
    "classname",
    "classes",
    "labelname",
    "categoryname",
    "displayname",
    "categories",
    *headers.LABEL,
)
_ID_WORDS = ("id", "classid", "labelid", "categoryid", "index", "number", "synset", "wnid", "label", "class", "")

Pairs = list[tuple[str, str]]  # ids and names


class ClassList(NamedTuple):
    names: dict[str, str]  # by id, in label order
    form: str  # "ids" if the file gives them, "names" if it has only those, or "dataset"

    def aliases(self) -> dict[str, str]:
        """The id for each name that only one class has. Folders may go by these, as in `1 001.Albatross`."""
        times = Counter(name.strip("/") for name in self.names.values())
        return {name.strip("/"): class_id for class_id, name in self.names.items() if times[name.strip("/")] == 1}


def read_class_list(location: str, options: SourceOptions, present: Collection[str]) -> ClassList:
    """`present` are the ids of the sources' classes."""
    store = open_store(location, options.source_access)
    if not store.stat("") and store.stat(MANIFEST):
        manifest = find_manifest(store)[1]
        if not manifest.class_ids:
            raise OptionError(f"--class-names {store} has no named classes")
        return ClassList(dict(zip(manifest.class_ids, manifest.class_names)), "dataset")

    text = text_of(read_bytes(store), str(store), options)
    if _START_OF_JSON.match(text):
        names, pairs = _from_json(text, str(store))
    else:
        names, pairs = _from_columns(text, str(store)) or _from_lines(text, str(store), present)
        pairs = _by_id(pairs)
    if not names and not pairs:
        raise OptionError(f"--class-names {store} is empty")
    if not pairs:
        return ClassList(dict(classes_named(map(_name, names))), "names")

    listed: dict[str, str] = {}
    for class_id, name in pairs:
        if listed.setdefault(class_id, _name(name)) != _name(name):
            raise OptionError(f"--class-names {store} calls {class_id} both {listed[class_id]!r} and {name!r}")
    return ClassList(listed, "ids")


def _by_id(pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Sorted, with ids that are numbers in the order of their values."""
    return sorted(pairs, key=lambda pair: (len(pair[0]) if pair[0].isdecimal() else 0, pair[0]))


def _from_columns(text: str, file: str) -> tuple[list[str], Pairs] | None:
    """A table whose header has a column of names and one of ids."""
    for delimiter in ",;\t|":
        try:
            reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in reader if any(row)]
        except csv.Error:
            continue
        for at, header in enumerate(rows[:_TOP_LINES]):
            words = [headers.plain(cell) for cell in header]
            name_at = next((words.index(word) for word in _HEADER_WORDS if word in words), None)
            id_at = next((n for n, word in enumerate(words) if word in _ID_WORDS and n != name_at), None)
            if name_at is None or id_at is None:
                continue
            for row in rows[at + 1 :]:
                if len(row) <= max(name_at, id_at) or any(row[len(header) :]):
                    raise OptionError(
                        f"--class-names {file} has {len(header)} columns, and {delimiter.join(row)!r:.100} has "
                        f"{len(row)}: mend that line, with quotes around a name that holds a {delimiter!r}"
                    )
            return [], [(_without_decimals(row[id_at]), row[name_at]) for row in rows[at + 1 :]]
    return None


def _without_decimals(class_id: str) -> str:
    """pandas may write the id 3 as 3.0."""
    return re.sub(r"^(\d+)\.0+$", r"\1", class_id)


def _from_lines(text: str, file: str, present: Collection[str]) -> tuple[list[str], Pairs]:
    """Lines of `id name`, of `name number`, or of a name alone."""
    lines = [line.rstrip(",;\t ") for line in lines_of(text) if line.strip(",;\t ") and not line.startswith("# ")]
    # A line that is a class as it stands, such as "3 wheeler", is a name. A bare synset is an id.
    if not lines or any(line in present and not re.fullmatch(r"n\d{8}", line) for line in lines):
        return lines, []
    # Quotes around a cell of one word are dropped, so that "3","cat" reads as 3,cat.
    unquoted = [re.sub(r'(?<![^,;\t])"(\w+)"(?![^,;\t])', r"\1", line) for line in lines]
    if pairs := _name_and_number(unquoted) or _id_and_name(unquoted, file):
        return [], pairs
    if headers.plain(lines[0]) in _HEADER_WORDS:
        raise OptionError(
            f"--class-names {file} starts with {lines[0]!r}, which may be a header or class 0: "
            f"remove that line, or give each line its number, as in '0 {lines[0]}'"
        )
    return lines, []


def _name_and_number(lines: list[str]) -> Pairs:
    """Names may end in a number themselves, so these must count the classes, with a few gaps at most."""
    pairs = [(match[2], match[1]) for line in lines if (match := _NAME_AND_NUMBER.fullmatch(line))]
    numbers = sorted(int(number) for number, _ in pairs)
    names = {name for _, name in pairs if not name.isdecimal()}
    all_differ = len(set(numbers)) == len(names) == len(lines)
    if not all_differ or numbers[0] > 1 or numbers[-1] > 2 * len(lines):
        return []
    return [(str(int(number)), name) for number, name in pairs]


def _id_and_name(lines: list[str], file: str) -> Pairs:
    matches = [_ID_AND_NAME.fullmatch(line) for line in lines]
    pairs = [(match[1], match[2] or match[1]) for match in matches if match]
    if len(pairs) == len(lines):
        return pairs
    if 2 * len(pairs) > len(lines):  # As names alone, these would all be wrong.
        odd = lines[matches.index(None)]
        raise OptionError(
            f"--class-names {file} has lines of 'id name', and {odd!r:.100} is not one: mend or remove it"
        )
    return []


def _from_json(text: str, file: str) -> tuple[list[str], Pairs]:
    """A list of names, names by id, numbers by name, or Keras' [synset, name] by number."""
    try:
        value = parse_json(text)
    except ValueError as error:
        raise OptionError(f"--class-names {file} is not valid JSON: {error}") from None
    if isinstance(value, list) and _are_all(value, str):
        return value, []
    if isinstance(value, dict) and _are_all(value.values(), str):
        return [], _by_id(value.items())
    if isinstance(value, dict) and _are_all(value.values(), int):
        return [], _by_id((str(number), name) for name, number in value.items())
    if isinstance(value, dict) and all(isinstance(one, list) and len(one) == 2 for one in value.values()):
        return [], [(str(class_id), str(name)) for _, (class_id, name) in _by_id(value.items())]
    raise OptionError(f"--class-names {file} is JSON, but neither a list of names nor an object of ids and names")


def _are_all(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)


def _name(text: str) -> str:
    if quoted := re.fullmatch(r'"(.*)"', text):
        text = quoted[1].replace('""', '"')
    return str(cells.label(text) or "")
