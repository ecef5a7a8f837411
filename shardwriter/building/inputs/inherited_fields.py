"""What a build keeps of the stored fields, when a source is one of our own datasets or indexed shards.

A latent or a feature is copied with its sample as long as it still holds: the pixels stay as they are, and the build
has no other model for it. The new dataset then *inherits* that field's encoder, without loading it.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardwriter.building.settings.request import geometry_of
from shardwriter.encoders import Encoder
from shardwriter.errors import OptionError
from shardwriter.format.columns import array_member
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import field_of, stored_fields
from shardwriter.format.manifest import meaning_of
from shardwriter.format.needs import has_references
from shardwriter.format.references import REFERENCES, REFERENCES_MEMBER, reads_references
from shardwriter.format.resolutions import ordinary, repeated
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.imaging.geometry import Geometry
from shardwriter.options import GeometryOptions, SampleOptions
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource
from shardwriter.sources.kinds.webdataset import WebDatasetSource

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
    members_to_read: dict[str, list[str]]  # by name, for each source that is one of our datasets or has columns


def with_stored_sizes(geometry: Geometry, sources: Sequence[Source]) -> Geometry:
    """With no geometry of its own, a copy of bucketed datasets keeps their buckets and their resolutions."""
    if geometry.size or geometry.buckets:
        return geometry
    resolutions = _shared_resolutions(sources)
    bucketed = [one for one in sources if isinstance(one, OwnSource) and "any" not in one.dataset.manifest.buckets]
    if len(bucketed) < len(sources):
        return geometry
    geometry = replace(geometry, given=tuple({size for source in bucketed for size in source.dataset.table.sizes()}))
    return Geometry.of_resolutions(dict.fromkeys(resolutions, geometry)) if resolutions else geometry


def _shared_resolutions(sources: Sequence[Source]) -> list[int]:
    by_source = {one.name: one.dataset.manifest.resolutions if isinstance(one, OwnSource) else [] for one in sources}
    if len(set(map(tuple, by_source.values()))) > 1:
        told = "; ".join(f"{name} has {','.join(map(str, some)) or 'none'}" for name, some in by_source.items())
        raise OptionError(f"the sources differ in their resolutions ({told}): pass --resolutions, --buckets or --size")
    return next(iter(by_source.values()), [])


def settle_fields(
    sources: Sequence[Source],
    loaded: Sequence[Encoder],
    geometry: Geometry,
    options: SampleOptions,
    update: bool,
    recaptioned: Collection[str],
) -> Fields:
    """`recaptioned` are the names of the sources whose captions get a prefix or variants."""
    models = {encoder.name: encoder for encoder in loaded}
    dropped = set(options.drop or ())
    offers: dict[str, list[EncoderStandIn]] = {}  # by the encoder's name, one from each source that has it
    members_to_read = {}
    for source in sources:
        found = _stored_in(source, geometry)
        if found is None:
            continue
        dataset, stored = found
        manifest = dataset.manifest
        unknown = dropped - {*manifest.fields, *manifest.members, *dataset.added_members, *manifest.metadata}
        unknown -= {*manifest.encoders, *models, "metadata"}
        if has_references(manifest):  # It may hold only their latents.
            unknown.discard(REFERENCES)
        if unknown and len(sources) == 1 and not update:
            raise OptionError(f"--drop {min(unknown)}: {source.name} has no such field")
        if has_references(manifest) and REFERENCES_MEMBER in dropped and len(sources) == 1 and not update:
            raise OptionError(f"--drop {REFERENCES_MEMBER} is only a part of the references: pass --drop {REFERENCES}")

        copied: list[str] = []
        unwanted = set(dropped)
        for name, (identity, same_input) in stored.items():
            if reads_references(identity["reads"], identity):
                keeps_references = not options.reference_size and REFERENCES not in dropped
                same_input = keeps_references and _keeps_pixels(dataset, geometry)
            if identity["reads"] == "captions" and source.name in recaptioned:
                same_input = False
            fields = _fields_to_copy(source.name, name, identity, models, dropped, same_input)
            if fields and name not in models:
                offers.setdefault(name, []).append(
                    EncoderStandIn(name, fields, identity["reads"], identity, dataset.table.empty_caption)
                )
            copied += fields
            unwanted.update(set(identity["fields"]) - set(fields))
        if not isinstance(source, OwnSource):
            members_to_read[source.name] = list(map(array_member, copied))
            continue

        of_pictures = [one for one in loaded if one.reads == "pixels" or reads_references(one.reads, one.identity)]
        must_encode = any(one.fields[0] not in copied for one in of_pictures)
        needs_pixels = must_encode or bool(options.reference_size) or not _keeps_pixels(dataset, geometry)
        if set(IMAGE_MEMBERS).isdisjoint(manifest.members):
            _refuse_missing_images(source, needs_pixels, options.image_format, is_alone=len(sources) == 1)
        elif options.image_format == "none" and not needs_pixels:
            unwanted.add("image")
        repeated_in_columns = {member for column in dataset.columns.values() for member in column.repeated_members}
        members = [one for one in ordinary(source.members, manifest.resolutions) if one not in repeated_in_columns]
        members = [one for one in members if one == "json" or field_of(one) not in unwanted]
        if geometry.resolutions:
            members += [one for one in repeated(members, manifest.resolutions) if one in source.members]
        members_to_read[source.name] = members

    inherited = [_shared_by_all(name, some, len(sources)) for name, some in offers.items()]
    return Fields([*loaded, *inherited], members_to_read)


class _Stored(NamedTuple):
    """An encoder whose outputs a source holds."""

    identity: dict[str, Any]
    same_input: bool  # whether this build would give it the same pixels or captions


def _stored_in(source: Source, geometry: Geometry) -> tuple[StoredDataset, dict[str, _Stored]] | None:
    """The dataset behind a source, if there is one, and its encoders by name."""
    if isinstance(source, OwnSource):
        same_pixels = _keeps_pixels(source.dataset, geometry)
        unfit = _unfit_encoders(source, geometry)
        return source.dataset, {
            name: _Stored(identity, (same_pixels and name not in unfit) or identity["reads"] == "captions")
            for name, identity in source.dataset.manifest.encoders.items()
        }
    if not isinstance(source, WebDatasetSource):
        return None
    index = next((one for one in source.indexes if one.manifest.columns), None)
    if index is None:
        return None
    has_every_shard = all(index.number_of(file.name) is not None for file in source.files)
    stored = {}
    for name, identity in index.manifest.encoders.items():
        # The copy stores the images fitted, so the fitting is no longer a part of the identity.
        own = {key: value for key, value in identity.items() if key != "geometry"}
        if fitting := identity.get("geometry"):
            same_pixels = not geometry.resolutions and geometry == sizes_for(index.dataset, fitting)
        else:
            same_pixels = _keeps_pixels(index.dataset, geometry)
        is_read_alike = has_every_shard and source.encodes_alike(index, own["reads"])
        stored[name] = _Stored(own, is_read_alike and (same_pixels or own["reads"] == "captions"))
    return index.dataset, stored


def _unfit_encoders(source: OwnSource, geometry: Geometry) -> set[str | None]:
    """Those whose fields do not show the stored pictures, at some resolution that the copy has."""
    manifest = source.dataset.manifest
    unfit: set[str | None] = {name for name, one in source.dataset.columns.items() if one.made_from.get("geometry")}
    for field in stored_fields(manifest).values() if geometry.resolutions else ():
        if (
            field.spatial
            and field.member
            and not {*repeated([field.member], manifest.resolutions)} <= {*source.members}
        ):
            unfit.add(field.encoder)
    return unfit


def _fields_to_copy(
    source: str,
    name: str,
    identity: Mapping[str, Any],
    models: Mapping[str, Encoder],
    dropped: set[str],
    same_input: bool,
) -> list[str]:
    """Those of the source's encoder `name` that are wanted and still hold."""
    wanted = [field for field in identity["fields"] if field not in dropped and name not in dropped]
    model = models.get(name) or models.get(name.removesuffix("_flip"))  # Both latents must come from one VAE.
    same_model = model is None or can_stand_for(identity, model.identity)
    if not same_model or not same_input:
        if wanted and name not in models:
            inputs = REFERENCES if reads_references(identity["reads"], identity) else identity["reads"]
            _log.warning(f"Leaving out the {name} of {source}, since the {inputs} or the model change")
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


def sizes_for(dataset: StoredDataset, geometry: Mapping[str, Any] | None) -> Geometry | None:
    """The sizes of the images that an encoder gets, or None if they may have any."""
    if geometry:
        return geometry_of(GeometryOptions(**{name: _as_option(value) for name, value in geometry.items()}))
    if "any" in dataset.manifest.buckets:
        return None
    return Geometry(given=tuple(dataset.table.sizes()))


def _as_option(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _keeps_pixels(dataset: StoredDataset, geometry: Geometry) -> bool:
    if not geometry.size and not geometry.buckets:
        return True
    if geometry.resolutions:
        return _has_resolutions_of(dataset, geometry)
    if "any" in dataset.manifest.buckets:
        return False
    return all(map(geometry.keeps, dataset.table.sizes()))


def _has_resolutions_of(dataset: StoredDataset, geometry: Geometry) -> bool:
    """Whether the dataset was built with each of these resolutions, and with the same options for their buckets."""
    settings = dataset.manifest.settings
    if not settings.get("resolutions"):
        return False
    built_with = sizes_for(dataset, {name: settings[name] for name in GeometryOptions.declarations()})
    assert built_with
    return set(geometry.by_resolution) <= set(built_with.by_resolution)
