"""The second stage: run each encoder over the drafts that wait for it, keeping their order."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Protocol, Self, TypeVar

from shardwriter.encoders import turns
from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder, checked_fields
from shardwriter.format.rejects import Reject

# To keep the order, drafts that need no encoding are held back too while a chunk fills. This bounds how many.
MOST_HELD = 256
# Where models take turns on a device, a turn is this long. Its outputs wait in memory, so large samples get less.
TURN_SAMPLES, TURN_SHARDS = 512, 16

# By encoder, what that has still to run on. A sample may have several pictures for one encoder, so each prepared input
# stands under the prefix that the members of its outputs get. That of the sample's own image or captions is "".
Unencoded = dict[str, dict[str, Any]]


class Encodable(Protocol):
    """What this stage asks of a draft, be it that of a whole sample or of a row for some columns."""

    unencoded: Unencoded

    @property
    def takes_values(self) -> bool:
        """Whether a field may be a number or a text, and not only an array."""

    @property
    def caption_count(self) -> int: ...

    def with_fields(self, encoder: Encoder, fields: Fields, prefix: str) -> Self | Reject:
        """Takes what the encoder gave for the input with this prefix."""


D = TypeVar("D", bound=Encodable)


def encoded(
    drafts: Iterator[D | Reject],
    encoders: Sequence[Encoder],
    advance: Callable[[], None],
    already_counted: int = 0,
    per_shard: int = sys.maxsize,
) -> Iterator[D | Reject]:
    """Progress follows the first encoder, which is the slowest. The others work in large chunks.

    A batch for an encoder never spans two shards, so a resumed build makes the same batches.
    """
    if encoders:
        drafts = _shard_by_shard(drafts, encoders[0], per_shard)
    drafts = chain(islice(drafts, already_counted), _counting(drafts, advance))
    for encoder in encoders[1:]:
        drafts = _a_turn_ahead(drafts, min(TURN_SAMPLES, TURN_SHARDS * per_shard))
        drafts = _shard_by_shard(drafts, encoder, per_shard)
    return drafts


def _shard_by_shard(drafts: Iterator[D | Reject], encoder: Encoder, per_shard: int) -> Iterator[D | Reject]:
    for first in drafts:
        yield from encode_stage(chain([first], islice(drafts, per_shard - 1)), encoder)


def _a_turn_ahead(drafts: Iterator[D | Reject], turn: int) -> Iterator[D | Reject]:
    """The same drafts. While models take turns, the earlier stages finish many before the next stage gets one."""
    for first in drafts:
        finished = deque([first])
        if turns.are_taken():
            finished.extend(islice(drafts, turn - 1))
        while finished:
            yield finished.popleft()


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


def _inputs_waiting(draft: Encodable | Reject, encoder: Encoder) -> int:
    return 0 if isinstance(draft, Reject) else len(draft.unencoded.get(encoder.name, ()))


def _chunks(drafts: Iterable[D | Reject], encoder: Encoder) -> Iterator[list[D | Reject]]:
    chunk: list[D | Reject] = []
    waiting = 0
    for draft in drafts:
        chunk.append(draft)
        waiting += _inputs_waiting(draft, encoder)
        if not waiting or waiting >= encoder.chunk_size or len(chunk) >= max(MOST_HELD, encoder.chunk_size):
            yield chunk
            chunk, waiting = [], 0
    if chunk:
        yield chunk


def _start(chunk: list[D | Reject], encoder: Encoder) -> Callable[[], list[D | Reject]]:
    """Begin to encode, and give a function that waits for the chunk with its new fields."""
    owners: list[tuple[int, D, str]] = []  # for each input: its place in the chunk, its draft and its prefix
    prepared = []
    for at, draft in enumerate(chunk):
        if not isinstance(draft, Reject):
            for prefix, one in draft.unencoded.pop(encoder.name, {}).items():
                owners.append((at, draft, prefix))
                prepared.append(one)
    if not prepared:
        return lambda: chunk
    caption_counts = [draft.caption_count for _, draft, _ in owners]
    takes_values = all(draft.takes_values for _, draft, _ in owners)
    results = encoder.start(prepared) if isinstance(encoder, QueueingEncoder) else lambda: encoder.encode(prepared)

    def finish() -> list[D | Reject]:
        checked = checked_fields(encoder, results(), caption_counts, takes_values)
        for (at, draft, prefix), fields in zip(owners, checked):
            if not isinstance(chunk[at], Reject):
                chunk[at] = draft.with_fields(encoder, fields, prefix)
        return chunk

    return finish
