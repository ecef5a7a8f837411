"""Assigns batches to ranks so that each takes the same number of steps. Arithmetic, with no I/O.

The steps of all ranks stand in one row, and each rank gets a contiguous share of it, so that ranks read different
bytes. Where the row does not divide evenly, `drop_last` leaves its end out. Otherwise it is lengthened by splitting a
few batches, and only where no batch is left to split, by repeating a sample as padding.

For example, 7 batches on 2 ranks become 8 steps: rank 0 takes batches 0 to 3, and rank 1 takes batches 4 and 5 and
the two halves of batch 6.
"""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, cycle, islice, pairwise
from typing import NamedTuple

from shardwriter.loaders.plan.arithmetic import ceil_div
from shardwriter.loaders.plan.order import EpochOrder


class BatchSlice(NamedTuple):
    """Samples `start` to `stop` of a batch, delivered as one step."""

    batch: int
    start: int
    stop: int
    padding: bool = False

    @property
    def size(self) -> int:
        return self.stop - self.start


Steps = Sequence[range | BatchSlice]
"""A row of steps. A range of batch numbers is a step for each, so a billion of them cost nothing to hold."""


def steps_per_rank(batches: int, world_size: int, accumulate: int, drop_last: bool) -> int:
    batches_per_update = world_size * accumulate
    updates = batches // batches_per_update if drop_last else ceil_div(batches, batches_per_update)
    return updates * accumulate


class RankAssignment:
    """A row of steps from `order`, shared out among `world_size` ranks in multiples of `multiple`."""

    def __init__(self, steps: Steps, order: EpochOrder, world_size: int, multiple: int, drop_last: bool) -> None:
        total = sum(map(_step_count, steps))
        self.steps_per_rank = steps_per_rank(total, world_size, multiple, drop_last)
        missing = self.steps_per_rank * world_size - total
        self._world_size = world_size
        self._row = _lengthened(steps, missing, order) if missing > 0 else steps
        self._starts = [0, *accumulate(map(_step_count, self._row))]  # of each part of the row, and then its end

    def steps_of(self, rank: int, done: int = 0) -> Steps:
        """This rank's steps, without the first `done`."""
        first = rank * self.steps_per_rank
        return self._between(first + done, first + self.steps_per_rank)

    def left_after(self, done: int) -> Steps:
        """What no rank has delivered once each has taken `done` steps.

        That includes what `drop_last` left out. It does not include padding, whose samples come elsewhere.
        """
        left = [part for rank in range(self._world_size) for part in self.steps_of(rank, done)]
        left += self._between(self._world_size * self.steps_per_rank, self._starts[-1])
        return [part for part in left if isinstance(part, range) or not part.padding]

    def _between(self, start: int, stop: int) -> Steps:
        parts = []
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            part = self._row[number]
            if isinstance(part, range):
                part_start = self._starts[number]
                part = part[start - part_start : stop - part_start]
            parts.append(part)
            start += _step_count(part)
        return parts


def _step_count(part: range | BatchSlice) -> int:
    return len(part) if isinstance(part, range) else 1


def _lengthened(steps: Steps, missing: int, order: EpochOrder) -> Steps:
    """The same samples in `missing` more steps."""
    # Each bucket has at most one short batch, so these many batches include `missing` full ones.
    ranges, last_batches = _take_last([part for part in steps if isinstance(part, range)], missing + order.bucket_count)
    slices = [BatchSlice(batch, 0, order.size_of(batch)) for batch in last_batches]
    slices += [part for part in steps if isinstance(part, BatchSlice)]

    # Where some buckets have a batch size of 1, those may not do, and the others' batches are sought further back.
    cuts_lacking = missing - sum(one.size - 1 for one in slices)
    if cuts_lacking > 0:
        ranges, splittable = _take_splittable(ranges, cuts_lacking, order)
        slices = [*splittable, *slices]

    cut = split(slices, missing)
    still_missing = missing - (len(cut) - len(slices))
    # If any step is still missing, every step is a single sample by now, so this repeats as few as possible.
    padding = [one._replace(padding=True) for one in islice(cycle(cut), still_missing)]
    return [*ranges, *cut, *padding]


def _take_last(ranges: list[range], count: int) -> tuple[list[range], list[int]]:
    """The ranges without their last `count` numbers, and those numbers."""
    kept = list(ranges)
    taken: list[int] = []
    while kept and len(taken) < count:
        wanted = count - len(taken)
        last = kept.pop()
        taken = [*last[-wanted:], *taken]
        if len(last) > wanted:
            kept.append(last[:-wanted])
    return kept, taken


def _take_splittable(ranges: list[range], count: int, order: EpochOrder) -> tuple[list[range], list[BatchSlice]]:
    """The ranges without their last `count` batches of more than one sample, and those batches."""
    kept: list[range] = []  # Both lists are filled from the end.
    taken: list[BatchSlice] = []
    for batches in reversed(ranges):
        stop = batches.stop
        for batch in islice(order.splittable(batches), count - len(taken)):
            taken.append(BatchSlice(batch, 0, order.size_of(batch)))
            kept.append(range(batch + 1, stop))
            stop = batch
        kept.append(range(batches.start, stop))
    return [part for part in reversed(kept) if part], taken[::-1]


def split(slices: list[BatchSlice], most_cuts: int) -> list[BatchSlice]:
    """Cuts these slices so often in all, or until each is a single sample.

    Each cut goes to the slice whose parts are the largest afterwards, and of several such to the last. That keeps the
    smallest step as large as it can be.
    """
    part_counts = [1] * len(slices)

    def priority(number: int) -> tuple[float, int, int]:
        size_after_cut = slices[number].size / (part_counts[number] + 1)
        return -size_after_cut, -number, number  # negated, because a heap gives its least entry first

    heap = [priority(number) for number in range(len(slices))]
    heapq.heapify(heap)
    for _ in range(most_cuts):
        _, _, best = heap[0]
        if part_counts[best] >= slices[best].size:
            break
        part_counts[best] += 1
        heapq.heapreplace(heap, priority(best))

    parts = []
    for whole, part_count in zip(slices, part_counts):
        bounds = [whole.start + whole.size * part // part_count for part in range(part_count + 1)]
        parts += [BatchSlice(whole.batch, start, stop) for start, stop in pairwise(bounds)]
    return parts
