"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Protocol, Self, TypeVar

from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder, checked_fields
from shardwriter.format.rejects import Reject

# To keep the order, drafts that need no encoding are held back too while a chunk fills. This bounds how many.
MOST_HELD = 256


class Encodable(Protocol):
    """What this stage asks of a draft, be it that of a whole sample or of a row for some columns."""

    unencoded: dict[str, Any]  # by encoder, what that has still to run on

    @property
    def takes_values(self) -> bool:
        """Whether a field may be a number or a text, and not only an array."""

    @property
    def caption_count(self) -> int: ...

    def with_fields(self, encoder: Encoder, fields: Fields) -> Self | Reject:
        """Takes what the encoder gave for it."""


D = TypeVar("D", bound=Encodable)


def encoded(
    drafts: Iterator[D | Reject], encoders: Sequence[Encoder], advance: Callable[[], None], already_counted: int = 0
) -> Iterator[D | Reject]:
    """Progress follows the first encoder, which is the slowest. The others work in large chunks."""
    if encoders:
        drafts = encode_stage(drafts, encoders[0])
    drafts = chain(islice(drafts, already_counted), _counting(drafts, advance))
    for encoder in encoders[1:]:
        drafts = encode_stage(drafts, encoder)
    return drafts


def _counting(drafts: Iterator[D | Reject], advance: Callable[[], None]) -> Iterator[D | Reject]:
    for draft in drafts:
        advance()
        yield draft


def encode_stage(drafts: Iterable[D | Reject], encoder: Encoder) -> Iterator[D | Reject]:
    """A GPU is given the next chunk before the last one's results are stored, so that it does not wait for that."""
    queues = isinstance(encoder, QueueingEncoder) and encoder.queues
    unfinished: list[Callable[[], list[D | Reject]]] = []
    for chunk in _chunks(drafts, encoder):
        unfinished.append(_start(chunk, encoder))
        if not queues or len(unfinished) > 1:
            yield from unfinished.pop(0)()
    for finish in unfinished:
        yield from finish()


def _waits(draft: Encodable | Reject, encoder: Encoder) -> bool:
    return not isinstance(draft, Reject) and encoder.name in draft.unencoded


def _chunks(drafts: Iterable[D | Reject], encoder: Encoder) -> Iterator[list[D | Reject]]:
    chunk: list[D | Reject] = []
    waiting = 0
    for draft in drafts:
        chunk.append(draft)
        waiting += _waits(draft, encoder)
        if not waiting or waiting >= encoder.chunk_size or len(chunk) >= max(MOST_HELD, encoder.chunk_size):
            yield chunk
            chunk, waiting = [], 0
    if chunk:
        yield chunk


def _start(chunk: list[D | Reject], encoder: Encoder) -> Callable[[], list[D | Reject]]:
    """Begin to encode, and give a function that waits for the chunk with its new fields."""
    drafts = {at: one for at, one in enumerate(chunk) if not isinstance(one, Reject) and _waits(one, encoder)}
    if not drafts:
        return lambda: chunk
    prepared = [draft.unencoded.pop(encoder.name) for draft in drafts.values()]
    caption_counts = [draft.caption_count for draft in drafts.values()]
    takes_values = all(draft.takes_values for draft in drafts.values())
    results = encoder.start(prepared) if isinstance(encoder, QueueingEncoder) else lambda: encoder.encode(prepared)

    def finish() -> list[D | Reject]:
        checked = checked_fields(encoder, results(), caption_counts, takes_values)
        for (at, draft), fields in zip(drafts.items(), checked):
            chunk[at] = draft.with_fields(encoder, fields)
        return chunk

    return finish
