"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardwriter.building.pipeline.items import Draft, Outcome
from shardwriter.encoders.protocol import Encoder, QueueingEncoder, checked_fields
from shardwriter.format.npy import to_npy
from shardwriter.format.rejects import Reject

MOST_HELD = 256  # outcomes held back while a chunk fills, where most need no encoding


def encode_stage(outcomes: Iterable[Outcome], encoder: Encoder) -> Iterator[Outcome]:
    """A GPU is given the next chunk before the last one's results are stored, so that it does not wait for that."""
    queues = isinstance(encoder, QueueingEncoder) and encoder.queues
    unfinished: list[Callable[[], list[Outcome]]] = []
    for chunk in _chunks(outcomes, encoder):
        unfinished.append(_start(chunk, encoder))
        if not queues or len(unfinished) > 1:
            yield from unfinished.pop(0)()
    for finish in unfinished:
        yield from finish()


def _waits(outcome: Outcome, encoder: Encoder) -> bool:
    return isinstance(outcome, Draft) and encoder.name in outcome.unencoded


def _chunks(outcomes: Iterable[Outcome], encoder: Encoder) -> Iterator[list[Outcome]]:
    chunk: list[Outcome] = []
    waiting = 0
    for outcome in outcomes:
        chunk.append(outcome)
        waiting += _waits(outcome, encoder)
        if not waiting or waiting >= encoder.chunk_size or len(chunk) >= max(MOST_HELD, encoder.chunk_size):
            yield chunk
            chunk, waiting = [], 0
    if chunk:
        yield chunk


def _start(chunk: list[Outcome], encoder: Encoder) -> Callable[[], list[Outcome]]:
    """Begin to encode, and give a function that waits for the chunk with its new members."""
    drafts = {at: one for at, one in enumerate(chunk) if isinstance(one, Draft) and _waits(one, encoder)}
    if not drafts:
        return lambda: chunk
    prepared = [draft.unencoded.pop(encoder.name) for draft in drafts.values()]
    caption_counts = [draft.sample.facts.caption_count for draft in drafts.values()]
    results = encoder.start(prepared) if isinstance(encoder, QueueingEncoder) else lambda: encoder.encode(prepared)

    def finish() -> list[Outcome]:
        for (at, draft), arrays in zip(drafts.items(), checked_fields(encoder, results(), caption_counts)):
            for name, array in arrays.items():
                draft.sample.members[f"{name}.npy"] = to_npy(array)
                if not np.isfinite(array).all():
                    detail = f"its {name} holds NaN or a value too large to store"
                    chunk[at] = Reject(draft.source, draft.path, "not finite", detail, draft.sample.key)
        return chunk

    return finish
