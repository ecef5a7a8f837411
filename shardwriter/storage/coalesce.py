"""Coalesces reads that lie close together into fewer, larger ones. Arithmetic, with no I/O.

A request costs about as much as some tens of kilobytes do, so it pays to read through a small gap between two wanted
parts of a file and to throw the gap away. `coalesce` decides which of many parts to read together, and a `Cover` is
one such read.

This serves a reader that knows what it will want. One that does not is served by `blocks.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

HEADER_GAP = 1024  # padding and a tar header, which is all that lies between two neighbouring members
MOST_RANGE_BYTES = 2 << 20
_NEVER_CLOSED = np.iinfo(np.int32).max  # stands for the gap between two files

Part = tuple[int, int]
"""An offset and a size within one file."""


class Cover(NamedTuple):
    """The one read that covers several parts of a file."""

    parts: Sequence[Part]
    offset: int
    size: int
    gap_bytes: int  # how much of it nobody wants

    @classmethod
    def of(cls, parts: Sequence[Part]) -> Self:
        """Parts without bytes do not count, whatever their offsets are."""
        start = min((offset for offset, size in parts if size), default=0)
        stop = max((offset + size for offset, size in parts if size), default=0)
        wanted_bytes = sum(size for _, size in parts)
        return cls(parts, start, stop - start, stop - start - wanted_bytes)

    def split(self, data: bytes) -> list[bytes]:
        """Each part's bytes, out of what the read gave."""
        start = self.offset
        return [data[offset - start : offset - start + size] for offset, size in self.parts]


class Ranges(NamedTuple):
    """Byte ranges in several files, sorted by file and offset, that together hold every wanted part."""

    files: np.ndarray  # these three have an entry per range
    offsets: np.ndarray
    sizes: np.ndarray
    of_part: np.ndarray  # for each part, the number of the range that holds it


def coalesce(files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, widest_gap: int, most_waste: float) -> Ranges:
    """Joins the parts that these arrays describe, which may be in any order.

    Gaps are read through from the narrowest up, as long as each is at most `widest_gap` and they add up to at most
    `most_waste` bytes. The gap between two neighbouring members of a tar is always read through.
    """
    order = np.lexsort((offsets, files))
    files, starts, stops = files[order], offsets[order], (offsets + sizes)[order]
    same_file = files[1:] == files[:-1]
    gaps = np.where(same_file, np.maximum(0, starts[1:] - stops[:-1]), _NEVER_CLOSED)
    begins_range = np.concatenate([[True], ~_gaps_to_close(gaps, widest_gap, most_waste)])

    # A long range is cut into pieces, so that nobody waits for much more than the part that they want.
    range_starts = starts[begins_range][np.cumsum(begins_range) - 1]  # for each part
    pieces = (starts - range_starts) // MOST_RANGE_BYTES
    begins_range[1:] |= pieces[1:] != pieces[:-1]

    of_part = np.empty(len(order), np.int64)
    of_part[order] = np.cumsum(begins_range) - 1
    firsts = np.flatnonzero(begins_range)
    range_sizes = np.maximum.reduceat(stops, firsts) - starts[firsts]
    return Ranges(files[firsts], starts[firsts], range_sizes, of_part)


def _gaps_to_close(gaps: np.ndarray, widest_gap: int, most_waste: float) -> np.ndarray:
    narrowest_first = np.argsort(gaps, kind="stable")
    widths = gaps[narrowest_first]
    affordable = (widths <= widest_gap) & (np.cumsum(widths) <= most_waste)
    closed = np.zeros(len(gaps), bool)
    closed[narrowest_first] = affordable | (widths < HEADER_GAP)
    return closed
