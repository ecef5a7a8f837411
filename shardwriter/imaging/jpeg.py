"""The fast path for JPEG: decoding at reduced scale, and stripping metadata without recompressing.

A JPEG is a row of segments. Each has 0xFF, a marker that gives its kind, two bytes of length, and its content. The
compressed pixels follow the segment of a scan, up to the next marker.
"""

import math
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
_BEFORE_CONTENT = 4  # the bytes of a segment's marker and length
_ADOBE_CONTENT_BYTES = 12

_END = 0xD9
_SCAN = 0xDA
_JFIF = 0xE0
_EXIF = 0xE1
_PROFILE = 0xE2
_ADOBE = 0xEE
_COMMENT = 0xFE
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
    at = 2  # after the marker that starts the image
    try:
        while data[at] == 0xFF and data[at + 1] in _PLAIN:
            length = 256 * data[at + 2] + data[at + 3]  # It counts itself, but not the marker.
            at += 2 + length
        return data[at] == 0xFF and data[at + 1] == _SCAN
    except IndexError:
        return False


def header(data: bytes) -> Header | None:
    """None for any other file, which Pillow may read."""
    if not is_plain(data):
        return None
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return Header((width, height), space == "Gray") if space in ("Gray", "YCbCr") else None


def decode(data: bytes, size: Size, grey: bool, shrink: int) -> np.ndarray | None:
    """Pixels at 1/`shrink` of the size, rounded up, or None for an unusual file that Pillow may read."""
    width, height = math.ceil(size[0] / shrink), math.ceil(size[1] / shrink)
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
        content = start + _BEFORE_CONTENT
        if marker in _CODING:
            kept.append(data[start:end])
        # The JFIF and Adobe segments say which colour transform applies, so they stay, cut down to that.
        elif marker == _JFIF and data.startswith(b"JFIF\0", content, end):
            kept.append(_PLAIN_JFIF)
        elif marker == _ADOBE and data.startswith(b"Adobe", content) and end - content >= _ADOBE_CONTENT_BYTES:
            kept.append(_segment(_ADOBE, data[content : content + _ADOBE_CONTENT_BYTES]))
        elif marker not in _METADATA:
            return None
    return None


def with_appearance(stripped: bytes, original: bytes, exif: bytes) -> bytes:
    """A stripped file with the original's profile again, and with `exif` unless that is empty."""
    added = [_segment(_EXIF, exif)] if exif else []
    for marker, start, end in _segments(original):
        if marker == _PROFILE and original.startswith(b"ICC_PROFILE\0", start + _BEFORE_CONTENT):
            added.append(original[start:end])
    at = 2 + len(_PLAIN_JFIF) if stripped.startswith(_PLAIN_JFIF, 2) else 2  # JFIF comes first
    return b"".join([stripped[:at], *added, stripped[at:]])


def _segment(marker: int, content: bytes) -> bytes:
    length = 2 + len(content)
    return bytes([0xFF, marker]) + length.to_bytes(2) + content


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
        if match and marker == _SCAN:
            end = match.start()
        yield marker, start, end
