"""Lets reads wait out an outage of the store, for as long as somebody still wants them.

The waiting itself is `storage/retry.py`'s. This file says when it is called off: when the pass ends, and when the
program does.
"""

import os
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from shardwriter.format.dataset import StoredDataset

_cancellations: set[threading.Event] = set()  # one for each `waiting_out` that has not ended


@contextmanager
def waiting_out(datasets: Sequence[StoredDataset], seconds: float) -> Generator[list[StoredDataset]]:
    """The same datasets, with stores that keep trying for so many seconds. Leaving it cancels whatever still waits.

    Enter it inside the pool of threads that read. A pool waits for its threads, so the cancelling must come first.
    """
    cancelled = threading.Event()
    _cancellations.add(cancelled)
    try:
        yield [
            replace(one, shards=one.shards.patient(seconds, cancelled), indexes=one.indexes.patient(seconds, cancelled))
            for one in datasets
        ]
    finally:
        cancelled.set()
        _cancellations.discard(cancelled)


def _cancel_all() -> None:
    for cancelled in _cancellations.copy():
        cancelled.set()


# Ctrl-C or an error in a training step leaves the pass open, and Python then waits for the pools' threads before it
# runs `atexit`. This is the earlier hook that concurrent.futures uses for that wait. It has no public equivalent.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_cancellations.clear)
