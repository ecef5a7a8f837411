"""The few operations on counts that planning and reading use again and again."""

from typing import TypeVar

import numpy as np

Count = TypeVar("Count", int, np.ndarray)


def ceil_div(count: Count, size: int | Count) -> Count:
    """How many parts of this size it takes to hold `count`."""
    parts: Count = -(-count // size)
    return parts


def running_totals(counts: np.ndarray) -> np.ndarray:
    """The sums of the first 0, 1, 2 ... rows: [2, 3] gives [0, 2, 5]."""
    totals = np.zeros((len(counts) + 1, *counts.shape[1:]), np.int64)
    np.cumsum(counts, axis=0, out=totals[1:])
    return totals


def part_holding(starts: np.ndarray, number: int) -> int:
    """Which part holds this number, where parts begin at these ascending `starts`. An empty part holds nothing."""
    return int(np.searchsorted(starts, number, "right")) - 1


def parts_holding(starts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`part_holding` for each of these numbers."""
    return np.searchsorted(starts, numbers, "right") - 1


def joined_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges of these starts and sizes, end to end: [10, 20] and [2, 3] give [10, 11, 20, 21, 22]."""
    sizes_before = np.cumsum(sizes) - sizes
    numbers: np.ndarray = np.repeat(starts - sizes_before, sizes) + np.arange(sizes.sum())
    return numbers


def numbered_within(sizes: np.ndarray) -> np.ndarray:
    """Numbers the items of each part from 0: [2, 3] gives [0, 1, 0, 1, 2]."""
    return joined_ranges(np.zeros_like(sizes), sizes)
