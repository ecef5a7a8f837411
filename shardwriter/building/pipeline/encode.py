"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardwriter.building.pipeline.items import Draft, Outcome
from shardwriter.encoders import Encoder
from shardwriter.encoders.outputs import encode_checked
from shardwriter.format.npy import to_npy
from shardwriter.format.rejects import Reject

MOST_HELD = 256  # outcomes held back while a chunk fills, where most need no encoding


def encode_stage(outcomes: Iterable[Outcome], encoder: Encoder) -> Iterator[Outcome]:
    held: list[Outcome] = []
    waiting: dict[int, Draft] = {}
    for outcome in outcomes:
        if isinstance(outcome, Draft) and encoder.name in outcome.unencoded:
            waiting[len(held)] = outcome
        held.append(outcome)
        if not waiting or len(waiting) >= encoder.chunk_size or len(held) >= max(MOST_HELD, encoder.chunk_size):
            yield from _encoded(held, waiting, encoder)
            held, waiting = [], {}
    yield from _encoded(held, waiting, encoder)


def _encoded(held: list[Outcome], waiting: dict[int, Draft], encoder: Encoder) -> list[Outcome]:
    if not waiting:
        return held
    prepared = [draft.unencoded.pop(encoder.name) for draft in waiting.values()]
    captions = [draft.sample.facts.caption_count for draft in waiting.values()]
    for (position, draft), arrays in zip(waiting.items(), encode_checked(encoder, prepared, captions)):
        for name, array in arrays.items():
            draft.sample.members[f"{name}.npy"] = to_npy(array)
            if not np.isfinite(array).all():
                detail = f"its {name} holds NaN or a value too large to store"
                held[position] = Reject(draft.source, draft.path, "not finite", detail, draft.sample.key)
    return held
