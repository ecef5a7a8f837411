"""The dataset layout of StyleGAN2-ADA, with the CLIP features that Lafite adds."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np

from shardwriter.commands.export.layout import CROP, Converted, was_fitted
from shardwriter.commands.samples import Opened, every_row
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL
from shardwriter.imaging.codec import as_rgb

Label = int | list[float]  # a class, or a vector such as EG3D's camera

_FEATURES = {"clip_image": "clip_img_features", "clip_text": "clip_txt_features"}
_VECTOR_KEY = "labels"  # the metadata under which a build keeps those of a dataset.json that are no class


class _Entry(NamedTuple):
    name: str
    label: Label | None
    features: dict[str, np.ndarray]


class StyleGan:
    members: tuple[str, ...] = (*IMAGE_MEMBERS, "json", "clip_image.npy", "clip_text.npy")

    def __init__(self, dataset: StoredDataset) -> None:
        (width, height), *others = dataset.table.buckets.tolist()
        if others or width != height or width.bit_count() != 1:
            raise OptionError(
                f"StyleGAN needs square images of one power-of-two size, and {dataset.shards} has "
                f"{', '.join(list(dataset.manifest.buckets)[:3])}: build a copy with --size 256, for one"
            )
        self._grey = _is_all_grey(dataset)
        self._has_class_names = bool(dataset.manifest.class_names)
        self._entries: dict[int, _Entry] = {}

    def convert(self, number: int, sample: Opened) -> Converted:
        name, facts, metadata = f"{number // 1000:05d}/img{number:08d}.png", sample.sample.facts, sample.metadata
        pixels = sample.pixels() if self._grey else cv2.cvtColor(as_rgb(sample.pixels()), cv2.COLOR_RGB2BGR)
        settings = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
        files = {name: cv2.imencode(".png", pixels, settings)[1].tobytes()}

        classed = facts.label != NO_LABEL
        label = facts.label if classed else _label_from(metadata.get(_VECTOR_KEY))
        has = {
            "caption": bool(sample.captions),
            "label_name": classed and self._has_class_names,
            "repeats": facts.repeats > 1,
            CROP: was_fitted(facts),
            "metadata": bool(metadata.keys() - {_VECTOR_KEY}),
            f"the metadata {_VECTOR_KEY!r}, as the sample has a class": classed and _VECTOR_KEY in metadata,
            "label, which is neither a class number nor a list of numbers": (
                label is None and metadata.get(_VECTOR_KEY) is not None
            ),
        }
        features = {field: array for field in _FEATURES if (array := sample.array(field)) is not None}
        self._entries[number] = _Entry(name, label, features)
        return Converted(files, [what for what, present in has.items() if present])

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        yield "dataset.json", (part.encode() for part in self._json())

    def left_out(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        if not self._has_labels():
            labelled = sum(entry.label is not None for entry in self._entries.values())
            counts["label, since StyleGAN needs one of the same length for every image"] = labelled
        for field in _FEATURES.keys() - self._whole_features():
            having = sum(field in entry.features for entry in self._entries.values())
            counts[f"{field}, since Lafite needs it for every image"] = having
        return counts

    def advice(self) -> list[str]:
        return []

    def _has_labels(self) -> bool:
        labels = [entry.label for entry in self._entries.values()]
        lengths = {len(label) if isinstance(label, list) else None for label in labels}
        return None not in labels and len(lengths) == 1

    def _whole_features(self) -> list[str]:
        return [field for field in _FEATURES if all(field in entry.features for entry in self._entries.values())]

    def _json(self) -> Iterator[str]:
        entries = [self._entries[number] for number in sorted(self._entries)]
        labels = [[entry.name, entry.label] for entry in entries] if self._has_labels() else None
        yield '{"labels": ' + json.dumps(labels)
        for field in self._whole_features():
            yield f', "{_FEATURES[field]}": ['
            for at, entry in enumerate(entries):
                if at:
                    yield ", "
                yield json.dumps([entry.name, entry.features[field].tolist()])
            yield "]"
        yield "}"


def _is_all_grey(dataset: StoredDataset) -> bool:
    """StyleGAN wants one number of channels throughout, so grey stays grey only if all is."""
    for index, row in every_row(dataset):
        with suppress(Rejected):  # counted when its turn comes
            if Opened.read(dataset, index, row, IMAGE_MEMBERS).pixels().shape[2] != 1:
                return False
    return True


def _label_from(value: Any) -> Label | None:
    """As StyleGAN reads it, which is through numpy, so numbers may be written as text."""
    try:
        numbers = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        return None
    if not numbers.size or not np.isfinite(numbers).all():
        return None
    if numbers.ndim == 0 and numbers >= 0 and numbers % 1 == 0:
        return int(numbers)
    return list(numbers.tolist()) if numbers.ndim == 1 else None
