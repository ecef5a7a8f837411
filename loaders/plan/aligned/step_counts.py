"""How many steps each bucket becomes, so that every rank takes the same number. Arithmetic, with no I/O.

The plain plan evens out the ranks at the end of its row. This one chooses where: it splits the batches that bring a
resolution, and then a bucket, to a multiple of the world size, since all ranks can then have it in the same step.

For example, 2 ranks share 3 batches at resolution 512 and 5 at 1024. Four steps would hold them, but one of those
would have both resolutions. So a batch of each is split, and each rank takes five steps.
"""

from typing import NamedTuple

import numpy as np

from shardwriter.loaders.plan.arithmetic import ceil_div
from shardwriter.loaders.plan.assign_ranks import steps_per_rank


class BucketCounts(NamedTuple):
    """What is to be delivered. Each array has an entry per bucket."""

    batches: np.ndarray
    samples: np.ndarray
    resolutions: np.ndarray

    def by_resolution(self, counts: np.ndarray) -> np.ndarray:
        """Sums a count for each bucket into one for each resolution."""
        return np.array([counts[self.resolutions == one].sum() for one in np.unique(self.resolutions)])


def aligned_steps_per_rank(counts: BucketCounts, world_size: int, accumulate: int, drop_last: bool) -> int:
    """The plain plan's number, or a few more if split batches can then keep every step to one resolution."""
    if not drop_last:
        least = ceil_div(counts.by_resolution(counts.batches), world_size)
        most = counts.by_resolution(counts.samples) // world_size  # if every batch is split into single samples
        steps = ceil_div(int(least.sum()), accumulate) * accumulate
        if (least <= most).all() and steps <= most.sum():
            return steps
    return steps_per_rank(int(counts.batches.sum()), world_size, accumulate, drop_last)


def dropped(counts: BucketCounts, surplus: int, chance: float) -> np.ndarray:
    """How many batches `drop_last` takes from each bucket. `chance` is a random number in [0, 1).

    Every batch is as likely to go as any other. To drop just those that align worst would starve the rare buckets.
    """
    total = max(1, int(counts.batches.sum()))
    so_far = (np.cumsum(counts.batches) * surplus + int(chance * total)) // total
    return np.asarray(np.diff(so_far, prepend=0))


def added(counts: BucketCounts, missing: int, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    """How many steps each bucket gains by splitting batches, and how many by repeating a sample as padding."""
    possible_cuts = counts.samples - counts.batches
    if missing <= possible_cuts.sum():
        return _spread(counts, possible_cuts, missing, world_size), np.zeros_like(possible_cuts)
    repeats = missing - int(possible_cuts.sum())
    single_samples = counts._replace(batches=counts.samples)
    return possible_cuts, _spread(single_samples, np.where(counts.samples > 0, repeats, 0), repeats, world_size)


def _spread(counts: BucketCounts, room: np.ndarray, missing: int, world_size: int) -> np.ndarray:
    """Shares out the missing steps among the resolutions, and then each one's among its buckets."""
    gains = np.zeros_like(room)
    of_resolutions = _top_up(counts.by_resolution(counts.batches), counts.by_resolution(room), missing, world_size)
    for resolution, its_gain in zip(np.unique(counts.resolutions), of_resolutions.tolist()):
        its = counts.resolutions == resolution
        gains[its] = _top_up(counts.batches[its], room[its], its_gain, world_size)
    return gains


def _top_up(steps: np.ndarray, room: np.ndarray, missing: int, world_size: int) -> np.ndarray:
    """What to add to each of `steps`, within its room and `missing` in all, so that most divide by the world size."""
    gains = np.zeros_like(steps)
    # First come those that lack the least.
    lacking = -steps % world_size
    for one in np.argsort(lacking, kind="stable"):
        if lacking[one] <= min(room[one], missing - gains.sum()):
            gains[one] = lacking[one]
    # A whole step for all ranks spoils nothing.
    roomiest_first = np.argsort(gains - room, kind="stable")
    for one in roomiest_first:
        gains[one] += min(room[one] - gains[one], missing - gains.sum()) // world_size * world_size
    # The rest goes first to those that do not divide anyway.
    for one in sorted(roomiest_first, key=lambda one: (steps[one] + gains[one]) % world_size == 0):
        gains[one] += min(room[one] - gains[one], missing - gains.sum())
    return gains
