"""The layout that kohya's sd-scripts trains from: images, captions, cached latents, and files that list them.

    000000_NAME.jpg, .txt, .npz      a sample; inside a folder such as `3_/` if the dataset has repeats
    reg/1_/000001_NAME.jpg           a regularisation image
    512/, 1024/                      the above once for each resolution, if the dataset has several
    conditioning/000000_NAME.png     if every sample has a conditioning image
    dataset.toml, controlnet.toml    for --dataset_config
    metadata.json                    for its fine-tuning scripts

A mask becomes the alpha channel of its image, which is where kohya looks for it.
"""

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from shardwriter.commands.export.kohya_cache import LATENT_KEYS, STRIDE, cache_files, family_of
from shardwriter.commands.export.kohya_config import CONDITIONING_FOLDER, Config, Subset, bucket_settings
from shardwriter.commands.export.kohya_text import TEXT_FIELDS, has_text_cache, text_cache
from shardwriter.commands.export.layout import CROP_FIELDS, Converted, Files, numbered_name, was_fitted
from shardwriter.commands.selected import Selected
from shardwriter.errors import Rejected
from shardwriter.format.fields import field_of, stored_fields
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import NO_LABEL, REGULARISATION, is_regularisation
from shardwriter.format.stored_samples import StoredSample
from shardwriter.imaging import codec, formats
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.storage import Store

_CONFIG, _CONTROLNET_CONFIG = "dataset.toml", "controlnet.toml"


class Kohya:
    takes_resolutions = True

    def __init__(self, selected: Selected, dest: Store) -> None:
        manifest = selected.dataset.manifest
        self._vae_identity = manifest.encoders.get("latent", {})
        sizes = selected.dataset.table.sizes()
        fitting = self._vae_identity.get("geometry")
        if fitting and [tuple(fitting.get("size", ()))] != sizes:
            self._vae_identity = {}  # Those latents are of resized images, unlike the files.
        self._foreign = manifest.foreign
        self._resolutions = manifest.resolutions
        self._has_regularisation = manifest.has_regularisation
        self._names_repeats = manifest.repeats or manifest.has_regularisation
        # The buckets at each resolution. The table has only those of each sample's largest, so `convert` finds them.
        self._sizes: dict[int, set[tuple[int, int]]] = {resolution: set() for resolution in self._resolutions}
        if not self._resolutions:
            self._sizes[0] = set(sizes)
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
        # Of several captions, kohya would cache all as one.
        self._text_identity = manifest.encoders.get("text_hidden", {})
        self._caches_text = has_text_cache(self._text_identity) and not self._several_captions
        if self._caches_text:
            fields += TEXT_FIELDS
        self.fields: Sequence[str] = fields

        # `convert` gathers these for the last files and the advice.
        self._metadata: dict[str, dict[str, Any]] = {}
        self._subsets: set[Subset] = set()
        self._cached_for = ""  # the models that can train on the latents
        self._text_advice = ""

    def convert(self, number: int, sample: StoredSample) -> Converted:
        if not self._resolutions:
            return self._convert_at(0, number, sample)
        # kohya would resize one file to buckets of its own, which our latents are not of. So each gets its own files.
        files: Files = {}
        left_out: set[str] = set()
        for resolution, one in sample.at_each(self._resolutions).items():
            self._sizes[resolution].add((one.facts.width, one.facts.height))
            converted = self._convert_at(resolution, number, one)
            files |= converted.files
            left_out.update(converted.left_out)
        return Converted(files, sorted(left_out))

    def _convert_at(self, resolution: int, number: int, sample: StoredSample) -> Converted:
        facts, captions = sample.facts, sample.captions
        regularises = self._has_regularisation and is_regularisation(sample.metadata)
        subset = Subset.of(resolution, regularises, facts.repeats, self._names_repeats)
        stem = subset.folder + numbered_name(number, sample)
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
            files[f"{CONDITIONING_FOLDER}{stem}.png"] = codec.encode(conditioning, "png", 100)
        latents = sample.arrays(LATENT_KEYS)
        cache = self._cache(stem, sample, latents, mask)

        cached_text = text_cache(sample, self._text_identity, text) if self._caches_text else None
        if cached_text:
            files[stem + cached_text.suffix] = cached_text.data
            self._text_advice = cached_text.advice

        self._subsets.add(subset)
        self._metadata[image_name] = {
            "caption": text,
            "image_size": [facts.width, facts.height],
            "train_resolution": [facts.width // STRIDE * STRIDE, facts.height // STRIDE * STRIDE],
        }

        cache_has_crop = bool(cache) and conditioning is None
        is_lost = {
            "label": facts.label != NO_LABEL,
            "metadata": bool(sample.metadata.keys() - {REGULARISATION}),
            "line breaks in a caption, which became spaces": any(len(one.splitlines()) > 1 for one in captions),
            "text_hidden, as kohya would encode that caption otherwise": self._caches_text and not cached_text,
            CROP_FIELDS: was_fitted(facts) and not cache_has_crop,
        }
        left_out = [what for what, lost in is_lost.items() if lost]
        if not cache:
            left_out += [f"{field}, as kohya has no cache for that VAE" for field in latents]
        return Converted(files | cache, left_out)

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        config = Config(self._root, self._sizes, self._subsets, self._several_captions, bool(self._mask_member))
        yield _CONFIG, [config.toml(controlnet=False).encode()]
        if self._conditioning_member:
            yield _CONTROLNET_CONFIG, [config.toml(controlnet=True).encode()]
        # With `indent`, json would encode in Python, which is several times slower.
        yield "metadata.json", [json.dumps(self._metadata, separators=(",\n", ": "), sort_keys=True).encode()]

    def left_out(self) -> Counter[str]:
        return Counter()

    def advice(self) -> list[str]:
        lines = [self._how_to_train(self._cached_for or "a model", _CONFIG)]
        if self._conditioning_member:
            lines.append(self._how_to_train("a ControlNet", _CONTROLNET_CONFIG))
        if self._text_advice:
            lines.append(self._text_advice)
        if self._several_captions:
            lines.append(
                "Images have several captions, so keep wildcards on, and leave out --cache_text_encoder_outputs, "
                "which would join them into one."
            )
        return lines

    def _how_to_train(self, what: str, config: str) -> str:
        flags = f"--dataset_config {shlex.quote(os.path.join(self._root, config))}"
        if any(sizes and not bucket_settings(sizes) for sizes in self._sizes.values()):
            flags += " --resolution SIDE"
        if self._cached_for:
            flags += " --cache_latents --cache_latents_to_disk"
        return f"Train {what} with: {flags}"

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
