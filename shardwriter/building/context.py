"""Everything that a build has learnt by the time it plans. The later steps read it, and none of them changes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.inputs.unread import shards_to_leave_unread
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.recipe import Recipe, recipe_of
from shardwriter.building.stored.samples import ReadLedgers, StoredSamples, ledgers_for_append
from shardwriter.building.stored.totals import ShardSum, unread_shards
from shardwriter.encoders import Encoder


@dataclass(frozen=True)
class Context:
    request: Request
    inputs: Inputs
    encoders: Sequence[Encoder]
    destination: Destination  # for a build that writes, as it was when that took the lock
    stored: StoredSamples


def read_context(request: Request, inputs: Inputs, encoders: Sequence[Encoder], destination: Destination) -> Context:
    """Reads the ledgers. Which of their samples are current depends on the recipe, and so on the models."""
    options = request.options
    recipe = recipe_of(
        options, encoders, inputs.metadata_types, request.revision, inputs.geometry.resolutions, inputs.has_references
    )
    if options.append and request.old:
        stored = _stored_for_append(request, inputs, destination, recipe, bool(encoders))
    else:
        read = ReadLedgers.of(destination.each_ledger())
        stored = StoredSamples(request.store, read, ShardSum(), destination.published_below, recipe)
    return Context(request, inputs, encoders, destination, stored)


def _stored_for_append(
    request: Request, inputs: Inputs, destination: Destination, recipe: Recipe, has_encoders: bool
) -> StoredSamples:
    to_leave = shards_to_leave_unread(request, inputs, destination, recipe, has_encoders)
    ledgers = ledgers_for_append(
        destination.published_ledgers(to_leave),
        destination.unpublished_ledgers.values(),
        inputs.sources.names,
        request.options.update,
    )
    read = ReadLedgers.of(ledgers)
    published = [ledger for ledger in read.ledgers.values() if ledger.number < destination.published_below]
    recipes = [ledger.recipe for ledger in published if ledger.recipe]  # A lost shard has none.
    unread, totals = ShardSum(), request.old_inputs.totals
    if to_leave and totals and destination.dataset:
        unread = unread_shards(totals, destination.dataset.table, destination.published_numbers, published)
        recipes.append(totals.recipe)
    # The published shards fix the columns.
    recipe = {**recipe, "columns": recipes[0]["columns"] if recipes else ""}
    return StoredSamples(request.store, read, unread, destination.published_below, recipe)
