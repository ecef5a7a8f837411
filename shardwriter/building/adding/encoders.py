"""What a dataset remembers of an encoder whose outputs are in columns.

An encoder's arrays are one column, and each of its numbers or texts is another. All of them describe the encoder in
their `made_from`, so the manifest is enough to run it again.

The shards may hold fields of the same encoder. If those came from another model, the column has a row for every sample
and hides them. If they came from the same model, it needs rows only for the samples whose captions were replaced.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.building.inputs.inherited_fields import can_stand_for, sizes_for
from shardwriter.encoders import ENCODERS_OF, Encoder
from shardwriter.encoders.spatial import spatial_encoders
from shardwriter.format.columns import CAPTIONS, IN_SHARDS, SMALLER_RESOLUTIONS, Column
from shardwriter.format.dataset import StoredDataset
from shardwriter.imaging.buckets import Size
from shardwriter.options import GeometryOptions

ARRAY = "array"  # the type of a field that is no number or text

# The options that shape each model's outputs, besides the one that names it. --flip only chooses among its encoders.
_OPTIONS_OF = {
    "vae": ("vae_family", "vae_scale", "vae_shift", "latent_std", "precision"),
    "text_encoder": ("text_length", "precision"),
    "clip": ("clip_crops", "precision"),
}


@dataclass(frozen=True)
class AddedEncoder:
    name: str
    reads: str
    identity: dict[str, Any]
    types: dict[str, str]  # of each field, as in `Column.fields`
    options: dict[str, Any] | None  # those that load it, with no local path. None for a user's own encoder.
    geometry: dict[str, Any] | None  # the loader's keywords that fit images as it sees them. None for stored sizes.
    in_shards: dict[str, Any] | None  # the identity of the encoder of this name whose outputs the shards hold
    smaller_resolutions: tuple[int, ...] = ()  # those at which it runs too, besides each sample's largest

    @property
    def fields(self) -> list[str]:
        return list(self.types)

    @property
    def model_option(self) -> str | None:
        """The option that names its model, unless it is a user's own."""
        return option_of(self.name) if self.options else None

    @property
    def is_in_shards(self) -> bool:
        """Whether the shards hold all of its fields from the same model."""
        held = self.in_shards
        return held is not None and set(self.types) <= set(held["fields"]) and can_stand_for(held, self.identity)

    def stands_for(self, wanted: "AddedEncoder") -> bool:
        """Whether its rows serve for those of `wanted`."""
        has_fields = wanted.types.items() <= self.types.items()
        same_inputs = (self.reads, self.smaller_resolutions) == (wanted.reads, wanted.smaller_resolutions)
        return has_fields and same_inputs and can_stand_for(self.identity, wanted.identity)

    def columns(self) -> list[Column]:
        arrays = {field: kind for field, kind in self.types.items() if kind == ARRAY}
        values = {field: kind for field, kind in self.types.items() if kind != ARRAY}
        made_from: dict[str, Any] = {"made_by": self.name, "options": self.options, "geometry": self.geometry}
        identity = {**self.identity, "reads": self.reads}
        # Only an identity under "encoder" is listed in the manifest's encoders, whose fields are all arrays.
        columns = [
            Column(field, "values", {field: kind}, {**made_from, "identity": identity})
            for field, kind in values.items()
        ]
        if arrays:
            name = next(iter(arrays)) if self.name in values else self.name
            made_from |= {"encoder": {**identity, "fields": list(arrays)}, IN_SHARDS: self.in_shards}
            if self.smaller_resolutions:
                made_from[SMALLER_RESOLUTIONS] = list(self.smaller_resolutions)
            columns.insert(0, Column(name, "arrays", arrays, made_from))
        return columns


def maker_of(column: Column) -> str | None:
    """The name of the encoder that made a column. A table's column has none."""
    return column.made_from.get("made_by")


def added_encoders(dataset: StoredDataset) -> dict[str, AddedEncoder]:
    """Those that have columns, by name."""
    columns_by_maker: dict[str, list[Column]] = {}
    for column in dataset.columns.values():
        if name := maker_of(column):
            columns_by_maker.setdefault(name, []).append(column)
    return {name: _from_columns(name, columns) for name, columns in columns_by_maker.items()}


