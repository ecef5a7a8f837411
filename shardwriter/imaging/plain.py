"""Most files need no turning, colour conversion or compositing. Their headers say so without Pillow,
whose parsing costs more than decoding a small image does."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardwriter.imaging import jpeg
from shardwriter.imaging.buckets import Size

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_PNG_END = b"IEND\xaeB`\x82"
# These segments hold EXIF or XMP, a profile, and Adobe's colour transform.
_JPEG_SEGMENTS = [bytes([0xFF, marker]) for marker in (0xE1, 0xE2, 0xEE)]


class Header(NamedTuple):
    size: Size
    grey: bool


def is_plain_jpeg(data: bytes) -> bool:
    header = data[: data.find(b"\xff\xda")]
    return data.startswith(jpeg.SIGNATURE) and not any(map(header.__contains__, _JPEG_SEGMENTS))


def header_of(data: bytes) -> Header | None:
    """None unless the file is a plain JPEG, or a plain PNG of 8-bit grey or RGB."""
    if data.startswith(_PNG_START) and data.endswith(_PNG_END):
        width, height, depth, kind = struct.unpack_from(">IIBB", data, len(_PNG_START))
        special = any(map(data.__contains__, (b"iCCP", b"tRNS", b"eXIf", b"acTL", b"Raw profile", b"xmp")))
        return Header((width, height), kind == 0) if depth == 8 and kind in (0, 2) and not special else None
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data) if is_plain_jpeg(data) else (0, 0, "", "")
    except (ValueError, KeyError):
        return None
    return Header((width, height), space == "Gray") if space in ("Gray", "YCbCr") else None


def decode_png(data: bytes, grey: bool) -> np.ndarray | None:
    """None if it is damaged."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR_RGB)
    return None if pixels is None else pixels.reshape(*pixels.shape[:2], -1)


def strip_png(data: bytes) -> bytes:
    """A plain PNG with nothing but its pixels: no text, time or place."""
    kept, position = [data[:8]], 8
    while position < len(data):
        end = position + 12 + int.from_bytes(data[position : position + 4])
        if data[position + 4 : position + 8] in (b"IHDR", b"IDAT", b"IEND"):
            kept.append(data[position:end])
        position = end
    return b"".join(kept)
