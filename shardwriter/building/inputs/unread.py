"""Which shards an append can leave unread, and the totals that let the next one do so. See `stored/totals.py`."""

from collections.abc import Collection, Mapping

from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.inputs.given_sources import GivenSource
from shardwriter.building.inputs.source_matching import could_also_be
from shardwriter.building.inputs.source_tables import lenders_of
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.recipe import Recipe
from shardwriter.building.stored.source_records import SourceRecord
from shardwriter.building.stored.totals import ShardSum, Totals, mark_of, spans_of
from shardwriter.format.table import ShardTable
from shardwriter.sources import Source
from shardwriter.sources.kinds.own import OwnSource


def shards_to_leave_unread(
    request: Request, inputs: Inputs, destination: Destination, recipe: Recipe, has_encoders: bool
) -> set[int]:
    """By their numbers. `recipe` is that of the present build."""
    options, sources, totals = request.options, inputs.sources, request.old_inputs.totals
    if not options.append or not totals or not destination.dataset:
        return set()
    if totals.shards != mark_of(destination.dataset.table) or destination.lost_files():
        return set()
    if totals.recipe != {**recipe, "columns": totals.recipe["columns"]}:
        return set()
    # An update looks in every shard for an image that it would otherwise have to encode.
    if (options.update and has_encoders) or any(map(_brings_keys, sources.given)):
        return set()

    needed = set(sources.names)
    for given in sources.given:  # The refusals look up the keys of these.
        needed.update(record.name for record in could_also_be(given, sources, request.flags))
        needed.update(owner for _, owners in lenders_of(given, sources.not_given()) for owner in owners)
    return totals.shards_without(needed, destination.published_numbers)


def totals_of(
    request: Request,
    inputs: Inputs,
    recipe: Recipe,
    table: ShardTable,
    shards: ShardSum,
    codes_by_shard: Mapping[int, Collection[int]],
) -> Totals:
    """For a version of these `shards`. `codes_by_shard` has the sources of those that were read or written."""
    assert shards.layout
    earlier = request.old_inputs.totals
    has_unread = len(codes_by_shard) < len(shards.numbers)
    names = [record.name for record in inputs.sources.records()]
    with_own_keys = {given.name for given in inputs.sources.given if _brings_keys(given)}
    if request.options.append and earlier:
        with_own_keys.update(earlier.with_own_keys)
    elif request.options.append:
        with_own_keys.update(one.name for one in request.old_inputs.records if _may_have_brought_keys(one, request))
    return Totals(
        shards=mark_of(table),
        recipe=recipe,
        layout=shards.layout,
        notes=shards.notes,
        aspect_error=shards.aspect_error,
        spans=spans_of(names, codes_by_shard, earlier.spans if earlier and has_unread else {}),
        with_own_keys=sorted(with_own_keys),
    )


def _brings_keys(given: GivenSource) -> bool:
    """With --source-name, they get that name into them."""
    return given.source.may_bring_keys and not given.options.source_name


def _may_have_brought_keys(record: SourceRecord, request: Request) -> bool:
    """For a dataset without totals, which says only what each source was taken for."""
    assert request.old
    is_python_object = record.place == []
    return is_python_object or request.old.sources.get(record.name, "").startswith((OwnSource.kind, Source.kind))
