"""What a build keeps of the stored fields, when a source is one of our own datasets.

A latent or a feature is copied with its sample as long as it still holds: the pixels stay as they are, and the build
has no other model for it. The new dataset then *inherits* that field's encoder, without loading it.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwriter.encoders import Encoder
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.fields import field_of
from shardwriter.format.manifest import meaning_of
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.options import SampleOptions
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class EncoderStandIn:
    """Describes a model that this process has not loaded, since its outputs are inherited or Ray's workers run it."""

    name: str
    fields: Sequence[str]
    reads: str
    identity: dict[str, Any]
    empty_caption: Mapping[str, np.ndarray]
    chunk_size: int = 1

    def prepare(self, item: Any, notes: Counter[str]) -> None:
        return None

    def encode(self, prepared: Sequence[Any]) -> Sequence[Mapping[str, np.ndarray]]:
        """Only the empty caption is ever asked for."""
        return [{name: self.empty_caption[name] for name in self.fields}]


class Fields(NamedTuple):
    encoders: list[Encoder]  # the loaded ones, and then the inherited ones
    members_to_read: dict[str, list[str]]  # by name, for each source that is one of our datasets


def with_stored_sizes(geometry: Geometry, sources: Sequence[Source]) -> Geometry:
    """With no geometry of its own, a copy of bucketed datasets keeps their buckets."""
    bucketed = [one for one in sources if isinstance(one, OwnSource) and "any" not in one.dataset.manifest.buckets]
    if geometry.size or geometry.buckets or len(bucketed) < len(sources):
        return geometry
    return replace(geometry, given=tuple({size for source in bucketed for size in _sizes_of(source)}))


def settle_fields(
    sources: Sequence[Source], loaded: Sequence[Encoder], geometry: Geometry, options: SampleOptions, update: bool
) -> Fields:
    models = {encoder.name: encoder for encoder in loaded}
    dropped = set(options.drop or ())
    offers: dict[str, list[EncoderStandIn]] = {}  # by the encoder's name, one from each source that has it
    members_to_read = {}
    for source in sources:
        if not isinstance(source, OwnSource):
            continue
        manifest = source.dataset.manifest
        unknown = dropped - {*manifest.fields, *source.members, *models, "metadata"}
        if unknown and len(sources) == 1 and not update:
            raise OptionError(f"--drop {min(unknown)}: {source.name} has no such field")

        same_pixels = _keeps_pixels(source, geometry)
        copied: set[str] = set()
        unwanted = set(dropped)
        for name, identity in manifest.encoders.items():
            fields = _fields_to_copy(source, name, models, dropped, same_pixels)
            if fields and name not in models:
                empty_caption = source.dataset.table.empty_caption
                offers.setdefault(name, []).append(
                    EncoderStandIn(name, fields, identity["reads"], identity, empty_caption)
                )
            copied.update(fields)
            unwanted.update(set(identity["fields"]) - set(fields))

        must_encode = any(one.reads == "pixels" and one.fields[0] not in copied for one in loaded)
        needs_pixels = must_encode or not same_pixels
        if set(IMAGE_MEMBERS).isdisjoint(manifest.members):
            _refuse_missing_images(source, needs_pixels, options.image_format, is_alone=len(sources) == 1)
        elif options.image_format == "none" and not needs_pixels:
            unwanted.add("image")
        members_to_read[source.name] = [one for one in source.members if one == "json" or field_of(one) not in unwanted]

    inherited = [_shared_by_all(name, some, len(sources)) for name, some in offers.items()]
    return Fields([*loaded, *inherited], members_to_read)


def _fields_to_copy(
    source: OwnSource, name: str, models: Mapping[str, Encoder], dropped: set[str], same_pixels: bool
) -> list[str]:
    """Those of the source's encoder `name` that are wanted and still hold."""
    identity = source.dataset.manifest.encoders[name]
    wanted = [field for field in identity["fields"] if field not in dropped and name not in dropped]
    model = models.get(name) or models.get(name.removesuffix("_flip"))  # Both latents must come from one VAE.
    same_model = model is None or can_stand_for(identity, model.identity)
    same_input = same_pixels or identity["reads"] == "captions"
    if not same_model or not same_input:
        if wanted and name not in models:
            _log.warning(f"Leaving out the {name} of {source.name}, since the pixels or the model change")
        return []
    if name not in models:
        return wanted
    # A loaded encoder makes all of its fields or none.
    own_fields = list(models[name].fields)
    return own_fields if set(own_fields) <= set(wanted) else []


def _refuse_missing_images(source: OwnSource, needs_pixels: bool, image_format: str, is_alone: bool) -> None:
    if needs_pixels:
        raise OptionError(f"{source.name} holds no images, so its pixels cannot be encoded or resized")
    stores_none = image_format == "none" or (image_format == "auto" and is_alone)
    if not stores_none:
        raise OptionError(f"{source.name} holds no images: pass --image-format none")


def _shared_by_all(name: str, offers: Sequence[EncoderStandIn], source_count: int) -> EncoderStandIn:
    first = offers[0]
    if len(offers) < source_count or any(meaning_of(one.identity) != meaning_of(first.identity) for one in offers):
        raise OptionError(
            f"the sources do not all have {name} from the same model: name a model to encode them with, "
            f"or pass --drop {name}"
        )
    return first


def can_stand_for(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Precision does not matter, unless a model that needs some layers in float32 ran without them."""
    overflowed = stored.get("precision") == "fp16" and wanted.get("precision") == "fp16-mixed"
    return meaning_of(stored) == meaning_of(wanted) and not overflowed


def _keeps_pixels(source: OwnSource, geometry: Geometry) -> bool:
    if not geometry.size and not geometry.buckets:
        return True
    if "any" in source.dataset.manifest.buckets:
        return False
    try:
        return all(geometry.place(size) == Placement.whole(size) for size in _sizes_of(source))
    except Rejected:
        return False


def _sizes_of(source: OwnSource) -> list[tuple[int, int]]:
    return [(width, height) for width, height in source.dataset.table.buckets.tolist()]
