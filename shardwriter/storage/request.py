"""Waiting for one request to a remote store, until it is answered, stalls or is cancelled.

A slow link is not a stall. Many requests share it, so any one of them may get little or nothing for a
while, and dropping it would only download its bytes twice. What counts is whether anything arrives.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shardwriter.storage.retry import POLL_S, Patience, check_abandoned

T = TypeVar("T")

SLOW_BYTES_PER_S = 200_000
STARVED = 12  # A request that hears nothing while others do is dropped after this many times the usual silence.
MOST_DOUBLINGS = 3
GRACE_S = 2.0  # After Ctrl-C, a request that is not silent for longer than this may finish.


class Traffic:
    """What the requests to one store know of each other."""

    def __init__(self) -> None:
        self.heard_at = 0.0
        self.unseen: dict[Request, int] = {}  # the sizes of those whose bytes show only once all have come


class Request:
    def __init__(self, traffic: Traffic, patience: Patience | None, silence_s: float | None, stalls: int) -> None:
        """It stalls after `silence_s`, or never, and gets twice as long for each of its earlier `stalls`."""
        self._traffic, self._patience, self._silence_s, self._stalls = traffic, patience, silence_s, stalls
        self.begin()

    def begin(self) -> None:
        self._heard_at = time.monotonic()
        if self._patience:
            self._patience.check()

    def heard(self) -> None:
        self._heard_at = self._traffic.heard_at = time.monotonic()
        if self._patience:  # bytes may trickle in for minutes
            self._patience.check()

    def check(self) -> None:
        if self._patience:
            self._patience.check()
        now = time.monotonic()
        silent_s = now - self._heard_at
        if silent_s > GRACE_S:
            check_abandoned()
        if self._silence_s is None:
            return
        allowed_s = self._silence_s * 2 ** min(self._stalls, MOST_DOUBLINGS)
        if self in self._traffic.unseen:
            allowed_s += sum(self._traffic.unseen.copy().values()) / SLOW_BYTES_PER_S * 2**self._stalls
        if silent_s > STARVED * allowed_s or min(silent_s, now - self._traffic.heard_at) > allowed_s:
            raise TimeoutError(f"no answer for {silent_s:.0f} s")

    def wait(self, future: Future[T], unseen_bytes: int = 0) -> T:
        if unseen_bytes:
            self._traffic.unseen[self] = unseen_bytes
        try:
            while not _ends_soon(future):
                self.check()
            result = future.result()
            self.heard()
            return result
        finally:
            future.cancel()
            self._traffic.unseen.pop(self, None)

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
