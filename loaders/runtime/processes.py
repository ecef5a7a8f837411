"""Assembles batches in worker processes, for transforms that hold the GIL.

The workers read nothing. The loader's threads send them checked bytes and get batches back. A small tensor comes back
through the pipe. A large one comes through shared memory that has no name, so none can be left behind.
"""

import multiprocessing
import os
import random
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwriter.loaders.decode.assemble import Assembler, Raw
from shardwriter.loaders.io.on_damage import Assemble

PIPED_BYTES = 1 << 20  # Setting up shared memory costs more than sending this much.

_assembler: Assembler  # set in each worker process


class _Piped(NamedTuple):
    """A tensor on its way through the pipe.

    numpy pickles an array in C order, which would undo channels-last. So the array has its axes in the order in which
    they lie in memory, and `axes` says which of the tensor's those are.
    """

    array: np.ndarray
    axes: list[int]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Piped":
        axes = list(tensor.dim_order())
        return cls(tensor.numpy().transpose(axes), axes)

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array.transpose(np.argsort(self.axes)))


@contextmanager
def in_processes(assembler: Assembler, count: int, start_method: str | None) -> Generator[Assemble]:
    """Starts so many processes, and gives a function that does the assembler's work in one of them."""

    def assemble(raw: Raw) -> dict[str, Any]:
        batch = pool.submit(_assemble, raw).result()
        return {name: value.tensor() if isinstance(value, _Piped) else value for name, value in batch.items()}

    with _context(start_method) as context:
        pool = ProcessPoolExecutor(count, context, _start_worker, (assembler,))
        try:
            pool.submit(os.getpid).result()  # A pool forks at its first task, which must come before our threads start.
            yield assemble
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _context(start_method: str | None) -> Generator[BaseContext]:
    """The context for this start method, or for the program's own. A program that has not chosen one still can.

    multiprocessing settles on its default as soon as that is asked for, and whenever a process is spawned. From then
    on, `set_start_method` raises an error.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    default = multiprocessing.get_all_start_methods()[0]
    context = multiprocessing.get_context(start_method or chosen or default)
    try:
        yield context
    finally:
        spawned = context.get_start_method() != "fork"
        if spawned and chosen is None and multiprocessing.get_start_method(allow_none=True) == default:
            multiprocessing.set_start_method(None, force=True)


def _start_worker(assembler: Assembler) -> None:
    global _assembler
    _assembler = assembler
    torch.set_num_threads(1)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _assemble(raw: Raw) -> dict[str, Any]:
    # A user's function may draw from the global generators, which would be alike in all forked workers. Nothing else
    # runs in this process, so they can be seeded for each batch.
    seed = int(raw.seeds[0])
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return {name: _Piped.of(value) if _fits_pipe(value) else value for name, value in _assembler(raw).items()}


def _fits_pipe(value: object) -> bool:
    """numpy has no bfloat16, so such a tensor goes through shared memory whatever its size."""
    return isinstance(value, torch.Tensor) and value.nbytes <= PIPED_BYTES and value.dtype != torch.bfloat16
