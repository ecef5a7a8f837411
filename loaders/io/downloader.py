"""Downloads parts of a remote shard, with a request for each or with one request that reads through the gaps.

Fields that are not asked for leave gaps between the wanted parts. Reading through a gap saves a request and costs
bytes, and bytes may cost money. So a narrow gap is always read through, and a wide one only while training is waiting
for data and that has measured faster. A loader that keeps up with training downloads no more than it must.
"""

import math
import time
from collections.abc import Sequence

from shardwriter.loaders.io.throttle import Throttle
from shardwriter.storage import Store
from shardwriter.storage.coalesce import Cover, Part
from shardwriter.storage.retry import reread

NARROW_GAP = 48 << 10  # about what a 1 Gbit/s connection carries in the time that a request costs
WIDE_GAP = 1 << 20
FRESH_S = 1.0  # for how long a wait for data, or the timing of a request, is taken to describe the present
TRIAL_SPACING = 20  # Where reading through is slower, it is tried again after this many times what it took.
NEW_WEIGHT = 0.25  # of a new timing in its moving average
MOST_SHORT_READS = 3


class Downloader:
    """Threads share its timings without a lock, since losing one of them does no harm.

    Attributes:
        least_gap_limit: Gaps up to this size are always read through, so callers pass them as one part.
        most_gap_limit: Wider gaps are never read through, so callers pass them in separate calls.
    """

    def __init__(self, read_through: int | None) -> None:
        self.least_gap_limit = read_through or NARROW_GAP
        self.most_gap_limit = read_through or WIDE_GAP
        self._throttle = Throttle()
        # These two moving averages are NaN until something has been timed.
        self._seconds_per_request = math.nan
        self._seconds_per_gap_byte = math.nan
        self._waited_at = -math.inf
        self._read_one_part_at = -math.inf
        self._next_trial_at = -math.inf

    def note_wait(self) -> None:
        """Says that a batch had to wait for its bytes."""
        self._waited_at = time.monotonic()

    def read(self, store: Store, name: str, parts: Sequence[Part]) -> list[bytes]:
        """The bytes of these parts, which ascend. Before each, it decides anew whether to read all the rest at once."""
        found: list[bytes] = []
        for at, part in enumerate(parts):
            if at < len(parts) - 1 and self._may_read_through():
                rest = Cover.of(parts[at:])
                if self._should_read_through(rest):
                    return found + self._read_through(store, name, rest)
            found.append(self._read_one_part(store, name, part))
        return found

    def _may_read_through(self) -> bool:
        """Whether data is being waited for, and there is a recent timing of single parts to compare with."""
        if math.isnan(self._seconds_per_request):
            return False
        now = time.monotonic()
        return now - self._waited_at <= FRESH_S and now - self._read_one_part_at <= FRESH_S

    def _should_read_through(self, cover: Cover) -> bool:
        if time.monotonic() > self._next_trial_at:
            return True
        requests_saved = len(cover.parts) - 1
        return cover.gap_bytes * self._seconds_per_gap_byte < requests_saved * self._seconds_per_request

    def _read_one_part(self, store: Store, name: str, part: Part) -> bytes:
        self._read_one_part_at = time.monotonic()
        data, took_s = self._timed_read(store, name, *part)
        self._seconds_per_request = _averaged(self._seconds_per_request, took_s)
        return data

    def _read_through(self, store: Store, name: str, cover: Cover) -> list[bytes]:
        began = time.monotonic()
        self._next_trial_at = math.inf  # No other thread need begin a trial while this read is being timed.
        data, took_s = self._timed_read(store, name, cover.offset, cover.size)
        self._next_trial_at = began + TRIAL_SPACING * took_s
        gaps_took_s = max(0, took_s - self._seconds_per_request)
        self._seconds_per_gap_byte = _averaged(self._seconds_per_gap_byte, gaps_took_s / max(1, cover.gap_bytes))
        return cover.split(data)

    def _timed_read(self, store: Store, name: str, offset: int, size: int) -> tuple[bytes, float]:
        """The bytes, and the seconds that they took once the throttle had let the request through."""
        with self._throttle.request(size):
            began = time.monotonic()
            # Asking again for a range that came short is cheaper than the reader's request for each missing member.
            data, _ = reread(
                lambda: store.read_range(name, offset, size), lambda got: len(got) == size, MOST_SHORT_READS
            )
            return data, time.monotonic() - began


def _averaged(average: float, value: float) -> float:
    if math.isnan(average):
        return value
    return average + NEW_WEIGHT * (value - average)
