"""What a build keeps of the stored fields, when a source is one of our own datasets."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwriter.encoders import Encoder
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.fields import field_of
from shardwriter.format.manifest import meaning_of
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.options import BuildOptions
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Inherited:
    """Stands for a model that is not loaded, because its outputs come with every sample."""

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


def with_stored_sizes(geometry: Geometry, sources: Sequence[Source]) -> Geometry:
    """With no geometry of its own, a copy of bucketed datasets keeps their buckets."""
    own = [
        source for source in sources if isinstance(source, OwnSource) and "any" not in source.dataset.manifest.buckets
    ]
    if geometry.size or geometry.buckets or len(own) < len(sources):
        return geometry
    return replace(geometry, given=tuple({(w, h) for source in own for w, h in source.dataset.table.buckets.tolist()}))


def inherit(
    sources: Sequence[Source], encoders: Sequence[Encoder], geometry: Geometry, options: BuildOptions
) -> list[Encoder]:
    """Tell each source what to read, and give the encoders with those that are inherited."""
    loaded = {encoder.name: encoder for encoder in encoders}
    dropped = set(options.drop or ())
    offers: dict[str, list[Inherited]] = {}
    for source in (one for one in sources if isinstance(one, OwnSource)):
        manifest, same_pixels = source.dataset.manifest, _keeps_pixels(source, geometry)
        if (
            len(sources) == 1
            and (unknown := dropped - {*manifest.fields, *manifest.members, *loaded, "metadata"})
            and not options.update
        ):
            raise OptionError(f"--drop {min(unknown)}: {source.name} has no such field")
        unwanted, supplied = set(dropped), set[str]()
        for name, identity in manifest.encoders.items():
            fields = [field for field in identity["fields"] if field not in dropped and name not in dropped]
            # Both latents must come from one VAE.
            model = loaded.get(name) or loaded.get(name.removesuffix("_flip"))
            same_model = model is None or _can_stand_for(identity, model.identity)
            if not same_model or not (same_pixels or identity["reads"] == "captions"):
                if fields and name not in loaded:
                    _log.warning(f"Leaving out the {name} of {source.name}, since the pixels or the model change")
                fields = []
            if name in loaded:
                fields = list(loaded[name].fields) if set(loaded[name].fields) <= set(fields) else []
            elif fields:
                empty = source.dataset.table.empty_caption
                offers.setdefault(name, []).append(Inherited(name, fields, identity["reads"], identity, empty))
            supplied.update(fields)
            unwanted.update(set(identity["fields"]) - set(fields))
        needs_pixels = any(one.reads == "pixels" and one.fields[0] not in supplied for one in encoders)
        if not set(IMAGE_MEMBERS) & set(manifest.members):
            if needs_pixels or not same_pixels:
                raise OptionError(f"{source.name} holds no images, so its pixels cannot be encoded or resized")
            if options.image_format != "none" and (options.image_format != "auto" or len(sources) > 1):
                raise OptionError(f"{source.name} holds no images: pass --image-format none")
        elif options.image_format == "none" and same_pixels and not needs_pixels:
            unwanted.add("image")
        source.members = [member for member in manifest.members if member == "json" or field_of(member) not in unwanted]

    for name, some in offers.items():
        if len(some) < len(sources) or any(meaning_of(one.identity) != meaning_of(some[0].identity) for one in some):
            raise OptionError(
                f"the sources do not all have {name} from the same model: name a model to encode them with, "
                f"or pass --drop {name}"
            )
    return [*encoders, *(some[0] for some in offers.values())]


def _can_stand_for(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Precision does not matter, unless a model that needs some layers in float32 ran without them."""
    overflowed = stored.get("precision") == "fp16" and wanted.get("precision") == "fp16-mixed"
    return meaning_of(stored) == meaning_of(wanted) and not overflowed


def _keeps_pixels(source: OwnSource, geometry: Geometry) -> bool:
    if not geometry.size and not geometry.buckets:
        return True
    sizes = [(width, height) for width, height in source.dataset.table.buckets.tolist()]
    try:
        return "any" not in source.dataset.manifest.buckets and all(
            geometry.place(one) == Placement.whole(one) for one in sizes
        )
    except Rejected:
        return False
