"""The keywords of a Loader that say how samples become steps, and the plan that follows from them and a `Mix`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.plan.aligned.epoch_plan import AlignedPlan
from shardwriter.loaders.plan.aligned.order import AlignedOrder
from shardwriter.loaders.plan.aligned.step_counts import BucketCounts, aligned_steps_per_rank
from shardwriter.loaders.plan.assign_ranks import steps_per_rank
from shardwriter.loaders.plan.bucket import NO_RESOLUTION
from shardwriter.loaders.plan.epoch_plan import EpochPlan
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.plan.order import EpochOrder, batch_counts
from shardwriter.loaders.plan.state import Cursor


def parse_batch_size(given: Any) -> int | dict[int, int]:
    """One number, or a dict with one for each resolution. Its keys may be texts, as they are in JSON."""
    if not isinstance(given, Mapping):
        return values.whole(1)(given)
    try:
        sizes = {values.whole(0)(resolution): values.whole(1)(size) for resolution, size in given.items()}
    except ValueError:
        raise ValueError("a whole number from 1 up for each resolution, as in {512: 8, 1024: 2}") from None
    return dict(sorted(sizes.items()))


@dataclass(frozen=True)
class Batching:
    batch_size: int | dict[int, int]
    shuffle: bool
    drop_last: bool
    align_ranks: bool

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree with, in a form that comes back from JSON as it is."""
        batch_size: object = self.batch_size
        if isinstance(self.batch_size, dict):
            batch_size = {str(resolution): size for resolution, size in self.batch_size.items()}
        settings = {"batch_size": batch_size, "shuffle": self.shuffle, "drop_last": self.drop_last}
        if self.align_ranks:  # States from before this keyword do not have it.
            settings["align_ranks"] = True
        return settings

    def check_resolutions(self, stored: set[int]) -> None:
        """Refuses a batch size for a resolution that no dataset has. One that is only left out may have one."""
        if not isinstance(self.batch_size, dict):
            return
        if stored == {NO_RESOLUTION}:
            raise OptionError(
                f"batch_size={self.batch_size} needs a dataset that was made with --resolutions, and no size= or "
                "buckets=: pass one number"
            )
        if unknown := self.batch_size.keys() - stored:
            raise OptionError(
                f"batch_size= names the resolution {min(unknown)}, which the data does not have. "
                f"It has {', '.join(map(str, sorted(stored)))}"
            )

    def batch_sizes(self, mix: Mix) -> np.ndarray:
        """For each bucket."""
        if isinstance(self.batch_size, int):
            return np.full(len(mix.buckets), self.batch_size)
        lacking = set(mix.resolutions.tolist()) - self.batch_size.keys()
        if NO_RESOLUTION in lacking:
            raise OptionError(
                f"batch_size={self.batch_size} has no size for the dataset that was made without --resolutions: "
                f"add one under the resolution {NO_RESOLUTION}"
            )
        if lacking:
            raise OptionError(
                f"batch_size={self.batch_size} has no size for the resolution {min(lacking)}: add one, or leave that "
                "resolution out with resolutions="
            )
        return np.array([self.batch_size[resolution] for resolution in mix.resolutions.tolist()])

    def batches(self, mix: Mix) -> np.ndarray:
        """How many each bucket has in an epoch, before any is split."""
        return batch_counts(mix.totals, self.batch_sizes(mix), self.drop_last)

    def steps(self, mix: Mix, world_size: int, accumulate: int) -> int:
        """How many each rank takes in a whole epoch."""
        if self.align_ranks:
            counts = BucketCounts(self.batches(mix), mix.totals, mix.resolutions)
            return aligned_steps_per_rank(counts, world_size, accumulate, self.drop_last)
        return steps_per_rank(int(self.batches(mix).sum()), world_size, accumulate, self.drop_last)

    def plan(self, mix: Mix, seed: int, cursor: Cursor) -> EpochPlan | AlignedPlan:
        """The rest of the epoch from this cursor on."""
        epoch_seed = (seed, cursor.epoch) if self.shuffle else None
        if self.align_ranks:
            aligned = AlignedOrder(mix.counts, mix.shuffle_sizes, self.batch_sizes(mix), epoch_seed)
            return AlignedPlan(aligned, mix.resolutions, cursor.segments, self.drop_last)
        order = EpochOrder(mix.counts, mix.shuffle_sizes, self.batch_sizes(mix), self.drop_last, epoch_seed)
        return EpochPlan(order, cursor.segments, self.drop_last)
