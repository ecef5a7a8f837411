"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardwriter.building.work import Draft, Outcome
from shardwriter.encoders import Encoder
from shardwriter.errors import BuildError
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
    results = encoder.encode([draft.unencoded.pop(encoder.name) for draft in waiting.values()])
    if len(results) != len(waiting):
        raise BuildError(f"the encoder {encoder.name} gave {len(results)} results for {len(waiting)} inputs")
    for (position, draft), arrays in zip(waiting.items(), results):
        for name in encoder.fields:
            if not isinstance(arrays, Mapping) or not isinstance(arrays.get(name), np.ndarray):
                raise BuildError(f"the encoder {encoder.name} must give a dict with a numpy array under {name!r}")
            draft.sample.members[f"{name}.npy"] = to_npy(arrays[name])
            if not np.isfinite(arrays[name]).all():
                detail = f"its {name} holds NaN or a value too large to store"
                held[position] = Reject(draft.source, draft.path, "not finite", detail, draft.sample.key)
    return held
