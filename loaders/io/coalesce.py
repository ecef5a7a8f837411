"""Merges the members that a stretch needs into fewer requests. Arithmetic, with no I/O."""

from typing import NamedTuple

import numpy as np

HEADER_GAP = 1024  # padding and a tar header, which is all that parts two neighbouring members
MOST_RANGE_BYTES = 2 << 20


class Ranges(NamedTuple):
    files: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    of_member: np.ndarray  # which range holds each member


def merge(files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, widest_gap: int, waste: float) -> Ranges:
    """Gaps are closed smallest first, up to `widest_gap` each and `waste` bytes in all."""
    order = np.lexsort((offsets, files))
    files, starts, ends = files[order], offsets[order], (offsets + sizes)[order]
    gaps = np.where(files[1:] == files[:-1], np.maximum(0, starts[1:] - ends[:-1]), np.iinfo(np.int32).max)
    by_width = np.argsort(gaps, kind="stable")
    widths = gaps[by_width]
    closed = np.zeros(len(gaps), bool)
    closed[by_width] = (widths < HEADER_GAP) | (widths <= widest_gap) & (np.cumsum(widths) <= waste)

    # A long run is cut, so that no batch waits for much more than it needs.
    opens = np.concatenate([[True], ~closed])
    pieces = (starts - starts[opens][np.cumsum(opens) - 1]) // MOST_RANGE_BYTES
    opens[1:] |= pieces[1:] != pieces[:-1]
    of_member = np.empty(len(order), np.int64)
    of_member[order] = np.cumsum(opens) - 1
    first = np.flatnonzero(opens)
    return Ranges(files[first], starts[first], np.maximum.reduceat(ends, first) - starts[first], of_member)
