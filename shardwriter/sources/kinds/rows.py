"""What the rows of Parquet files and of Hugging Face datasets mean: which column is the image, caption and label."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.format import cells, headers
from shardwriter.format.foreign import json_without_places, kept_metadata, original_size
from shardwriter.format.json_values import compile_path, lookup
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds.iterable import is_path, record_of
from shardwriter.sources.references import values_in
from shardwriter.sources.source import Record, classes_named
from shardwriter.storage import redact


class RowReader:
    """Chooses the columns once, and then makes a record of each row."""

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        image_names: Sequence[str],
        class_names: Mapping[str, Sequence[str]],
        options: SourceOptions,
    ) -> None:
        """`image_names` are the columns among `names` that may hold images. `class_names` are by column."""
        self._source, self._names, self._options = source, names, options
        for given in options.reference or ():
            if given not in names:
                raise OptionError(f"--reference {redact(given)}: {source} has no such column among {', '.join(names)}")
        self.image_column = self._choose_image(image_names)
        self.caption_column = self._choose(headers.CAPTION, options.caption_column, "--caption-column")
        self.label_column = self._choose(headers.LABEL, options.label_column, "--label-column")
        self.classes = dict(classes_named(class_names.get(self.label_column or "", ())))  # names by id
        self.class_ids: list[str] = []  # by their numbers in the rows
        self.number_classes(class_names)

    def _choose_image(self, image_names: Sequence[str]) -> str:
        options = self._options
        others = (options.conditioning, options.mask, *(options.reference or ()))
        images = [name for name in image_names if name not in others]
        candidates = self._names if options.image_column else images
        chosen = headers.pick(candidates, headers.IMAGE, options.image_column, "--image-column", self._source)
        if chosen is not None:
            return chosen
        if len(images) == 1:
            return images[0]
        what = "several image columns" if images else "no image column"
        raise OptionError(f"{self._source} has {what} among {', '.join(self._names)}: name one with --image-column")

    def _choose(self, usual: Sequence[str], given: str | None, flag: str) -> str | None:
        """A column's name, or a JMESPath into one."""
        if given and given not in self._names and re.search(r"[.[]", given) and compile_path(given):
            return given
        return headers.pick(self._names, usual, given, flag, self._source)

    def number_classes(self, class_names: Mapping[str, Sequence[str]]) -> None:
        """Says which class each number stands for in the rows that follow. Each file may have its own numbering."""
        names = class_names.get(self.label_column or "")
        if names:
            self.class_ids = [class_id for class_id, _ in classes_named(names)]

    def names_a_file(self, row: Mapping[str, Any]) -> bool:
        """Whether one of the row's pictures is only a path, so that the row does not show when that changes."""
        pictures = (self.image_column, self._options.conditioning, self._options.mask)
        references = [value for column in self._options.reference or () for value in values_in(row.get(column))]
        return any(map(is_path, [*references, *(row.get(column) for column in pictures if column)]))

    def record(self, row: dict[str, Any], path: str) -> Record:
        """The chosen columns are taken out of `row`, and what remains of it is metadata."""
        item = {"image": row.pop(self.image_column)}
        if self.caption_column:
            item["caption"] = lookup(row, self.caption_column)
            row.pop(self.caption_column, None)
        if self.label_column:
            cell = lookup(row, self.label_column)
            if cells.is_label(cell):  # Several labels to an image, or a score, stay metadata.
                item["label"] = self._class_of(cells.label(cell))
                row.pop(self.label_column, None)

        # Where Hugging Face has read WebDataset shards, their JSON is a column.
        json_cell = row.get("json")
        if isinstance(json_cell, str):
            row["json"] = json_without_places(json_cell.encode()).decode()
        references = {column: row.pop(column) for column in self._options.reference or () if column in row}
        item["metadata"] = kept_metadata(row) | references
        size = original_size(json_cell if isinstance(json_cell, dict) else row)
        return record_of(path, item, self._options, size).at_position()

    def _class_of(self, label: int | str | None) -> int | str | None:
        if isinstance(label, int) and label < len(self.class_ids):
            return self.class_ids[label]
        return label
