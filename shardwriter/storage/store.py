"""What the rest of the project may ask of a folder.

A `Store` is cheap to copy and can be pickled. Its variants are copies that differ in one respect: `below` and `above`
are other folders, `pinned` insists that files are still as they were listed, `patient` waits out an outage,
`for_scanning` reads ahead, and `following` finds files that were moved.

A file is written in two steps, so that no reader sees a part of it: `stage` gives a scratch file, and `publish` gives
that its name. A writer holds `lock` meanwhile.
"""

import copy
import os
import re
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, NamedTuple, Self, TypeVar

from shardwriter.errors import ChangedError, ExistsError, NotFoundError, StorageError
from shardwriter.parallel import map_on_threads
from shardwriter.storage.lease import Lease
from shardwriter.storage.moves import Moves
from shardwriter.storage.retry import Patience, retry

T = TypeVar("T")

LEASE = ".shardwriter-lock"
STAGED_NAME = re.compile(r".*\.[0-9a-f]{8}\.unfinished")


class File(NamedTuple):
    name: str  # relative to the store, with forward slashes
    size: int
    stamp: str  # changes when the content does: size with modification time or ETag
    # These serve `Store.pinned`, and are never stored. Zero stands for unknown.
    version: int = 0  # 64 bits of the modification time or ETag
    ctime: int = 0  # local only: unlike the modification time, no program can set it back

    @property
    def can_be_compared(self) -> bool:
        """False for what was listed with neither a size nor a version, such as a broken link."""
        return bool(self.version or self.size)


def staged_name(name: str) -> str:
    return f"{name}.{os.urandom(4).hex()}.unfinished"


def redact(url: str) -> str:
    """A URL without its password and query, which may hold a signature."""
    if "://" not in url:
        return url
    without_password = re.sub(r"://[^/]*@", "://", url)
    return re.sub(r"\?.*", "", without_password)


def protocol_of(url: str) -> str:
    """That of the store itself, behind any of fsspec's wrappers: "s3" for `simplecache::s3://bucket`."""
    return url.partition("://")[0].rpartition("::")[2]


