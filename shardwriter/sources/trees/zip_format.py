"""The zip format: its central directory, which lists the members, and one member's bytes.

`zipfile` is not used. It keeps 600 bytes for each member of the listing, lets only one thread read at a time, and
unpacks bzip2 and LZMA without a bound on their size. The layouts below are those of PKWARE's APPNOTE.TXT.
"""

import bz2
import lzma
import os
import stat
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from shardwriter.errors import Rejected, one_line
from shardwriter.imaging.formats import MAX_FILE_BYTES

_DAMAGE: tuple[type[Exception], ...] = (zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
if sys.version_info >= (3, 14):
    from compression import zstd

    _DAMAGE += (zstd.ZstdError,)

_END = struct.Struct("<4s8xII2x")  # signature, and the directory's size and offset
_END_64 = struct.Struct("<4s36xQQ")  # the same, in an archive of more than 4 GiB or 65,535 members
_LOCATOR_64 = struct.Struct("<4sI8xI")  # signature, the disk that has _END_64, and the number of disks
# Signature, flags, method, CRC, packed size, size, the lengths of name, extra field and comment, attributes, offset.
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH4xII")
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field, which follow it
_FIELD_HEADER = struct.Struct("<HH")  # the kind and length of a part of an extra field

_LONGEST_COMMENT = 0xFFFF
_SEE_ZIP64_FIELD = 0xFFFFFFFF  # stands for a size or an offset that does not fit
_ZIP64_FIELD, _UNICODE_PATH_FIELD = 0x0001, 0x7075
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_USUAL_NAME_AND_EXTRA = 256  # So many bytes are read with a local header, in the hope that they cover both.


class BadZipError(Exception):
    """The central directory cannot be read."""


class Member(NamedTuple):
    """Where a member's bytes are, and how to check them."""

    offset: int  # of its local header
    method: int
    size: int
    packed_size: int
    crc: int


class DirectoryEntry(NamedTuple):
    raw_name: bytes
    extra: bytes
    flags: int
    attributes: int
    member: Member

    @property
    def name_is_utf8(self) -> bool:
        return bool(self.flags & _UTF8_FLAG)

    @property
    def is_encrypted(self) -> bool:
        return bool(self.flags & _ENCRYPTED_FLAG)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.attributes >> 16)  # The upper half is the Unix mode.

    def unicode_name(self) -> str | None:
        """Info-ZIP adds a field with its version, the CRC of the name that it stands for, and that name in UTF-8."""
        start = struct.pack("<BI", 1, zlib.crc32(self.raw_name))
        for kind, content in _fields(self.extra):
            if kind == _UNICODE_PATH_FIELD and content.startswith(start):
                return content.removeprefix(start).decode()
        return None


def read_directory(file: IO[bytes]) -> Iterator[DirectoryEntry]:
    """Each entry in turn, so that none has to be kept. Raises BadZipError."""
    end, left, stated_start = _find_directory(file)
    start = end - left
    if start < 0:
        raise BadZipError("its list of files would start before the file does")
    # Offsets do not count what has been put in front of the archive, such as a program that unpacks it.
    shift = start - stated_start
    file.seek(start)
    try:
        while left > 0:
            signature, flags, method, crc, packed_size, size, *lengths, attributes, offset = _ENTRY.unpack(
                file.read(_ENTRY.size)
            )
            if signature != b"PK\1\2":
                raise BadZipError("its list of files is damaged")
            name, extra, _comment = map(file.read, lengths)
            if _SEE_ZIP64_FIELD in (size, packed_size, offset):
                size, packed_size, offset = _with_zip64_field(extra, [size, packed_size, offset])
            if max(size, packed_size, abs(offset + shift)) >= 2**63:
                raise BadZipError("its list of files has an impossible size")
            yield DirectoryEntry(name, extra, flags, attributes, Member(offset + shift, method, size, packed_size, crc))
            left -= _ENTRY.size + sum(lengths)
    except struct.error:
        raise BadZipError("its list of files is cut short") from None


