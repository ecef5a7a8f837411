"""Keeps the loaders' open files and sockets within a share of the process's limit, which is never changed.

Opening a shard for every read would be slow, so local shards stay open while a chunk reads them. All loaders of a
process share those descriptors, and leave the upper half of `ulimit -n` to the program around them.
"""

import os
import resource
import sys
from weakref import WeakValueDictionary

from shardwriter.errors import StorageError
from shardwriter.storage import LocalStore

MOST_REQUESTS = 64
DESCRIPTORS_PER_REQUEST = 16  # One loader's sockets take at most a sixteenth of the limit.


class Descriptor:
    """An open file, which closes with its last reference."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


_kept: WeakValueDictionary[tuple[str, str, int], Descriptor] = WeakValueDictionary()


def kept_open(store: LocalStore, name: str, checksum: int, spared: int) -> Descriptor | None:
    """A descriptor that the caller may hold, or None if none can be spared or the file does not open.

    After None, each read opens the file for itself, and reports why if it cannot.
    """
    identity = store.root, name, checksum
    descriptor = _kept.get(identity)
    if descriptor:
        return descriptor
    try:
        descriptor = Descriptor(store.open_descriptor(name))
    except StorageError:
        return None
    # The kernel gives out the lowest free number, so the upper half stays free, whoever has filled the lower.
    if descriptor.number >= spared:
        return None
    _kept[identity] = descriptor
    return descriptor


def spared_descriptors() -> int:
    """Descriptors with numbers below this may stay open."""
    return _limit() // 2


def most_requests() -> int:
    """How many requests a loader makes at a time. Each takes a socket, which stays open for the next."""
    return max(1, min(MOST_REQUESTS, _limit() // DESCRIPTORS_PER_REQUEST))


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
