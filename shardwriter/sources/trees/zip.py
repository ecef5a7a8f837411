"""A zip archive. Members are read by range, so threads do not wait for each other."""

import io
import lzma
import struct
import zipfile
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from shardwriter.errors import BuildError, Rejected, one_line
from shardwriter.sources.trees.tree import Read, Tree, check_file_size, clean_path
from shardwriter.storage import Store
from shardwriter.storage.litter import is_hidden_path

_ENCRYPTED, _UTF8 = 0x1, 0x800
_LOCAL_HEADER = 30
_USUAL_EXTRA = 256  # read with the header, in the hope that the name and the extra field fit


class ZipTree(Tree):
    kind = "zip"

    def __init__(self, store: Store, name: str) -> None:
        super().__init__()
        self._store, self._name, self.remote = store, name, store.remote
        self._offsets, self._packed_sizes, self._methods = array("q"), array("q"), array("H")
        try:
            with store.open(name) as file:
                _Listing(file, self._take).close()
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise BuildError(f"{store.describe(name)} is cut short or is not a zip: {error}") from error

    def _take(self, member: zipfile.ZipInfo) -> None:
        path = _name_of(member)
        if path.endswith(("/", "\\")) or is_hidden_path(clean_path(path)):
            return
        if member.flag_bits & _ENCRYPTED:
            raise BuildError(f"{self._store.describe(self._name)} has a password: unpack it first")
        self.add(path, member.file_size, member.CRC << 32 | member.file_size & 0xFFFFFFFF)
        self._offsets.append(member.header_offset)
        self._packed_sizes.append(member.compress_size)
        self._methods.append(member.compress_type)

    def reader(self, file: int) -> Read:
        member = zipfile.ZipInfo(self.stored_name(file))
        member.header_offset, member.compress_type = self._offsets[file], self._methods[file]
        member.file_size, member.compress_size = self.sizes[file], self._packed_sizes[file]
        member.CRC = self.stamps[file] >> 32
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


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without setting its flag, which zipfile takes for code page 437."""
    if not member.flag_bits & _UTF8:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _read(store: Store, name: str, member: zipfile.ZipInfo) -> bytes:
    check_file_size(member.filename, max(member.file_size, member.compress_size))
    data = store.read_range(name, member.header_offset, _LOCAL_HEADER + _USUAL_EXTRA + member.compress_size)
    try:
        start = _LOCAL_HEADER + sum(struct.unpack_from("<HH", data, _LOCAL_HEADER - 4))
        if start > _LOCAL_HEADER + _USUAL_EXTRA:
            data, start = store.read_range(name, member.header_offset + start, member.compress_size), 0
        file = io.BytesIO(data)
        file.seek(start)
        return zipfile.ZipExtFile(file, "r", member).read(member.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError) as error:
        raise Rejected("truncated or damaged", one_line(error)) from error
    except NotImplementedError as error:
        raise Rejected("missing decoder", f"zip method {member.compress_type}; unpack the archive first") from error
