"""Spreads tasks over threads, except where one thread is faster.

A tiny image is mostly Python, and threads can lose more in passing the GIL than they gain. Where that
begins depends on the input and the machine, so both ways are timed.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import count, islice
from typing import TypeVar

from shardwriter.parallel import ordered_map

T = TypeVar("T")
R = TypeVar("R")

QUICK_S = 400e-6  # of CPU time for an input. Above it, threads always win.
TRIAL_TASKS = 4
WARM_UP_TASKS = 40  # The first tasks are small and wait for imports, which makes threads look slower than they are.


def paced_map(
    function: Callable[[list[T]], list[R]], tasks: Iterator[list[T]], pool: Executor, ahead: int
) -> Iterator[R]:
    """The results of every task, in order."""
    yield from _timed(ordered_map(function, _until_quick(tasks, WARM_UP_TASKS), pool, ahead))
    least = 2 * ahead
    for contest in count():
        together = yield from _timed(ordered_map(function, _until_quick(tasks, least), pool, ahead))
        if not together:
            return
        stint, least = 8 * ahead << min(contest, 6), 2 * ahead
        for _ in range(stint // TRIAL_TASKS):
            if not 0 < (yield from _timed(map(function, islice(tasks, TRIAL_TASKS)))) < together:
                least = stint
                break


def _until_quick(tasks: Iterator[list[T]], least: int) -> Iterator[list[T]]:
    started, inputs = time.process_time(), 0
    for number, task in enumerate(tasks, 1):
        yield task
        inputs += len(task)
        if number >= least and time.process_time() - started < inputs * QUICK_S:
            return


def _timed(results: Iterable[Sequence[R]]) -> Generator[R, None, float]:
    """Returns the seconds per result, with what its consumer takes, or 0 if there was none."""
    started, given = time.perf_counter(), 0
    for some in results:
        yield from some
        given += len(some)
    return given and (time.perf_counter() - started) / given
