"""Decides between a request for each wanted part of a shard, and one request that reads through the gaps."""

import math
import time
from collections.abc import Sequence

from shardwriter.loaders.io.throttle import Throttle
from shardwriter.storage import Store

NARROW_GAP = 48 << 10  # about what a 1 Gbit/s link carries in the time that a request costs
WIDE_GAP = 1 << 20
FRESH_S = 1.0  # how long a reader's wait, or the time of a request, counts
TRIAL_SPACING = 20  # Where reading through is slower, it is tried again after this many times what it took.
WEIGHT = 0.25  # of a new measurement


class Link:
    """Gaps up to `always` are read through. So are those up to `at_most`, while readers are waiting for data and it
    measures faster. Bytes may cost money, so a loader that keeps up with training downloads no more than it must.

    Threads share the measurements without a lock: losing one does no harm.
    """

    def __init__(self, read_through: int | None) -> None:
        self.always, self.at_most = read_through or NARROW_GAP, read_through or WIDE_GAP
        self._request_s = self._byte_s = math.nan
        self._waited_at = self._narrow_at = self._next_trial = -math.inf
        self._throttle = Throttle()

    def note_wait(self) -> None:
        self._waited_at = time.monotonic()

    def read(self, store: Store, name: str, parts: Sequence[tuple[int, int]]) -> list[bytes]:
        """`parts` are offsets and sizes, in order."""
        found: list[bytes] = []
        while rest := parts[len(found) :]:
            start, size, began = rest[0][0], sum(rest[-1]) - rest[0][0], time.monotonic()
            waste = size - sum(length for _, length in rest)
            if len(rest) > 1 and self._reads_through(len(rest) - 1, waste, began):
                self._next_trial = math.inf
                data, took = self._timed_read(store, name, start, size)
                self._next_trial = began + TRIAL_SPACING * took
                self._byte_s = _updated(self._byte_s, max(0, took - self._request_s) / max(1, waste))
                found += [data[offset - start : offset - start + length] for offset, length in rest]
            else:
                self._narrow_at = began
                data, took = self._timed_read(store, name, *rest[0])
                found.append(data)
                self._request_s = _updated(self._request_s, took)
        return found

    def _reads_through(self, requests_saved: int, waste: int, now: float) -> bool:
        if now - self._waited_at > FRESH_S or now - self._narrow_at > FRESH_S or math.isnan(self._request_s):
            return False
        return now > self._next_trial or waste * self._byte_s < requests_saved * self._request_s

    def _timed_read(self, store: Store, name: str, offset: int, size: int) -> tuple[bytes, float]:
        with self._throttle.request(size):
            began = time.monotonic()
            for _ in range(3):  # one request again is cheaper than one for each member of a range cut short
                data = store.read_range(name, offset, size)
                if len(data) == size:
                    break
            return data, time.monotonic() - began


def _updated(mean: float, value: float) -> float:
    return value if math.isnan(mean) else mean + WEIGHT * (value - mean)
