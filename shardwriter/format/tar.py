"""Plain USTAR members with no owner and no time, so that equal content gives equal bytes."""

from collections.abc import Iterable
from zlib import adler32

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_NAME_BYTES = 99

_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_TAIL_START = 156  # after the name, mode, owner, size, time and checksum
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - _TAIL_START, b"\0")  # a regular file, with no link's name
# A header's checksum is the sum of its bytes, with spaces in the checksum's own place.
_FIXED_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _TAIL)


def header(name: str, size: int) -> bytes:
    raw_name, raw_size = name.encode(), b"%011o\0" % size
    if len(raw_name) > MAX_NAME_BYTES or len(raw_size) > 12:
        raise ValueError(f"USTAR cannot hold a member named {name!r} of {size} bytes")
    # The low half of Adler-32 is the sum of the bytes, for an input as short as this.
    total = _FIXED_SUM + (adler32(raw_name + raw_size, 0) & 0xFFFF)
    return b"%b%b%b%b%06o\0 %b" % (raw_name.ljust(100, b"\0"), _MODE_AND_OWNER, raw_size, _TIME, total, _TAIL)


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def size_of(members: Iterable[bytes]) -> int:
    """The bytes that they take in a tar, each with its header and padded to whole blocks."""
    return sum(BLOCK + len(data) + -len(data) % BLOCK for data in members)
