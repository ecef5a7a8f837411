"""A row of steps, held as runs, so that a billion of them cost nothing.

A *run* is a number of steps of one size that follow each other in one bucket's stream. A whole bucket is two runs: its
full batches, and its short one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from shardwriter.loaders.plan.arithmetic import joined_ranges, parts_holding, running_totals

RUN = np.dtype([("bucket", "i8"), ("start", "i8"), ("size", "i8"), ("steps", "i8"), ("padding", "?")])
"""`start` is where the run begins in its bucket's stream, and `size` the number of samples in each of its steps."""


@dataclass(frozen=True, eq=False)
class Row:
    runs: np.ndarray  # of RUN, none of them empty

    @classmethod
    def of(
        cls, buckets: int | np.ndarray, starts: int | np.ndarray, sizes: int | np.ndarray, steps: int | np.ndarray
    ) -> Self:
        """Each argument has an entry per run, or is one number for all."""
        runs = np.zeros(np.broadcast(buckets, starts, sizes, steps).size, RUN)
        runs["bucket"], runs["start"], runs["size"], runs["steps"] = buckets, starts, sizes, steps
        return cls(runs[runs["steps"] > 0])

    @classmethod
    def joined(cls, rows: Sequence["Row"]) -> Self:
        return cls(np.concatenate([np.zeros(0, RUN), *(row.runs for row in rows)]))

    @cached_property
    def first_steps(self) -> np.ndarray:
        """The number of each run's first step, and then the number of steps."""
        return running_totals(self.runs["steps"])

    def __len__(self) -> int:
        return int(self.first_steps[-1])

    @property
    def samples(self) -> int:
        return int((self.runs["size"] * self.runs["steps"]).sum())

    def by_bucket(self, bucket_count: int) -> list["Row"]:
        """A row for each bucket, in the order of its stream."""
        runs = self.runs[np.lexsort((self.runs["start"], self.runs["bucket"]))]
        firsts = np.searchsorted(runs["bucket"], np.arange(1, bucket_count))
        return [Row(some) for some in np.split(runs, firsts)]

    def between(self, starts: int | np.ndarray, stops: int | np.ndarray) -> "Row":
        """The steps from each of these starts up to its stop, end to end."""
        starts, stops = np.atleast_1d(starts), np.atleast_1d(stops)
        starts, stops = starts[starts < stops], stops[starts < stops]
        first_runs = parts_holding(self.first_steps, starts)
        run_counts = parts_holding(self.first_steps, stops - 1) + 1 - first_runs
        numbers = joined_ranges(first_runs, run_counts)

        # Each run is cut down to the range that it was taken for.
        firsts = np.maximum(self.first_steps[numbers], np.repeat(starts, run_counts))
        ends = np.minimum(self.first_steps[numbers + 1], np.repeat(stops, run_counts))
        runs = self.runs[numbers]
        runs["start"] += (firsts - self.first_steps[numbers]) * runs["size"]
        runs["steps"] = ends - firsts
        return Row(runs)

    def at(self, steps: np.ndarray) -> np.ndarray:
        """These steps, each as a run of its own."""
        return self.between(steps, steps + 1).runs
