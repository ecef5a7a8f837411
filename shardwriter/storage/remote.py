"""A folder on any fsspec store."""

import copy
import io
import os
import re
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import IO, Any, Self, TypeVar
from urllib.parse import unquote

import xxhash

from shardwriter.errors import AccessError, NotFoundError, OptionError, StorageError, install_line, one_line
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads
from shardwriter.storage.backend import Backend, GcsBackend, Info, Reply
from shardwriter.storage.blocks import Blocks
from shardwriter.storage.range_file import RangeFile
from shardwriter.storage.request import Request
from shardwriter.storage.retry import http_status, storage_error
from shardwriter.storage.store import LEASE, STAGED_NAME, File, Store, protocol_of, redact

T = TypeVar("T")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
# What back ends call the thing that changes with a file's content, best first.
_STAMP_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "created",
    "CRC",  # zip
    "modify",  # FTP
    "modified",
    "modificationTime",  # WebHDFS
    "sha",  # GitHub
)
SILENCE_S = 5.0  # for how long a store may be silent before a request is made again
_COMPARED_BYTES = 8 << 20
_STAMP_OF_UNKNOWN = "None-"  # what `_file` makes of no size and no tag. Ledgers hold it, so it cannot change.
_CHECKING_THREADS = 16


class _Connection:
    """The back end that all copies of a store share. An event loop and its sockets do not survive a fork or
    a pickle, so each process makes its own."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._backends: dict[int, Backend] = {}  # a parent's stays, since closing it would disturb the parent

    def __reduce__(self) -> tuple[Any, ...]:
        return _Connection, (self._url, self._options)

    def backend(self) -> Backend:
        process = os.getpid()
        if process not in self._backends:
            self._backends.setdefault(process, self._connect())  # Of two threads that connect, the first wins.
        return self._backends[process]

    def _connect(self) -> Backend:
        extra = _EXTRAS.get(self._url.partition("://")[0])
        try:
            if extra == "s3":
                from shardwriter.storage.backend_s3 import S3Backend

                return S3Backend(self._url, self._options)
            if extra == "http":
                from shardwriter.storage.backend_http import HttpBackend

                return HttpBackend(self._url, self._options)
            if extra == "gcs":
                return GcsBackend(self._url, self._options)
            return Backend(self._url, self._options)
        except ImportError as error:
            advice = install_line(extra) if extra else error
            raise StorageError(f"{redact(self._url)} needs a back end: {advice}") from error
        except (ValueError, TypeError) as error:
            raise StorageError(f"cannot open {redact(self._url)}: {one_line(error)}") from error
        except Exception as error:  # some back ends log in at once
            raise storage_error(error, f"cannot open {redact(self._url)}") from error


class RemoteStore(Store):
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url)
        self._connection = _Connection(url, options)
        self._blocks: Blocks | None = None
        self._sizes: dict[str, int] = {}  # of the files that are read in blocks
        self._protocol = protocol_of(url)
        self._http = self._protocol in ("http", "https")
        self.root = self._backend.root
        self._query = ""  # A signed URL's query goes after every name.
        if self._http:
            self.root, mark, query = self.root.partition("?")
            self._query = mark + query

    @property
    def _backend(self) -> Backend:
        return self._connection.backend()

    def for_scanning(self) -> Self:
        scanning = copy.copy(self)
        scanning._blocks, scanning._sizes = Blocks(), {}
        return scanning

    def _path(self, name: str) -> str:
        return super()._path(name) + self._query

    def _ask(self, verb: str, name: str, action: Callable[[Request], T], may_be_silent: bool = False) -> T:
        """Make a request, and again if it fails or stalls.

        `may_be_silent` is for uploads and long listings. They show nothing until they end, so only the back end's own
        time-outs apply to them."""
        stalls = 0

        def attempt() -> T:
            nonlocal stalls
            try:
                silence_s = None if may_be_silent else SILENCE_S
                return action(Request(self._backend.traffic, self._patience, silence_s, stalls))
            except TimeoutError:
                stalls += 1
                raise

        return self._retry(verb, name, attempt)

    def stat(self, name: str) -> File | None:
        def look_up(found: str) -> Info:
            return self._ask("look up", found, lambda request: self._backend.info(request, self._path(found)))

        try:
            info = self._wherever(name, look_up)
        except NotFoundError:
            return None
        except AccessError:
            # Web servers forbid a folder's own URL and still serve its files. If those are forbidden too, that
            # is the next error.
            if self._http and not name and (self.root.endswith("/") or "." not in self.name):
                return None
            raise
        return _file(name, info) if info["type"] == "file" else None

    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        self._backend.refresh()
        prefix = self.root.strip("/") + "/" if self.root.strip("/") else ""
        folders = [""]
        seen: set[str] = set()
        while folders:
            folder = folders.pop()
            entries = self._list(folder)
            while entries:
                info = entries.pop()
                path = info["name"].lstrip("/")
                name = path.removeprefix(prefix).rstrip("/")
                if not path.startswith(prefix) or name in ("", folder):
                    continue
                shown = _unescaped(name) if self._http else name
                parts = shown.split("/")
                if any(skip("/".join(parts[: end + 1])) for end in range(len(parts))):
                    continue
                if info["type"] == "directory":
                    # A web page may also link to itself, to the folder above, or twice to one below.
                    is_new = parts[-1] != "." and ".." not in parts and name not in seen
                    if is_new and not self._backend.lists_flat:
                        folders.append(name)
                        seen.add(name)
                elif path.endswith("/"):  # consoles mark an empty folder with such an object
                    continue
                elif info["type"] == "file" and info["size"] is not None:
                    yield _file(shown, info)
                else:  # a link, or an entry of a web page, which lists no sizes
                    yield self.stat(shown) or File(shown, 0, _STAMP_OF_UNKNOWN)

    def _list(self, folder: str) -> list[Info]:
        """A folder's entries, or all below it where that is one listing. fsspec's general `find` is not used,
        since it leaves out a folder that it fails to list."""

        def entries(request: Request) -> list[Info]:
            path = Store._path(self, folder) if self.root else folder  # an archive's paths start with no slash
            if self._backend.lists_flat:
                found = self._backend.call(request, "find", path, detail=True)
                return [{**found.pop(name), "name": name} for name in list(found)]
            return list(self._backend.call(request, "ls", path, detail=True))

        try:
            return self._ask("list", folder, entries, may_be_silent=True)
        except NotFoundError:
            if folder:
                raise
            return []

    def check_unchanged(self, *files: File) -> None:
        self._backend.refresh()
        known = [file for file in files if file.can_be_compared]
        threads = _CHECKING_THREADS if self._backend.is_async else 1
        for _ in map_on_threads(lambda file: self._check(file.name, file), known, threads):
            pass

    def _check(self, name: str, listed: File) -> None:
        now = self.stat(name)
        if now is None:
            raise self._changed(name, "has been deleted")
        if now.size != listed.size:
            raise self._changed(name)
        if listed.version not in (0, now.version) and not self._is_listed_as_before(name, listed):
            raise self._changed(name)

    def _is_listed_as_before(self, name: str, listed: File) -> bool:
        """A back end may word a file's version in one way in a listing, and in another when asked for that file."""
        if self._backend.lists_flat or self._http:
            return False
        folder, _, own_name = Store._path(self, name).rpartition("/")
        entries = self.above(folder)._list("")
        return any(one["name"].rpartition("/")[2] == own_name and _version(one) == listed.version for one in entries)

    def read(self, name: str) -> bytes:
        return self._get(name, None)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        if self._blocks is None or size == 0:
            return self._read_range(name, offset, size)
        file = self._path(name), self._pin(name)
        return self._blocks.read(file, offset, size, partial(self._read_range, name), partial(self._read_block, name))

    def _read_block(self, name: str, offset: int, size: int) -> bytes:
        """Blocks are asked for ahead, also past the end."""
        path = self._path(name)
        if path not in self._sizes:
            file = self._pin(name) or self.stat(name)
            self._sizes[path] = file.size if file else 0
        return self._read_range(name, offset, max(0, min(size, self._sizes[path] - offset)))

    def _read_range(self, name: str, offset: int, size: int) -> bytes:
        if size == 0:  # a Range header cannot say that
            return b""
        try:
            return self._get(name, range(offset, offset + size))
        except StorageError as error:
            if http_status(error) != 416:  # the answer to a range that starts past the end
                raise
            if listed := self._pin(name):
                self._check(name, listed)
            file = self.stat(name)
            if file and file.size <= offset:
                return b""
            raise

    def _get(self, name: str, span: range | None) -> bytes:
        return self._wherever(name, lambda found: self._get_in_place(found, span))

    def _get_in_place(self, name: str, span: range | None) -> bytes:
        listed = self._pin(name)

        def get(request: Request) -> bytes:
            reply = self._backend.get(request, self._path(name), span, with_info=listed is not None)
            if listed:
                self._check_reply(name, listed, reply, span)
            return reply.data

        return self._ask("read", name, get)

    def _check_reply(self, name: str, listed: File, reply: Reply, span: range | None) -> None:
        """Raise ChangedError unless the reply comes from the file as it was listed.

        Most replies name their file's version. Comparing that costs no request, and unlike If-Match it also works on
        servers that ignore conditions."""
        info = reply.info or {}
        if listed.size and info.get("size", listed.size) != listed.size:
            raise self._changed(name)
        if not info or listed.version not in (0, _version(info)):
            if "ETag" in info or "generation" in info:
                raise self._changed(name)
            self._check(name, listed)  # The reply has no version, or a time that may only be worded differently.
        expected = min(span.stop, listed.size) - span.start if span else listed.size
        if len(reply.data) < expected:
            self._backend.refresh()
            self._check(name, listed)
            raise ConnectionError(f"got {len(reply.data):,} of {counted(expected, 'byte')}")

    def forget(self, name: str) -> None:
        if self._blocks:
            self._blocks.forget((self._path(name), self._pin(name)))
        self._backend.forget(self._path(name))

    def open(self, name: str, buffer: int = 8 << 20) -> IO[bytes]:
        file = self._pin(name) or self.stat(name)
        if file is None:
            raise NotFoundError(f"cannot read {self.describe(name)}: not found")
        return io.BufferedReader(RangeFile(partial(self.read_range, name), file.size), buffer)

    def _check_writable(self) -> None:
        if self._http:
            raise StorageError(f"cannot write to {self}: HTTP is for reading")
        if self._protocol == "hf":
            raise OptionError(
                f"cannot write to {self}: on the Hugging Face hub every write is a commit. "
                "Write to a local folder, and then upload that with `hf upload REPO FOLDER --repo-type dataset`"
            )

    def stage(self, name: str) -> IO[bytes]:
        self._check_writable()
        try:
            return tempfile.TemporaryFile(buffering=1 << 20)  # it has no name, so a kill leaves nothing
        except OSError as error:
            raise storage_error(error, f"cannot make a temporary file for {self.describe(name)}") from error

    def publish(self, staged: IO[bytes], name: str, exclusive: bool = False) -> None:
        def upload(request: Request) -> None:
            staged.seek(0)
            self._backend.put(request, f"/dev/fd/{staged.fileno()}", self._path(name), exclusive)

        try:
            staged.flush()
        except OSError as error:
            raise storage_error(error, f"cannot write a temporary file for {self.describe(name)}") from error
        self._check_lease()
        if not exclusive:
            self._ask("write", name, upload, may_be_silent=True)
        elif not self._create(name, upload, staged):
            raise self._exists(name)

    def _create(self, name: str, upload: Callable[[Request], None], content: IO[bytes]) -> bool:
        """Whether `upload`, which asks the store not to overwrite, made the file."""
        self._backend.refresh()
        if self.stat(name):  # not every store heeds that condition
            return False
        try:
            self._ask("write", name, upload, may_be_silent=True)
        except AccessError:
            raise
        except StorageError:
            file = self.stat(name)
            if file is None:
                raise
            # The file is ours if an earlier try worked, and only its reply was lost.
            return self._has_content(file, content)
        return True

    def _has_content(self, file: File, content: IO[bytes]) -> bool:
        if file.size != content.seek(0, os.SEEK_END):
            return False
        content.seek(0)
        with self.open(file.name, _COMPARED_BYTES) as stored:
            while part := content.read(_COMPARED_BYTES):
                if stored.read(len(part)) != part:
                    return False
        return True

    def copy(self, name: str, to: str) -> None:
        if not self._backend.is_async:
            super().copy(name, to)
            return
        self._check_lease()
        paths = self._path(name), self._path(to)
        self._ask("copy", name, lambda request: self._backend.call(request, "cp_file", *paths), may_be_silent=True)

    def delete(self, name: str) -> None:
        self._check_lease()
        with suppress(NotFoundError):
            self._ask("delete", name, lambda request: self._backend.call(request, "rm_file", self._path(name)))

    def clear_unfinished(self) -> None:
        self._check_lease()
        self._ask("clear", "", lambda request: self._backend.abort_uploads(request, self.root), may_be_silent=True)
        if not self._backend.is_async:
            for file in list(self.walk()):
                if STAGED_NAME.fullmatch(file.name):
                    self.delete(file.name)

    @contextmanager
    def lock(self) -> Generator[None]:
        self._check_writable()
        with self._leased(self._put_lease):
            yield

    def _put_lease(self, content: bytes, only_if_absent: bool) -> bool:
        def upload(request: Request) -> None:
            self._backend.put_in_place(request, content, self._path(LEASE), only_if_absent)

        if only_if_absent:
            return self._create(LEASE, upload, io.BytesIO(content))
        self._ask("write", LEASE, upload)
        return True


def _unescaped(link: str) -> str:
    """A link of a web page as the file's name. What would mean something else in a URL stays escaped."""
    try:
        return unquote(re.sub("%(25|23|2F|3F)", r"%25\1", link, flags=re.IGNORECASE), errors="strict")
    except UnicodeError:
        return link


def _tag(info: Info) -> object:
    return next((info[key] for key in _STAMP_KEYS if info.get(key)), "")


def _version(info: Info) -> int:
    """Listings and answers differ in whether they quote an ETag, or call it weak, and in how they give a time."""
    value = info.get("generation") or _tag(info)
    if isinstance(value, datetime):
        value = value.timestamp()
    tag = str(value).removeprefix("W/").strip('"')
    return xxhash.xxh3_64_intdigest(tag.encode(errors="replace")) or 1  # 0 would mean that it is unknown


def _file(name: str, info: Info) -> File:
    return File(name, info["size"] or 0, f"{info['size']}-{_tag(info)}", _version(info))
