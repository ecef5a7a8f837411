"""The encoders that `add` is asked for: which they are, what their fields will be, and what is refused of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwriter.building.adding.encoders import (
    ARRAY,
    AddedEncoder,
    added_encoders,
    at_resolutions_of,
    identity_of,
    is_the_same_model,
    maker_of,
    option_of,
    options_for,
    too_small_for,
)
from shardwriter.building.adding.pipeline import Trial
from shardwriter.building.engines.local import Engine
from shardwriter.building.inputs.inherited_fields import sizes_for
from shardwriter.building.pipeline.probe import check_member_names
from shardwriter.building.settings import local_paths
from shardwriter.encoders import ENCODERS_OF, PIXEL_ENCODERS, Encoder, Models
from shardwriter.encoders.protocol import Fields, type_of
from shardwriter.errors import OptionError
from shardwriter.format.columns import array_member
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.needs import has_references
from shardwriter.format.references import REFERENCE_LATENTS, REFERENCES_MEMBER, sees_references
from shardwriter.options import AddOptions, flag_of


@dataclass(frozen=True)
class Asked:
    models: Models
    names: list[str]  # of the encoders that those bring
    geometry: dict[str, Any] | None  # as the loader's keywords
    dropped: Collection[str]  # the fields that are not wanted

    def encoders(self, dataset: StoredDataset, loaded: Mapping[str, Encoder], engine: Engine) -> list[AddedEncoder]:
        """Each as the dataset will remember it. One that it has already, from the same model, stays as it is."""
        present = added_encoders(dataset)
        encoders: list[AddedEncoder] = []
        for name in self.names:
            _require_references(dataset, loaded[name])
            wanted, earlier = self._described(dataset, loaded[name]), present.get(name)
            has_all = earlier and wanted.types.keys() <= earlier.types.keys() and wanted.geometry == earlier.geometry
            if earlier and has_all and is_the_same_model(earlier, loaded[name]):
                wanted = earlier
            elif wanted.in_shards and wanted.is_in_shards:
                wanted = replace(
                    wanted, identity=wanted.in_shards, types=dict.fromkeys(wanted.in_shards["fields"], ARRAY)
                )
            elif not wanted.options:
                (outputs,) = self.first_outputs(dataset, wanted, loaded[name], engine, count=1)
                wanted = replace(wanted, types={field: type_of(outputs[field]) for field in wanted.types})
            _check_fields(dataset, wanted, [field for other in encoders for field in other.types])
            encoders.append(wanted)
        return at_resolutions_of(dataset, encoders)

    def first_outputs(
        self, dataset: StoredDataset, added: AddedEncoder, model: Encoder, engine: Engine, count: int
    ) -> list[Fields]:
        trial = Trial(dataset, {added.name: added}, [model], self.models.options.workers)
        (outputs,) = engine.run_each(trial, [count], lambda: None)
        return outputs[added.name]

    def _described(self, dataset: StoredDataset, encoder: Encoder) -> AddedEncoder:
        """Its fields are taken for arrays, as all of ours are."""
        given = self.models.options
        option = None if any(one.name == encoder.name for one in given.encoders) else option_of(encoder.name)
        # CLIP fits an image to its own input, so it sees the whole of the stored one.
        geometry = self.geometry if encoder.reads == "pixels" and option != "clip" else None
        identity = identity_of(encoder, geometry)
        options = options_for(option, vars(given), identity) if option else None
        if options and options.get("vae_family"):
            options["vae_family"] = local_paths.shown("vae_family", options["vae_family"])
        types = {field: ARRAY for field in encoder.fields if field not in self.dropped}
        in_shards = dataset.without_columns().manifest.encoders.get(encoder.name)
        return AddedEncoder(encoder.name, encoder.reads, identity, types, options, geometry, in_shards)


def _require_references(dataset: StoredDataset, encoder: Encoder) -> None:
    manifest = dataset.manifest
    if sees_references(encoder.identity) and not (has_references(manifest) and REFERENCES_MEMBER in manifest.members):
        raise OptionError(
            f"the model for {encoder.name} reads each caption with its references, whose pictures {dataset.shards} "
            "does not hold: pass it to `shardwriter build` with --reference"
        )


def asked_of(dataset: StoredDataset, options: AddOptions) -> Asked | None:
    """None if the options name no encoder. No model is loaded here."""
    if options.vae:  # All of a dataset's latents come from one VAE, so another one makes them all again.
        fields = dataset.manifest.fields
        flip, with_std = "latent_flip" in fields, "latent_std" in fields or "latent_flip_std" in fields
        options = replace(options, flip=options.flip or flip, latent_std=options.latent_std or with_std)
    dropped = options.drop or ()
    ours = [name for option, names in ENCODERS_OF.items() if getattr(options, option) for name in names]
    names = [name for name in ours if not name.endswith("_flip") or options.flip]
    names = [name for name in names if name not in REFERENCE_LATENTS or has_references(dataset.manifest)]
    for encoder in options.encoders:
        if encoder.name in names:
            raise OptionError(f"two encoders have the name {encoder.name!r}: rename yours")
        if not set(encoder.fields) <= set(dropped):
            names.append(encoder.name)
    names = [name for name in names if name not in dropped]

    geometry = _geometry(dataset, options)
    if not names:
        return None
    reads_pixels = {*PIXEL_ENCODERS, *(one.name for one in options.encoders if one.reads == "pixels")}
    if "image" not in dataset.manifest.fields and (needy := sorted(reads_pixels.intersection(names))):
        raise OptionError(
            f"{dataset.shards} holds no images, which {needy[0]} is made from: encode them from their source with "
            f"`shardwriter build`, or pass --drop {needy[0]}"
        )
    models = Models(options, sizes_for(dataset, geometry), dropped, has_references(dataset.manifest))
    return Asked(models, names, geometry, dropped)


def _geometry(dataset: StoredDataset, options: AddOptions) -> dict[str, Any] | None:
    manifest = dataset.manifest
    geometry: dict[str, Any] | None = None
    if options.size:
        geometry = {"size": list(options.size)}
    elif options.buckets:
        geometry = {"buckets": list(options.buckets), "bucket_step": options.bucket_step}
    elif options.resolutions and not _stores_as_asked(manifest, options):
        geometry = {"resolutions": list(options.resolutions), "bucket_step": options.bucket_step}

    rebuild = f"`shardwriter build {dataset.shards} OUT` with --size or --buckets"
    if geometry:
        flag = flag_of(next(iter(geometry)))
        if not options.vae and not any(one.reads == "pixels" for one in options.encoders):
            raise OptionError(f"{flag} says how a VAE or your own encoder sees the images, so it needs --vae")
        if options.resolutions:
            _check_resolutions(dataset, geometry)
        elif not manifest.foreign:
            raise OptionError(
                f"{flag} goes with indexed shards, since fields of {dataset.shards} must fit the images as they are "
                f"stored: leave it out, or resize them with {rebuild}"
            )
    elif options.vae and "any" in manifest.buckets:
        remedy = "pass --size or --buckets" if manifest.foreign else f"pass --resolutions, or --vae to {rebuild}"
        raise OptionError(f"the images of {dataset.shards} have many sizes, so their latents would not batch: {remedy}")
    return geometry


def _stores_as_asked(manifest: Manifest, options: AddOptions) -> bool:
    """Whether the shards hold the images at these --resolutions already."""
    steps = (AddOptions.bucket_step, manifest.settings.get("bucket_step"))
    return manifest.resolutions == options.resolutions and options.bucket_step in steps


def _check_resolutions(dataset: StoredDataset, keywords: Mapping[str, Any]) -> None:
    manifest = dataset.manifest
    update = "give --resolutions to `shardwriter build --update`"
    if manifest.resolutions:
        stored = ",".join(map(str, manifest.resolutions))
        raise OptionError(
            f"{dataset.shards} stores its images at the resolutions {stored}, with buckets of its own: leave out "
            f"--resolutions to encode each of those, or first {update}"
        )
    if has_references(manifest):
        raise OptionError(f"the references of {dataset.shards} cannot be fitted as they load: {update}")
    if too_small := too_small_for(dataset, keywords):
        width, height = too_small[0]
        raise OptionError(
            f"{dataset.shards} stores images of {width}x{height}, which would be enlarged for the resolution "
            f"{keywords['resolutions'][-1]}: leave that one out, or {update}, which reads the originals"
        )


def _check_fields(dataset: StoredDataset, encoder: AddedEncoder, also_added: Collection[str]) -> None:
    """An encoder replaces only what an encoder of its name has made, and all of that."""
    check_member_names([array_member(field) for field in encoder.types], "rename it")
    manifest, held = dataset.manifest, encoder.in_shards["fields"] if encoder.in_shards else []
    own = [field for column in dataset.columns.values() if maker_of(column) == encoder.name for field in column.fields]
    for field, kind in encoder.types.items():
        if field in also_added:
            raise OptionError(f"two encoders have the field {field!r}: rename one")
        has_maker = any(field in identity["fields"] for identity in manifest.encoders.values())
        is_loose_array = kind == ARRAY and array_member(field) in manifest.members and not has_maker
        if field in manifest.fields and field not in (*own, *held) and not is_loose_array:
            in_column = any(field in column.fields for column in dataset.columns.values())
            remedy = f", or pass --drop {field} first" if in_column else ""
            raise OptionError(f"{dataset.shards} has another field {field!r}: rename that of {encoder.name}{remedy}")
    in_the_way = [name for name in (column.name for column in encoder.columns()) if name in dataset.columns]
    if taken := [name for name in in_the_way if maker_of(dataset.columns[name]) != encoder.name]:
        raise OptionError(f"{dataset.shards} has another column {taken[0]!r}: rename the encoder {encoder.name}")
    if left := [field for field in held if encoder.types.get(field) != ARRAY]:
        raise OptionError(
            f"the shards of {dataset.shards} hold {left[0]}, which the new {encoder.name} does not give, so the two "
            f"would not match: pass the model to `shardwriter build {dataset.shards} OUT` instead"
        )