def _find_directory(file: IO[bytes]) -> tuple[int, int, int]:
    """Where the directory ends, its size, and where the archive says that it starts."""
    size_of_records_64 = _END_64.size + _LOCATOR_64.size
    tail_start = max(0, file.seek(0, os.SEEK_END) - size_of_records_64 - _END.size - _LONGEST_COMMENT)
    file.seek(tail_start)
    tail = file.read()
    # The end record is followed only by the archive's comment.
    last_start = len(tail) - _END.size
    end = tail.rfind(b"PK\5\6", 0, last_start + 4) if last_start >= 0 else -1
    if end < 0:
        raise BadZipError("it has no list of files at its end")
    _, size, stated_start = _END.unpack_from(tail, end)

    end_64 = end - size_of_records_64
    if end_64 >= 0:
        signature, disk, disks = _LOCATOR_64.unpack_from(tail, end - _LOCATOR_64.size)
        if signature == b"PK\6\7" and (disk != 0 or disks > 1):
            raise BadZipError("it is one part of several")
        if signature == b"PK\6\7" and tail.startswith(b"PK\6\6", end_64):
            end = end_64
            _, size, stated_start = _END_64.unpack_from(tail, end)
    return tail_start + end, size, stated_start


def _with_zip64_field(extra: bytes, values: list[int]) -> list[int]:
    """The field has eight bytes for each of the values that did not fit, in their order."""
    field = dict(_fields(extra)).get(_ZIP64_FIELD)
    if field is None:
        return values
    wide = iter(struct.unpack_from(f"<{values.count(_SEE_ZIP64_FIELD)}Q", field))
    return [next(wide) if value == _SEE_ZIP64_FIELD else value for value in values]


def _fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and content of each part of an extra field."""
    position = 0
    while position + _FIELD_HEADER.size <= len(extra):
        kind, size = _FIELD_HEADER.unpack_from(extra, position)
        position += _FIELD_HEADER.size
        yield kind, extra[position : position + size]
        position += size


def read_member(read_range: Callable[[int, int], bytes], member: Member) -> bytes:
    """Its content, usually with one call of `read_range(offset, size)`. Raises Rejected."""
    if member.offset < 0:
        raise Rejected("truncated or damaged", "the zip has lost its start")
    usual_start = _LOCAL_HEADER.size + _USUAL_NAME_AND_EXTRA
    data = read_range(member.offset, usual_start + member.packed_size)
    try:
        start = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data))
        if start <= usual_start:
            packed = memoryview(data)[start : start + member.packed_size]
        else:
            packed = memoryview(read_range(member.offset + start, member.packed_size))
        content = _unpacked(packed, member)
    except _DAMAGE as error:
        raise Rejected("truncated or damaged", one_line(error)) from error
    if len(content) != member.size or zlib.crc32(content) != member.crc:
        raise Rejected("truncated or damaged", "its size or CRC is not the one that the zip gives")
    return content


def _unpacked(packed: memoryview, member: Member) -> bytes:
    """At most one byte more than the stated size, which is enough to tell that the size is false."""
    most = member.size + 1
    if member.method == zipfile.ZIP_STORED:
        return bytes(packed)
    if member.method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, most)
    if member.method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, most)
    if member.method == zipfile.ZIP_LZMA:
        # A zip has four bytes of its own before the properties. A .lzma file has the size after them instead.
        properties, unknown_size, compressed = packed[4:9], b"\xff" * 8, packed[9:]
        stream = b"".join([properties, unknown_size, compressed])
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, MAX_FILE_BYTES).decompress(stream, member.size)
    if sys.version_info >= (3, 14) and member.method == zipfile.ZIP_ZSTANDARD:
        return zstd.ZstdDecompressor().decompress(packed, most)
    raise Rejected("missing decoder", f"zip method {member.method}; unpack the archive first")
