"""Reads any tar in one forward pass. Unlike tarfile alone, it never takes a cut-off file for a whole one."""

import bz2
import lzma
import posixpath
import struct
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from isal import igzip, isal_zlib

from shardwriter.errors import DamagedError

READ_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    ValueError,
    struct.error,
    tarfile.TarError,
    isal_zlib.IsalError,
    lzma.LZMAError,
)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": lambda file: igzip.IGzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
}


class TarMember(NamedTuple):
    name: str
    size: int
    offset: int  # of its data, after decompression
    link: str  # the member that it stands for, if it is a link
    info: tarfile.TarInfo


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """The file itself, unless its first bytes say gzip, bzip2 or xz."""
    head = file.peek(6)  # type: ignore[attr-defined]
    return next((wrap(file) for magic, wrap in _DECOMPRESSORS.items() if head.startswith(magic)), file)


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # the block of zeros that ends a whole tar
                raise
            raise EOFError(error) from error


class TarReader:
    """Iterating gives the files and links. A member of a compressed tar must be read before the next."""

    def __init__(self, file: IO[bytes], name: str, encoding: str | None = None) -> None:
        self._name = name
        with self._checked():
            self._file = decompressed(file)
            self.compressed = self._file is not file
            self._tar = tarfile.TarFile(fileobj=self._file, tarinfo=_StrictInfo, encoding=encoding or "utf-8")

    def __iter__(self) -> Iterator[TarMember]:
        while True:
            with self._checked():
                info = self._tar.next()
                while info is None and self.compressed and self._file.read(1 << 20):
                    pass  # a compressed stream's checksum comes at its very end
            if info is None:
                return
            self._tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
            link = info.linkname if info.islnk() else ""
            if info.issym():
                link = posixpath.normpath(posixpath.join(posixpath.dirname(info.name), info.linkname))
            if link or info.isreg():
                yield TarMember(info.name, info.size, info.offset_data, link, info)

    def open(self, member: TarMember) -> IO[bytes]:
        file = self._tar.extractfile(member.info)
        assert file
        return file

    def read(self, member: TarMember) -> bytes:
        with self._checked():
            self._file.seek(member.info.offset_data)
            data = self._file.read(member.size)
            if len(data) != member.size:
                raise EOFError(f"it ends inside {member.name}")
            return data

    @contextmanager
    def _checked(self) -> Generator[None]:
        try:
            yield
        except READ_ERRORS as error:
            raise DamagedError(f"{self._name} is cut short, damaged or not a tar: {error}") from error
