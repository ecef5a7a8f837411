"""The fast path for JPEG: decoding at reduced scale, and stripping metadata without recompressing."""

import re
from collections.abc import Iterator

import numpy as np
import simplejpeg

from shardwriter.errors import Rejected
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.formats import Header

SIGNATURE = b"\xff\xd8\xff"

_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_END, _SCAN, _JFIF, _EXIF, _PROFILE, _ADOBE, _COMMENT = 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xEE, 0xFE
_CODING = frozenset([*range(0xC0, 0xD0), _SCAN, 0xDB, 0xDD])  # frames, scans, tables and the restart interval
_METADATA = frozenset([*range(0xE0, 0xF0), _COMMENT])
_PLAIN = (_CODING | _METADATA) - {_SCAN, _EXIF, _PROFILE, _ADOBE}  # XMP has the marker of EXIF
# libjpeg only warns of these and fills in grey, and Pillow lets some of them by.
_LOST_DATA = re.compile("premature end|bad huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)


def is_plain(data: bytes) -> bool:
    """Whether it is a JPEG in which nothing before the first scan can turn it or change its colours.

    This steps from segment to segment, since a thumbnail inside one has markers of its own."""
    if not data.startswith(SIGNATURE):
        return False
    at = 2
    try:
        while data[at] == 0xFF and data[at + 1] in _PLAIN:
            at += 2 + 256 * data[at + 2] + data[at + 3]
        return data[at] == 0xFF and data[at + 1] == _SCAN
    except IndexError:
        return False


def header(data: bytes) -> Header | None:
    """None for any other file, which Pillow may read."""
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data) if is_plain(data) else (0, 0, "", "")
    except (ValueError, KeyError):
        return None
    return Header((width, height), space == "Gray") if space in ("Gray", "YCbCr") else None


def decode(data: bytes, size: Size, grey: bool, shrink: int) -> np.ndarray | None:
    """Pixels at 1/`shrink` of the size, rounded up, or None for an unusual file that Pillow may read."""
    width, height = -(-size[0] // shrink), -(-size[1] // shrink)
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", min_width=width, min_height=height)
    except ValueError as error:
        if _LOST_DATA.search(str(error)):
            raise Rejected("truncated or damaged", str(error)) from error
        return None
    return pixels if pixels.shape[:2] == (height, width) else None


def strip(data: bytes) -> bytes | None:
    """The same compressed image without EXIF, XMP, profiles, comments, thumbnails or a trailer.

    None for a file that has no end, or a segment of unknown use."""
    kept = [data[:2]]
    for marker, start, end in _segments(data):
        if marker == _END:
            return b"".join([*kept, b"\xff\xd9"])
        if marker in _CODING:
            kept.append(data[start:end])
        # These two say which colour transform applies, so they stay, cut down to that.
        elif marker == _JFIF and data.startswith(b"JFIF\0", start + 4, end):
            kept.append(_PLAIN_JFIF)
        elif marker == _ADOBE and data.startswith(b"Adobe", start + 4) and end - start >= 16:
            kept.append(b"\xff\xee\x00\x0e" + data[start + 4 : start + 16])
        elif marker not in _METADATA:
            return None
    return None


def with_appearance(stripped: bytes, original: bytes, exif: bytes) -> bytes:
    """A stripped file with the original's profile again, and with `exif` unless that is empty."""
    added = [b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif] if exif else []
    for marker, start, end in _segments(original):
        if marker == _PROFILE and original.startswith(b"ICC_PROFILE\0", start + 4):
            added.append(original[start:end])
    at = 2 + len(_PLAIN_JFIF) if stripped.startswith(_PLAIN_JFIF, 2) else 2  # JFIF comes first
    return b"".join([stripped[:at], *added, stripped[at:]])


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each one's marker, start and end. A scan includes its compressed data, and stray bytes are passed over."""
    match = _NEXT_MARKER.search(data, 2)
    while match:
        start = match.start()
        marker = data[start + 1]
        if marker == _END:
            yield marker, start, start + 2
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        match = _NEXT_MARKER.search(data, end)
        yield marker, start, match.start() if match and marker == _SCAN else end