class Store(ABC):
    """A folder. Names are relative to it, and the empty name is the location itself.

    Every call retries what may pass, and raises a StorageError that names the file otherwise.
    """

    root: str
    remote: bool

    def __init__(self, url: str) -> None:
        self.url = redact(url)
        self._pins: Mapping[str, File] = {}  # by path, so that they hold in the stores above and below
        self._patience: Patience | None = None
        self._lease: Lease | None = None
        self._moves: Moves | None = None

    def __copy__(self) -> Self:
        """Several times faster than `copy`'s own way. A build makes a copy for every remote file that it reads."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.root.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.above(self.root.rstrip("/").rpartition("/")[0])

    def describe(self, name: str) -> str:
        """A file's path or URL for a message, without any secret."""
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    def map_requests(self, function: Callable[[Any], T], items: Iterable[Any], at_once: int = 16) -> Generator[T]:
        """Like `map`, for a function that makes a few small requests. A remote store gets `at_once` calls at a time."""
        if self.remote:
            yield from map_on_threads(function, items, at_once)
        else:  # Small local reads hold the GIL most of the time, so threads would only slow them.
            yield from map(function, items)

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}" if name else self.root

    def _retry(self, verb: str, name: str, action: Callable[[], T]) -> T:
        try:
            return retry(action, lambda: f"cannot {verb} {self.describe(name)}", self.remote, self._patience)
        except NotFoundError as error:
            if verb == "read" and self._pin(name):
                raise self._changed(name, "has been deleted") from error
            raise

    def _pin(self, name: str) -> File | None:
        return self._pins.get(self._path(name)) if self._pins else None

    def _changed(self, name: str, how: str = "has changed") -> ChangedError:
        return ChangedError(f"{self.describe(name)} {how} since it was listed; run the command again")

    def _exists(self, name: str) -> ExistsError:
        return ExistsError(
            f"cannot create {self.describe(name)}: it is there already, so another build has written to {self}; "
            "once that has ended, run the command again"
        )

    def pinned(self, *files: File) -> Self:
        """A copy whose reads of these files, as `walk` or `stat` gave them, raise ChangedError once they are
        replaced, rewritten or deleted. Making it asks nothing of the store, and it can be pickled."""
        pinned = copy.copy(self)
        known = {self._path(file.name): file for file in files if file.can_be_compared}
        pinned._pins = {**self._pins, **known}
        return pinned

    @abstractmethod
    def check_unchanged(self, *files: File) -> None:
        """Raise ChangedError unless all are still as they were listed."""

    def patient(self, seconds: float, cancelled: threading.Event) -> Self:
        """A copy whose calls try again for so long, and raise CancelledError soon after `cancelled` is set.
        In another process it keeps the time, and the event does not reach it."""
        patient = copy.copy(self)
        patient._patience = Patience(seconds, cancelled)
        return patient

    def following(self, moved_to: Callable[[str], str | None]) -> Self:
        """A copy that reads a missing file from the name that `moved_to` gives, if it gives one."""
        following = copy.copy(self)
        following._moves = Moves(moved_to)
        return following

    def _wherever(self, name: str, read: Callable[[str], T]) -> T:
        """Calls `read` with the name under which the file now lies."""
        return self._moves.read(name, read) if self._moves else read(name)

    def below(self, folder: str) -> Self:
        """The store of a folder inside this one."""
        inner = copy.copy(self)
        inner._moves = None
        inner.root, inner.url = Store._path(self, folder), self.describe(folder)
        return inner

    def above(self, root: str) -> Self:
        """The store of the folder `root`, with which this one's root begins."""
        outer = copy.copy(self)
        outer._moves = None
        rest = self.root[len(root) :]
        outer.root = root or "/"
        # `url` is as the user wrote it, which may be a relative path.
        if self.url.endswith(rest):
            outer.url = self.url.removesuffix(rest)
        elif self.url == rest[1:]:  # a bare name, in the working directory
            outer.url = "."
        else:
            outer.url = root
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

    def read_listed(self, name: str, size: int, version: int) -> bytes:
        """All of a file, which must still have this size and version.

        Its ctime is not compared. That guards against a change between two reads, and this is a single read."""
        return self.pinned(File(name, size, "", version)).read(name)

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only where the file ends first."""

    def read_start(self, name: str, size: int) -> bytes:
        """Like `read_range` from 0, and also for a file that cannot seek."""
        return self.read_range(name, 0, size)

    def forget(self, name: str) -> None:  # noqa: B027
        """Drop any copy of a file, which has turned out to be damaged."""

    @abstractmethod
    def open(self, name: str, buffer: int = ...) -> IO[bytes]:
        """A file that can seek and peek."""

    @abstractmethod
    def stage(self, name: str) -> IO[bytes]:
        """A local scratch file, which `publish` turns into `name` and `discard` removes."""

    @abstractmethod
    def publish(self, staged: IO[bytes], name: str, exclusive: bool = False) -> None:
        """Readers see the whole file or none of it, after a power cut too.

        With `exclusive`, a file that is there already stays as it is, and ExistsError is raised.
        """

    def discard(self, staged: IO[bytes]) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            staged.close()

    def copy(self, name: str, to: str) -> None:
        """Readers see the whole copy or none of it. A subclass spares the bytes the way through this machine."""
        with self.open(name) as file:
            self.write_with(to, lambda staged: shutil.copyfileobj(file, staged, 1 << 20))

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def clear_unfinished(self) -> None:
        """Remove what a killed writer left half written. The caller holds the lock."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Claim the folder for one writer, creating it if need be."""

    @contextmanager
    def _leased(self, put: Callable[[bytes, bool], bool]) -> Generator[None]:
        """While it lasts, this store and its copies write and delete only if the lease is still theirs."""
        with Lease(copy.copy(self), LEASE, put) as self._lease:
            try:
                yield
            finally:
                self._lease = None

    def _check_lease(self) -> None:
        if self._lease:
            self._lease.check()

    def write(self, name: str, data: bytes, exclusive: bool = False) -> None:
        self.write_with(name, lambda file: file.write(data), exclusive)

    def write_in_place(self, name: str, data: bytes) -> None:
        """Faster than `write`, but a kill may leave a part of the file. Use it where a later file marks the end."""
        self.write(name, data)

    def write_with(self, name: str, fill: Callable[[IO[bytes]], object], exclusive: bool = False) -> None:
        """Like `write`, with the bytes that `fill` writes to the file that it is given."""
        staged = self.stage(name)
        try:
            fill(staged)
            self.publish(staged, name, exclusive)
        except OSError as error:
            raise StorageError(f"cannot write {self.describe(name)}: {error.strerror}") from error
        finally:
            self.discard(staged)
