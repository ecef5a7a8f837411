"""What each rank delivers in the rest of an epoch when ranks are aligned.

It resumes as the plain plan does: it repeats the arithmetic of the earlier segments to learn which steps they left, and
assigns those to the present ranks. A chunk is one round of the schedule.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shardwriter.loaders.plan.aligned.assignment import AlignedAssignment
from shardwriter.loaders.plan.aligned.order import AlignedOrder
from shardwriter.loaders.plan.aligned.runs import Row
from shardwriter.loaders.plan.epoch_plan import Chunk, Segment


class AlignedPlan:
    """It stands in for an `EpochPlan`. `resolutions` has each bucket's."""

    def __init__(
        self, order: AlignedOrder, resolutions: np.ndarray, segments: Sequence[Segment], drop_last: bool
    ) -> None:
        *earlier, present = segments
        left = _all_batches(order, drop_last)
        for segment in earlier:
            assignment = AlignedAssignment(left, order, resolutions, segment.world_size, segment.accumulate, drop_last)
            left = assignment.left_after(segment.steps)
        self._order = order
        self._assignment = AlignedAssignment(
            left, order, resolutions, present.world_size, present.accumulate, drop_last
        )
        self._done = present.steps
        self.steps = self._assignment.steps_per_rank

    def chunks(self, rank: int, first_step_alone: bool = False) -> Iterator[Chunk]:
        """The steps that this rank has yet to take, as `EpochPlan.chunks` gives them."""
        for steps in self._assignment.rounds_of(rank, self._done):
            if first_step_alone:
                yield self._chunk(steps[:1])
                first_step_alone = False
                steps = steps[1:]
            if len(steps):
                yield self._chunk(steps)

    def _chunk(self, steps: np.ndarray) -> Chunk:
        shards, positions = self._order.samples(steps["bucket"], steps["start"], steps["size"])
        return Chunk(shards, positions, steps["size"], steps["bucket"], steps["padding"])


def _all_batches(order: AlignedOrder, drop_last: bool) -> Row:
    buckets = np.arange(len(order.totals))
    full_batches, remainders = np.divmod(order.totals, order.batch_sizes)
    full = Row.of(buckets, 0, order.batch_sizes, full_batches)
    short = Row.of(buckets, order.totals - remainders, remainders, remainders > 0)
    return full if drop_last else Row.joined([full, short])
