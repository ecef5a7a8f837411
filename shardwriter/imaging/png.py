"""The fast path for PNG: 8-bit grey or RGB, upright and opaque, which most are."""

import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from isal import isal_zlib

from shardwriter.imaging.formats import Header

SIGNATURE = b"\x89PNG\r\n\x1a\n"
LONGEST_SIDE = 1_000_000  # libpng reads no more

_START = SIGNATURE + b"\0\0\0\x0dIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # by depth, colour type, compression, filtering and interlacing
_NOT_PLAIN = (b"tRNS", b"acTL")
_MAY_TURN = (b"exif\0", b"Raw profile", b"XML:com.adobe.xmp")  # how the text chunks with an orientation start
_MOST_PROFILE_BYTES = 1 << 20
_LAST_FILTER = 4


def header(data: bytes) -> Header | None:
    """None for any other file, which Pillow may read."""
    if not data.startswith(_START) or not (channels := _CHANNELS.get(data[24:29])):
        return None
    size, profile = struct.unpack_from(">II", data, len(_START)), None
    for kind, start, end in _chunks(data):
        if kind == b"IEND":
            return Header(size, channels == 1, profile) if max(size) <= LONGEST_SIDE else None
        if kind in _NOT_PLAIN or _may_turn(data, kind, start):
            return None
        if kind == b"iCCP" and (end - start > _MOST_PROFILE_BYTES or not (profile := _profile(data[start + 8 : end]))):
            return None
    return None


def may_turn(data: bytes) -> bool:
    return any(_may_turn(data, kind, start) for kind, start, _ in _chunks(data))


def strip(data: bytes) -> bytes:
    """Nothing but the pixels: no profile, text, time, place or trailer."""
    kept = [data[start:end] for kind, start, end in _chunks(data) if kind in (b"IHDR", b"IDAT")]
    return b"".join([SIGNATURE, *kept, _END])


def is_sound(stripped: bytes, found: Header) -> bool:
    """Whether any decoder will read it. Undoing the rows' filters cannot fail, so that is left out."""
    (width, height), view, parts = found.size, memoryview(stripped), []
    for _, start, end in _chunks(stripped):
        if isal_zlib.crc32(view[start + 4 : end - 4]) != int.from_bytes(view[end - 4 : end]):
            return False
        parts.append(view[start + 8 : end - 4])
    packed, stride = b"".join(parts[1:]), 1 + width * (1 if found.grey else 3)
    rows = _inflated(packed, stride * height)
    if len(rows) != stride * height:
        return False
    window = 256 << (packed[0] >> 4)  # libpng holds a file to the one that it declares
    return window >= min(stride * height - 1, 1 << 15) and max(rows[::stride]) <= _LAST_FILTER


def decode(data: bytes, grey: bool) -> np.ndarray | None:
    """None if it is damaged."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB)
    return None if pixels is None else pixels.reshape(*pixels.shape[:2], -1)


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's kind, and where it starts and ends: with its length and kind before, and its checksum after."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, start, (start := start + 12 + length)


def _may_turn(data: bytes, kind: bytes, start: int) -> bool:
    return kind == b"eXIf" or (kind.endswith(b"Xt") and data.startswith(_MAY_TURN, start + 8))


@lru_cache(maxsize=64)
def _profile(chunk: bytes) -> bytes:
    return _inflated(chunk.partition(b"\0")[2][1:-4], _MOST_PROFILE_BYTES)


def _inflated(packed: bytes, most: int) -> bytes:
    """Empty if it is damaged or longer than `most`."""
    inflater = isal_zlib.decompressobj()
    try:
        data: bytes = inflater.decompress(packed, most + 1)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return b""
    return data if inflater.eof and len(data) <= most and not inflater.unused_data else b""
