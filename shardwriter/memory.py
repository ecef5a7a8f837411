"""Stops glibc from handing large buffers back to the kernel while a build runs, in a process that is ours.

A decoded photo or a layer's activations would otherwise be mapped afresh each time, and faulting those pages in
costs a tenth or more of the work that is done on them.

The allocator belongs to the whole process, and its settings cannot be read back. So only the command line and Ray's
workers call `allow_tuning`. In anyone else's program, the functions here do nothing.
"""

import ctypes
from collections.abc import Generator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -2, -3, -4  # mallopt's parameters, from malloc.h
_DURING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 64 << 20}
# Any setting ends glibc's own tuning of the thresholds, so they are left where that tuning ends up.
_AFTER = {_MMAP_MAX: 65536, _TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _TOP_PAD: 128 << 10}

_tuning_allowed = False


def allow_tuning() -> None:
    """Declare that this process exists only to run shardwriter."""
    global _tuning_allowed
    _tuning_allowed = True


def _glibc_if_allowed() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    return libc if _tuning_allowed and hasattr(libc, "gnu_get_libc_version") else None


def release_freed_memory() -> None:
    """Hands the gaps that freed arrays have left to the kernel. A larger array could not use them."""
    if libc := _glibc_if_allowed():
        libc.malloc_trim(0)


@contextmanager
def reusing_memory() -> Generator[None]:
    libc = _glibc_if_allowed()
    if not libc:
        yield
        return
    for parameter, value in _DURING.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _AFTER.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
