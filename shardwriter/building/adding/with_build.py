"""How an update or an append treats the columns of its dataset. Without columns, none of this does any work.

A build writes shards and knows only the encoders whose fields are in those. The columns are carried over as they are,
and refreshed before the commit. An update that names a model for a field puts that field in the shards, so a column
from another model then goes: of the two commands, the later one wins.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from shardwriter.building.adding.asked import asked_of
from shardwriter.building.adding.drop import without_columns_of
from shardwriter.building.adding.encoders import AddedEncoder, added_encoders, identity_of, is_the_same_model
from shardwriter.building.adding.models import files_named_by, own_encoder
from shardwriter.building.adding.refresh import files_still_needed, refreshed
from shardwriter.building.context import Context
from shardwriter.building.inputs.inherited_fields import can_stand_for
from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline.stages import reader_count
from shardwriter.building.planning.plan import BuildPlan, listed_jobs
from shardwriter.building.settings.request import Request
from shardwriter.encoders import ENCODERS_OF, Encoder
from shardwriter.encoders.protocol import with_spatial_fields
from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.format.columns import IN_SHARDS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.references import reads_references
from shardwriter.format.table import ShardTable
from shardwriter.options import AddOptions, RefreshOptions
from shardwriter.parallel import map_on_threads

_log = logging.getLogger(__name__)


def beside_columns(request: Request) -> Request:
    """The request, with those of the user's encoders set apart that are given for the sake of a column."""
    old, options = request.destination.dataset, request.options
    if not old or not old.columns:
        return request
    added, in_shards = added_encoders(old), old.without_columns().manifest
    for name in _newly_dropped(request):
        if name not in in_shards.fields and (name in old.manifest.fields or name in added):
            raise OptionError(f"{name} is a column, which `shardwriter add {old.shards} --drop {name}` takes away")

    for_columns = [one for one in options.encoders if one.name in added and not added[one.name].in_shards]
    for_shards = [one for one in options.encoders if not any(one is other for other in for_columns)]
    request = replace(request, options=replace(options, encoders=for_shards), column_encoders=tuple(for_columns))
    if (other := _other_encoders(request)) and not request.may_change_settings:
        raise BuildError(
            f"the encoder {other[0].name} differs from the one that made its fields in {old.shards}: pass that one, or "
            "first encode every sample again with shardwriter.add(..., encoders=[...])"
        )
    return replace(request, changes_columns=bool(other or _superseded(request, in_shards.encoders)))


def _newly_dropped(request: Request) -> list[str]:
    return [name for name in request.options.drop or () if name not in (request.old_settings.get("drop") or ())]


def _other_encoders(request: Request) -> list[Encoder]:
    """The user's encoders that have changed since they made their columns."""
    assert request.destination.dataset
    added = added_encoders(request.destination.dataset)
    return [one for one in request.column_encoders if not is_the_same_model(added[one.name], with_spatial_fields(one))]


