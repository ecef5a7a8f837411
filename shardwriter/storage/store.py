"""What the rest of the project may ask of a folder."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import IO, NamedTuple, Self, TypeVar

from shardwriter.errors import StorageError
from shardwriter.storage.retry import retry

T = TypeVar("T")

LEASE = ".shardwriter-lock"


class File(NamedTuple):
    name: str  # relative to the store, with forward slashes
    size: int
    stamp: str  # changes when the content does: size with modification time or ETag


def redact(url: str) -> str:
    """A URL without its password and query, which may hold a signature."""
    return re.sub(r"\?.*", "", re.sub(r"://[^/]*@", "://", url)) if "://" in url else url


class Store(ABC):
    """A folder. Names are relative to it, and the empty name is the location itself.

    Every call retries what may pass, and raises a StorageError that names the file otherwise.
    """

    root: str
    remote: bool

    def __init__(self, url: str) -> None:
        self.url = redact(url)

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.root.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.above(self.root.rstrip("/").rpartition("/")[0])

    def describe(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def _retry(self, verb: str, name: str, action: Callable[[], T]) -> T:
        return retry(action, lambda: f"cannot {verb} {self.describe(name)}", self.remote)

    def below(self, folder: str) -> Self:
        """The store of a folder inside this one."""
        inner = copy.copy(self)
        inner.root, inner.url = Store._path(self, folder), self.describe(folder)
        return inner

    def above(self, root: str) -> Self:
        """The store of the folder `root`, with which this one's root begins."""
        outer = copy.copy(self)
        rest = self.root[len(root) :]
        outer.root = root or "/"
        outer.url = self.url.removesuffix(rest) if self.url.endswith(rest) else "." if self.url == rest[1:] else root
        return outer

    def for_scanning(self) -> Self:
        """The same folder, for reading much of its shards in small ranges, roughly in order."""
        return self

    @abstractmethod
    def stat(self, name: str) -> File | None:
        """The file of that name, or None if there is none or it is a folder."""

    @abstractmethod
    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        """Every file below the folder, in no set order, except those with a part that `skip` names."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only where the file ends first."""

    def forget(self, name: str) -> None:  # noqa: B027
        """Drop any copy of a file, which has turned out to be damaged."""

    @abstractmethod
    def open(self, name: str, buffer: int = ...) -> IO[bytes]:
        """A file that can seek and peek."""

    @abstractmethod
    def stage(self, name: str) -> IO[bytes]:
        """A local scratch file, which `publish` turns into `name` and `discard` removes."""

    @abstractmethod
    def publish(self, staged: IO[bytes], name: str) -> None:
        """Readers see the whole file or none of it, after a power cut too."""

    def discard(self, staged: IO[bytes]) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            staged.close()

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def clear_unfinished(self) -> None:
        """Remove what a killed writer left half written. The caller holds the lock."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Claim the folder for one writer, creating it if need be."""

    def write(self, name: str, data: bytes) -> None:
        self.write_with(name, lambda file: file.write(data))

    def write_in_place(self, name: str, data: bytes) -> None:
        """For a new file of many, where a later one says that all are whole. A kill may leave a part of it."""
        self.write(name, data)

    def write_with(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        staged = self.stage(name)
        try:
            fill(staged)
            self.publish(staged, name)
        except OSError as error:
            raise StorageError(f"cannot write {self.describe(name)}: {error.strerror}") from error
        finally:
            self.discard(staged)
