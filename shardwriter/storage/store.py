"""What the rest of the project may ask of a folder."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Self, TypeVar

from shardwriter.storage.retry import retry

T = TypeVar("T")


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

    def describe(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def _retry(self, verb: str, name: str, action: Callable[[], T]) -> T:
        return retry(action, lambda: f"cannot {verb} {self.describe(name)}", self.remote)

    def below(self, folder: str) -> Self:
        """The store of a folder inside this one."""
        inner = copy.copy(self)
        inner.root, inner.url = self._path(folder), self.describe(folder)
        return inner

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

    @abstractmethod
    def stage(self, name: str) -> IO[bytes]:
        """A local scratch file, which `publish` turns into `name` and `discard` removes."""

    @abstractmethod
    def publish(self, staged: IO[bytes], name: str) -> None:
        """Readers see the whole file or none of it."""

    def discard(self, staged: IO[bytes]) -> None:
        staged.close()

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Claim the folder for one writer, creating it if need be."""

    def write(self, name: str, data: bytes) -> None:
        staged = self.stage(name)
        try:
            retry(lambda: staged.write(data), lambda: f"cannot write {self.describe(name)}", remote=False)
            self.publish(staged, name)
        finally:
            self.discard(staged)
