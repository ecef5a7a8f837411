"""Runs one pass: planning, fetching and decoding ahead of the consumer, on threads or in processes."""

import multiprocessing
import os
import random
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardwriter.loaders.assemble import Assembler, Raw
from shardwriter.loaders.batch import PICTURE_FIELDS
from shardwriter.loaders.feed import Feed
from shardwriter.loaders.plan import Stretch
from shardwriter.loaders.ranks import cores_per_rank
from shardwriter.loaders.reader import Assemble, OpenStretch, Reader
from shardwriter.parallel import ordered_map, threads

REQUESTS_IN_FLIGHT = 64
MOST_THREADS = 16
AHEAD_BYTES = 1 << 30  # of decoded batches
TASK_BYTES = 4 << 20  # small batches go to a thread several at a time, since each hand-over costs


@dataclass(frozen=True)
class Delivery:
    feed: Feed
    batch_size: int
    workers: int | None
    processes: int
    start_method: str | None
    pin: bool

    def run(self, stretches: Iterable[Stretch], epoch: int, substituted: list[str] | None) -> Generator[dict[str, Any]]:
        """Closing the generator stops everything that it started."""
        feed = self.feed
        decodes = any(name in PICTURE_FIELDS for name in feed.schema.loaded)
        # Without images to decode, a second thread would only fight the first for the GIL.
        workers = self.workers or 2 * self.processes or (min(MOST_THREADS, cores_per_rank()) if decodes else 1)
        batch_bytes = self.batch_size * self._sample_bytes(decodes)
        per_task = max(1, min(TASK_BYTES // batch_bytes, 256 // self.batch_size))
        ahead = max(2, min(2 * workers + 1, AHEAD_BYTES // batch_bytes))

        with ExitStack() as stack:
            stack.callback(feed.assembler.buffers.clear)
            # Processes start first, because a fork must not happen while our threads hold locks.
            assemble: Assemble = stack.enter_context(self._in_processes()) if self.processes else feed.assembler
            decoders, planner = stack.enter_context(threads(workers)), stack.enter_context(threads(1))
            # This one is shut first, so that the others do not wait for downloads that nobody needs.
            reader = Reader(feed, epoch, stack.enter_context(threads(REQUESTS_IN_FLIGHT)), substituted)

            def make(task: tuple[OpenStretch, range]) -> list[dict[str, Any] | Exception]:
                made: list[dict[str, Any] | Exception] = []
                try:
                    made.extend(self._pinned(task[0].batch(step, assemble)) for step in task[1])
                except Exception as error:  # The batches before it are sound, and are delivered first.
                    made.append(error)
                return made

            tasks = _tasks(ordered_map(reader.open, stretches, planner, 2), per_task)
            for batch in chain.from_iterable(ordered_map(make, tasks, decoders, ahead)):
                if isinstance(batch, Exception):
                    raise batch
                yield batch

    def _sample_bytes(self, decodes: bool) -> int:
        view, schema = self.feed.view, self.feed.schema
        pixels = max(width * height for width, height in view.buckets) or 512 * 512
        pictures = 3 * pixels * max(1, len(schema.pictures)) * (4 if schema.floats else 1)
        return pictures if decodes else int(view.sample_bytes.max())

    def _pinned(self, batch: dict[str, Any]) -> dict[str, Any]:
        if not self.pin:
            return batch
        return {name: value.pin_memory() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}

    @contextmanager
    def _in_processes(self) -> Generator[Assemble]:
        """Tensors come back through shared memory that has no name, so none can be left behind."""
        context = multiprocessing.get_context(self.start_method)
        pool = ProcessPoolExecutor(self.processes, context, _start_worker, (self.feed.assembler,))
        try:
            pool.submit(int).result()
            yield lambda raw: pool.submit(_assemble_in_worker, raw).result()
        finally:
            pool.shutdown(cancel_futures=True)


def _tasks(stretches: Iterable[OpenStretch], per_task: int) -> Iterator[tuple[OpenStretch, range]]:
    for opened in stretches:
        steps = range(len(opened.stretch.sizes))
        for start in steps[::per_task]:
            yield opened, steps[start : start + per_task]


_worker_assembler: Assembler


def _start_worker(assembler: Assembler) -> None:
    global _worker_assembler
    _worker_assembler = assembler
    torch.set_num_threads(1)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _assemble_in_worker(raw: Raw) -> dict[str, Any]:
    # Nothing else runs here, so the global generators can be the batch's own. Forked ones would all be alike.
    random.seed(seed := int(raw.seeds[0]))
    np.random.seed(seed % 2**32)
    return _worker_assembler(raw)
