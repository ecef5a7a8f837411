"""Bounds the memory of the images that threads decode at one time. One larger than the bound goes alone."""

import os
import threading
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from shardwriter.parallel import usable_cores

BUDGET_BYTES = max(600 << 20, usable_cores() * (128 << 20))

_FREE = nullcontext()
_changed = threading.Condition()
_in_use = 0


def _forget_other_threads() -> None:
    """A forked child has none of the threads that hold a share, or the lock."""
    global _changed, _in_use
    _changed, _in_use = threading.Condition(), 0


os.register_at_fork(after_in_child=_forget_other_threads)


def decoding(cost: int) -> AbstractContextManager[None]:
    """Wait until `cost` bytes are free, and hold them. A cost of 0 takes no lock."""
    return _holding(cost) if cost else _FREE


@contextmanager
def _holding(cost: int) -> Generator[None]:
    global _in_use
    with _changed:
        _changed.wait_for(lambda: not _in_use or _in_use + cost <= BUDGET_BYTES)
        _in_use += cost
    try:
        yield
    finally:
        with _changed:
            _in_use -= cost
            _changed.notify_all()
