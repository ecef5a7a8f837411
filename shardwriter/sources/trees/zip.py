"""A zip archive. Members are read by range, so threads do not wait for each other."""

import bz2
import lzma
import posixpath
import re
import stat
import struct
import sys
import zipfile
import zlib
from array import array
from collections.abc import Callable
from functools import partial
from typing import IO, NamedTuple

from shardwriter.errors import BuildError, OptionError, Rejected, one_line
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.sources.trees.tree import (
    HIDDEN_IMAGES,
    Read,
    Tree,
    check_file_size,
    check_packed_size,
    clean_path,
    is_hidden_image,
    refusal,
)
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden_path

_DAMAGE: tuple[type[Exception], ...] = (zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
if sys.version_info >= (3, 14):
    from compression import zstd

    _DAMAGE += (zstd.ZstdError,)

_ENCRYPTED, _UTF8 = 0x1, 0x800
_UNICODE_PATH = 0x7075
_MOST_LINKS = 8  # in a chain
_LOCAL_HEADER = 30
_USUAL_EXTRA = 256  # read with the header, in the hope that the name and the extra field fit


class _Member(NamedTuple):
    name: str
    offset: int  # of its local header
    method: int
    size: int
    packed_size: int
    crc: int


class ZipTree(Tree):
    kind = "zip"

    def __init__(self, store: Store, archive: File, name_encoding: str | None = None) -> None:
        super().__init__()
        self._store, self._name, self.remote = store.pinned(archive), archive.name, store.remote
        self._name_encoding = name_encoding
        self._offsets, self._packed_sizes, self._methods = array("q"), array("q"), array("H")
        self._links: list[int] = []
        self._broken_links: set[int] = set()
        self._doubtful_name: str | None = None
        self._all_have_backslashes = True  # the images
        try:
            with self._store.open(archive.name) as file:
                _Listing(file, self._take).close()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError, OverflowError, struct.error) as error:
            raise BuildError(f"{store.describe(archive.name)} is cut short or is not a zip: {error}") from error
        if self._links:
            self._follow_links()
        self._check_backslashes()

    def _take(self, member: zipfile.ZipInfo) -> None:
        path = self._name_of(member)
        if path.endswith(("/", "\\")):
            return
        if is_hidden_path(clean_path(path)):
            self.notes[HIDDEN_IMAGES] += is_hidden_image(clean_path(path))
            return
        if member.flag_bits & _ENCRYPTED:
            raise BuildError(f"{self._store.describe(self._name)} has a password: unpack it first")
        if stat.S_ISLNK(member.external_attr >> 16):
            self._links.append(len(self))
        if self._all_have_backslashes and "\\" not in member.orig_filename and is_image_name(path):
            self._all_have_backslashes = False
        self.add(path, member.file_size, member.CRC << 32 | member.file_size & 0xFFFFFFFF)
        self._offsets.append(member.header_offset)
        self._packed_sizes.append(member.compress_size)
        self._methods.append(member.compress_type)

    def _name_of(self, member: zipfile.ZipInfo) -> str:
        """Without the UTF-8 flag, a name is in whatever code page the packing machine had."""
        if member.flag_bits & _UTF8 or (member.orig_filename.isascii() and not member.extra):
            return member.filename
        raw = member.orig_filename.encode("cp437")  # zipfile has decoded it so
        if name := _unicode_path(member.extra, raw):
            return name
        try:
            return raw.decode(self._name_encoding or "utf-8")  # macOS writes UTF-8 without setting the flag
        except UnicodeError:
            if self._name_encoding:
                where = self._store.describe(self._name)
                raise OptionError(
                    f"--name-encoding: the name {raw!r} in {where} is not {self._name_encoding}"
                ) from None
        self.note_garbled()
        # In Shift JIS, GBK and Big5, a backslash after a byte that is not ASCII is half of a character.
        escaped = re.sub(rb"(?<=[\x80-\xff])\\", b"%5C", raw)
        if escaped != raw:
            self._doubtful_name = member.orig_filename
        return escaped.decode("cp437")

    def _check_backslashes(self) -> None:
        """In a Western code page such a backslash ends a folder's name, and those folders may be classes."""
        if self._doubtful_name and self._all_have_backslashes:
            raise OptionError(
                f"{self._store.describe(self._name)} has names that are not UTF-8, such as {self._doubtful_name!r}, "
                "whose backslash may or may not end a folder's name: pass --name-encoding, such as cp850 or cp932"
            )

    def _follow_links(self) -> None:
        """A link's content is the path of its target, whose place in the zip it takes."""
        by_path = {self.path(file): file for file in range(len(self))}
        targets = {link: by_path.get(self._target_of(link)) for link in self._links}
        for link, target in targets.items():
            for _ in range(_MOST_LINKS):
                target = targets.get(target, target) if target is not None else None
            if target is None or target in targets:
                self._broken_links.add(link)
                continue
            for column in (self._offsets, self._methods, self.sizes, self._packed_sizes, self.stamps):
                column[link] = column[target]

    def _target_of(self, link: int) -> str:
        try:
            target = self.reader(link)().decode(self._name_encoding or "utf-8", "replace")
        except Rejected:
            return ""
        return clean_path(posixpath.normpath(posixpath.join(posixpath.dirname(self.path(link)), target)))

    def reader(self, file: int) -> Read:
        if file in self._broken_links:
            return refusal("unreadable", f"{self.path(file)} is a link to something outside the archive")
        member = _Member(
            self.stored_name(file),
            self._offsets[file],
            self._methods[file],
            self.sizes[file],
            self._packed_sizes[file],
            self.stamps[file] >> 32,
        )
        return partial(_read, self._store, self._name, member)


