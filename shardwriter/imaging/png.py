"""The fast path for PNG: 8-bit grey or RGB, upright and opaque, which most are."""

import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from isal import isal_zlib

from shardwriter.imaging import primaries
from shardwriter.imaging.formats import Header

SIGNATURE = b"\x89PNG\r\n\x1a\n"
LONGEST_SIDE = 1_000_000  # libpng reads no more

_START = SIGNATURE + b"\0\0\0\x0dIHDR"
_HEADER_END = len(_START) + 13 + 4
_END = b"\0\0\0\0IEND\xaeB`\x82"
_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # by depth, colour type, compression, filtering and interlacing
_NOT_PLAIN = (b"tRNS", b"acTL")
_MAY_TURN = (b"exif\0", b"Raw profile", b"XML:com.adobe.xmp")  # how the text chunks with an orientation start
_COLOUR_CHUNK_BYTES = {b"cICP": 4, b"sRGB": 1, b"cHRM": 32, b"gAMA": 4}
_FIXED_POINT = 100_000
_MOST_PROFILE_BYTES = 1 << 20
_LAST_FILTER = 4


def header(data: bytes) -> Header | None:
    """None for any other file, which Pillow may read."""
    if not data.startswith(_START) or not (channels := _CHANNELS.get(data[24:29])):
        return None
    size, grey = struct.unpack_from(">II", data, len(_START)), channels == 1
    embedded, described = None, False
    for kind, start, end in _chunks(data):
        if kind == b"IEND":
            if max(size) > LONGEST_SIDE:
                return None
            return Header(size, grey, profile(data, embedded, grey) if described else embedded)
        if kind in _NOT_PLAIN or _may_turn(data, kind, start):
            return None
        if kind == b"iCCP":
            embedded = _embedded_profile(data[start + 8 : end]) if end - start <= _MOST_PROFILE_BYTES else None
            if not embedded:
                return None
        elif kind in (b"cICP", b"cHRM"):
            described = True
    return None


def profile(data: bytes, embedded: bytes | None, grey: bool) -> bytes | None:
    """The ICC profile that applies, or None for sRGB. PNG ranks its chunks: cICP, iCCP, sRGB, and then cHRM.

    gAMA counts only beside primaries other than sRGB's. Alone it is often a program's default, or marks
    a depth map or a mask, whose values must stay as they are.
    """
    chunks: dict[bytes, bytes] = {}
    for kind, start, end in _chunks(data):
        if kind == b"IDAT":
            break
        if _COLOUR_CHUNK_BYTES.get(kind) == len(content := data[start + 8 : end - 4]):
            chunks.setdefault(kind, content)
    if b"cICP" in chunks:
        primaries_code, transfer, _, full_range = chunks[b"cICP"]
        points = primaries.CodePoints(primaries_code, transfer, bool(full_range))
        if points.specified:
            return primaries.profile_of_code_points(points, grey)
    if embedded or grey or b"sRGB" in chunks or b"cHRM" not in chunks:
        return embedded
    chromaticities = tuple(value / _FIXED_POINT for value in struct.unpack(">8I", chunks[b"cHRM"]))
    encoding_gamma = int.from_bytes(chunks.get(b"gAMA", b""))
    return primaries.profile_of_primaries(chromaticities, _FIXED_POINT / encoding_gamma if encoding_gamma else None)


def may_turn(data: bytes) -> bool:
    return any(_may_turn(data, kind, start) for kind, start, _ in _chunks(data))


def tags_alone(data: bytes) -> bytes:
    """A header with the file's EXIF and XMP. They may follow the pixels, and Pillow decodes those to get there."""
    tags = [data[start:end] for kind, start, end in _chunks(data) if _may_turn(data, kind, start)]
    return b"".join([data[:_HEADER_END], *tags, _chunk(b"IDAT", b""), _END])


def strip(data: bytes) -> bytes:
    """Nothing but the pixels: no profile, text, time, place or trailer."""
    kept = [data[start:end] for kind, start, end in _chunks(data) if kind == b"IDAT"]
    return b"".join([data[:_HEADER_END], *kept, _END])


def with_exif(data: bytes, exif: bytes) -> bytes:
    """`exif`, unless that is empty, in place of the file's EXIF and XMP. Every other chunk stays."""
    kept = [data[start:end] for kind, start, end in _chunks(data) if not _may_turn(data, kind, start)]
    if content := exif.removeprefix(b"Exif\0\0"):
        kept.insert(1, _chunk(b"eXIf", content))
    return b"".join([SIGNATURE, *kept])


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


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", isal_zlib.crc32(kind + content))


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's kind, and where it starts and ends: with its length and kind before, and its checksum after."""
    start, kind = len(SIGNATURE), b""
    while kind != b"IEND" and start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, start, (start := start + 12 + length)


def _may_turn(data: bytes, kind: bytes, start: int) -> bool:
    return kind == b"eXIf" or (kind.endswith(b"Xt") and data.startswith(_MAY_TURN, start + 8))


@lru_cache(maxsize=64)
def _embedded_profile(chunk: bytes) -> bytes:
    return _inflated(chunk.partition(b"\0")[2][1:-4], _MOST_PROFILE_BYTES)


def _inflated(packed: bytes, most: int) -> bytes:
    """Empty if it is damaged or longer than `most`."""
    inflater = isal_zlib.decompressobj()
    try:
        data: bytes = inflater.decompress(packed, most + 1)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return b""
    return data if inflater.eof and len(data) <= most and not inflater.unused_data else b""
