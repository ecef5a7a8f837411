"""The class in a table's cell, and lists with an image and its class on each line."""

import re
from collections.abc import Sequence
from typing import Any

from shardwriter.errors import OptionError, Rejected
from shardwriter.format import cells
from shardwriter.imaging.formats import EXTENSIONS
from shardwriter.sources.tables.table import Entry, Table

_NUMBER = r"-?\d+(?:\.\d+)?"
_NUMBER_OR_SYNSET = rf"(?:{_NUMBER}|n\d{{8}})"
_GAP = r"[\s,;]+"
_CLASS_AND_BOX = re.compile(rf"([^,;\t]{{1,200}}?)(?:{_GAP}{_NUMBER}){{4}}(?:{_GAP}|$)")
# What cannot be one class. A name with one number, such as "Boeing 737", can.
_SEVERAL_FIELDS = re.compile(
    rf"{_NUMBER_OR_SYNSET}(?:\s+{_NUMBER_OR_SYNSET})+"  # several numbers
    r"|.+\s0\.\d+"  # a name and a score
    r"|.+(?:\s+\d+){3}"  # a name and three numbers
)
_NAME_WITH_EXTENSION = rf".+?\.(?:{'|'.join(EXTENSIONS)})"
_WORD_BEFORE_A_CLASS_NUMBER = r"[^\s,;]+(?=\s+n?\d+(?:\s|$))"
_IMAGE_AND_REST = re.compile(rf"({_NAME_WITH_EXTENSION}|{_WORD_BEFORE_A_CLASS_NUMBER}){_GAP}(.+)", re.IGNORECASE)
_LONGEST_LINE = 10_000  # the patterns take too long on more


def class_in(value: Any) -> int | str | None:
    """Lists for detection put a box after each class, as in `n01440764 1 2 30 31`. Raises Rejected."""
    label = cells.label(value)
    if not isinstance(label, str) or not label[-1].isdecimal() or len(label) > _LONGEST_LINE:
        return label
    classes = _classes_before_boxes(label)
    name = classes[0] if classes else label
    # Of five numbers, the class may be the first or the last, or they may be a one-hot row.
    is_five_numbers = bool(classes) and re.fullmatch(_NUMBER, name)
    if len(classes) > 1 or is_five_numbers or _SEVERAL_FIELDS.fullmatch(name):
        raise Rejected("bad record", f"the label {label!r:.100} has several fields, and an image has one class")
    return _number_or_name(classes[0]) if classes else label


def read_label_lines(lines: Sequence[str], table: Table) -> list[Entry] | None:
    """Lines of a file and its class, as in ImageNet's validation list. None if they are a table of another kind."""
    lines = [line for line in lines if line.strip(",;") and not _is_comment(line)]
    if not lines or lines[0].startswith(("{", "[", '"')) or max(map(len, lines)) > _LONGEST_LINE:
        return None
    file_column, label_column = table.options.file_column or "1", table.options.label_column or ""
    if label_column.isdecimal():
        if not file_column.isdecimal() or any(map(_is_delimited, lines)):
            return None
        return [_numbered_fields(line, int(file_column), int(label_column), table) for line in lines]
    matches = [match for line in lines if (match := _IMAGE_AND_REST.fullmatch(line))]
    if len(matches) < len(lines):
        return None
    return [Entry(match[1], label=_class_in_line(match[2].rstrip(",; \t"), match[0], table)) for match in matches]


def _is_comment(line: str) -> bool:
    return line.startswith("#") and " " in line


def _is_delimited(line: str) -> bool:
    """Whether it is a line of a CSV. Fields between spaces are not, even if one of them is a box with commas."""
    match = _IMAGE_AND_REST.fullmatch(line)
    has_box = match and line[match.end(1)] == " " and re.fullmatch(r"[\d., ]+", match[2])
    return bool(re.search(r"[,;\t|]", line)) and not has_box


def _class_in_line(rest: str, line: str, table: Table) -> int | str | None:
    quoted = re.fullmatch(r'"([^"]*)"', rest)
    try:
        label = class_in(_number_or_name(quoted[1] if quoted else rest))
        if quoted or not (isinstance(label, str) and re.search(r"[,;\t]", label)):
            return label
    except Rejected:
        pass
    raise OptionError(
        f"the line {line!r:.100} of {table.name} has several fields after the image: "
        "pass the number of the one that is the class, as in --label-column 2"
    )


def _numbered_fields(line: str, file_column: int, label_column: int, table: Table) -> Entry:
    match = _IMAGE_AND_REST.fullmatch(line) if file_column == 1 else None  # the image's name may have spaces
    words = [match[1], *re.split(r"[\s,]+", match[2])] if match else line.split()
    fields = dict(enumerate(words, start=1))
    for number in (file_column, label_column):
        if number not in fields:
            raise OptionError(f"the line {line!r:.100} of {table.name} has no field {number}; the first is 1")
    try:
        return Entry(fields[file_column], label=_number_or_name(fields[label_column]))
    except Rejected as rejected:
        raise OptionError(f"the line {line!r:.100} of {table.name}: {rejected.detail}") from None


def _classes_before_boxes(text: str) -> list[str]:
    """The distinct classes, or none unless the whole text is classes with four numbers each."""
    classes, at = [], 0
    while at < len(text):
        match = _CLASS_AND_BOX.match(text, at)
        if not match:
            return []
        classes.append(match[1])
        at = match.end()
    return list(dict.fromkeys(classes))


def _number_or_name(text: str) -> int | str | None:
    if re.fullmatch(r"-1|\d{1,18}", text):
        return cells.label(int(text))
    if re.fullmatch(r"-?\d{1,15}\.0+|\d(?:\.\d+)?[eE]\+\d\d", text):  # as spreadsheets and numpy write whole numbers
        return cells.label(float(text))
    return cells.label(text)
