"""Waiting for one request to a remote store, until it is answered, stalls or is cancelled.

A slow network is not a stall. Many requests share it, so any one of them may get little or nothing for a
while, and dropping it would only download its bytes twice. What counts is whether anything arrives.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shardwriter.storage.retry import POLL_S, Patience, check_abandoned

T = TypeVar("T")

SLOW_BYTES_PER_S = 200_000  # the speed that is assumed for a download whose progress cannot be seen
STARVED_FACTOR = 12  # A request that gets nothing while others do is dropped after this many times the usual silence.
MOST_DOUBLINGS = 3  # of the silence that a request is allowed after earlier stalls
GRACE_S = 2.0  # After Ctrl-C, a request that is not silent for longer than this may finish.


class Traffic:
    """What the requests to one store know of each other."""

    def __init__(self) -> None:
        self.heard_at = 0.0  # when any of them last received something
        # Some back ends hand over an answer only once it is whole. These are such requests, with the bytes they expect.
        self.unstreamed: dict[Request, int] = {}


class Request:
    def __init__(self, traffic: Traffic, patience: Patience | None, silence_s: float | None, stalls: int) -> None:
        """It stalls after `silence_s`, or never, and gets twice as long for each of its earlier `stalls`."""
        self._traffic = traffic
        self._patience = patience
        self._silence_s = silence_s
        self._stalls = stalls
        self.begin()

    def begin(self) -> None:
        """Count the silence from now."""
        self._heard_at = time.monotonic()
        if self._patience:
            self._patience.check()

    def heard(self) -> None:
        """Note that bytes have arrived."""
        self._heard_at = self._traffic.heard_at = time.monotonic()
        if self._patience:  # bytes may trickle in for minutes
            self._patience.check()

    def check(self) -> None:
        """Raise CancelledError if nobody waits any more, and TimeoutError if the request has stalled."""
        if self._patience:
            self._patience.check()
        now = time.monotonic()
        silent_s = now - self._heard_at
        if silent_s > GRACE_S:
            check_abandoned()
        if self._silence_s is None:
            return
        allowed_s = self._silence_s * 2 ** min(self._stalls, MOST_DOUBLINGS)
        if self in self._traffic.unstreamed:
            expected_bytes = sum(self._traffic.unstreamed.copy().values())  # a copy, since other threads change it
            allowed_s += expected_bytes / SLOW_BYTES_PER_S * 2**self._stalls
        all_are_silent = min(silent_s, now - self._traffic.heard_at) > allowed_s
        is_starved = silent_s > STARVED_FACTOR * allowed_s
        if all_are_silent or is_starved:
            raise TimeoutError(f"no answer for {silent_s:.0f} s")

    def wait(self, future: Future[T], unstreamed_bytes: int = 0) -> T:
        """`unstreamed_bytes` is the size of an answer whose arrival is not reported through `heard`."""
        if unstreamed_bytes:
            self._traffic.unstreamed[self] = unstreamed_bytes
        try:
            while not _ends_soon(future):
                self.check()
            result = future.result()
            self.heard()
            return result
        finally:
            future.cancel()
            self._traffic.unstreamed.pop(self, None)

    def run(self, blocking: Callable[[], T]) -> T:
        """For a call that nothing can interrupt, and so has only its own time-outs. If the request is cancelled,
        the call is left behind on a thread."""
        if self._patience is None:
            return blocking()
        future = Future[T]()

        def work() -> None:
            try:
                future.set_result(blocking())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="shardwriter-request", daemon=True).start()
        while not _ends_soon(future):
            self._patience.check()
        return future.result()


def _ends_soon(future: Future[T]) -> bool:
    try:
        future.exception(POLL_S)
    except TimeoutError:
        return False
    return True
