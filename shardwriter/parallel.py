"""Work on threads, with results in order and a bound on how far ahead it runs."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_worker = threading.local()


def usable_cores() -> int:
    """The cores that this process may run on, or fewer where its container has a quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota() or cores)


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that a container may use. It still sees all the cores of its host."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return None
    quotas = []
    for _, controllers, group in groups:
        if not controllers:  # Version 2 of cgroups names no controllers.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # Every group above ours limits us too, and a container may see its own group as the top one.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            quotas.append(_quota_in([mount / folder / name for name in files]))
    return min(filter(None, quotas), default=None)


def _quota_in(files: list[Path]) -> int | None:
    """The files hold a quota and then its period. A quota of "max" or -1 is no limit."""
    try:
        words = " ".join(file.read_text() for file in files).split()
        quota, period = map(int, words)
    except (OSError, ValueError):
        return None
    return math.ceil(quota / period) if quota > 0 else None


def abandoned() -> bool:
    """Whether this thread works for a pool whose results nobody waits for any more, as after Ctrl-C."""
    event = getattr(_worker, "abandoned", None)
    return event is not None and event.is_set()


@contextmanager
def threads(count: int, start: Callable[[], object] | None = None) -> Generator[Executor]:
    """A pool that, on the way out, drops the work not yet begun and waits for the rest.

    Each thread calls `start` before its first task.
    """
    interrupted = threading.Event()

    def begin() -> None:
        _worker.abandoned = interrupted
        if start:
            start()

    pool = ThreadPoolExecutor(count, "shardwriter", begin)
    try:
        yield pool
        pool.shutdown(cancel_futures=True)  # Ctrl-C may come during this wait too.
    except (KeyboardInterrupt, GeneratorExit):
        interrupted.set()
        raise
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
    """Like `map`, on a pool of its own that lasts until the last result is taken."""
    with threads(count) as pool:
        yield from ordered_map(function, items, pool, 2 * count)


def drained(first: list[T], rest: Iterable[T]) -> Generator[T]:
    """Like `chain`, but it lets go of what it has given."""
    while first:
        yield first.pop(0)
    yield from rest
