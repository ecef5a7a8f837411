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
from shardwriter.loaders.io.removed import buckets_in_turn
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

    mix = opened.session.reader.mix
    in_turn = buckets_in_turn(mix.resolutions, int(planned.buckets[0]))
    bucket, *other_buckets = (one for one in in_turn if mix.totals[one])
    damaged: dict[tuple[int, int], DamagedSample] = {}  # of that bucket, by shard and position

    tries = np.zeros(len(shards), int)  # for each place in the batch
    while tries[damage.place] < MOST_SUBSTITUTES:
        places = [damage.place]
        damaged[shards[damage.place], positions[damage.place]] = damage
        is_exhausted = len(damaged) == mix.totals[bucket] and bool(other_buckets)
        if is_exhausted:  # Then all of the batch is damaged, and it can take another bucket's shape.
            places, bucket = list(range(len(shards))), other_buckets.pop(0)
        for place in places:
            if not tries[place]:
                on_substitute(damaged[shards[place], positions[place]])
            tries[place] += 1
            drawn = draws.fork("substitute", int(tries[place])).below(int(mix.totals[bucket]))[place]
            shards[place], positions[place] = _located(mix.counts, bucket, drawn)
        if is_exhausted:
            damaged.clear()
        try:
            chunk = planned._replace(shards=shards, positions=positions, buckets=np.array([bucket]))
            raw = opened.session.open(chunk).read(0)
            return assemble(raw._replace(padding=raw.padding | (tries > 0)))
        except DamagedSample as further_damage:  # The substitute, or another sample of the step, is damaged too.
            damage = further_damage
    raise DamagedError(f"{damage}, and {MOST_SUBSTITUTES} tries found no sound sample to take its place")


def _located(counts: np.ndarray, bucket: int, number: int) -> tuple[int, int]:
    """The shard and the position of a bucket's sample, if those are numbered shard after shard."""
    shard_starts = running_totals(counts[:, bucket])
    shard = int(part_holding(shard_starts, number))
    return shard, int(counts[shard, :bucket].sum()) + number - int(shard_starts[shard])
