"""What each rank delivers in the rest of an epoch: the order and the assignment to ranks, put together.

An epoch may be resumed on another world size, even several times. Each part of it that ran on one world size is a
*segment*. The plan repeats the arithmetic of the earlier segments to learn which batches they left, and assigns those
to the present ranks. No data is read for that.

A rank takes its steps in *chunks*. A chunk's steps all come from one window of the shuffle, so their samples lie
close together in the shards and are read together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.assign_ranks import BatchSlice, RankAssignment, Steps
from shardwriter.loaders.plan.order import EpochOrder


class Segment(NamedTuple):
    """A part of an epoch that ran on one world size. Saved states hold it under these names."""

    world_size: int
    accumulate: int
    steps: int  # that each rank has taken


class Chunk(NamedTuple):
    """Consecutive steps of one rank, whose samples are read together."""

    shards: np.ndarray  # These two have an entry per sample, step after step.
    positions: np.ndarray
    sizes: np.ndarray  # These three have an entry per step.
    buckets: np.ndarray
    padding: np.ndarray

    def between(self, first: int, stop: int) -> "Chunk":
        """These steps alone."""
        steps = slice(first, stop)
        samples = slice(self.sizes[:first].sum(), self.sizes[:stop].sum())
        return Chunk(
            self.shards[samples], self.positions[samples], self.sizes[steps], self.buckets[steps], self.padding[steps]
        )


class EpochPlan:
    """The last of `segments` is the present one, and `steps` is how many it has on each rank, done or not."""

    def __init__(self, order: EpochOrder, segments: Sequence[Segment], drop_last: bool) -> None:
        *earlier, present = segments
        left: Steps = [range(order.batch_count)]
        for segment in earlier:
            assignment = RankAssignment(left, order, segment.world_size, segment.accumulate, drop_last)
            left = assignment.left_after(segment.steps)
        self._order = order
        self._assignment = RankAssignment(left, order, present.world_size, present.accumulate, drop_last)
        self._done = present.steps
        self.steps = self._assignment.steps_per_rank

    def chunks(self, rank: int, first_step_alone: bool = False) -> Iterator[Chunk]:
        """The steps that this rank has yet to take.

        With `first_step_alone`, the first step is a chunk of its own. It is then downloaded before anything else is.
        """
        gathered: list[np.ndarray] = []
        gathered_from = None
        for window, steps in self._look_up(self._assignment.steps_of(rank, self._done)):
            if first_step_alone:
                yield self._chunk([steps[:1]])
                steps = steps[1:]
                first_step_alone = False
            if gathered and window != gathered_from:
                yield self._chunk(gathered)
                gathered = []
            if len(steps):
                gathered.append(steps)
                gathered_from = window
        if gathered:
            yield self._chunk(gathered)

    def _look_up(self, steps: Steps) -> Iterator[tuple[int, np.ndarray]]:
        """Cuts the steps where their window changes, and gives each piece with the first batch of its window.

        A piece has a row per step: its bucket, its start in that bucket's stream, its size, and 1 if it is padding.
        """
        for part in steps:
            if isinstance(part, BatchSlice):
                window = self._order.window_of(part.batch)
                at = part.batch - window.first_batch
                row = [window.buckets[at], window.starts[at] + part.start, part.size, part.padding]
                yield window.first_batch, np.array([row], np.int64)
                continue
            while part:
                window = self._order.window_of(part.start)
                taken = slice(part.start - window.first_batch, part.stop - window.first_batch)
                sizes = window.sizes[taken]
                rows = np.column_stack([window.buckets[taken], window.starts[taken], sizes, np.zeros_like(sizes)])
                yield window.first_batch, rows
                part = part[len(rows) :]

    def _chunk(self, pieces: list[np.ndarray]) -> Chunk:
        buckets, starts, sizes, padding = np.concatenate(pieces).T
        shards, positions = self._order.samples(buckets, starts, sizes)
        return Chunk(shards, positions, sizes, buckets, padding.astype(bool))
