"""Work on threads, with results in order and a bound on how far ahead it runs."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def threads(count: int, start: Callable[[], object] | None = None) -> Generator[Executor]:
    """A pool that, on the way out, drops the work not yet begun and waits for the rest."""
    pool = ThreadPoolExecutor(count, "shardwriter", start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def ordered_map(function: Callable[[T], R], items: Iterable[T], pool: Executor, ahead: int) -> Generator[R]:
    """Like `map`, with at most `ahead` calls begun and not yet handed over."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_on_threads(function: Callable[[T], R], items: Iterable[T], count: int) -> Generator[R]:
    with threads(count) as pool:
        yield from ordered_map(function, items, pool, 2 * count)
