"""The fast path for PNG: 8-bit grey or RGB, upright and opaque, which most are.

A PNG is its signature and then chunks. A chunk has four bytes of length, four of kind, its content, and a CRC of four.
IHDR comes first, the pixels are in IDAT, and IEND is last.
"""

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
_BEFORE_CONTENT, _AFTER_CONTENT = 8, 4  # the bytes of a chunk's length and kind, and of its CRC
_PIXEL_FORMAT = slice(len(_START) + 8, len(_START) + 13)  # in IHDR, after the width and the height
_HEADER_END = _PIXEL_FORMAT.stop + _AFTER_CONTENT
_END = b"\0\0\0\0IEND\xaeB`\x82"
_CHANNELS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # by depth, colour type, compression, filtering and interlacing
_NOT_PLAIN = (b"tRNS", b"acTL")  # transparency and animation
_MAY_TURN = (b"exif\0", b"Raw profile", b"XML:com.adobe.xmp")  # how the text chunks with an orientation start
_COLOUR_CHUNK_BYTES = {b"cICP": 4, b"sRGB": 1, b"cHRM": 32, b"gAMA": 4}
_FIXED_POINT = 100_000
_MOST_PROFILE_BYTES = 1 << 20
_LAST_FILTER = 4  # Each row starts with the number of its filter.
_LARGEST_WINDOW = 1 << 15  # of zlib


def header(data: bytes) -> Header | None:
    """None for any other file, which Pillow may read."""
    if not data.startswith(_START):
        return None
    channels = _CHANNELS.get(data[_PIXEL_FORMAT])
    if channels is None:
        return None
    size = struct.unpack_from(">II", data, len(_START))
    grey = channels == 1
    embedded = None
    names_its_colour = False
    for kind, start, end in _chunks(data):
        if kind == b"IEND":
            if max(size) > LONGEST_SIDE:
                return None
            return Header(size, grey, profile(data, embedded, grey) if names_its_colour else embedded)
        if kind in _NOT_PLAIN or _may_turn(data, kind, start):
            return None
        if kind == b"iCCP":
            if end - start > _MOST_PROFILE_BYTES:
                return None
            embedded = _embedded_profile(_content(data, start, end))
            if not embedded:
                return None
        elif kind in (b"cICP", b"cHRM"):
            names_its_colour = True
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
        content = _content(data, start, end)
        if len(content) == _COLOUR_CHUNK_BYTES.get(kind):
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


def may_have_text(data: bytes, keyword: str) -> bool:
    """False if it is no PNG, or surely has no such text. A tEXt, zTXt or iTXt chunk starts with its keyword."""
    return data.startswith(SIGNATURE) and b"Xt" + keyword.encode() in data


def may_turn(data: bytes) -> bool:
    """Whether it has EXIF or XMP, in which an orientation would be."""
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
        kept.insert(1, _chunk(b"eXIf", content))  # after IHDR
    return b"".join([SIGNATURE, *kept])


def is_sound(stripped: bytes, found: Header) -> bool:
    """Whether any decoder will read it. Undoing the rows' filters cannot fail, so that is left out."""
    view = memoryview(stripped)
    compressed_parts = []
    for kind, start, end in _chunks(stripped):
        crc_start = end - _AFTER_CONTENT
        content = view[start + _BEFORE_CONTENT : crc_start]
        if isal_zlib.crc32(content, isal_zlib.crc32(kind)) != int.from_bytes(view[crc_start:end]):
            return False
        if kind == b"IDAT":
            compressed_parts.append(content)
    compressed = b"".join(compressed_parts)

    width, height = found.size
    row_bytes = 1 + width * (1 if found.grey else 3)
    rows = _inflated(compressed, row_bytes * height)
    if len(rows) != row_bytes * height:
        return False
    # libpng holds a file to the window that zlib's first byte declares, and our inflater does not.
    window = 256 << (compressed[0] >> 4)
    if window < min(len(rows) - 1, _LARGEST_WINDOW):
        return False
    return max(rows[::row_bytes]) <= _LAST_FILTER


def decode(data: bytes, grey: bool) -> np.ndarray | None:
    """None if it is damaged."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB)
    return None if pixels is None else pixels.reshape(*pixels.shape[:2], -1)


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", isal_zlib.crc32(kind + content))


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's kind, and where it starts and ends: with its length and kind before, and its checksum after."""
    start = len(SIGNATURE)
    while start + _BEFORE_CONTENT + _AFTER_CONTENT <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + _BEFORE_CONTENT + length + _AFTER_CONTENT
        yield kind, start, end
        if kind == b"IEND":
            return
        start = end


def _content(data: bytes, start: int, end: int) -> bytes:
    return data[start + _BEFORE_CONTENT : end - _AFTER_CONTENT]


def _may_turn(data: bytes, kind: bytes, start: int) -> bool:
    return kind == b"eXIf" or (kind.endswith(b"Xt") and data.startswith(_MAY_TURN, start + _BEFORE_CONTENT))


@lru_cache(maxsize=64)
def _embedded_profile(content: bytes) -> bytes:
    """An iCCP chunk has a name, a NUL, one byte for the method of compression, and the compressed profile."""
    _, _, after_name = content.partition(b"\0")
    return _inflated(after_name[1:], _MOST_PROFILE_BYTES)


def _inflated(packed: bytes, most: int) -> bytes:
    """Empty if it is damaged or longer than `most`."""
    inflater = isal_zlib.decompressobj()
    try:
        data: bytes = inflater.decompress(packed, most + 1)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return b""
    return data if inflater.eof and len(data) <= most and not inflater.unused_data else b""
