"""The threads of the first stage. They take inputs in small groups, and give their drafts in the inputs' order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from shardwriter.memory import reusing_memory
from shardwriter.pacing import paced_map
from shardwriter.parallel import threads, usable_cores

SPARE_THREADS = 2  # They keep the cores busy while others wait for a disk.
TASKS_AHEAD_PER_THREAD = 4
# A thread takes several small inputs at a time, since handing one over costs as much as a small image.
TASK_BYTES = 1 << 20
TASK_INPUTS = 64
TASK_GROWTH = 1.1

T = TypeVar("T")  # an input
D = TypeVar("D")  # its draft


class Tasks(Generic[T, D]):
    """Groups inputs into tasks of about `TASK_BYTES`, and runs those.

    An input's size may leave out the arrays and masks that come with its image, so it is taken to weigh
    at least as much as the last draft that was prepared.
    """

    def __init__(
        self, prepare: Callable[[list[T]], list[D]], input_bytes: Callable[[T], int], draft_bytes: Callable[[D], int]
    ) -> None:
        self._prepare = prepare
        self._input_bytes = input_bytes
        self._draft_bytes = draft_bytes
        self._last_bytes = 0

    def of(self, work: Iterable[T]) -> Iterator[list[T]]:
        task: list[T] = []
        size = 0
        most_inputs = 1.0  # Tasks start small, so that a few inputs still spread over every thread.
        for item in work:
            task.append(item)
            size += self._input_bytes(item)
            if size >= TASK_BYTES or len(task) >= most_inputs or len(task) * self._last_bytes >= TASK_BYTES:
                yield task
                task, size = [], 0
                most_inputs = min(TASK_INPUTS, most_inputs * TASK_GROWTH)
        if task:
            yield task

    def run(self, task: list[T]) -> list[D]:
        drafts = self._prepare(task)
        if drafts:
            self._last_bytes = self._draft_bytes(drafts[-1]) or self._last_bytes
        return drafts


@contextmanager
def prepared(tasks: Tasks[T, D], work: Iterable[T], workers: int | None) -> Generator[Iterator[D]]:
    """The drafts of all the work. With `workers` of None, there are as many threads as suit the machine."""
    workers = workers or usable_cores() + SPARE_THREADS
    with reusing_memory(), threads(workers) as pool:
        yield paced_map(tasks.run, tasks.of(work), pool, TASKS_AHEAD_PER_THREAD * workers)
