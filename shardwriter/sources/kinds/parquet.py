"""Parquet and Arrow files with a column of images, such as the datasets on the Hugging Face hub."""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardwriter.errors import BuildError, OptionError, one_line
from shardwriter.format import cells
from shardwriter.format.checksum import fingerprint
from shardwriter.options import SourceOptions
from shardwriter.sources.file_by_file import FileByFileSource
from shardwriter.sources.kinds import FileKind
from shardwriter.sources.kinds.rows import RowReader
from shardwriter.sources.source import MapFiles, Record, in_order
from shardwriter.sources.splits import files_of_split
from shardwriter.sources.tables.find import is_own_table
from shardwriter.storage import File, Store

_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_ROWS_WITH_IMAGES, _ROWS_OF_LABELS = 32, 1 << 16  # how many are read at a time


class _OpenFile(NamedTuple):
    schema: Any  # a pyarrow.Schema
    row_batches: Iterable[Any]  # each a pyarrow.RecordBatch
    row_count: int | None  # Only Parquet tells it ahead.


class ParquetSource(FileByFileSource):
    follows = frozenset(["image_column", "reference"])
    paths_may_repeat_in_a_file = False  # They are the rows' numbers.

    def __init__(self, name: str, store: Store, files: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name)
        self.kind = "Arrow" if files[0].name.endswith(".arrow") else "Parquet"
        self.has_references = bool(options.reference)
        self._store = store
        self._options = options
        self._every_file = {file.name: file for file in sorted(files)}
        names, self.split = files_of_split(self._every_file, options.split, name)
        self.files = [self._every_file[one] for one in names]
        self._numbering_varies = False  # whether a file numbers its classes otherwise than the first
        self.notes[f"files outside the split {self.split}"] = len(files) - len(names)
        folders = sorted({path.rpartition("/")[0] for path in names})
        if self.split and len(folders) > 1:
            raise OptionError(f"{name} has several configurations: pass one of its folders {', '.join(folders)}")

    def records(self) -> Iterator[Record]:
        with self._open(self.files[0].name) as first:
            schema = first.schema
            images = [column.name for column in schema if _may_hold_images(str(column.type))]
            rows = RowReader(self.name, schema.names, images, _class_names_in(schema), self._options)
            if len(self.files) == 1:
                self.total = first.row_count
        self.classes = rows.classes
        label_column = rows.label_column
        if label_column and label_column in schema.names and "string" in str(schema.field(label_column).type):
            self.classes = {name: name for name in in_order(self._labels_of_every_split(label_column))}
        self._first_rows = rows
        self.reading_mark = fingerprint([rows.image_column, rows.caption_column, label_column, rows.class_ids])
        return self._every_record()

    @property
    def files_stand_alone(self) -> bool:
        return self.lies_in_archives and not self._numbering_varies

    def _labels_of_every_split(self, column: str) -> Iterator[str]:
        """So that all splits number their classes alike."""
        for name in self._every_file:
            if name in self.files_with_known_classes:
                continue
            with self._open(name, only_column=column) as file:
                if column not in file.schema.names:
                    continue
                for batch in file.row_batches:
                    labels = map(cells.label, batch[column].unique().to_pylist())
                    yield from (str(label) for label in labels if label)

    def read_files(self, files: Sequence[File], map_files: MapFiles | None = None) -> Iterator[Iterator[Record]]:
        rows = copy.copy(self._first_rows)
        wanted = {file.name for file in files}
        for file in self.files:
            if file.name in wanted:
                yield self._records_of(file.name, rows)
            elif self._numbering_varies:  # A file without class names has those of the one before it.
                with self._open(file.name) as passed:
                    rows.number_classes(_class_names_in(passed.schema))

    def _records_of(self, name: str, rows: RowReader) -> Iterator[Record]:
        for number, row in enumerate(self._rows_of(name, rows)):
            if rows.names_a_file(row):
                self.lies_in_archives = False
            yield rows.record(row, f"{name}/{number}")

    def _rows_of(self, name: str, rows: RowReader) -> Iterator[dict[str, Any]]:
        with self._open(name) as file:
            if rows.image_column not in file.schema.names:
                shown = self._store.describe(name)
                raise BuildError(f"{shown} lacks the column {rows.image_column} that the first file has")
            rows.number_classes(_class_names_in(file.schema))
            self._numbering_varies |= rows.class_ids != self._first_rows.class_ids
            for batch in file.row_batches:
                yield from batch.to_pylist()

    @contextmanager
    def _open(self, name: str, only_column: str | None = None) -> Iterator[_OpenFile]:
        import pyarrow as arrow
        from pyarrow import parquet

        try:
            with self._store.pinned(self._every_file[name]).open(name) as file:
                head = file.read(len(_ARROW_FILE_MAGIC))
                file.seek(0)
                if head.startswith(_PARQUET_MAGIC):
                    # Without a buffer size, a whole row group is read at once.
                    reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                    yield _OpenFile(reader.schema_arrow, _row_batches(reader, only_column), reader.metadata.num_rows)
                elif head == _ARROW_FILE_MAGIC:
                    reader = arrow.ipc.open_file(file)
                    yield _OpenFile(reader.schema, map(reader.get_batch, range(reader.num_record_batches)), None)
                else:
                    reader = arrow.ipc.open_stream(file)
                    yield _OpenFile(reader.schema, reader, None)
        except (arrow.ArrowException, OSError) as error:
            raise BuildError(f"{self._store.describe(name)} is cut short or damaged: {one_line(error)}") from error


def _row_batches(parquet_file: Any, only_column: str | None) -> Iterator[Any]:
    size, wanted = (_ROWS_OF_LABELS, [only_column]) if only_column else (_ROWS_WITH_IMAGES, None)
    for group in range(parquet_file.num_row_groups):
        yield from parquet_file.iter_batches(size, row_groups=[group], columns=wanted, use_threads=False)


def _may_hold_images(arrow_type: str) -> bool:
    """Bytes, or Hugging Face's struct of bytes and a path."""
    return "binary" in arrow_type and not arrow_type.startswith("list")


def _class_names_in(schema: Any) -> dict[str, list[str]]:
    """By column, as Hugging Face keeps them in a file's metadata."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    return {name: feature["names"] for name, feature in features.items() if "names" in feature}


def _has_name(path: str) -> bool:
    """A metadata.parquet describes image files, and Hugging Face's cache-*.arrow repeat the rows of other files."""
    return path.endswith((".parquet", ".arrow")) and not is_own_table(path) and "cache-" not in path


KIND = FileKind(
    name="parquet",
    title="Parquet",
    has_name=_has_name,
    has_head=lambda head: head.startswith((_PARQUET_MAGIC, _ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)),
    open=lambda store, files, options: ParquetSource(store.name, store, files, options),
)
