"""The dataset layout of StyleGAN2-ADA, with the CLIP features that Lafite adds."""

import json
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from shardwriter.commands.samples import Opened, every_row
from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL
from shardwriter.imaging.codec import as_rgb

_FEATURES = {"clip_img_features": "clip_image", "clip_txt_features": "clip_text"}


class StyleGan:
    members: tuple[str, ...] = (*IMAGE_MEMBERS, "clip_image.npy", "clip_text.npy")

    def __init__(self, dataset: StoredDataset) -> None:
        (width, height), *others = dataset.table.buckets.tolist()
        if others or width != height or width.bit_count() != 1:
            raise OptionError(
                f"StyleGAN needs square images of one power-of-two size, and {dataset.shards} has "
                f"{', '.join(list(dataset.manifest.buckets)[:3])}: build a copy with --size 256, for one"
            )
        # StyleGAN wants one number of channels throughout, so grey stays grey only if all is.
        samples = (Opened.read(dataset, *place, IMAGE_MEMBERS) for place in every_row(dataset))
        self._grey = all(sample.pixels().shape[2] == 1 for sample in samples)
        self._described: dict[int, tuple[str, int, dict[str, np.ndarray]]] = {}

    def files_of(self, number: int, sample: Opened) -> dict[str, bytes]:
        name = f"{number // 1000:05d}/img{number:08d}.png"
        features = {key: array for key, field in _FEATURES.items() if (array := sample.array(field)) is not None}
        self._described[number] = name, sample.sample.facts.label, features
        pixels = sample.pixels() if self._grey else cv2.cvtColor(as_rgb(sample.pixels()), cv2.COLOR_RGB2BGR)
        settings = [cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]
        return {name: cv2.imencode(".png", pixels, settings)[1].tobytes()}

    def last_file(self) -> tuple[str, Iterator[bytes]]:
        return "dataset.json", (part.encode() for part in self._json())

    def _json(self) -> Iterator[str]:
        described = [self._described[number] for number in sorted(self._described)]
        labels: Any = [[name, label] for name, label, _ in described]
        yield '{"labels": ' + json.dumps(labels if all(label != NO_LABEL for _, label in labels) else None)
        for key in described[0][2]:
            yield f', "{key}": ['
            yield from (
                ", " * bool(at) + json.dumps([name, own[key].tolist()]) for at, (name, _, own) in enumerate(described)
            )
            yield "]"
        yield "}"
