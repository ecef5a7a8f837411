"""The layout that kohya's sd-scripts trains from: images, captions, cached latents, and files that list them."""

import json
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np

from shardwriter.commands.export.kohya_cache import LATENT_KEYS, cache_files, family_of
from shardwriter.commands.export.layout import CROP, Converted, Files, was_fitted
from shardwriter.commands.samples import Opened
from shardwriter.errors import Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import field_of
from shardwriter.format.index import member_columns
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL
from shardwriter.imaging import codec, formats
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store

_CONFIG, _CONTROLNET_CONFIG = "dataset.toml", "controlnet.toml"
_CONDITIONING_FOLDER = "conditioning/"
_BUCKET_STEPS = (64, 32, 16, 8)


class Kohya:
    def __init__(self, dataset: StoredDataset, dest: Store) -> None:
        manifest = dataset.manifest
        self._identity, self._foreign = manifest.encoders.get("latent", {}), manifest.foreign
        self._sizes: list[list[int]] = dataset.table.buckets.tolist()
        self._in_folders = manifest.repeats
        # kohya takes a relative path from where it is run.
        self._root = dest.name if dest.remote else os.path.abspath(dest.root)
        self._mask, self._conditioning = (_picture_member(manifest, field) for field in ("mask", "conditioning"))
        self._several_captions = False
        for index in map_on_threads(dataset.index, range(manifest.shards), 16 if dataset.indexes.remote else 1):
            self._several_captions |= bool((index.rows["caption_count"] > 1).any())
            member = self._conditioning
            if member and not (member in index.members and index.rows[member_columns(member)[1]].all()):
                self._conditioning = None  # kohya refuses a dataset in which one is missing
        latents = [f"{field}.npy" for field in LATENT_KEYS if self._identity]
        companions = [member for member in (self._mask, self._conditioning) if member]
        self.members: tuple[str, ...] = (*IMAGE_MEMBERS, "json", *latents, *companions)
        self._metadata: dict[str, dict[str, Any]] = {}
        self._repeats: set[int] = set()
        self._cached_for = ""  # the models that can train on the latents

    def convert(self, number: int, sample: Opened) -> Converted:
        facts, captions = sample.sample.facts, sample.captions
        # The number keeps apart the files that had one name in two folders.
        own_name = re.sub(r"[^\w-]+", "_", sample.source.rpartition("/")[2].rsplit(".", 1)[0])[:50]
        stem = f"{self._folder(facts.repeats)}{number:06d}_{own_name}"
        mask = _companion(sample, self._mask)
        if mask is not None:
            mask = mask[:, :, 0]
        image = self._image(sample, mask)
        name = f"{stem}.{formats.member_suffix(image)}"
        files = {name: image}
        if text := self._caption_text(captions):  # kohya refuses an empty file
            files[f"{stem}.txt"] = text.encode()
        if (conditioning := _companion(sample, self._conditioning)) is not None:
            files[f"{_CONDITIONING_FOLDER}{stem}.png"] = codec.encode(conditioning, "png", 100)
        latents = {field: array for field in LATENT_KEYS if (array := sample.array(field)) is not None}
        cache = self._cache(stem, sample, latents, mask)

        has = {
            "label": facts.label != NO_LABEL,
            "metadata": bool(sample.metadata),
            "line breaks in a caption, which became spaces": any(len(one.splitlines()) > 1 for one in captions),
            CROP: was_fitted(facts) and (not cache or conditioning is not None),
        }
        has |= {f"{field}, as kohya has no cache for that VAE": not cache for field in latents}
        self._repeats.add(facts.repeats)
        self._metadata[name] = {
            "caption": text,
            "image_size": [facts.width, facts.height],
            "train_resolution": [facts.width // 8 * 8, facts.height // 8 * 8],
        }
        return Converted(files | cache, [what for what, present in has.items() if present])

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        yield _CONFIG, [self._config(controlnet=False).encode()]
        if self._conditioning:
            yield _CONTROLNET_CONFIG, [self._config(controlnet=True).encode()]
        yield "metadata.json", [json.dumps(self._metadata, indent=1, sort_keys=True).encode()]

    def left_out(self) -> Counter[str]:
        return Counter()

    def advice(self) -> list[str]:
        flags = "" if self._bucket_settings() else " --resolution SIDE"
        if self._cached_for:
            flags += " --cache_latents --cache_latents_to_disk"
        trainers = {_CONFIG: self._cached_for or "a model"}
        if self._conditioning:
            trainers[_CONTROLNET_CONFIG] = "a ControlNet"
        lines = [
            f"Train {what} with: --dataset_config {shlex.quote(os.path.join(self._root, config))}{flags}"
            for config, what in trainers.items()
        ]
        if self._several_captions:
            lines.append(
                "Images have several captions, so keep wildcards on, and leave out --cache_text_encoder_outputs, "
                "which would join them into one."
            )
        return lines

    def _folder(self, repeats: int) -> str:
        """kohya reads the repeats from a folder's name. What follows them would caption images that have none."""
        return f"{repeats}_/" if self._in_folders else ""

    def _image(self, sample: Opened, mask: np.ndarray | None) -> bytes:
        if mask is not None:  # kohya takes it from the alpha channel
            rgba = np.dstack([codec.as_rgb(sample.pixels()), mask])
            return cv2.imencode(".png", cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA))[1].tobytes()
        if sample.image and not self._foreign:
            return sample.image
        return codec.encode(sample.pixels(), "png", 100)

    def _caption_text(self, captions: list[str]) -> str:
        """A caption to a line. With wildcards on, kohya draws one line, and takes single braces for a choice."""
        text = "\n".join(" ".join(filter(None, caption.splitlines())) for caption in captions)
        return text.replace("{", "{{").replace("}", "}}") if self._several_captions else text

    def _cache(self, stem: str, sample: Opened, latents: dict[str, np.ndarray], mask: np.ndarray | None) -> Files:
        facts = sample.sample.facts
        family = family_of(self._identity, latents["latent"].shape, facts) if "latent" in latents else None
        if family is None:
            return {}
        self._cached_for = family.models
        if self._conditioning:  # kohya stops unless that has the original size
            facts = facts._replace(original_width=facts.width, original_height=facts.height)
        return cache_files(stem, family, latents, self._identity, mask, facts)

    def _bucket_settings(self) -> dict[str, Any]:
        """Those under which kohya leaves every image at its size, as the latents need. Empty where there are none."""
        divisor = math.gcd(*(side for size in self._sizes for side in size))
        step = next((step for step in _BUCKET_STEPS if divisor and divisor % step == 0), None)
        if step is None:
            return {}
        largest_area = max(width * height for width, height in self._sizes)
        side = step * math.ceil(math.sqrt(largest_area) / step)
        return {
            "resolution": side,
            "bucket_no_upscale": True,
            "bucket_reso_steps": step,
            "min_bucket_reso": step,
            "max_bucket_reso": side,
        }

    def _config(self, controlnet: bool) -> str:
        settings = {"enable_bucket": True, **self._bucket_settings(), "caption_extension": ".txt"}
        if self._several_captions:
            settings["enable_wildcard"] = True
        tables = [_toml_table("datasets", settings)]
        for repeats in sorted(self._repeats):
            folder = self._folder(repeats)
            subset = {"image_dir": self._path(folder), "num_repeats": repeats}
            if controlnet:
                subset["conditioning_data_dir"] = self._path(_CONDITIONING_FOLDER + folder)
            elif self._mask:
                subset["alpha_mask"] = True
            tables.append(_toml_table("datasets.subsets", subset))
        return "# For kohya's --dataset_config. If this folder moves, change the paths.\n" + "\n".join(tables)

    def _path(self, folder: str) -> str:
        return os.path.normpath(os.path.join(self._root, folder))


def _picture_member(manifest: Manifest, field: str) -> str | None:
    """A build crops only the PNG with its image, so one in another format would not line up."""
    for member in manifest.members:
        if member == f"{field}.png" or (
            manifest.foreign and field_of(member) == field and formats.is_image_name(member)
        ):
            return member
    return None


def _companion(sample: Opened, member: str | None) -> np.ndarray | None:
    """A mask or a conditioning image at the size of its image, which in other people's shards it need not have."""
    data, facts = sample.sample.members.get(member or ""), sample.sample.facts
    if not member or not data:
        return None
    name, size = field_of(member), (facts.width, facts.height)
    try:
        return fit_companion(name, Picture(data), size, Placement.whole(size), Geometry())
    except Rejected as rejected:
        raise Rejected(f"bad {name}", str(rejected)) from rejected


def _toml_table(name: str, values: dict[str, Any]) -> str:
    """TOML writes whole numbers, booleans and strings as JSON does."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()]
    return f"[[{name}]]\n" + "".join(lines)