class _Listing(zipfile.ZipFile):
    """Hands each member over as it is parsed. zipfile would keep them all, at 600 bytes each."""

    def __init__(self, file: IO[bytes], take: Callable[[zipfile.ZipInfo], None]) -> None:
        self._take = take
        super().__init__(file)

    def _RealGetContents(self) -> None:
        class Handing(list[zipfile.ZipInfo]):
            def append(_, member: zipfile.ZipInfo) -> None:
                self._take(member)
                self.NameToInfo.clear()

        self.filelist = Handing()
        super()._RealGetContents()  # type: ignore[misc]


def _unicode_path(extra: bytes, raw_name: bytes) -> str | None:
    """Info-ZIP's field holds a version, the CRC of the name that it stands for, and the name in UTF-8."""
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BI", 1, zlib.crc32(raw_name)):
            return field[5:].decode()
    return None


def _read(store: Store, name: str, member: _Member) -> bytes:
    check_file_size(member.name, member.packed_size)
    check_packed_size(member.name, member.size, member.packed_size)
    data = store.read_range(name, member.offset, _LOCAL_HEADER + _USUAL_EXTRA + member.packed_size)
    try:
        start = _LOCAL_HEADER + sum(struct.unpack_from("<HH", data, _LOCAL_HEADER - 4))
        if start > _LOCAL_HEADER + _USUAL_EXTRA:
            data, start = store.read_range(name, member.offset + start, member.packed_size), 0
        content = _unpacked(memoryview(data)[start : start + member.packed_size], member)
    except _DAMAGE as error:
        raise Rejected("truncated or damaged", one_line(error)) from error
    if len(content) != member.size or zlib.crc32(content) != member.crc:
        raise Rejected("truncated or damaged", "its size or CRC is not the one that the zip gives")
    return content


def _unpacked(packed: memoryview, member: _Member) -> bytes:
    """At most a byte more than the stated size. zipfile keeps to that for deflate alone."""
    most = member.size + 1
    if member.method == zipfile.ZIP_STORED:
        return bytes(packed)
    if member.method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, most)
    if member.method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, most)
    if member.method == zipfile.ZIP_LZMA:  # its five bytes of properties and an unknown size make a .lzma header
        stream = b"".join([packed[4:9], b"\xff" * 8, packed[9:]])
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, MAX_FILE_BYTES).decompress(stream, member.size)
    if sys.version_info >= (3, 14) and member.method == zipfile.ZIP_ZSTANDARD:
        return zstd.ZstdDecompressor().decompress(packed, most)
    raise Rejected("missing decoder", f"zip method {member.method}; unpack the archive first")
