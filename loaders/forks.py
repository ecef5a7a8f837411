"""Keeps objects with locks usable in other processes, such as a DataLoader's workers.

A forked child inherits the locks that other threads held, but not the threads that would release them. A spawned child
gets its objects by pickle, which cannot hold a lock at all. Either way the child needs new ones.
"""

import os
from typing import Any
from weakref import WeakSet


class PerProcess:
    """An object whose locks, and what they guard, are made anew after a fork or a pickle."""

    _per_process: tuple[str, ...]  # the attributes that `_start_afresh` sets

    def __init__(self) -> None:
        self._start_afresh()
        _instances.add(self)

    def _start_afresh(self) -> None:
        """Sets those attributes as they are before any use."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._per_process}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        PerProcess.__init__(self)


_instances: WeakSet[PerProcess] = WeakSet()


def _after_fork() -> None:
    for instance in _instances:
        instance._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
