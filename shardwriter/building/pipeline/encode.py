"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardwriter.building.pipeline.prepare import Draft
from shardwriter.encoders.protocol import Encoder, QueueingEncoder, checked_fields
from shardwriter.format.npy import to_npy
from shardwriter.format.rejects import Reject

# To keep the order, drafts that need no encoding are held back too while a chunk fills. This bounds how many.
MOST_HELD = 256


def encode_stage(drafts: Iterable[Draft | Reject], encoder: Encoder) -> Iterator[Draft | Reject]:
    """A GPU is given the next chunk before the last one's results are stored, so that it does not wait for that."""
    queues = isinstance(encoder, QueueingEncoder) and encoder.queues
    unfinished: list[Callable[[], list[Draft | Reject]]] = []
    for chunk in _chunks(drafts, encoder):
        unfinished.append(_start(chunk, encoder))
        if not queues or len(unfinished) > 1:
            yield from unfinished.pop(0)()
    for finish in unfinished:
        yield from finish()


def _waits(draft: Draft | Reject, encoder: Encoder) -> bool:
    return isinstance(draft, Draft) and encoder.name in draft.unencoded


def _chunks(drafts: Iterable[Draft | Reject], encoder: Encoder) -> Iterator[list[Draft | Reject]]:
    chunk: list[Draft | Reject] = []
    waiting = 0
    for draft in drafts:
        chunk.append(draft)
        waiting += _waits(draft, encoder)
        if not waiting or waiting >= encoder.chunk_size or len(chunk) >= max(MOST_HELD, encoder.chunk_size):
            yield chunk
            chunk, waiting = [], 0
    if chunk:
        yield chunk


def _start(chunk: list[Draft | Reject], encoder: Encoder) -> Callable[[], list[Draft | Reject]]:
    """Begin to encode, and give a function that waits for the chunk with its new members."""
    drafts = {at: one for at, one in enumerate(chunk) if isinstance(one, Draft) and _waits(one, encoder)}
    if not drafts:
        return lambda: chunk
    prepared = [draft.unencoded.pop(encoder.name) for draft in drafts.values()]
    caption_counts = [draft.sample.facts.caption_count for draft in drafts.values()]
    results = encoder.start(prepared) if isinstance(encoder, QueueingEncoder) else lambda: encoder.encode(prepared)

    def finish() -> list[Draft | Reject]:
        for (at, draft), arrays in zip(drafts.items(), checked_fields(encoder, results(), caption_counts)):
            for name, array in arrays.items():
                draft.sample.members[f"{name}.npy"] = to_npy(array)
                if not np.isfinite(array).all():
                    detail = f"its {name} holds NaN or a value too large to store"
                    chunk[at] = Reject(draft.source, draft.path, "not finite", detail, draft.sample.key)
        return chunk

    return finish
