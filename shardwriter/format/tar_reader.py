"""Reads any tar in one forward pass. Unlike tarfile alone, it never takes a cut-off file for a whole one."""

import bz2
import errno
import lzma
import posixpath
import re
import struct
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple
from zlib import adler32

from isal import igzip, isal_zlib

from shardwriter.errors import BuildError, DamagedError, StorageError

MAX_HEADER_BYTES = 1 << 20  # of a long name or a PAX header
MAX_PADDING_BYTES = 4 << 20
# The types of header that are followed by more header: a long name, or PAX records.
_EXTENDED_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
READ_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    ValueError,
    struct.error,
    tarfile.TarError,
    isal_zlib.IsalError,
    lzma.LZMAError,
)
_ODD_HEADER_ERRORS = (IndexError, OverflowError, RecursionError)  # tarfile lets these through
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": lambda file: igzip.IGzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
}
_NAME_BYTES = 100
# What follows the name in the header of an ordinary file, whose name has no prefix.
_PLAIN_HEADER = re.compile(
    rb"""
    (?:[0-7]{6}[0-7\ ][\0\ ]){3}  # mode and owner
    (?P<size>[0-7]{11})[\0\ ]
    [0-7]{11}[\0\ ]               # time
    (?P<sum>[0-7]{6}\0\ )
    0\0.{99}                      # its type, and no link
    ustar.{83}                    # the format's version, the owner's names and a device
    \0.{166}                      # no prefix
    """,
    re.DOTALL | re.VERBOSE,
)
_ADLER_MODULUS = 65521


class TarMember(NamedTuple):
    name: str
    size: int
    offset: int  # of its data, after decompression
    link: str  # the member that it stands for, if it is a link
    start: int  # the same as `offset`, for this reader's use where a caller has replaced that


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """The file itself, unless its first bytes say gzip, bzip2 or xz."""
    head = file.peek(6)  # type: ignore[attr-defined]
    for signature, decompressor in _DECOMPRESSORS.items():
        if head.startswith(signature):
            unpacked: IO[bytes] = decompressor(file)
            return unpacked
    return file


def _has_sum(header: bytes, field: bytes) -> bool:
    """A header's checksum is the sum of its bytes, with spaces for its own `field`. Adler-32's low half is that sum."""
    total = (adler32(header, 0) & 0xFFFF) - sum(field) + len(field) * ord(" ")
    return total % _ADLER_MODULUS == int(field[:6], 8)


class _End(Exception):
    """The file ends where a tar may."""


class _Archive(tarfile.TarFile):
    zeros = 0  # the bytes of zeros since the last member. They end a tar, and `cat` may have put another behind them.


class _StrictInfo(tarfile.TarInfo):
    """Raises for a missing or damaged header, which tarfile would take for the end of the tar."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            info = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # This is a block of zeros, which tarfile is told to pass over. It exports no name for that error.
            if type(error).__name__ == "EOFHeaderError":
                archive.zeros += tarfile.BLOCKSIZE
                if archive.zeros > MAX_PADDING_BYTES:
                    raise EOFError("it has megabytes of zeros, as a download that did not finish does") from error
                raise
            # Some programs leave old bytes in the rest of the last record.
            if archive.zeros and len(archive.fileobj.read(tarfile.RECORDSIZE)) < tarfile.RECORDSIZE:
                raise _End from error
            raise EOFError(error) from error
        archive.zeros = 0
        if info.size < 0:
            raise ValueError(f"{info.name} has a negative size")
        return info

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """Refuse a huge extended header, which tarfile would read whole.

        The name is private, but tarfile's source offers it to subclasses, and nothing public will do: since its
        security updates, tarfile no longer calls `frombuf`. test_limits.py fails if this hook ever goes."""
        if self.type in _EXTENDED_HEADERS and not 0 <= self.size <= MAX_HEADER_BYTES:
            raise ValueError(f"a header has {self.size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarReader:
    """Iterating gives the files and links. A member of a compressed tar must be read before the next."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None = None, forward_only: bool = False) -> None:
        """`encoding` is that of the members' names, if it is not UTF-8.

        `forward_only` is for a file in which going back is dear, such as a member of a compressed tar.
        """
        self._name = name
        self._tar: tarfile.TarFile | None = None
        self._expects_plain = False
        self._forward_only = forward_only
        with self._checked(), suppress(_End):
            self._file = decompressed(file)
            self.compressed = self._file is not file
            self._tar = _Archive(
                fileobj=self._file, tarinfo=_StrictInfo, ignore_zeros=True, encoding=encoding or "utf-8"
            )

    def __iter__(self) -> Iterator[TarMember]:
        while self._tar:
            if self._expects_plain:
                yield from self._plain_members(self._tar)
            try:
                with self._checked():
                    info = self._tar.next()
            except _End:
                return
            if info is None:
                return
            # tarfile keeps every header, and has a setting against that only from Python 3.13.
            self._tar.members.clear()  # type: ignore[attr-defined]
            if info.issparse():  # its bytes do not lie in one piece
                raise BuildError(f"{info.name} in {self._name} is a sparse file: pack the tar without --sparse")
            # A header that is not plain is read twice, so tars that are full of them are left to tarfile.
            self._expects_plain = info.offset_data == info.offset + tarfile.BLOCKSIZE
            self._expects_plain &= not self.compressed and not self._forward_only
            link = info.linkname if info.islnk() else ""
            if info.issym():
                link = posixpath.normpath(posixpath.join(posixpath.dirname(info.name), info.linkname))
            if link or info.isreg():
                yield TarMember(info.name, info.size, info.offset_data, link, info.offset_data)

    def _plain_members(self, tar: Any) -> Iterator[TarMember]:
        """The members up to the first whose header is anything but a sound one of an ordinary file.

        tarfile takes ten times as long over such a header. It goes on from where this stops, and finds any damage.
        """
        file = self._file
        while not tar.pax_headers:  # Those would hold for every member.
            try:
                file.seek(tar.offset)
                header = file.read(tarfile.BLOCKSIZE)
                plain = _PLAIN_HEADER.fullmatch(header, _NAME_BYTES)
                if not plain or not _has_sum(header, plain["sum"]):
                    if len(header) == tarfile.BLOCKSIZE:
                        file.seek(tar.offset)  # Otherwise tarfile goes back a byte further, and out of the buffer.
                    return
            except READ_ERRORS:
                return
            name = header[:_NAME_BYTES].partition(b"\0")[0].decode(tar.encoding, tar.errors)
            size, start = int(plain["size"], 8), tar.offset + tarfile.BLOCKSIZE
            tar.offset = start + size + -size % tarfile.BLOCKSIZE
            yield TarMember(name, size, start, "", start)

    def open(self, member: TarMember) -> IO[bytes]:
        assert self._tar
        info = tarfile.TarInfo(member.name)
        info.size, info.offset_data = member.size, member.start
        file = self._tar.extractfile(info)
        assert file
        return file

    def read(self, member: TarMember) -> bytes:
        with self._checked():
            self._file.seek(member.start)
            data = self._file.read(member.size)
            if len(data) != member.size:
                raise EOFError(f"it ends inside {member.name}")
            return data

    @contextmanager
    def _checked(self) -> Generator[None]:
        try:
            yield
        except (*READ_ERRORS, *_ODD_HEADER_ERRORS) as error:
            # A decompressor's OSError has no number, and EINVAL comes from a seek to where a bad header points.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise StorageError(f"cannot read {self._name}: {error.strerror}") from error
            raise DamagedError(f"{self._name} is cut short, damaged or not a tar: {error}") from error
