"""How samples are made: what the options and models fix, and what every sample must share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwriter.building.stored.revision import FIRST
from shardwriter.encoders import Encoder
from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.format.manifest import meaning_of
from shardwriter.imaging import formats
from shardwriter.imaging.buckets import Buckets
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import GEOMETRY, IMAGES, SHARDS, BuildOptions
from shardwriter.sources import Content

Recipe = dict[str, str]
"""A fingerprint for each step of making a sample. A step whose fingerprint stands need not run again."""

_REVISION = "revision of the readers"


def geometry_of(options: BuildOptions) -> Geometry:
    upscale = not options.no_upscale
    buckets = options.buckets and Buckets.around(
        options.buckets, options.bucket_step, options.bucket_min, options.bucket_max, upscale
    )
    for side in options.size or options.buckets or ():
        if side**2 > formats.MAX_PIXELS:
            raise OptionError(f"a side of {side} pixels is more than an image may have")
    return Geometry(options.size, options.fit, buckets, upscale, options.filter, options.background)


def recipe_of(
    options: BuildOptions, encoders: Sequence[Encoder], metadata_types: Mapping[str, str], revision: int
) -> Recipe:
    pixels = options.settings(GEOMETRY)
    images = options.settings(IMAGES)
    steps: dict[str, Any] = {
        "columns": dict(metadata_types),
        "members": [bool(options.conditioning), options.mask == "alpha", bool(options.mask), options.drop],
        "image": [pixels, images["image_format"], images["quality"]],
        "order": options.settings(SHARDS),
    }
    for encoder in encoders:
        identity = [meaning_of(encoder.identity), encoder.identity.get("precision")]
        steps[encoder.name] = [identity, list(encoder.fields), pixels if encoder.reads == "pixels" else None]
    recipe = {step: fingerprint(inputs) for step, inputs in steps.items()}
    if revision != FIRST:
        recipe[_REVISION] = str(revision)
    return recipe


def revision_of(recipe: Mapping[str, str]) -> int:
    return int(recipe.get(_REVISION, FIRST))


@dataclass
class Layout:
    """What every sample must share, so it is settled before the first is written."""

    image_member: str | None
    own_members: list[str]
    encoded_members: list[str]
    metadata: dict[str, str]  # the keys that the index has columns for, with their JSON types
    even_keys: dict[str, str]  # the keys of the json member's `metadata`
    inputs_per_shard: int | None = None  # measured on the first samples, unless an option gives it

    @property
    def members(self) -> list[str]:
        # What is read together lies together: a latent, the features and the caption make one range.
        image = [self.image_member] if self.image_member else []
        return ["json", "cls", *self.own_members, *image, "txt", *self.encoded_members]


def kept_metadata(content: Content, options: BuildOptions) -> Mapping[str, Any]:
    if not options.drop:
        return content.metadata
    return {
        key: value
        for key, value in content.metadata.items()
        if key not in options.drop and "metadata" not in options.drop
    }
