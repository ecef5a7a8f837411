"""Everything that a build has learnt by the time it plans. The later steps read it, and none of them changes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwriter.building.inputs.gather import Inputs
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.destination import Destination
from shardwriter.building.stored.recipe import recipe_of
from shardwriter.building.stored.samples import StoredSamples, ledgers_for_append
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
    options, published_below = request.options, destination.published_below
    ledgers = destination.ledgers
    recipe = recipe_of(options, encoders, inputs.metadata_types, request.revision)
    if options.append and request.old:
        ledgers = ledgers_for_append(ledgers, published_below, inputs.sources.names, options.update)
        # The published shards fix the columns. A lost one has no recipe.
        recipes = [one.recipe for one in ledgers.values() if one.number < published_below and one.recipe]
        recipe = {**recipe, "columns": recipes[0]["columns"] if recipes else ""}
    stored = StoredSamples(request.store, ledgers, published_below, recipe)
    return Context(request, inputs, encoders, destination, stored)
