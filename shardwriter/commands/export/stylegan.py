"""The dataset layout of StyleGAN2-ADA, with the CLIP features that Lafite adds.

It has numbered, uncompressed PNGs and one `dataset.json`. That file lists a label, or features, for every image or
for none, so what it holds is known only once all samples have been seen.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from shardwriter.commands.export.layout import CROP_FIELDS, Converted, was_fitted
from shardwriter.commands.selected import Selected
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.stored_samples import SampleReader, StoredSample
from shardwriter.imaging.codec import as_rgb

Label = int | list[float]  # a class, or a vector such as EG3D's camera

_LAFITE_KEYS = {"clip_image": "clip_img_features", "clip_text": "clip_txt_features"}
_VECTOR_KEY = "labels"  # When a build reads a dataset.json, labels that are not classes become this metadata.
_UNCOMPRESSED = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
_FILES_PER_FOLDER = 1000


class _Entry(NamedTuple):
    """What dataset.json may say of one image."""

    name: str
    label: Label | None
    features: dict[str, np.ndarray]


class StyleGan:
    fields: Sequence[str] = ("image", *_LAFITE_KEYS)
    takes_resolutions = False

    def __init__(self, selected: Selected) -> None:
        dataset = selected.dataset
        (width, height), *other_sizes = _sizes(selected)
        is_power_of_two = width.bit_count() == 1
        if other_sizes or width != height or not is_power_of_two:
            raise OptionError(
                f"StyleGAN needs square images of one power-of-two size, and {dataset.shards} has "
                f"{', '.join(list(dataset.manifest.buckets)[:3])}: build a copy with --size 256, for one"
            )
        self._grey = _is_all_grey(selected)
        self._has_class_names = bool(dataset.manifest.class_names)
        self._entries: dict[int, _Entry] = {}  # by number, since threads add them in any order

    def convert(self, number: int, sample: StoredSample) -> Converted:
        name = f"{number // _FILES_PER_FOLDER:05d}/img{number:08d}.png"
        pixels = sample.pixels()
        if not self._grey:
            pixels = cv2.cvtColor(as_rgb(pixels), cv2.COLOR_RGB2BGR)
        _, png = cv2.imencode(".png", pixels, _UNCOMPRESSED)

        facts, metadata = sample.facts, sample.metadata
        has_class = facts.label != NO_LABEL
        vector = metadata.get(_VECTOR_KEY)
        label = facts.label if has_class else _label_from(vector)
        self._entries[number] = _Entry(name, label, sample.arrays(_LAFITE_KEYS))

        is_lost = {
            "caption": bool(sample.captions),
            "label_name": has_class and self._has_class_names,
            "repeats": facts.repeats > 1,
            CROP_FIELDS: was_fitted(facts),
            "metadata": bool(metadata.keys() - {_VECTOR_KEY}),
            f"the metadata {_VECTOR_KEY!r}, as the sample has a class": has_class and _VECTOR_KEY in metadata,
            "label, which is neither a class number nor a list of numbers": label is None and vector is not None,
        }
        return Converted({name: png.tobytes()}, [what for what, lost in is_lost.items() if lost])

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        yield "dataset.json", (part.encode() for part in self._json_parts())

    def left_out(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        if not self._labels_are_uniform():
            labelled = sum(entry.label is not None for entry in self._entries.values())
            counts["label, since StyleGAN needs one of the same length for every image"] = labelled
        for field in _LAFITE_KEYS.keys() - self._features_of_all():
            with_field = sum(field in entry.features for entry in self._entries.values())
            counts[f"{field}, since Lafite needs it for every image"] = with_field
        return counts

    def advice(self) -> list[str]:
        return []

    def _labels_are_uniform(self) -> bool:
        """Whether every image has a class, or every image has a vector of one length."""
        labels = [entry.label for entry in self._entries.values()]
        shapes = {len(label) if isinstance(label, list) else "class" for label in labels}
        return None not in labels and len(shapes) == 1

    def _features_of_all(self) -> list[str]:
        return [field for field in _LAFITE_KEYS if all(field in entry.features for entry in self._entries.values())]

    def _json_parts(self) -> Iterator[str]:
        """The features can take gigabytes as text, so they are written an image at a time."""
        entries = [self._entries[number] for number in sorted(self._entries)]
        labels = [[entry.name, entry.label] for entry in entries] if self._labels_are_uniform() else None
        yield '{"labels": ' + json.dumps(labels)
        for field in self._features_of_all():
            yield f', "{_LAFITE_KEYS[field]}": ['
            for at, entry in enumerate(entries):
                if at:
                    yield ", "
                yield json.dumps([entry.name, entry.features[field].tolist()])
            yield "]"
        yield "}"


def _sizes(selected: Selected) -> list[tuple[Any, Any]]:
    if selected.takes_all:
        return selected.dataset.table.sizes()
    return list(set().union(*selected.map(lambda rows: set(zip(rows.of("width"), rows.of("height"))))))


def _is_all_grey(selected: Selected) -> bool:
    """StyleGAN wants one number of channels throughout, so grey images stay grey only if all are."""
    reader = SampleReader(selected.for_reading_samples(), ["image"], described=False)
    for row in selected.rows():
        try:
            _, _, channels = reader.read(row).pixels().shape
        except Rejected:  # The export reports this sample when its turn comes.
            continue
        if channels != 1:
            return False
    return True


def _label_from(value: Any) -> Label | None:
    """StyleGAN reads labels through numpy, as this does, so numbers may be written as text."""
    try:
        numbers = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        return None
    if not numbers.size or not np.isfinite(numbers).all():
        return None
    if numbers.ndim == 0 and numbers >= 0 and numbers % 1 == 0:
        return int(numbers)
    return list(numbers.tolist()) if numbers.ndim == 1 else None
