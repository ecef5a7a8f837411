"""Parquet and Arrow files with an image column, and Hugging Face datasets, which are made of them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardwriter.errors import BuildError, OptionError, import_extra, one_line
from shardwriter.format import cells, columns
from shardwriter.format.foreign import json_without_places, kept_metadata, original_size
from shardwriter.format.json_values import compile_path, lookup
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds.iterable import IterableSource
from shardwriter.sources.source import Record, classes_named, in_order
from shardwriter.sources.splits import choose_split, files_of_split
from shardwriter.storage import File, Store

_BATCH_ROWS = 32


class _Row(dict[str, Any]):
    def __init__(self, item: dict[str, Any], original_size: tuple[int, int] | None) -> None:
        super().__init__(item)
        self.original_size = original_size


class _RowsSource(IterableSource):
    paths_may_repeat = False

    def _original_size(self, item: Any) -> tuple[int, int] | None:
        return item.original_size if isinstance(item, _Row) else None

    def _settle(self, names: Sequence[str], images: Sequence[str], class_names: Mapping[str, Sequence[str]]) -> None:
        options = self._options
        images = [name for name in images if name not in (options.conditioning, options.mask)]
        image = columns.pick(
            names if options.image_column else images, columns.IMAGE, options.image_column, "--image-column", self.name
        )
        if image is None and len(images) != 1:
            raise OptionError(
                f"{self.name} has {'several image columns' if images else 'no image column'} among "
                f"{', '.join(names)}: name one with --image-column"
            )
        self._image = image or images[0]
        self._caption = self._column(names, columns.CAPTION, options.caption_column, "--caption-column")
        self._label = self._column(names, columns.LABEL, options.label_column, "--label-column")
        named = classes_named(class_names.get(self._label or "", ()))
        self._ids, self.classes = [class_id for class_id, _ in named], dict(named)

    def _column(self, names: Sequence[str], usual: Sequence[str], given: str | None, flag: str) -> str | None:
        """A column's name, or a path into one."""
        if given and given not in names and re.search(r"[.[]", given) and compile_path(given):
            return given
        return columns.pick(names, usual, given, flag, self.name)

    def _item(self, row: dict[str, Any], path: str) -> dict[str, Any]:
        item = {"id": path, "image": row.pop(self._image)}
        if self._caption:
            item["caption"] = lookup(row, self._caption)
            row.pop(self._caption, None)
        # Several labels to an image, or a score, are metadata.
        if self._label and cells.is_label(found := lookup(row, self._label)):
            label = cells.label(found)
            item["label"] = self._ids[label] if isinstance(label, int) and label < len(self._ids) else label
            row.pop(self._label, None)
        # Where Hugging Face has read WebDataset shards, their JSON is a column.
        if isinstance(row.get("json"), str):
            row["json"] = json_without_places(row["json"].encode()).decode()
        record = row["json"] if isinstance(row.get("json"), dict) else row
        return _Row(item | {"metadata": kept_metadata(row)}, original_size(record))


