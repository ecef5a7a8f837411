"""Bounds the bytes that are asked of a store at one time to what the connection carries in a few seconds.

More would arrive no sooner. They would wait in a queue, where a request cannot be told from one that has
stalled, and is in the end made again.

The bound works like TCP's congestion window. It grows while requests take little longer than the quickest one did,
and shrinks when they take much longer.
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
    _per_process = ("_turn", "_changed", "_bytes_in_flight", "_hold_back_until")

    def __init__(self) -> None:
        super().__init__()
        self._allowed_bytes = float(LEAST_BYTES)
        self._quickest_s = math.inf

    def _start_afresh(self) -> None:
        # Only the thread whose turn it is waits for room, so that small requests do not overtake a large one.
        self._turn = threading.Lock()
        self._changed = threading.Condition(threading.Lock())
        self._bytes_in_flight = 0
        self._hold_back_until = 0.0

    @contextmanager
    def request(self, size: int) -> Generator[None]:
        """Waits until there is room for so many bytes, and times what is done inside."""
        with self._turn, self._changed:
            while not self._has_room_for(size) and time.monotonic() < self._hold_back_until:
                self._changed.wait(self._hold_back_until - time.monotonic())
            began = time.monotonic()
            if not self._bytes_in_flight:
                self._hold_back_until = began + STUCK_S
            self._bytes_in_flight += size
            crowded = self._bytes_in_flight > self._allowed_bytes / 2
        took_s = None
        try:
            yield
            took_s = time.monotonic() - began
        finally:
            with self._changed:
                self._bytes_in_flight -= size
                if took_s is None:  # It failed or was cancelled, and those that wait should find that out too.
                    self._hold_back_until = 0.0
                else:
                    self._hold_back_until = time.monotonic() + STUCK_S
                    self._adjust(size, took_s, crowded)
                self._changed.notify()

    def _has_room_for(self, size: int) -> bool:
        """A request that is alone may have any size."""
        return not self._bytes_in_flight or self._bytes_in_flight + size <= self._allowed_bytes

    def _adjust(self, size: int, took_s: float, crowded: bool) -> None:
        """Each request scales its own share of the bound, so that a round of them scales the whole."""
        self._quickest_s = min(self._quickest_s, took_s)
        scale = (self._quickest_s + QUEUE_S) / max(took_s, 1e-6)
        # A request that had the connection to itself says nothing of how much more it would carry.
        scale = min(scale, FASTEST_GROWTH if crowded else 1.0)
        self._allowed_bytes = max(LEAST_BYTES, self._allowed_bytes + size * (scale - 1))
