"""Deals batches to ranks so that each takes the same number of steps. Arithmetic, with no I/O.

Each rank gets a contiguous run, so that ranks read different bytes. The runs are made equal by
splitting a few batches, and only where no batch is left to split, by repeating a sample.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice, pairwise
from typing import NamedTuple


class Piece(NamedTuple):
    """Samples `start` to `stop` of a batch, delivered as one step."""

    batch: int
    start: int
    stop: int
    padding: bool = False


Steps = Sequence[range | Piece]
"""A range of batch numbers is a step for each, so a billion of them cost nothing to hold."""


def steps_per_rank(batches: int, world_size: int, multiple: int, drop_last: bool) -> int:
    rounds = world_size * multiple
    return (batches // rounds if drop_last else -(-batches // rounds)) * multiple


def step_count(part: range | Piece) -> int:
    return len(part) if isinstance(part, range) else 1


class Deal:
    def __init__(
        self,
        work: Steps,
        size_of: Callable[[int], int],
        short: int,
        world_size: int,
        multiple: int,
        drop_last: bool,
    ) -> None:
        """`size_of` gives a batch's size, and at most `short` batches are not full."""
        total = sum(map(step_count, work))
        self._world_size = world_size
        self.steps = steps_per_rank(total, world_size, multiple, drop_last)
        missing = self.steps * world_size - total
        self._work = _lengthened(work, missing, size_of, short) if missing > 0 else work
        self._starts = [0, *accumulate(map(step_count, self._work))]

    def share(self, rank: int, done: int = 0) -> Steps:
        return self._between(rank * self.steps + done, (rank + 1) * self.steps)

    def left_after(self, done: int) -> Steps:
        """What no rank has delivered after `done` steps, with what `drop_last` left out."""
        left = [part for rank in range(self._world_size) for part in self.share(rank, done)]
        left += self._between(self._world_size * self.steps, self._starts[-1])
        return [part for part in left if isinstance(part, range) or not part.padding]

    def _between(self, start: int, stop: int) -> Steps:
        parts: list[range | Piece] = []
        while start < stop:
            at = bisect_right(self._starts, start) - 1
            part, skipped = self._work[at], start - self._starts[at]
            parts.append(part[skipped : skipped + stop - start] if isinstance(part, range) else part)
            start += step_count(parts[-1])
        return parts


def _lengthened(work: Steps, missing: int, size_of: Callable[[int], int], short: int) -> Steps:
    """The same samples in `missing` more steps."""
    runs = [part for part in work if isinstance(part, range)]
    tail: list[int] = []
    while runs and (wanted := missing + short - len(tail)):  # so many hold `missing` full batches
        last = runs.pop()
        tail[:0] = last[-wanted:]
        runs += filter(None, [last[:-wanted]])
    pieces = [Piece(batch, 0, size_of(batch)) for batch in tail] + [part for part in work if isinstance(part, Piece)]

    # Always cut the piece whose parts are then the largest.
    parts = [1] * len(pieces)
    heap = [(-(piece.stop - piece.start) / 2, -at) for at, piece in enumerate(pieces)]
    heapq.heapify(heap)
    while missing and heap[0][0] <= -1:
        at = -heap[0][1]
        parts[at] += 1
        missing -= 1
        heapq.heapreplace(heap, (-(pieces[at].stop - pieces[at].start) / (parts[at] + 1), -at))

    cut = [
        Piece(piece.batch, start, stop)
        for piece, count in zip(pieces, parts)
        for start, stop in pairwise(piece.start + (piece.stop - piece.start) * i // count for i in range(count + 1))
    ]
    # Whatever is still missing, every step is by now a single sample.
    return [*runs, *cut, *(piece._replace(padding=True) for piece in islice(cycle(cut), missing))]
