"""The layout that kohya's sd-scripts trains from: images, captions, cached latents, and files that list them.

    000000_NAME.jpg, .txt, .npz      a sample; inside a folder such as `3_/` if the dataset has repeats
    conditioning/000000_NAME.png     if every sample has a conditioning image
    dataset.toml, controlnet.toml    for --dataset_config
    metadata.json                    for its fine-tuning scripts

A mask becomes the alpha channel of its image, which is where kohya looks for it.
"""

import json
import math
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from shardwriter.commands.export.kohya_cache import LATENT_KEYS, STRIDE, cache_files, family_of
from shardwriter.commands.export.layout import CROP_FIELDS, Converted, Files, numbered_name, was_fitted
from shardwriter.commands.selected import Selected
from shardwriter.errors import Rejected
from shardwriter.format.fields import field_of, stored_fields
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.stored_samples import StoredSample
from shardwriter.imaging import codec, formats
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.storage import Store

_CONFIG, _CONTROLNET_CONFIG = "dataset.toml", "controlnet.toml"
_CONDITIONING_FOLDER = "conditioning/"
_BUCKET_STEPS = (64, 32, 16, 8)


class Kohya:
    def __init__(self, selected: Selected, dest: Store) -> None:
        manifest = selected.dataset.manifest
        self._vae_identity = manifest.encoders.get("latent", {})
        sizes = selected.dataset.table.buckets.tolist()
        fitting = self._vae_identity.get("geometry")
        if fitting and [fitting.get("size")] != sizes:  # Those latents are of resized images, unlike the files.
            self._vae_identity = {}
        self._foreign = manifest.foreign
        self._has_repeats = manifest.repeats
        self._bucket_settings = _bucket_settings(sizes)
        # kohya would take a relative path from the folder where it is run.
        self._root = dest.name if dest.remote else os.path.abspath(dest.root)

        self._mask_member = _aligned_picture(manifest, "mask")
        self._conditioning_member = _aligned_picture(manifest, "conditioning")
        self._several_captions = False
        for shard, positions in selected.shards():
            if (shard.caption_counts()[positions] > 1).any():
                self._several_captions = True
            member = self._conditioning_member
            if member and not shard.sizes(member)[positions].all():
                self._conditioning_member = None  # kohya refuses a dataset in which one is missing.

        fields = ["image", *(field_of(member) for member in (self._mask_member, self._conditioning_member) if member)]
        if self._vae_identity:
            fields += LATENT_KEYS
        self.fields: Sequence[str] = fields

        # `convert` gathers these for the last files and the advice.
        self._metadata: dict[str, dict[str, Any]] = {}
        self._repeats: set[int] = set()
        self._cached_for = ""  # the models that can train on the latents

    def convert(self, number: int, sample: StoredSample) -> Converted:
        facts, captions = sample.facts, sample.captions
        stem = self._folder(facts.repeats) + numbered_name(number, sample)
        mask = _fitted_picture(sample, self._mask_member)
        if mask is not None:
            mask = mask[:, :, 0]
        image = self._image_file(sample, mask)
        image_name = f"{stem}.{formats.member_suffix(image)}"
        files = {image_name: image}

        text = self._caption_text(captions)
        if text:  # kohya refuses an empty file.
            files[f"{stem}.txt"] = text.encode()
        conditioning = _fitted_picture(sample, self._conditioning_member)
        if conditioning is not None:
            files[f"{_CONDITIONING_FOLDER}{stem}.png"] = codec.encode(conditioning, "png", 100)
        latents = sample.arrays(LATENT_KEYS)
        cache = self._cache(stem, sample, latents, mask)

        self._repeats.add(facts.repeats)
        self._metadata[image_name] = {
            "caption": text,
            "image_size": [facts.width, facts.height],
            "train_resolution": [facts.width // STRIDE * STRIDE, facts.height // STRIDE * STRIDE],
        }

        cache_has_crop = bool(cache) and conditioning is None
        is_lost = {
            "label": facts.label != NO_LABEL,
            "metadata": bool(sample.metadata),
            "line breaks in a caption, which became spaces": any(len(one.splitlines()) > 1 for one in captions),
            CROP_FIELDS: was_fitted(facts) and not cache_has_crop,
        }
        left_out = [what for what, lost in is_lost.items() if lost]
        if not cache:
            left_out += [f"{field}, as kohya has no cache for that VAE" for field in latents]
        return Converted(files | cache, left_out)

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        yield _CONFIG, [self._config(controlnet=False).encode()]
        if self._conditioning_member:
            yield _CONTROLNET_CONFIG, [self._config(controlnet=True).encode()]
        yield "metadata.json", [json.dumps(self._metadata, indent=1, sort_keys=True).encode()]

    def left_out(self) -> Counter[str]:
        return Counter()

    def advice(self) -> list[str]:
        lines = [self._how_to_train(self._cached_for or "a model", _CONFIG)]
        if self._conditioning_member:
            lines.append(self._how_to_train("a ControlNet", _CONTROLNET_CONFIG))
        if self._several_captions:
            lines.append(
                "Images have several captions, so keep wildcards on, and leave out --cache_text_encoder_outputs, "
                "which would join them into one."
            )
        return lines

    def _how_to_train(self, what: str, config: str) -> str:
        flags = f"--dataset_config {shlex.quote(os.path.join(self._root, config))}"
        if not self._bucket_settings:
            flags += " --resolution SIDE"
        if self._cached_for:
            flags += " --cache_latents --cache_latents_to_disk"
        return f"Train {what} with: {flags}"

    def _folder(self, repeats: int) -> str:
        """kohya reads the repeats from a folder's name. A word after them would caption the images that have none."""
        return f"{repeats}_/" if self._has_repeats else ""

    def _image_file(self, sample: StoredSample, mask: np.ndarray | None) -> bytes:
        if mask is not None:
            rgba = np.dstack([codec.as_rgb(sample.pixels()), mask])
            _, png = cv2.imencode(".png", cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGRA))
            return png.tobytes()
        if sample.image and not self._foreign:
            return sample.image
        # Someone else's file may still need turning upright, or converting to sRGB.
        return codec.encode(sample.pixels(), "png", 100)

    def _caption_text(self, captions: list[str]) -> str:
        """A line for each caption. With wildcards on, kohya draws one line, and takes single braces for a choice."""
        text = "\n".join(_on_one_line(caption) for caption in captions)
        if self._several_captions:
            return text.replace("{", "{{").replace("}", "}}")
        return text

    def _cache(self, stem: str, sample: StoredSample, latents: dict[str, np.ndarray], mask: np.ndarray | None) -> Files:
        if "latent" not in latents:
            return {}
        facts = sample.facts
        family = family_of(self._vae_identity, latents["latent"].shape, facts)
        if family is None:
            return {}
        self._cached_for = family.models
        if self._conditioning_member:  # kohya stops unless the conditioning image has the cached original size.
            facts = facts._replace(original_width=facts.width, original_height=facts.height)
        return cache_files(stem, family, latents, self._vae_identity, mask, facts)

    def _config(self, controlnet: bool) -> str:
        settings = {"enable_bucket": True, **self._bucket_settings, "caption_extension": ".txt"}
        if self._several_captions:
            settings["enable_wildcard"] = True
        sections = [_toml_section("datasets", settings)]
        for repeats in sorted(self._repeats):
            folder = self._folder(repeats)
            subset = {"image_dir": self._path(folder), "num_repeats": repeats}
            if controlnet:
                subset["conditioning_data_dir"] = self._path(_CONDITIONING_FOLDER + folder)
            elif self._mask_member:
                subset["alpha_mask"] = True
            sections.append(_toml_section("datasets.subsets", subset))
        return "# For kohya's --dataset_config. If this folder moves, change the paths.\n" + "\n".join(sections)

    def _path(self, folder: str) -> str:
        return os.path.normpath(os.path.join(self._root, folder))