def _superseded(request: Request, in_shards: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The added encoders that the command names another model for. `in_shards` has the identities of the build's."""
    assert request.destination.dataset
    if not request.may_change_settings:
        return []
    names = []
    for name, encoder in added_encoders(request.destination.dataset).items():
        if option := encoder.model_option:
            has_model = getattr(request.options, option) or request.old_settings.get(option)
            is_named = option in request.flags and bool(has_model)
            # A column may add to the shards' fields from the same model, as flipped latents do.
            held = next((in_shards[one] for one in (name, *ENCODERS_OF[option]) if one in in_shards), None)
        else:
            is_named = any(one.name == name for one in request.options.encoders)
            held = in_shards.get(name)
        if is_named and not (held and _is_the_same(held, name in in_shards, encoder)):
            names.append(name)
    return names


def _is_the_same(held: Mapping[str, Any], has_same_name: bool, encoder: AddedEncoder) -> bool:
    if has_same_name or encoder.model_option == "vae":
        return can_stand_for(held, encoder.identity)
    return bool(held.get("weights") == encoder.identity["weights"])


def _columns_kept(context: Context, in_shards: Mapping[str, Mapping[str, Any]]) -> StoredDataset:
    """The old version, without the columns that this build puts an end to."""
    old = context.destination.dataset
    assert old
    # Features of replaced captions follow from what the shards hold, and are worked out again from that.
    derived = [name for name, encoder in added_encoders(old).items() if encoder.is_in_shards]
    ended = [*_superseded(context.request, in_shards), *_newly_dropped(context.request)]
    return without_columns_of(old, [*derived, *ended])


def check_columns(context: Context, plan: BuildPlan) -> None:
    """Refuses, before any work, a change that the columns could not follow."""
    old, request = context.destination.dataset, context.request
    if not old or not old.columns:
        return
    in_shards = {one.name: {**identity_of(one, None), "fields": one.fields} for one in context.encoders}
    kept = added_encoders(_columns_kept(context, in_shards))
    keeps_references = context.inputs.has_references and request.options.image_format != "none"
    for name, encoder in kept.items():
        if reads_references(encoder.reads, encoder.identity) and not keeps_references and name not in in_shards:
            raise OptionError(
                f"the added {name} is made from the stored references: keep those, or first take it away with "
                f"`shardwriter add {old.shards} --drop {name}`"
            )
        if encoder.reads != "pixels" or replace(encoder, in_shards=in_shards.get(name)).is_in_shards:
            continue
        remedy = f"or first take it away with `shardwriter add {old.shards} --drop {name}`"
        if request.options.image_format == "none":
            raise OptionError(f"the added {name} is made from the stored images: keep those, {remedy}")
        if encoder.geometry and context.inputs.has_references and not context.inputs.geometry.resolutions:
            raise OptionError(
                f"the added {name} has resolutions of its own, to which references cannot be fitted as they load: "
                f"pass --resolutions, {remedy}"
            )
        if encoder.model_option == "vae" and not encoder.geometry and not context.inputs.geometry.bucketed:
            raise OptionError(f"the added {name} needs images that batch: pass --size or --buckets, {remedy}")

    given = {one.name for one in request.column_encoders}
    absent = [one for name, one in kept.items() if not one.options and name not in (*given, *in_shards)]
    changing = _changing_inputs(context, plan, {one.reads for one in absent}) if absent else set()
    for encoder in absent:
        if encoder.reads in changing:
            own_encoder(old, encoder, RefreshOptions())


def _changing_inputs(context: Context, plan: BuildPlan, wanted: set[str]) -> set[str]:
    """Some of "pixels" and "captions", as soon as one of `wanted` is found. The refresh refuses what this misses."""
    request, inputs, stored = context.request, context.inputs, context.stored
    if plan.streams and not request.options.update:
        return wanted
    published = (one for one in stored.ledgers.values() if one.number < context.destination.published_below)
    recipes = [one.recipe for one in published if one.recipe]
    if "pixels" in wanted and any(recipe["image"] != stored.recipe["image"] for recipe in recipes):
        return {"pixels"}
    rejected = {reject.key for reject in context.destination.rejects() or ()}
    jobs = (job for job in listed_jobs(plan, inputs.listing, plan.to_make) if job.key not in rejected)
    readers = reader_count(inputs.remote, request.options.workers)
    return next(
        (found for found in map_on_threads(partial(_new_inputs, context), jobs, readers) if found & wanted), set()
    )


def _new_inputs(context: Context, job: Job) -> set[str]:
    try:
        content = job.content()
    except Rejected:
        return set()
    same_image, row = context.stored.with_image(content.image_digest(), job.key), context.stored.find(job.key)
    earlier = same_image or (None if row is None else context.stored.sample(row))
    changing = set() if same_image else {"pixels"}
    if earlier is None:
        return {"pixels", "captions"}
    captions = json.loads(earlier.read(["json"]).members["json"])["captions"]
    return changing | {"captions"} if content.captions and list(content.captions) != captions else changing


def with_columns(context: Context, manifest: Manifest, files: Mapping[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    """The build's manifest and files, with the dataset's columns. The files of those are written."""
    old, request = context.destination.dataset, context.request
    if not old or not old.columns:
        return manifest, dict(files)
    for name in _superseded(request, manifest.encoders):
        _log.info(f"The added {name} is dropped, since this update chooses the model for it")
    columns = dict(_columns_kept(context, manifest.encoders).manifest.columns)
    for name, column in columns.items():
        if IN_SHARDS in column["made_from"]:
            columns[name] = {**column, "made_from": {**column["made_from"], IN_SHARDS: manifest.encoders.get(name)}}
    table = ShardTable.from_bytes(files[manifest.table])
    new = StoredDataset(old.shards, old.indexes, replace(manifest, columns=columns), table)

    running = {one.name: getattr(request.options, one.name) for one in fields(RefreshOptions)}
    options = RefreshOptions(**{**running, "encoders": [*request.options.encoders, *request.column_encoders]})
    asked = asked_of(new, AddOptions(**{**running, "encoders": _other_encoders(request)}))
    new = refreshed(old, new, options, asked, files_named_by(request.options, context.encoders)).dataset
    return new.manifest, files_still_needed(files, manifest, new.manifest)
