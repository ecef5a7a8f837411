"""Assembles batches in worker processes, for transforms that hold the GIL."""

import multiprocessing
import os
import random
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwriter.loaders.decode.assemble import Assembler, Raw
from shardwriter.loaders.io.reader import Assemble

PIPED_BYTES = 1 << 20  # Setting up shared memory costs more than sending this much.

_assembler: Assembler


class _Piped(NamedTuple):
    array: np.ndarray
    axes: list[int]  # numpy pickles an array in C order, which would undo channels-last

    def tensor(self) -> torch.Tensor:
        return torch.from_numpy(self.array.transpose(np.argsort(self.axes)))


@contextmanager
def in_processes(assembler: Assembler, count: int, start_method: str | None) -> Generator[Assemble]:
    """Large tensors come back through shared memory that has no name, so none can be left behind."""

    def assemble(raw: Raw) -> dict[str, Any]:
        batch = pool.submit(_assemble, raw).result()
        return {name: value.tensor() if isinstance(value, _Piped) else value for name, value in batch.items()}

    pool = ProcessPoolExecutor(count, multiprocessing.get_context(start_method), _start, (assembler,))
    try:
        pool.submit(int).result()
        yield assemble
    finally:
        pool.shutdown(cancel_futures=True)


def _start(assembler: Assembler) -> None:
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
    # Nothing else runs here, so the global generators can be the batch's own. Forked ones would all be alike.
    random.seed(seed := int(raw.seeds[0]))
    np.random.seed(seed % 2**32)
    return {name: _for_sending(value) for name, value in _assembler(raw).items()}


def _for_sending(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.nbytes > PIPED_BYTES or value.dtype == torch.bfloat16:
        return value
    axes = list(value.dim_order())
    return _Piped(value.numpy().transpose(axes), axes)
