"""The colour that an AVIF or HEIC file names in its nclx box.

Pillow does not report it for AVIF, nor pillow-heif where the file also has an ICC profile. A file
holds several items, such as tiles, a thumbnail or an HDR gain map, and each has its own properties.
In the box meta, pitm names the primary item, ipco lists all properties, ipma says which of them each item has, and iref
says which tiles make up an item.
"""

import struct
from collections.abc import Iterator

from shardwriter.imaging.primaries import CodePoints

_VERSION_BYTES = 4  # Some boxes start with a version and flags. A version above 0 has longer numbers for the items.


def code_points(data: bytes) -> CodePoints | None:
    """Those of the primary item, or of its first tile. Raises struct.error for boxes that are cut short."""
    meta = dict(_boxes(_find(memoryview(data), b"meta")[_VERSION_BYTES:]))
    if b"pitm" not in meta or b"iprp" not in meta:
        return None
    (primary,) = struct.unpack_from(">I" if _version(meta[b"pitm"]) else ">H", meta[b"pitm"], _VERSION_BYTES)
    properties = dict(enumerate(_boxes(_find(meta[b"iprp"], b"ipco")), start=1))
    numbers = dict(_associations(meta[b"iprp"]))
    for item in (primary, _first_input(meta.get(b"iref"), primary)):
        for number in numbers.get(item, ()):
            kind, content = properties.get(number, (b"", b""))
            if kind == b"colr" and content[:4] == b"nclx":
                return CodePoints(*struct.unpack_from(">HH", content, 4))  # the decoder has applied the range
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each one's kind and content."""
    start = 0
    while start + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, start)
        header = 8
        if size == 1:  # a size of 64 bits follows
            (size,) = struct.unpack_from(">Q", data, start + header)
            header += 8
        elif size == 0:  # it runs to the end
            size = len(data) - start
        if size < header:
            return
        yield kind, data[start + header : start + size]
        start += size


def _find(data: memoryview, wanted: bytes) -> memoryview:
    return next((content for kind, content in _boxes(data) if kind == wanted), data[:0])


def _version(box: memoryview) -> int:
    return int.from_bytes(box[:1])


def _associations(iprp: memoryview) -> Iterator[tuple[int, list[int]]]:
    """Each item, and the numbers of its properties."""
    for kind, content in _boxes(iprp):
        if kind != b"ipma":
            continue
        version, flags, items = struct.unpack_from(">B2xBI", content)
        entry = struct.Struct(">IB" if version else ">HB")
        code, mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)  # the top bit marks a property as essential
        at = 8
        for _ in range(items):
            item, count = entry.unpack_from(content, at)
            numbers = struct.Struct(f">{count}{code}")
            yield item, [number & mask for number in numbers.unpack_from(content, at + entry.size)]
            at += entry.size + numbers.size


def _first_input(iref: memoryview | None, item: int) -> int:
    """The first image from which `item` is put together, or `item` itself."""
    if iref is not None:
        for kind, content in _boxes(iref[_VERSION_BYTES:]):
            if kind == b"dimg":
                derived, _, first = struct.unpack_from(">IHI" if _version(iref) else ">HHH", content)
                if derived == item:
                    return int(first)
    return item
