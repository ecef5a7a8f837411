"""Keeps local shards open, within a share of the process's limit that all its loaders have in common."""

import os
import resource
import sys
from weakref import WeakValueDictionary

from shardwriter.errors import StorageError
from shardwriter.storage import LocalStore

MOST_REQUESTS = 64


class Descriptor:
    """Closes when the last stretch that reads its file is gone."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


_kept: WeakValueDictionary[tuple[str, str, int], Descriptor] = WeakValueDictionary()


def kept_open(store: LocalStore, name: str, checksum: int) -> Descriptor | None:
    """None if no descriptor can be spared, or the file does not open. Each read then opens it, or says why not."""
    identity = store.root, name, checksum
    if descriptor := _kept.get(identity):
        return descriptor
    try:
        descriptor = Descriptor(store.open_descriptor(name))
    except StorageError:
        return None
    # The kernel gives out the lowest free number, so the upper half stays free, whoever has filled the lower.
    if descriptor.number >= _limit() // 2:
        return None
    _kept[identity] = descriptor
    return descriptor


def most_requests() -> int:
    """How many a loader makes at a time. Each takes a socket, which stays open for the next."""
    return max(1, min(MOST_REQUESTS, _limit() // 16))


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
