"""Which parts an encoder lacks in a new version, which old parts can lend them rows, and whether its model is needed.

Only the shards that a change touches are looked at. An encoder that is new has no old parts, so its plan reads nothing.
"""

from dataclasses import dataclass

import numpy as np

from shardwriter.building.adding.encoders import AddedEncoder, added_encoders
from shardwriter.building.adding.sink import Parts, recorded_inputs
from shardwriter.building.adding.source import LEFT_OUT, ShardInputs
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset


@dataclass(frozen=True)
class EncoderPlan:
    encoder: AddedEncoder
    kept: dict[int, Parts]  # by the number of each shard whose parts still hold
    to_make: dict[int, list[Parts]]  # by the number of each other shard that needs parts, those that can lend to it
    needs_model: bool


def plan_parts(old: StoredDataset, new: StoredDataset, encoder: AddedEncoder) -> EncoderPlan:
    earlier = added_encoders(old).get(encoder.name)
    available = _parts_by_shard(old, earlier, encoder) if earlier and earlier.stands_for(encoder) else {}
    has_same_rows = earlier is not None and earlier.is_in_shards == encoder.is_in_shards

    kept, lacking = {}, []
    for shard in range(new.manifest.shards):
        known_as = new.table.index_checksum(shard)
        if not _needs_part(new, encoder, shard):
            continue
        if has_same_rows and known_as in available and _has_same_inputs(old, new, encoder, known_as):
            kept[shard] = available.pop(known_as)
        else:
            lacking.append(shard)

    lenders = list(available.values())
    if not lenders or not lacking:
        return EncoderPlan(encoder, kept, {shard: [] for shard in lacking}, needs_model=bool(lacking))
    return EncoderPlan(encoder, kept, *_borrow(new, encoder, lacking, lenders))


def _parts_by_shard(old: StoredDataset, earlier: AddedEncoder, encoder: AddedEncoder) -> dict[int, Parts]:
    """The parts that have the fields of `encoder`, by the checksum of each shard's index."""
    column_of = {field: column.name for column in earlier.columns() for field in column.fields}
    tables = {column.name: old.parts(column_of[next(iter(column.fields))]) for column in encoder.columns()}
    shards = next(iter(tables.values()))
    return {shard: {name: parts[shard] for name, parts in tables.items()} for shard in shards}


def _needs_part(new: StoredDataset, encoder: AddedEncoder, shard: int) -> bool:
    if not encoder.is_in_shards:
        return True
    return encoder.reads == "captions" and CAPTIONS in new.columns and new.part(CAPTIONS, shard) is not None


def _has_same_inputs(old: StoredDataset, new: StoredDataset, encoder: AddedEncoder, known_as: int) -> bool:
    """For a shard that both versions have. Its captions may still be replaced, or be read in another way."""
    if encoder.reads != "captions":
        return True
    before, after = (one.parts(CAPTIONS).get(known_as) if CAPTIONS in one.columns else None for one in (old, new))
    return before == after and old.manifest.settings.get("reading") == new.manifest.settings.get("reading")


def _borrow(
    new: StoredDataset, encoder: AddedEncoder, shards: list[int], lenders: list[Parts]
) -> tuple[dict[int, list[Parts]], bool]:
    """The lenders of each shard, and whether some input has none."""
    recorded = list(new.map_reads(lambda parts: recorded_inputs(new.indexes, encoder, parts), lenders))
    owners = np.repeat(np.arange(len(lenders), dtype=np.int32), [len(some) for some in recorded])
    offered, first = np.unique(np.concatenate(recorded), return_index=True)
    owners = owners[first]

    to_make, needs_model = {}, False
    for shard, inputs in zip(shards, new.map_reads(lambda shard: ShardInputs(new, shard).of(encoder), shards)):
        inputs = inputs[inputs != LEFT_OUT]
        at = offered.searchsorted(inputs).clip(max=len(offered) - 1)
        is_lent = offered[at] == inputs
        to_make[shard] = [lenders[owner] for owner in np.unique(owners[at[is_lent]]).tolist()]
        needs_model |= not is_lent.all()
    return to_make, needs_model
