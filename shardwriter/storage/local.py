"""A folder on a mounted file system."""

import errno
import fcntl
import io
import os
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from shardwriter.errors import ChangedError, NotFoundError, StorageError
from shardwriter.storage.range_file import RangeFile
from shardwriter.storage.retry import storage_error
from shardwriter.storage.store import LEASE, STAGED_NAME, File, Store, staged_name

T = TypeVar("T")

_MACHINE = os.uname().nodename
_64_BITS = (1 << 64) - 1
_BROKEN_LINK = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG}
_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EINVAL}


class LocalStore(Store):
    remote = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.root = os.path.abspath(os.path.expanduser(path))
        self._listed_on = _MACHINE

    def stat(self, name: str) -> File | None:
        status = self._status(name)
        return _file(name, status) if status and stat.S_ISREG(status.st_mode) else None

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return self._at_path("look up", name, os.stat)
        except NotFoundError:
            return None

    def _at_path(self, verb: str, name: str, action: Callable[[str], T]) -> T:
        """Calls `action` with the path of a file that is to be read."""
        return self._wherever(name, lambda found: self._retry(verb, found, partial(action, self._path(found))))

    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        # Links are followed, and a folder is entered once: that ends loops. Linked folders wait
        # until the real ones are done, so a folder with two names goes by its own.
        root = self._status("")
        if not root or not stat.S_ISDIR(root.st_mode):
            return
        folders = deque([""])
        entered: set[tuple[int, int]] = set()  # by device and inode
        while folders:
            folder = folders.popleft()
            subfolders = []
            entries = self._retry("list", folder, partial(self._enter, folder, entered))
            while entries:
                entry = entries.pop()
                name = folder + entry.name
                if skip(name):
                    continue
                try:
                    status: os.stat_result | None = entry.stat()
                except OSError:
                    status = self._retry("list", name, partial(self._follow, name))
                if status is None:  # It is listed, so that reading it reports the fault.
                    yield File(name, 0, "")
                elif stat.S_ISREG(status.st_mode):
                    yield _file(name, status)
                elif stat.S_ISDIR(status.st_mode):
                    subfolders.append((name + "/", self._retry("list", name, entry.is_symlink)))
            for name, is_link in sorted(subfolders):
                if is_link:
                    folders.append(name)
                else:
                    folders.appendleft(name)

    def _enter(self, folder: str, entered: set[tuple[int, int]]) -> list[os.DirEntry[str]]:
        """All entries at once, last first, so that a listing that fails midway can start again."""
        status = os.stat(self._path(folder))
        if (status.st_dev, status.st_ino) in entered:
            return []
        with os.scandir(self._path(folder)) as listing:
            entries = list(listing)
        entered.add((status.st_dev, status.st_ino))
        entries.reverse()
        return entries

    def _follow(self, name: str) -> os.stat_result | None:
        """None for a broken link. Any other entry that cannot be looked at may be a folder full of inputs."""
        try:
            return os.stat(self._path(name))
        except OSError as error:
            if error.errno in _BROKEN_LINK and os.path.islink(self._path(name)):
                return None
            if error.errno == errno.ENOENT:
                raise self._changed(name, "has been deleted") from error
            raise

    def check_unchanged(self, *files: File) -> None:
        for file in files:
            if not file.can_be_compared:
                continue
            status = self._status(file.name)
            if status is None:
                raise self._changed(file.name, "has been deleted")
            self._compare(file.name, file, status)

    def _compare(self, name: str, listed: File, status: os.stat_result) -> None:
        """Raise ChangedError unless the file is as it was listed.

        Inode numbers are not compared, because they do not last on FAT, SMB or FUSE."""
        listed_here = self._listed_on == _MACHINE
        same = status.st_size == listed.size and listed.version in (0, status.st_mtime_ns & _64_BITS)
        if same and listed_here:  # Another machine may hold a copy, whose ctime is its own.
            same = listed.ctime in (0, status.st_ctime_ns & _64_BITS)
        if same:
            return
        if listed_here:
            raise self._changed(name)
        raise ChangedError(
            f"{self._changed(name)}. If {_MACHINE} has a copy of its own, that needs the size and "
            f"modification time that it has on {self._listed_on}, which `rsync -a` keeps"
        )

    def read(self, name: str) -> bytes:
        if listed := self._pin(name):
            return self.read_range(name, 0, listed.size)

        def whole(path: str) -> bytes:
            with open(path, "rb", buffering=0) as file:
                return file.readall()

        return self._at_path("read", name, whole)

    def read_listed(self, name: str, size: int, version: int) -> bytes:
        # A build does this for every image and caption, so the usual case is four system calls and little else.
        try:
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                data, status = os.pread(descriptor, size, 0), os.fstat(descriptor)
            finally:
                os.close(descriptor)
            if len(data) == size == status.st_size and version == status.st_mtime_ns:
                return data
        except OSError:
            pass  # the general way retries, and names the fault
        return super().read_listed(name, size, version)

    def read_start(self, name: str, size: int) -> bytes:
        def start() -> bytes:
            data = bytearray()
            with open(self._path(name), "rb") as file:
                while more := file.read(min(size - len(data), 1 << 20)):
                    data += more
            return bytes(data)

        return self.read_range(name, 0, size) if self._pin(name) else self._retry("read", name, start)

    def open_descriptor(self, name: str) -> int:
        return self._at_path("read", name, lambda path: os.open(path, os.O_RDONLY))

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        def part(path: str) -> bytes:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return self._read_from(descriptor, name, offset, size)
            finally:
                os.close(descriptor)

        return self._at_path("read", name, part)

    def _read_from(self, descriptor: int, name: str, offset: int, size: int) -> bytes:
        data = os.pread(descriptor, size, offset)
        while 0 < len(data) < size:  # A network file system may give less than there is.
            more = os.pread(descriptor, size - len(data), offset + len(data))
            if not more:
                break
            data += more
        if listed := self._pin(name):  # afterwards, so that a write during the read shows too
            self._compare(name, listed, os.fstat(descriptor))
        return data

    def open(self, name: str, buffer: int = 1 << 14) -> IO[bytes]:
        descriptor = self.open_descriptor(name)

        def read(offset: int, size: int) -> bytes:
            try:
                return self._read_from(descriptor, name, offset, size)
            except OSError:  # A stale NFS handle stays stale. This opens the file again, and retries.
                return self.read_range(name, offset, size)

        try:
            status = self._retry("read", name, lambda: os.fstat(descriptor))
            if listed := self._pin(name):
                self._compare(name, listed, status)
        except BaseException:
            os.close(descriptor)
            raise
        return io.BufferedReader(RangeFile(read, status.st_size, lambda: os.close(descriptor)), buffer)

    def stage(self, name: str) -> IO[bytes]:
        return self._retry("write", name, lambda: _create(self._path(staged_name(name)), "x+b", 1 << 18))

    def write_in_place(self, name: str, data: bytes) -> None:
        def write() -> None:
            with _create(self._path(name), "wb", 1 << 12) as file:
                file.write(data)

        self._retry("write", name, write)

    def publish(self, staged: IO[bytes], name: str, exclusive: bool = False) -> None:
        try:
            staged.flush()
            os.fsync(staged.fileno())
        except OSError as error:
            # Never tried again: the kernel drops the pages that it could not write, and reports that only once.
            raise storage_error(error, f"cannot write {self.describe(name)}") from error
        self._check_lease()
        self._retry("write", name, partial(self._move, staged, name, exclusive))

    def _move(self, staged: IO[bytes], name: str, exclusive: bool) -> None:
        path = self._path(name)
        try:
            if exclusive:
                _move_without_replacing(staged.name, path)
            else:
                os.replace(staged.name, path)
        except (FileExistsError, FileNotFoundError) as error:
            # Over NFS, an earlier try may have worked although it reported an error.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(staged.fileno()), os.stat(path)):
                    return
            if isinstance(error, FileExistsError):
                raise self._exists(name) from None
            raise

    def discard(self, staged: IO[bytes]) -> None:
        super().discard(staged)
        with suppress(OSError):  # what stays is cleared away by the next build
            os.unlink(staged.name)

    def copy(self, name: str, to: str) -> None:
        """A hard link is a copy that takes no time and no space."""

        def link() -> bool:
            staged = self._path(staged_name(to))
            os.makedirs(os.path.dirname(staged), exist_ok=True)
            try:
                os.link(self._path(name), staged)
            except OSError as error:
                if error.errno in (*_NO_HARD_LINKS, errno.EXDEV):
                    return False
                raise
            os.replace(staged, self._path(to))
            Path(staged).unlink(missing_ok=True)  # The rename does nothing if both names are the same file already.
            return True

        self._check_lease()
        if not self._retry("copy", name, link):
            super().copy(name, to)

    def delete(self, name: str) -> None:
        self._check_lease()
        self._retry("delete", name, lambda: Path(self._path(name)).unlink(missing_ok=True))

    def clear_unfinished(self) -> None:
        def clear() -> None:
            for folder, _, names in os.walk(self.root):
                for name in filter(STAGED_NAME.fullmatch, names):
                    Path(folder, name).unlink(missing_ok=True)

        self._check_lease()
        self._retry("clear", "", clear)

    @contextmanager
    def lock(self) -> Generator[None]:
        # The flock turns a second build on this machine away at once. It does not reach the other clients of NFS,
        # and some file systems have none, so there is a lease as well.
        existed = self._status("") is not None
        self._retry("create", "", lambda: os.makedirs(self.root, exist_ok=True))
        descriptor = self.open_descriptor("")
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"another build is writing to {self}; wait for it to end") from None
            except OSError:
                pass
            with self._leased(self._put_lease):
                yield
        finally:
            if not existed:
                with suppress(OSError):  # it goes only if nothing was written
                    os.rmdir(self.root)
            with suppress(OSError):  # closing is not enough while a forked child has the descriptor too
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _put_lease(self, content: bytes, only_if_absent: bool) -> bool:
        def put() -> bool:
            try:
                with open(self._path(LEASE), "xb" if only_if_absent else "wb") as file:
                    file.write(content)
            except FileExistsError:
                return False
            return True

        return self._retry("write", LEASE, put)


def _move_without_replacing(source: str, target: str) -> None:
    """Making a hard link fails if the name is taken, in one step. Without hard links, a check must do."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.lexists(target):
            raise FileExistsError from None
        os.rename(source, target)
    else:
        os.unlink(source)


def _create(path: str, mode: str, buffer: int) -> IO[bytes]:
    try:
        return open(path, mode, buffer)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, mode, buffer)


def _file(name: str, status: os.stat_result) -> File:
    size, modified = status.st_size, status.st_mtime_ns
    return File(name, size, f"{size}-{modified}", modified & _64_BITS, status.st_ctime_ns & _64_BITS)