class ArrowSource(_RowsSource):
    def __init__(self, name: str, store: Store, files: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name, self._rows(), options)
        self._store, self._every_file = store, {file.name: file for file in sorted(files)}
        self._files, self.split = files_of_split(self._every_file, options.split, name)
        self.notes[f"files outside the split {self.split}"] = len(files) - len(self._files)
        self.kind = "Arrow" if files[0].name.endswith(".arrow") else "Parquet"
        if self.split and len(configurations := sorted({file.rpartition("/")[0] for file in self._files})) > 1:
            raise OptionError(f"{name} has several configurations: pass one of its folders {', '.join(configurations)}")

    def records(self) -> Iterator[Record]:
        with self._open(self._files[0]) as (schema, _, rows):
            images = [one.name for one in schema if "binary" in str(one.type) and not str(one.type).startswith("list")]
            self._settle(schema.names, images, _class_names_in(schema))
            self.total = rows if len(self._files) == 1 else None
            text_labels = self._label in schema.names and "string" in str(schema.field(self._label).type)
        if text_labels:  # of every split, so that all number their classes alike
            self.classes = {name: name for name in in_order(self._class_names())}
        return super().records()

    def _class_names(self) -> Iterator[str]:
        for file in self._every_file:
            with self._open(file, [self._label or ""]) as (schema, batches, _):
                for batch in batches if self._label in schema.names else ():
                    yield from filter(
                        None, (str(cells.label(one) or "") for one in batch[self._label].unique().to_pylist())
                    )

    def _rows(self) -> Iterator[dict[str, Any]]:
        for file in self._files:
            with self._open(file) as (schema, batches, _):
                if self._image not in schema.names:
                    raise BuildError(
                        f"{self._store.describe(file)} lacks the column {self._image} that the first file has"
                    )
                if own := _class_names_in(schema).get(self._label or ""):  # each file numbers its own
                    self._ids = [class_id for class_id, _ in classes_named(own)]
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    yield self._item(row, f"{file}/{number}")

    @contextmanager
    def _open(self, name: str, only: list[str] | None = None) -> Iterator[tuple[Any, Iterable[Any], int | None]]:
        arrow, parquet = (import_extra(module, "parquet", "Parquet") for module in ("pyarrow", "pyarrow.parquet"))
        try:
            with self._store.pinned(self._every_file[name]).open(name) as file:
                magic = file.read(4)
                file.seek(0)
                if magic == b"PAR1":
                    # Without a buffer size, a whole row group is read at once.
                    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                    groups = (
                        table.iter_batches(1 << 16 if only else _BATCH_ROWS, [n], only, use_threads=False)
                        for n in range(table.num_row_groups)
                    )
                    yield table.schema_arrow, (batch for group in groups for batch in group), table.metadata.num_rows
                elif magic == b"ARRO":
                    table = arrow.ipc.open_file(file)
                    yield table.schema, map(table.get_batch, range(table.num_record_batches)), None
                else:
                    stream = arrow.ipc.open_stream(file)
                    yield stream.schema, stream, None
        except (arrow.ArrowException, OSError) as error:
            raise BuildError(f"{self._store.describe(name)} is cut short or damaged: {one_line(error)}") from error


def _class_names_in(schema: Any) -> dict[str, list[str]]:
    """By column, as Hugging Face keeps them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {name: one["names"] for name, one in features.items() if "names" in one}


class HuggingFaceSource(_RowsSource):
    """A Dataset, an IterableDataset or a dict of them. Images stay undecoded, so that threads decode them."""

    kind = "Hugging Face dataset"

    def __init__(self, dataset: Any, options: SourceOptions) -> None:
        import datasets

        split = None
        if isinstance(dataset, Mapping):
            split = choose_split(list(map(str, dataset)), options.split, "the dataset")
            dataset = dataset[split]
        features: dict[str, Any] = dataset.features or dict.fromkeys(next(iter(dataset)))
        images = [name for name, one in features.items() if isinstance(one, datasets.Image)]
        for name in images:
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
        prefix = f"{dataset.split}/" if dataset.split else ""
        items = (self._item(dict(row), f"{prefix}{number}") for number, row in enumerate(dataset.with_format(None)))
        super().__init__(dataset.info.dataset_name or "dataset", items, options)
        self.total, self.split = getattr(dataset, "num_rows", None), split
        images = images or [name for name in features if columns.plain(name) in columns.IMAGE]
        self._settle(
            list(features), images, {name: one.names for name, one in features.items() if hasattr(one, "names")}
        )
        if (
            self._label in features
            and getattr(features[self._label], "dtype", "") == "string"
            and hasattr(dataset, "unique")
        ):
            self.classes = {name: name for name in in_order(filter(None, dataset.unique(self._label)))}
