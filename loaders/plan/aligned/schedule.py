"""From which lane each step comes. It is the same on every rank, which is what aligns them.

A rank's steps are cut into *rounds* of about a window's samples. Each lane advances evenly from round to round, but by
whole cells, so that no block is read in two parts. A round's steps are shuffled.

A formula says how far each lane has come before any round, so no earlier round is ever worked out.
"""

from bisect import bisect_right
from collections.abc import Iterator
from math import ceil

import numpy as np

from shardwriter.loaders.plan.arithmetic import joined_ranges
from shardwriter.loaders.plan.blocks import Shuffle


class Schedule:
    """Each lane has `steps` on each rank, in cells of `cell_steps`. A rank's samples fill so many `windows`."""

    def __init__(self, steps: np.ndarray, cell_steps: np.ndarray, windows: float, shuffle: Shuffle) -> None:
        self._steps = steps
        self._cell_steps = cell_steps
        self._shuffle = shuffle
        self._rounds = ceil(windows)
        self._cells_per_round = steps / cell_steps / max(1.0, windows)
        # Without these, all lanes of a single cell would come in the last round.
        self._head_starts = shuffle.fractions(len(steps), "lanes")

    def rounds_after(self, done: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The steps after the first `done`, round by round: each one's lane, and its number within that lane."""
        first, done_in_first = self._find(done)
        for number in range(first, self._rounds):
            lanes, in_lane = self._round(number)
            rest = slice(done_in_first if number == first else 0, None)
            if len(lanes[rest]):
                yield lanes[rest], in_lane[rest]

    def taken_after(self, done: int) -> np.ndarray:
        """How many steps of each lane are among the first `done`."""
        number, done_in_round = self._find(done)
        lanes, _ = self._round(number)
        return np.asarray(self._before(number) + np.bincount(lanes[:done_in_round], minlength=len(self._steps)))

    def _find(self, step: int) -> tuple[int, int]:
        """The round that holds this step, and the step's number within it."""
        number = bisect_right(range(self._rounds + 1), step, key=lambda number: self._before(number).sum()) - 1
        return number, step - int(self._before(number).sum())

    def _before(self, number: int) -> np.ndarray:
        """How many steps of each lane come before this round."""
        if number >= self._rounds:
            return self._steps
        cells = (number * self._cells_per_round + self._head_starts).astype(np.int64)
        return np.asarray(np.minimum(cells * self._cell_steps, self._steps))

    def _round(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        before = self._before(number)
        counts = self._before(number + 1) - before
        lanes = np.repeat(np.arange(len(counts)), counts)[self._shuffle(int(counts.sum()), "steps", number)]
        # Only the lanes are shuffled. Each keeps its own order, so what it has delivered is always its beginning.
        in_lane = np.empty_like(lanes)
        in_lane[np.argsort(lanes, kind="stable")] = joined_ranges(before, counts)
        return lanes, in_lane
