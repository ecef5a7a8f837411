"""Lets reads wait out an outage of the store, for as long as somebody still wants them."""

import os
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from shardwriter.format.dataset import StoredDataset

_wanted: set[threading.Event] = set()


@contextmanager
def waiting_out(datasets: Sequence[StoredDataset], seconds: float) -> Generator[list[StoredDataset]]:
    """The same datasets with patient stores. On the way out, whatever still waits for them is cancelled, so enter
    this after the threads that read: they are waited for."""
    cancelled = threading.Event()
    _wanted.add(cancelled)
    try:
        yield [
            replace(one, shards=one.shards.patient(seconds, cancelled), indexes=one.indexes.patient(seconds, cancelled))
            for one in datasets
        ]
    finally:
        cancelled.set()
        _wanted.discard(cancelled)


def _cancel_all() -> None:
    for cancelled in _wanted.copy():
        cancelled.set()


# Ctrl-C or an error in a training step leaves the pass open, and Python waits for a pool's threads before it runs
# `atexit`. This is the earlier hook, which concurrent.futures uses for that wait.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_wanted.clear)