def _from_columns(name: str, columns: list[Column]) -> AddedEncoder:
    columns = sorted(columns, key=lambda column: column.kind != "arrays")
    made_from = columns[0].made_from
    identity = made_from.get("encoder") or made_from["identity"]
    return AddedEncoder(
        name=name,
        reads=identity["reads"],
        identity=_bare(identity),
        types={field: kind for column in columns for field, kind in column.fields.items()},
        options=made_from["options"],
        geometry=made_from["geometry"],
        in_shards=made_from.get(IN_SHARDS),
        smaller_resolutions=tuple(made_from.get(SMALLER_RESOLUTIONS, ())),
    )


def at_resolutions_of(dataset: StoredDataset, encoders: Sequence[AddedEncoder]) -> list[AddedEncoder]:
    """These, of which the spatial ones run at each resolution of their geometry, or else at each that is stored."""
    spatial = {encoder.name for encoder in spatial_encoders([*encoders, *added_encoders(dataset).values()])}
    adjusted = []
    for encoder in encoders:
        resolutions = encoder.geometry.get("resolutions", []) if encoder.geometry else dataset.manifest.resolutions
        repeats = encoder.name in spatial and ARRAY in encoder.types.values()
        adjusted.append(replace(encoder, smaller_resolutions=tuple(resolutions[:-1]) if repeats else ()))
    return adjusted


def too_small_for(dataset: StoredDataset, keywords: Mapping[str, Any]) -> list[Size]:
    """The sizes that a build gave the images, and that these resolutions would enlarge."""
    if dataset.manifest.foreign or "any" in dataset.manifest.buckets:
        return []
    geometry = sizes_for(dataset, keywords)
    assert geometry
    assert geometry.buckets
    return [size for size in dataset.table.sizes() if not geometry.buckets.is_filled_by(size)]


def after_resizing(old: StoredDataset, new: StoredDataset, encoder: AddedEncoder) -> AddedEncoder:
    """It loses its own resolutions if an update stores others, or makes the images too small for them."""
    before, after = old.manifest.settings, new.manifest.settings
    is_resized = any(before.get(name) != after.get(name) for name in GeometryOptions.declarations())
    if encoder.geometry and is_resized and (new.manifest.resolutions or too_small_for(new, encoder.geometry)):
        identity = {key: value for key, value in encoder.identity.items() if key != "geometry"}
        return replace(encoder, identity=identity, geometry=None)
    return encoder


def encoders_to_keep(dataset: StoredDataset) -> dict[str, AddedEncoder]:
    """The added encoders and, once captions are replaced, also those whose text features the shards hold."""
    return every_kept_encoder(dataset) if CAPTIONS in dataset.columns else added_encoders(dataset)


def every_kept_encoder(dataset: StoredDataset) -> dict[str, AddedEncoder]:
    """What `encoders_to_keep` gives once captions are replaced."""
    encoders = added_encoders(dataset)
    for name, identity in dataset.manifest.encoders.items():
        if identity["reads"] == "captions" and name not in dataset.columns:
            encoders[name] = _from_shards(name, identity, dataset.manifest.settings)
    return encoders


def _from_shards(name: str, identity: dict[str, Any], settings: Mapping[str, Any]) -> AddedEncoder:
    options = None
    if (option := option_of(name)) and "weights" in identity:
        # A dataset that inherited the field from its source has no setting that names the model.
        options = options_for(option, settings, identity)
    types = dict.fromkeys(identity["fields"], ARRAY)
    return AddedEncoder(name, identity["reads"], _bare(identity), types, options, None, identity)


def option_of(name: str) -> str | None:
    """The option that brings our encoder of this name."""
    return next((option for option, names in ENCODERS_OF.items() if name in names), None)


def options_for(option: str, values: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Of the `values` of all options, those that load the model with this identity."""
    return {option: identity["model"], **{name: values.get(name) for name in _OPTIONS_OF[option]}}


def identity_of(encoder: Encoder, geometry: Mapping[str, Any] | None) -> dict[str, Any]:
    """As a manifest gives it back. The geometry is part of it, since the same model then sees other pixels."""
    identity = {**encoder.identity, "geometry": geometry} if geometry else encoder.identity
    return _bare(json.loads(json.dumps(identity)))


def is_the_same_model(added: AddedEncoder, encoder: Encoder) -> bool:
    """Whether `encoder` gives what `added` has given."""
    has_fields = set(added.types) <= set(encoder.fields) and added.reads == encoder.reads
    return has_fields and can_stand_for(added.identity, identity_of(encoder, added.geometry))


def _bare(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Without what a manifest adds to an encoder's own identity."""
    return {key: value for key, value in identity.items() if key not in ("fields", "reads")}
