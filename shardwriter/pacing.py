"""Spreads tasks over threads, except where one thread is faster.

The work on a tiny image is mostly Python, and threads can lose more in passing the GIL around than they gain. Where
that begins depends on the input and the machine, so `paced_map` times both ways, in rounds:

1. Tasks run on the pool. As long as the inputs are slow, they stay there and nothing else happens.
2. Once the inputs turn out to be quick, the calling thread takes over, a few tasks at a time.
3. It goes on while it beats the pool's time, up to a limit. Then the next round times the pool again.

The limit doubles with every round, so that a long job spends little of its time on the slower way.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import count, islice
from typing import TypeVar

from shardwriter.parallel import ordered_map

T = TypeVar("T")
R = TypeVar("R")

QUICK_S = 400e-6  # With inputs that take more CPU time than this, threads always win.
TRIAL_TASKS = 4  # The calling thread is timed over this many tasks at a time.
WARM_UP_TASKS = 40  # The first tasks are small and wait for imports, which makes threads look slower than they are.
MOST_DOUBLINGS = 6


def paced_map(
    function: Callable[[list[T]], list[R]], tasks: Iterator[list[T]], pool: Executor, ahead: int
) -> Iterator[R]:
    """The results of every task, in order. At most `ahead` tasks are on the pool at a time."""

    def on_the_pool(least_tasks: int) -> Iterator[list[R]]:
        return ordered_map(function, _until_quick(tasks, least_tasks), pool, ahead)

    for results in on_the_pool(WARM_UP_TASKS):
        yield from results

    short_turn = 2 * ahead
    pool_turn = short_turn
    for round_number in count():
        pool_s = yield from _timed(on_the_pool(pool_turn))
        if pool_s is None:
            return
        long_turn = 8 * ahead * 2 ** min(round_number, MOST_DOUBLINGS)
        one_thread_won = yield from _while_faster(function, tasks, long_turn, pool_s)
        pool_turn = short_turn if one_thread_won else long_turn


def _until_quick(tasks: Iterator[list[T]], least_tasks: int) -> Iterator[list[T]]:
    """At least so many tasks, and then more until their inputs have been quick on average."""
    started_s = time.process_time()
    inputs = 0
    for number, task in enumerate(tasks, 1):
        yield task
        inputs += len(task)
        if number >= least_tasks and time.process_time() - started_s < inputs * QUICK_S:
            return


def _while_faster(
    function: Callable[[list[T]], list[R]], tasks: Iterator[list[T]], most_tasks: int, pool_s: float
) -> Generator[R, None, bool]:
    """Runs tasks on the calling thread. Returns whether it beat `pool_s` seconds per result to the end."""
    for _ in range(most_tasks // TRIAL_TASKS):
        own_s = yield from _timed(map(function, islice(tasks, TRIAL_TASKS)))
        if own_s is None or own_s >= pool_s:
            return False
    return True


def _timed(results_by_task: Iterable[Sequence[R]]) -> Generator[R, None, float | None]:
    """Passes the results on. Returns the seconds per result, the consumer's time included, or None without any."""
    started_s = time.perf_counter()
    given = 0
    for results in results_by_task:
        yield from results
        given += len(results)
    if not given:
        return None
    return (time.perf_counter() - started_s) / given