def _bucket_settings(sizes: list[list[int]]) -> dict[str, Any]:
    """The settings under which kohya leaves every image at its size, as the latents need. Empty if there are none."""
    divisor = math.gcd(*(side for size in sizes for side in size))  # It is 0 for images of any size.
    steps = [step for step in _BUCKET_STEPS if divisor and divisor % step == 0]
    if not steps:
        return {}
    step = max(steps)
    largest_area = max(width * height for width, height in sizes)
    side = step * math.ceil(math.sqrt(largest_area) / step)
    return {
        "resolution": side,
        "bucket_no_upscale": True,
        "bucket_reso_steps": step,
        "min_bucket_reso": step,
        "max_bucket_reso": side,
    }


def _aligned_picture(manifest: Manifest, name: str) -> str | None:
    """The member of a picture field, if the dataset has one that lines up with the image."""
    field = stored_fields(manifest).get(name)
    if field is None or field.member is None or not field.is_picture:
        return None
    # A build crops only a PNG with its image, so one in another format would not line up.
    lines_up = formats.is_image_name(field.member) if manifest.foreign else field.extension == "png"
    return field.member if lines_up else None


def _fitted_picture(sample: StoredSample, member: str | None) -> np.ndarray | None:
    """A mask or a conditioning image at the size of its image, which in other people's shards it need not have."""
    if member is None or not sample.members.get(member):
        return None
    name = field_of(member)
    size = sample.facts.width, sample.facts.height
    try:
        return fit_companion(name, Picture(sample.members[member]), size, Placement.whole(size), Geometry())
    except Rejected as rejected:
        raise Rejected(f"bad {name}", str(rejected)) from rejected


def _on_one_line(caption: str) -> str:
    return " ".join(line for line in caption.splitlines() if line)


def _toml_section(name: str, values: dict[str, Any]) -> str:
    """TOML writes whole numbers, booleans and strings as JSON does."""
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()]
    return f"[[{name}]]\n" + "".join(lines)
