"""What becomes of a step with a damaged sample: it is an error, or another sample takes that one's place.

A substitute is drawn from the whole of the same bucket, so the batch keeps its shape and the rank its number of steps.
The damaged sample's own seed decides the draw, so a run that is repeated gets the same substitute.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardwriter.errors import DamagedError
from shardwriter.loaders.decode.assemble import Raw
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.io.reader import OpenChunk
from shardwriter.loaders.plan.arithmetic import part_holding, running_totals
from shardwriter.loaders.rng import Draws

MOST_SUBSTITUTES = 32  # that are tried for one place in a batch

Assemble = Callable[[Raw], dict[str, Any]]
OnSubstitute = Callable[[DamagedSample], None]


def make_batch(
    opened: OpenChunk, step: int, assemble: Assemble, on_substitute: OnSubstitute | None = None
) -> dict[str, Any]:
    """Reads and assembles a step. Damage is an error, unless there is an `on_substitute` to be told of it."""
    try:
        return assemble(opened.read(step))
    except DamagedSample as damage:
        if on_substitute is None:
            raise DamagedError(str(damage)) from None
        return _with_substitutes(opened, step, damage, assemble, on_substitute)


def _with_substitutes(
    opened: OpenChunk, step: int, damage: DamagedSample, assemble: Assemble, on_substitute: OnSubstitute
) -> dict[str, Any]:
    """The step with other samples in the damaged ones' places, marked as padding."""
    planned = opened.located.chunk.between(step, step + 1)
    shards, positions = planned.shards.copy(), planned.positions.copy()
    draws = Draws(opened.located.seeds[opened.located.samples_of(step)])

    counts = opened.session.reader.mix.counts
    bucket = int(planned.buckets[0])
    shard_starts = running_totals(counts[:, bucket])  # if the bucket's samples are numbered shard after shard
    bucket_samples = int(shard_starts[-1])

    tries = np.zeros(len(shards), int)  # for each place in the batch
    while tries[damage.place] < MOST_SUBSTITUTES:
        place = damage.place
        if not tries[place]:
            on_substitute(damage)
        tries[place] += 1
        drawn = draws.fork("substitute", int(tries[place])).below(bucket_samples)[place]
        shard = part_holding(shard_starts, drawn)
        shards[place] = shard
        positions[place] = int(counts[shard, :bucket].sum()) + drawn - shard_starts[shard]
        try:
            raw = opened.session.open(planned._replace(shards=shards, positions=positions)).read(0)
            return assemble(raw._replace(padding=raw.padding | (tries > 0)))
        except DamagedSample as further_damage:  # The substitute, or another sample of the step, is damaged too.
            damage = further_damage
    raise DamagedError(f"{damage}, and so are the {MOST_SUBSTITUTES} samples that were tried before it")
