"""The fast path for JPEG: decoding at reduced scale, and stripping metadata without recompressing."""

import re

import numpy as np
import simplejpeg

from shardwriter.errors import Rejected
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.formats import Header

SIGNATURE = b"\xff\xd8\xff"

_NEXT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_PLAIN_JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_NOT_PLAIN = re.compile(rb"\xff[\xe1\xe2\xee]")  # EXIF or XMP, a profile, and Adobe's colour transform
_END, _JFIF, _ADOBE, _COMMENT = 0xD9, 0xE0, 0xEE, 0xFE
# libjpeg only warns of these and fills in grey, and Pillow lets some of them by.
_LOST_DATA = re.compile("premature end|bad huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)


def is_plain(data: bytes) -> bool:
    return data.startswith(SIGNATURE) and not _NOT_PLAIN.search(data, 0, data.find(b"\xff\xda"))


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


def strip(data: bytes) -> bytes:
    """The same compressed image without EXIF, XMP, profiles, comments, thumbnails or a trailer."""
    kept, position = [data[:2]], 2
    while match := _NEXT_MARKER.search(data, position):
        start = match.start()
        kept.append(data[position:start])  # compressed data, if a scan header came last
        marker = data[start + 1]
        if marker == _END:
            break
        position = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        content = data[start + 4 : position]
        # These two say which colour transform applies, so they stay, cut down to that.
        if marker == _JFIF and content.startswith(b"JFIF\0"):
            kept.append(_PLAIN_JFIF)
        elif marker == _ADOBE and content.startswith(b"Adobe") and len(content) >= 12:
            kept.append(b"\xff\xee\x00\x0e" + content[:12])
        elif marker != _COMMENT and not 0xE0 <= marker <= 0xEF:
            kept.append(data[start:position])
    return b"".join([*kept, b"\xff\xd9"])
