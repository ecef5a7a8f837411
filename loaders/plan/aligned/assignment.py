"""Shares each bucket's steps out among the ranks. Arithmetic, with no I/O.

The steps stand in one row, which is cut into *lanes*. Every rank gets an equal, contiguous share of each lane, and all
ranks take their next step from the same lane.

Each bucket has a lane, with as many of its steps as divide by the world size. The steps that are left over are sorted
by resolution and cut into lanes of one step for each rank. Only in those can the ranks' buckets differ.

For example, 4 ranks share 10 batches of one bucket and 6 of another. The first bucket's lane has two steps for each
rank, and the second's has one. A third lane has the two batches that each of them has left over.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.aligned.order import AlignedOrder
from shardwriter.loaders.plan.aligned.runs import Row
from shardwriter.loaders.plan.aligned.schedule import Schedule
from shardwriter.loaders.plan.aligned.step_counts import BucketCounts, added, aligned_steps_per_rank, dropped
from shardwriter.loaders.plan.arithmetic import running_totals
from shardwriter.loaders.plan.assign_ranks import BatchSlice, split


class _Lane(NamedTuple):
    row: Row
    cell_steps: int = 1


class AlignedAssignment:
    """A row of steps from `order`, shared out among `world_size` ranks in multiples of `multiple`."""

    def __init__(
        self, row: Row, order: AlignedOrder, resolutions: np.ndarray, world_size: int, multiple: int, drop_last: bool
    ) -> None:
        self._world_size = world_size
        rows = row.by_bucket(len(resolutions))
        counts = BucketCounts(np.array(list(map(len, rows))), np.array([one.samples for one in rows]), resolutions)
        self.steps_per_rank = aligned_steps_per_rank(counts, world_size, multiple, drop_last)
        missing = self.steps_per_rank * world_size - len(row)
        self._dropped = Row.joined([])
        if missing < 0:
            kept = counts.batches - dropped(counts, -missing, order.shuffle.fractions(1, "dropped")[0])
            self._dropped = Row.joined([one.between(stop, len(one)) for one, stop in zip(rows, kept)])
            rows = [one.between(0, stop) for one, stop in zip(rows, kept)]
        else:
            cuts, repeats = added(counts, missing, world_size)
            rows = list(map(_padded, map(_with_cuts, rows, cuts.tolist()), repeats.tolist()))

        lanes = _lanes(rows, order, resolutions, world_size)
        self._row = Row.joined([lane.row for lane in lanes])
        lengths = np.array([len(lane.row) for lane in lanes], np.int64)
        self._lane_starts = running_totals(lengths)[:-1]
        self._share_sizes = lengths // world_size

        cell_steps = np.array([lane.cell_steps for lane in lanes], np.int64)
        windows = self._row.samples / world_size / order.window_samples
        self._schedule = Schedule(self._share_sizes, cell_steps, windows, order.shuffle)

    def rounds_of(self, rank: int, done: int) -> Iterator[np.ndarray]:
        """This rank's steps without the first `done`, round by round, each as a run of its own."""
        share_starts = self._lane_starts + rank * self._share_sizes
        for lanes, in_lane in self._schedule.rounds_after(done):
            yield self._row.at(share_starts[lanes] + in_lane)

    def left_after(self, done: int) -> Row:
        """What no rank has delivered once each has taken `done` steps.

        That includes what `drop_last` left out. It does not include padding, whose samples come elsewhere.
        """
        taken = self._schedule.taken_after(done)
        share_starts = self._lane_starts + np.arange(self._world_size)[:, None] * self._share_sizes
        left = self._row.between(share_starts + taken, share_starts + self._share_sizes)
        runs = Row.joined([left, self._dropped]).runs
        return Row(runs[~runs["padding"]])


def _with_cuts(row: Row, cuts: int) -> Row:
    """One bucket's samples in so many more steps. Its last full batches and its smaller steps are split."""
    if not cuts:
        return row
    is_largest = row.runs["size"] == row.runs["size"].max()
    largest, smaller = Row(row.runs[is_largest]), Row(row.runs[~is_largest])
    kept = max(0, len(largest) - cuts)
    candidates = Row.joined([largest.between(kept, len(largest)), smaller])
    steps = candidates.at(np.arange(len(candidates)))
    slices = [BatchSlice(bucket, start, start + size) for bucket, start, size, _, _ in steps.tolist()]
    buckets, starts, stops, _ = np.array(split(slices, cuts)).T
    return Row.joined([largest.between(0, kept), Row.of(buckets, starts, stops - starts, 1)])


def _padded(row: Row, repeats: int) -> Row:
    """One bucket's steps, and so many of them again as padding."""
    if not repeats:
        return row
    padding = row.at(np.arange(repeats) % len(row))
    padding["padding"] = True
    return Row.joined([row, Row(padding)])


def _lanes(rows: list[Row], order: AlignedOrder, resolutions: np.ndarray, world_size: int) -> list[_Lane]:
    lanes = []
    left_over: dict[int, list[Row]] = {}  # by resolution
    for bucket, row in enumerate(rows):
        even, rest = _divided(row, world_size)
        if len(even):
            cell_steps = int(order.cell_batches[bucket])
            shares = _whole_cells_first(even, world_size, int(order.batch_sizes[bucket]), cell_steps)
            lanes.append(_Lane(shares, cell_steps))
        left_over.setdefault(int(resolutions[bucket]), []).append(rest)

    # What a resolution cannot fill a step with comes last, so that it shifts no other resolution.
    divided = [_divided(Row.joined(some), world_size) for some in left_over.values()]
    mixed = Row.joined([even for even, _ in divided] + [rest for _, rest in divided])
    return lanes + [_Lane(mixed.between(start, start + world_size)) for start in range(0, len(mixed), world_size)]


def _divided(row: Row, world_size: int) -> tuple[Row, Row]:
    """As many of the steps as divide by the world size, and the rest."""
    even = len(row) - len(row) % world_size
    return row.between(0, even), row.between(even, len(row))


def _whole_cells_first(row: Row, world_size: int, batch_size: int, cell_steps: int) -> Row:
    """One bucket's steps, with each rank's share in a new order: its whole cells, and then the parts of cells.

    A share may begin in the middle of a cell, and after a resume it has more such parts. With those out of the way,
    the cells of all ranks begin at the same steps, which is where the schedule cuts.
    """
    if cell_steps == 1:
        return row
    share_size = len(row) // world_size
    share_starts = np.arange(world_size) * share_size
    row = row.between(share_starts, share_starts + share_size)  # No run reaches into two shares now.

    runs = row.runs
    before_cells = np.minimum(-(runs["start"] // batch_size) % cell_steps, runs["steps"])
    in_cells = (runs["steps"] - before_cells) // cell_steps * cell_steps
    run_starts, run_stops = row.first_steps[:-1], row.first_steps[1:]
    cell_starts = run_starts + before_cells
    cell_stops = cell_starts + in_cells

    starts = np.concatenate([cell_starts, run_starts, cell_stops])
    stops = np.concatenate([cell_stops, cell_starts, run_stops])
    by_rank = np.argsort(starts // share_size, kind="stable")
    return row.between(starts[by_rank], stops[by_rank])
