"""Runs one pass: planning, fetching and decoding ahead of the consumer, on threads or in processes."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

import torch

from shardwriter.errors import OptionError
from shardwriter.loaders.io.descriptors import most_requests
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.io.reader import Assemble, OpenStretch, Reader
from shardwriter.loaders.pipeline import Feed
from shardwriter.loaders.plan.epoch_plan import Stretch
from shardwriter.loaders.runtime.device import Batch, pinned, tensors_of
from shardwriter.loaders.runtime.processes import in_processes
from shardwriter.loaders.runtime.ranks import cores_per_rank
from shardwriter.parallel import ordered_map, threads

MOST_THREADS = 16
AHEAD_BYTES = 1 << 30  # of batches that are made or being made. Two are, however large.
TASK_BYTES = 4 << 20  # small batches go to a thread several at a time, since each hand-over costs
TASK_SAMPLES = 256
SAMPLE_OVERHEAD_BYTES = 256  # its key and index row
PIPE_COPIES = 3  # On their way to a process, bytes are pickled, received and unpickled.

Made = list[Batch | Exception]


class _Task(NamedTuple):
    opened: OpenStretch
    steps: range
    first_batch_bytes: int  # what the index lets one expect, before any transform
    memory_bytes: float


class Delivery:
    def __init__(self, feed: Feed, workers: int | None, processes: int, start_method: str | None) -> None:
        self._feed, self._workers, self._processes, self._start_method = feed, workers, processes, start_method
        schema = feed.schema
        self._decodes = schema.decodes_pictures
        self._pixel_bytes = 0
        if self._decodes:
            self._pixel_bytes = 3 * max(1, len(schema.pictures)) * (4 if schema.floats else 1)
        # How many times larger than expected batches have turned out. Only running a transform shows what it adds.
        self._growth = 1.0
        self._growth_known = not feed.assembler.transforms

    def run(
        self, stretches: Iterable[Stretch], epoch: int, substituted: list[str] | None, device: torch.device | None
    ) -> Generator[Batch]:
        """Closing the generator stops everything that it started."""
        feed, process = self._feed, os.getpid()
        # Without images to decode, a second thread would only fight the first for the GIL.
        workers = self._workers or 2 * self._processes or (min(MOST_THREADS, cores_per_rank()) if self._decodes else 1)

        with ExitStack() as stack:
            stack.callback(feed.assembler.buffers.clear)
            # Processes start first, because a fork must not happen while our threads hold locks.
            assemble: Assemble = feed.assembler
            if self._processes:
                assemble = stack.enter_context(in_processes(feed.assembler, self._processes, self._start_method))
            decoders = stack.enter_context(threads(workers, _without_inner_threads))
            planner = stack.enter_context(threads(1))
            # These two are shut first, so that the others do not wait for downloads that nobody needs.
            requests = stack.enter_context(threads(most_requests()))
            datasets = stack.enter_context(waiting_out(feed.datasets, feed.retry_seconds))

            opened = _one_ahead(Reader(feed, datasets, epoch, requests, substituted).open_each(stretches), planner)
            tasks = chain.from_iterable(map(self._tasks, opened))
            make = partial(self._make, assemble, device)
            for batch in chain.from_iterable(self._within_budget(make, tasks, decoders, 2 * workers + 1)):
                if isinstance(batch, Exception):
                    raise batch
                yield batch
                if os.getpid() != process:
                    raise OptionError("a pass cannot go on in a forked process: iterate the loader anew there")

    def _tasks(self, opened: OpenStretch) -> Iterator[_Task]:
        sizes = opened.stretch.sizes
        decoded = opened.read_bytes + opened.pixels() * self._pixel_bytes + sizes * SAMPLE_OVERHEAD_BYTES
        # While a batch is made, the bytes that were read are there beside it.
        working = opened.read_bytes * (1 + PIPE_COPIES if self._processes else 1)
        decoded_bytes, working_bytes = decoded.tolist(), working.tolist()
        largest, most_steps = max(decoded_bytes), TASK_SAMPLES // int(sizes.max())
        first = 0
        while first < len(sizes):
            steps = min(int(TASK_BYTES / (largest * self._growth)), most_steps) if self._growth_known else 1
            stop = min(first + max(1, steps), len(sizes))
            memory_bytes = sum(decoded_bytes[first:stop]) * self._growth + sum(working_bytes[first:stop])
            yield _Task(opened, range(first, stop), decoded_bytes[first], memory_bytes)
            first = stop

    def _within_budget(
        self, make: Callable[[_Task], Made], tasks: Iterable[_Task], pool: Executor, most_tasks: int
    ) -> Iterator[Made]:
        pending: deque[Future[Made]] = deque()
        memory: deque[float] = deque()  # of each of those
        for task in tasks:
            while len(pending) >= 2 and sum(memory) + task.memory_bytes > AHEAD_BYTES:
                memory.popleft()
                yield pending.popleft().result()
            pending.append(pool.submit(make, task))
            memory.append(task.memory_bytes)
            if not self._growth_known:
                wait(pending)
                self._growth_known = True
            if len(pending) >= most_tasks:
                memory.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _make(self, assemble: Assemble, device: torch.device | None, task: _Task) -> Made:
        made: Made = []
        try:
            for step in task.steps:
                batch = task.opened.batch(step, assemble)
                if not made:  # measuring every batch would slow small ones
                    made_bytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors_of(batch))
                    self._growth = max(self._growth, made_bytes / task.first_batch_bytes)
                made.append(pinned(batch, device) if device and device.type == "cuda" else batch)
        except Exception as error:  # The batches before it are sound, and are delivered first.
            made.append(error)
        return made


def _one_ahead(stretches: Iterator[OpenStretch], planner: Executor) -> Iterator[OpenStretch]:
    """The planner, which has one thread, opens the next while the present one is in use."""
    for opened in ordered_map(lambda source: next(source, None), repeat(stretches), planner, 2):
        if opened is None:
            return
        yield opened


def _without_inner_threads() -> None:
    """Or each thread's torch calls start a thread per core. torch's own setting would reach the trainer's too."""
    torch.get_num_threads()  # which sets this thread's count, once
    if set_count := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_count(1)
