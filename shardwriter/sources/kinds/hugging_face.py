"""A Hugging Face `Dataset`, an `IterableDataset`, or a dict of them by split."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwriter.format import headers
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds.rows import RowReader
from shardwriter.sources.source import Record, Source, in_order
from shardwriter.sources.splits import choose_split


def is_hugging_face_dataset(given: object) -> bool:
    """This goes by the names of its classes, since `datasets` is slow to import and may not be installed."""
    return any(base.__module__.startswith("datasets.") for base in type(given).__mro__)


class HuggingFaceSource(Source):
    kind = "Hugging Face dataset"
    may_bring_keys = False
    paths_may_repeat = False
    follows = frozenset(["image_column", "reference"])

    def __init__(self, dataset: Any, options: SourceOptions) -> None:
        import datasets

        split = None
        if isinstance(dataset, Mapping):
            split = choose_split(list(map(str, dataset)), options.split, "the dataset")
            dataset = dataset[split]
        # A stream may not know its features, and then its first row gives the names of the columns.
        features: dict[str, Any] = dataset.features or dict.fromkeys(next(iter(dataset)))
        images = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
        for name in images:
            dataset = dataset.cast_column(name, datasets.Image(decode=False))  # Our threads decode them.

        super().__init__(dataset.info.dataset_name or "dataset")
        self.split = split
        self.has_references = bool(options.reference)
        self.total = getattr(dataset, "num_rows", None)
        self._dataset = dataset

        images = images or [name for name in features if headers.plain(name) in headers.IMAGE]
        class_names = {name: feature.names for name, feature in features.items() if hasattr(feature, "names")}
        self._rows = RowReader(self.name, list(features), images, class_names, options)
        self.classes = self._rows.classes
        label_column = self._rows.label_column or ""
        labels_are_text = getattr(features.get(label_column), "dtype", "") == "string"
        if labels_are_text and hasattr(dataset, "unique"):
            self.classes = {name: name for name in in_order(filter(None, dataset.unique(label_column)))}

    def records(self) -> Iterator[Record]:
        prefix = f"{self._dataset.split}/" if self._dataset.split else ""
        for number, row in enumerate(self._dataset.with_format(None)):
            yield self._rows.record(dict(row), f"{prefix}{number}")
