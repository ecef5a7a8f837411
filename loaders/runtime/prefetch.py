"""Runs one pass ahead of the trainer, within a budget of memory.

    planner thread    works out the next chunk and opens it, while the present one is in use
    request threads   download its ranges, if the data is remote
    decoder threads   each take a task of a few steps, and read, check, decode and transform them
    trainer's thread  submits the tasks and takes their batches, in order

With `processes=`, a decoder thread sends the checked bytes to a worker process and waits for the batch.

The index tells how large a batch will be once it is decoded, but only running a transform shows what it adds. So with
transforms, a loader's first task runs alone and is measured, and the estimate grows whenever a batch is larger still.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.padding import padded_bytes
from shardwriter.loaders.io.locate import LocatedChunk
from shardwriter.loaders.io.on_damage import Assemble, OnSubstitute, make_batch
from shardwriter.loaders.io.reader import OpenChunk
from shardwriter.loaders.pipeline import Pipeline
from shardwriter.loaders.plan.epoch_plan import Chunk
from shardwriter.loaders.runtime.device import pinned, tensors_of
from shardwriter.loaders.runtime.processes import in_processes
from shardwriter.loaders.runtime.ranks import cores_per_rank
from shardwriter.parallel import threads

MOST_THREADS = 16
AHEAD_BYTES = 1 << 30  # of batches that are made or being made
LEAST_TASKS_AHEAD = 2  # however large their batches are
TASK_BYTES = 4 << 20  # Small batches go to a thread several at a time, since each hand-over takes time.
TASK_SAMPLES = 256
SAMPLE_OVERHEAD_BYTES = 256  # its key and index row
PIPE_COPIES = 3  # On their way to a process, bytes are pickled, received and unpickled.


class _Task(NamedTuple):
    """Consecutive steps that one thread makes."""

    opened: OpenChunk
    steps: range
    first_batch_bytes: int  # what the index lets one expect, before any transform
    memory_bytes: float  # what the whole task is expected to take


class _Result(NamedTuple):
    """The batches before an error are sound, and are delivered before it is raised."""

    batches: list[dict[str, Any]]
    error: Exception | None


class Prefetcher:
    """It lives as long as its loader, so what one pass learns about the size of batches serves the next."""

    def __init__(self, pipeline: Pipeline, workers: int | None, processes: int, start_method: str | None) -> None:
        self.pipeline = pipeline
        self._workers = workers
        self._processes = processes
        self._start_method = start_method

        schema = pipeline.schema
        self._decodes_pictures = schema.decodes_pictures
        self._bytes_per_pixel = 0  # over all the pictures of a sample
        if self._decodes_pictures:
            channels = 3 * max(1, len(schema.pictures))
            self._bytes_per_pixel = channels * np.dtype(np.float32 if schema.floats else np.uint8).itemsize
        self._bucket_pixels = np.array([bucket.pixels for bucket in pipeline.mix.buckets])
        self._bytes_per_sample = SAMPLE_OVERHEAD_BYTES + padded_bytes(schema)
        self._growth = 1.0  # how many times larger than expected batches have turned out
        self._growth_known = not pipeline.assembler.transforms

    def run(
        self, chunks: Iterable[Chunk], epoch: int, on_substitute: OnSubstitute | None, device: torch.device | None
    ) -> Generator[dict[str, Any]]:
        """The batches of these chunks, pinned if `device` is a GPU. Closing it stops everything that it started."""
        assembler = self.pipeline.assembler
        thread_count = self._thread_count()
        process_id = os.getpid()
        with ExitStack() as stack:
            stack.callback(assembler.buffers.clear)
            # Processes start first, because a fork must not happen while our threads hold locks.
            assemble: Assemble = assembler
            if self._processes:
                assemble = stack.enter_context(in_processes(assembler, self._processes, self._start_method))
            decoders = stack.enter_context(threads(thread_count, _without_inner_threads))
            planner = stack.enter_context(threads(1))
            # The session is entered last and so ends first. The threads then do not wait for unwanted downloads.
            session = stack.enter_context(self.pipeline.reader.session(epoch))

            opened = _one_ahead(session.open_each(chunks), planner)
            tasks = chain.from_iterable(map(self._tasks, opened))
            run_task = partial(self._run_task, assemble, on_substitute, device)
            most_tasks = 2 * thread_count + 1  # Each thread finds its next task waiting when it ends one.
            for batches, error in self._within_budget(run_task, tasks, decoders, most_tasks):
                for batch in batches:
                    yield batch
                    if os.getpid() != process_id:  # A child has none of the threads, and would wait for ever.
                        raise OptionError("a pass cannot go on in a forked process: iterate the loader anew there")
                if error is not None:
                    raise error

    def _thread_count(self) -> int:
        if self._workers:
            return self._workers
        if self._processes:
            return 2 * self._processes  # One thread reads a process's next batch while another waits for its last.
        if self._decodes_pictures:
            return min(MOST_THREADS, cores_per_rank())
        return 1  # With nothing to decode, a second thread would only fight the first for the GIL.

    def _tasks(self, opened: OpenChunk) -> Iterator[_Task]:
        """Cuts a chunk into tasks. Each is sized only when it is asked for, by the growth that is known by then."""
        sizes, read_bytes = opened.located.chunk.sizes, opened.located.read_bytes
        pixel_bytes = self._pixels(opened.located) * self._bytes_per_pixel
        batch_bytes = (read_bytes + pixel_bytes + sizes * self._bytes_per_sample).tolist()
        # While a batch is made, the bytes that were read are in memory beside it.
        copies = 1 + PIPE_COPIES if self._processes else 1
        working_bytes = (read_bytes * copies).tolist()

        largest_bytes, largest_size = max(batch_bytes), int(sizes.max())
        first = 0
        while first < len(sizes):
            stop = min(first + self._steps_per_task(largest_bytes, largest_size), len(sizes))
            memory_bytes = sum(batch_bytes[first:stop]) * self._growth + sum(working_bytes[first:stop])
            yield _Task(opened, range(first, stop), batch_bytes[first], memory_bytes)
            first = stop

    def _steps_per_task(self, batch_bytes: int, batch_size: int) -> int:
        if not self._growth_known:
            return 1
        by_bytes = int(TASK_BYTES / (batch_bytes * self._growth))
        return max(1, min(by_bytes, TASK_SAMPLES // batch_size))

    def _pixels(self, located: LocatedChunk) -> np.ndarray:
        """How many pixels the images of each step have, once they are decoded."""
        pixels = self._bucket_pixels[located.chunk.buckets] * located.chunk.sizes
        if self.pipeline.mix.any_size:
            of_samples = located.rows["width"].astype(np.int64) * located.rows["height"]
            pixels += np.add.reduceat(of_samples, located.step_starts[:-1])
        return np.asarray(pixels)

    def _within_budget(
        self, run_task: Callable[[_Task], _Result], tasks: Iterable[_Task], pool: Executor, most_tasks: int
    ) -> Iterator[_Result]:
        """The tasks' results in order, with as many running ahead as the memory and `most_tasks` allow."""
        pending: deque[Future[_Result]] = deque()
        pending_bytes: deque[float] = deque()

        def take_oldest() -> _Result:
            pending_bytes.popleft()
            return pending.popleft().result()

        for task in tasks:
            while len(pending) >= LEAST_TASKS_AHEAD and sum(pending_bytes) + task.memory_bytes > AHEAD_BYTES:
                yield take_oldest()
            pending.append(pool.submit(run_task, task))
            pending_bytes.append(task.memory_bytes)
            if not self._growth_known:
                wait(pending)
                self._growth_known = True
            if len(pending) >= most_tasks:
                yield take_oldest()
        while pending:
            yield take_oldest()

    def _run_task(
        self, assemble: Assemble, on_substitute: OnSubstitute | None, device: torch.device | None, task: _Task
    ) -> _Result:
        batches: list[dict[str, Any]] = []
        try:
            for step in task.steps:
                batch = make_batch(task.opened, step, assemble, on_substitute)
                if not batches:  # Measuring every batch would slow small ones down.
                    batch_bytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors_of(batch))
                    self._growth = max(self._growth, batch_bytes / task.first_batch_bytes)
                if device is not None and device.type == "cuda":
                    batch = pinned(batch, device)
                batches.append(batch)
        except Exception as error:
            return _Result(batches, error)
        return _Result(batches, None)


def _one_ahead(chunks: Iterator[OpenChunk], planner: Executor) -> Iterator[OpenChunk]:
    """The same chunks. The planner, which has one thread, opens the next while the present one is in use."""
    upcoming = planner.submit(next, chunks, None)
    while True:
        present, upcoming = upcoming, planner.submit(next, chunks, None)
        opened = present.result()
        if opened is None:
            return
        yield opened


def _without_inner_threads() -> None:
    """Keeps torch's operations on this thread from starting a thread per core.

    OpenMP's setting holds for the calling thread alone, whereas `torch.set_num_threads` would reach the trainer's too.
    """
    torch.get_num_threads()  # On a thread's first call, torch sets its count. That must not come after ours.
    set_thread_count = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)
    if set_thread_count:
        set_thread_count(1)
