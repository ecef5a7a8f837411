"""What every reader of a table is given, and what it gives."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardwriter.errors import OptionError
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions

MAX_CELL = 16 << 20  # characters

Rows = Callable[[], Iterable[Mapping[str, Any]]]
"""Goes through a table from its start, so that its rows need not be kept."""


class Table(NamedTuple):
    name: str  # for messages
    option: Literal["captions", "labels"] | None  # the option that names it, or None if it was found without one
    options: SourceOptions
    notes: Counter[str]


class Entry(NamedTuple):
    file: str
    captions: Sequence[str] = ()
    label: int | str | None = None
    metadata: Mapping[str, Any] = {}


class NoFileColumnError(OptionError):
    """Nothing in the table says which image a row is about."""


def numbered_header(width: int, file_at: int | None, table: Table) -> list[str]:
    """The columns of a table without a header. Of two, the one after the image is what the table was passed for."""
    header = ["file_name" if at == file_at else f"column_{at + 1}" for at in range(width)]
    if width == 2 and file_at == 0 and table.options.label_column != "2":
        header[1] = "label" if table.option == "labels" else "caption"
    return header


def without_caption_number(name: str) -> str:
    """Flickr's lists write a.jpg#0 and a.jpg#1 for the captions of a.jpg."""
    file, _, number = name.rpartition("#")
    return file if number.isdecimal() and is_image_name(file) else name


def names_an_image(cell: Any) -> bool:
    return isinstance(cell, str) and is_image_name(without_caption_number(cell.strip()))
