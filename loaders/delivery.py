"""Runs one pass: planning, fetching and decoding ahead of the consumer, on threads or in processes."""

import ctypes
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from shardwriter.loaders.batch import PICTURE_FIELDS
from shardwriter.loaders.device import pinned
from shardwriter.loaders.feed import Feed
from shardwriter.loaders.plan import Stretch
from shardwriter.loaders.processes import in_processes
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

    def run(
        self, stretches: Iterable[Stretch], epoch: int, substituted: list[str] | None, device: torch.device | None
    ) -> Generator[dict[str, Any]]:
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
            assemble: Assemble = feed.assembler
            if self.processes:
                assemble = stack.enter_context(in_processes(feed.assembler, self.processes, self.start_method))
            decoders, planner = (
                stack.enter_context(threads(workers, _without_inner_threads)),
                stack.enter_context(threads(1)),
            )
            # This one is shut first, so that the others do not wait for downloads that nobody needs.
            reader = Reader(feed, epoch, stack.enter_context(threads(REQUESTS_IN_FLIGHT)), substituted)

            def make(task: tuple[OpenStretch, range]) -> list[dict[str, Any] | Exception]:
                made: list[dict[str, Any] | Exception] = []
                try:
                    for step in task[1]:
                        batch = task[0].batch(step, assemble)
                        made.append(pinned(batch, device) if device and device.type == "cuda" else batch)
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


def _tasks(stretches: Iterable[OpenStretch], per_task: int) -> Iterator[tuple[OpenStretch, range]]:
    for opened in stretches:
        steps = range(len(opened.stretch.sizes))
        for start in steps[::per_task]:
            yield opened, steps[start : start + per_task]


def _without_inner_threads() -> None:
    """Or each thread's torch calls start a thread per core. torch's own setting would reach the trainer's too."""
    torch.get_num_threads()  # which sets this thread's count, once
    if set_count := getattr(ctypes.CDLL(None), "omp_set_num_threads", None):
        set_count(1)
