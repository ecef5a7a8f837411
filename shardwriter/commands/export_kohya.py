"""The layout that kohya's sd-scripts trains from: images, captions, npz latents and a metadata file."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwriter.commands.samples import Opened, unnormalised
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.sample import IMAGE_MEMBERS, Facts
from shardwriter.imaging import codec, formats

_LATENTS = {"latents": "latent", "latents_flipped": "latent_flip"}


class Kohya:
    members: tuple[str, ...] = (*IMAGE_MEMBERS, "json", "txt", "latent.npy", "latent_flip.npy")

    def __init__(self, dataset: StoredDataset) -> None:
        self._identity, self._foreign = dataset.manifest.encoders.get("latent", {}), dataset.manifest.foreign
        self._metadata: dict[str, dict[str, Any]] = {}

    def files_of(self, number: int, sample: Opened) -> dict[str, bytes]:
        # The number keeps apart the files that had one name in two folders.
        own_name = re.sub(r"[^\w-]+", "_", sample.source.rpartition("/")[2].rsplit(".", 1)[0])[:50]
        stem, facts = f"{number:06d}_{own_name}", sample.sample.facts
        image = sample.image if sample.image and not self._foreign else codec.encode(sample.pixels(), "png", 100)
        caption = " ".join("".join(sample.captions[:1]).splitlines())  # kohya reads a caption's first line only
        files = {f"{stem}.{formats.member_suffix(image)}": image, f"{stem}.txt": caption.encode()}
        self._metadata[stem] = {"caption": caption, "train_resolution": [facts.width // 8 * 8, facts.height // 8 * 8]}
        arrays: dict[str, Any] = {
            name: unnormalised(latent, self._identity)
            for name, field in _LATENTS.items()
            if (latent := sample.array(field)) is not None
        }
        if arrays:
            original = np.array([facts.original_width, facts.original_height])
            np.savez(file := io.BytesIO(), **arrays, original_size=original, crop_ltrb=np.array(crop_ltrb(facts)))
            files[f"{stem}.npz"] = file.getvalue()
        return files

    def last_file(self) -> tuple[str, Iterator[bytes]]:
        return "metadata.json", iter([json.dumps(self._metadata, indent=1, sort_keys=True).encode()])


def crop_ltrb(facts: Facts) -> tuple[float, float, float, float]:
    """Not the true crop: kohya conditions on the whole image as it would fit inside the bucket."""
    aspect = facts.original_width / facts.original_height
    wider = facts.width / facts.height > aspect
    width, height = (facts.height * aspect, facts.height) if wider else (facts.width, facts.width / aspect)
    left, top = (facts.width - width) // 2, (facts.height - height) // 2
    return left, top, left + width, top + height
