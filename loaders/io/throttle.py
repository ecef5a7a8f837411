"""Bounds the bytes that are asked of a store at one time to what its link carries in a few seconds.

More would arrive no sooner. They would wait in a queue, where a request cannot be told from one that has
stalled, and is in the end made again.
"""

import math
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager

from shardwriter.loaders.forks import PerProcess

LEAST_BYTES = 4 << 20
QUEUE_S = 2.0  # how much longer than the quickest a request may take
FASTEST_GROWTH = 4.0  # in one round of requests
STUCK_S = 30.0  # When nothing has arrived for so long, the store is out and not slow, and nobody is held back.


class Throttle(PerProcess):
    _unshared = ("_turn", "_changed", "_in_flight", "_stuck_at")

    def __init__(self) -> None:
        super().__init__()
        self._allowed, self._quickest_s = float(LEAST_BYTES), math.inf

    def _start_afresh(self) -> None:
        self._turn = threading.Lock()  # one thread waits for room, so that small requests do not overtake a large one
        self._changed = threading.Condition(threading.Lock())
        self._in_flight, self._stuck_at = 0, 0.0

    @contextmanager
    def request(self, size: int) -> Generator[None]:
        """Waits until there is room for so many bytes. A request that is alone may have any size."""
        with self._turn, self._changed:
            while self._in_flight and self._in_flight + size > self._allowed and time.monotonic() < self._stuck_at:
                self._changed.wait(self._stuck_at - time.monotonic())
            began = time.monotonic()
            if not self._in_flight:
                self._stuck_at = began + STUCK_S
            self._in_flight += size
            crowded = self._in_flight > self._allowed / 2
        took_s = None
        try:
            yield
            took_s = time.monotonic() - began
        finally:
            with self._changed:
                self._in_flight -= size
                if took_s is None:  # it failed or was cancelled, and those that wait should find that out too
                    self._stuck_at = 0.0
                else:
                    self._stuck_at = time.monotonic() + STUCK_S
                    self._adjust(size, took_s, crowded)
                self._changed.notify()

    def _adjust(self, size: int, took_s: float, crowded: bool) -> None:
        """Each request scales its own share, so that a round of them scales the whole."""
        self._quickest_s = min(self._quickest_s, took_s)
        scale = (self._quickest_s + QUEUE_S) / max(took_s, 1e-6)
        # A request that had the link to itself says nothing of how much more it would carry.
        scale = min(scale, FASTEST_GROWTH if crowded else 1.0)
        self._allowed = max(LEAST_BYTES, self._allowed + size * (scale - 1))
