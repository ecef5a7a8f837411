"""A folder on a mounted file system."""

import fcntl
import os
import stat
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO

from shardwriter.errors import NotFoundError, StorageError
from shardwriter.storage.store import File, Store

STAGED_SUFFIX = ".unfinished"


class LocalStore(Store):
    remote = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.root = os.path.abspath(os.path.expanduser(path))

    def stat(self, name: str) -> File | None:
        try:
            status = self._retry("read", name, lambda: os.stat(self._path(name)))
        except NotFoundError:
            return None
        return _file(name, status) if stat.S_ISREG(status.st_mode) else None

    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        # Links are followed, and a folder is entered once: that ends loops. Linked folders wait
        # until the real ones are done, so a folder with two names goes by its own.
        if not os.path.isdir(self.root):
            return
        folders, entered = deque([""]), set[tuple[int, int]]()
        while folders:
            folder = folders.popleft()
            inner = []
            with self._retry("list", folder, partial(self._enter, folder, entered)) as entries:
                for entry in entries:
                    name = folder + entry.name
                    if skip(name):
                        continue
                    try:
                        status = entry.stat()
                    except OSError:  # A broken link. It is listed, so that reading it reports the fault.
                        yield File(name, 0, "")
                        continue
                    if stat.S_ISREG(status.st_mode):
                        yield _file(name, status)
                    elif stat.S_ISDIR(status.st_mode):
                        inner.append((name + "/", entry.is_symlink()))
            for name, linked in sorted(inner):
                (folders.append if linked else folders.appendleft)(name)

    def _enter(self, folder: str, entered: set[tuple[int, int]]) -> AbstractContextManager[Iterable[os.DirEntry[str]]]:
        status = os.stat(self._path(folder))
        if (status.st_dev, status.st_ino) in entered:
            return nullcontext(())
        entries = os.scandir(self._path(folder))
        entered.add((status.st_dev, status.st_ino))
        return entries

    def read(self, name: str) -> bytes:
        def whole() -> bytes:
            with open(self._path(name), "rb", buffering=0) as file:
                return file.readall()

        return self._retry("read", name, whole)

    def open_descriptor(self, name: str) -> int:
        return self._retry("read", name, lambda: os.open(self._path(name), os.O_RDONLY))

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        def part() -> bytes:
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)

        return self._retry("read", name, part)

    def open(self, name: str, buffer: int = 1 << 14) -> IO[bytes]:
        return self._retry("read", name, lambda: open(self._path(name), "rb", buffering=buffer))

    def stage(self, name: str) -> IO[bytes]:
        path = self._path(f"{name}.{os.urandom(4).hex()}{STAGED_SUFFIX}")
        return self._retry("write", name, lambda: _create(path, "x+b", 1 << 18))

    def write_in_place(self, name: str, data: bytes) -> None:
        def write() -> None:
            with _create(self._path(name), "wb", 1 << 12) as file:
                file.write(data)

        self._retry("write", name, write)

    def publish(self, staged: IO[bytes], name: str) -> None:
        def rename() -> None:
            staged.flush()
            os.fsync(staged.fileno())
            os.replace(staged.name, self._path(name))

        self._retry("write", name, rename)

    def discard(self, staged: IO[bytes]) -> None:
        super().discard(staged)
        with suppress(FileNotFoundError):
            os.unlink(staged.name)

    def delete(self, name: str) -> None:
        self._retry("delete", name, lambda: Path(self._path(name)).unlink(missing_ok=True))

    def clear_unfinished(self) -> None:
        for path in Path(self.root).rglob(f"*.{'[0-9a-f]' * 8}{STAGED_SUFFIX}"):
            path.unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Generator[None]:
        existed = os.path.isdir(self.root)
        self._retry("create", "", lambda: os.makedirs(self.root, exist_ok=True))
        descriptor = self.open_descriptor("")
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"another build is writing to {self}; wait for it to end") from None
            except OSError:
                pass  # NFS and Lustre may have no locks on folders
            yield
        finally:
            if not existed:
                with suppress(OSError):  # it goes only if nothing was written
                    os.rmdir(self.root)
            os.close(descriptor)


def _create(path: str, mode: str, buffer: int) -> IO[bytes]:
    try:
        return open(path, mode, buffer)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, mode, buffer)


def _file(name: str, status: os.stat_result) -> File:
    return File(name, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
