"""What the tables say of each image, kept as JSON, which takes a fraction of the memory of objects.

Most images are named by one entry of one table. Such an entry is written once, as it is read, and parsed only if its
image is loaded. A listing needs no more than its label and its checksum.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwriter.format.sample import string_code
from shardwriter.sources.packed import PackedTexts, appended

Label = int | str | None

_NO_ENTRY = -1
_quoted = json.encoder.encode_basestring_ascii


class RowContent(NamedTuple):
    captions: Sequence[str] = ()
    label: Label = None
    metadata: Mapping[str, Any] = {}
    companions: Mapping[str, int] = {}  # file numbers

    @classmethod
    def parse(cls, text: str) -> "RowContent":
        return cls(*json.loads(text)) if text else cls()


class Row(NamedTuple):
    """All that the tables say of one image."""

    text: str = ""  # its `RowContent`, or empty if no table names the image
    label: Label = None
    companions: Mapping[str, int] = {}
    stamp: int = 0  # changes when the content does, and is 0 without any


_NO_ROW = Row()


class ImageRows:
    """Images go by their positions, and entries by their numbers among those of all tables."""

    def __init__(self, images: int) -> None:
        self._entries = PackedTexts()
        self._labels: list[Label] = [None]  # each only once
        self._place_of_label: dict[Label, int] = {None: 0}
        self._label_places = array("b")  # by entry
        self._entry_of = np.full(images, _NO_ENTRY, np.int32)  # one of each image's entries
        self._merged: dict[int, str] = {}  # by image, where that entry does not say it all

    @property
    def entry_count(self) -> int:
        return len(self._entries)

    def add_entry(self, captions: Sequence[str], label: Label, metadata: Mapping[str, Any]) -> None:
        if len(captions) == 1 and label is None and not metadata:
            text = _quoted(captions[0])  # The commonest entry is a caption alone. `_text_of` adds the rest.
        else:
            text = json.dumps([list(dict.fromkeys(captions)), label, metadata, {}])
        self._entries.append(text)
        place = self._place_of_label.setdefault(label, len(self._labels))
        if place == len(self._labels):
            self._labels.append(label)
        self._label_places = appended(self._label_places, place)

    def entry(self, number: int) -> RowContent:
        return RowContent.parse(self._text_of(number))

    def _text_of(self, entry: int) -> str:
        text = self._entries[entry]
        return text if text[0] == "[" else f"[[{text}], null, {{}}, {{}}]"

    def labels_of(self, entries: np.ndarray) -> list[Label]:
        return [self._labels[self._label_places[number]] for number in entries.data]

    def are_without_row(self, images: np.ndarray) -> np.ndarray:
        return np.asarray(self._entry_of[images] == _NO_ENTRY)

    def assign(self, images: np.ndarray, entries: np.ndarray) -> None:
        """Makes each entry the row of an image that had none."""
        self._entry_of[images] = entries

    def replace(self, at: int, entry: int, content: RowContent) -> None:
        """`content` is the image's row with this entry merged into it."""
        self._entry_of[at] = entry
        self._merged[at] = json.dumps(content)

    def row(self, at: int) -> Row:
        entry = self._entry_of.item(at)
        if entry == _NO_ENTRY:
            return _NO_ROW
        if at not in self._merged:
            text = self._text_of(entry)
            return Row(text, self._labels[self._label_places[entry]], _NO_ROW.companions, string_code(text))
        text = self._merged[at]
        content = RowContent.parse(text)
        return Row(text, content.label, content.companions, string_code(text))
