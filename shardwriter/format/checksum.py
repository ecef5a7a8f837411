"""The one checksum, XXH3 with 64 bits, and reads that insist on it."""

import json
from collections.abc import Callable
from typing import Any

import xxhash

from shardwriter.errors import DamagedError
from shardwriter.storage.retry import reread

checksum = xxhash.xxh3_64_intdigest
RunningChecksum = xxhash.xxh3_64

_READS = 5  # Bytes can be damaged on the way as well as at rest, so a mismatch is read again.


def fingerprint(value: Any) -> str:
    """The checksum of anything that JSON can hold, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def read_checked(
    read: Callable[[], bytes], expected: int, what: str, forget: Callable[[], None] = lambda: None
) -> bytes:
    data, sound = reread(read, lambda data: checksum(data) == expected, _READS, forget)
    if not sound:
        raise DamagedError(f"{what} is damaged: its checksum is not the one that was written")
    return data


def sealed(data: bytes) -> bytes:
    """With its own checksum at the end, for a file that no other vouches for."""
    return data + checksum(data).to_bytes(8)


def unsealed(data: bytes) -> bytes | None:
    """None if it is damaged."""
    return data[:-8] if sealed(data[:-8]) == data else None
