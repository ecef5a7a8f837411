"""A folder on any fsspec store."""

import copy
import errno
import io
import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, Self
from urllib.request import getproxies

import fsspec

from shardwriter.errors import NotFoundError, StorageError, install_line, one_line
from shardwriter.storage.blocks import Blocks
from shardwriter.storage.by_ranges import ByRanges
from shardwriter.storage.lease import Lease
from shardwriter.storage.signed import SignedReads
from shardwriter.storage.store import LEASE, File, Store
from shardwriter.storage.whole_files import WholeFiles

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_PLAIN_S3_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url"}
# What back ends call the thing that changes with a file's content, best first.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "created",
)
# A request gets this long, and as long again as its bytes take on a slow link. Each retry gets twice as long.
PATIENCE_S = 5.0
SLOW_BYTES_PER_S = 200_000


class RemoteStore(Store):
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url)
        self._url, self._options = url, dict(options)
        self._lease: Lease | None = None
        self._blocks: Blocks | None = None
        self._http = url.startswith(("http://", "https://"))
        root = self._connect()
        # A signed URL's query goes after every name.
        self.root, mark, query = root.partition("?") if self._http else (root, "", "")
        self._query = mark + query

    def _connect(self) -> str:
        try:
            self._fs, root = fsspec.core.url_to_fs(self._url, **self._options)
        except ImportError as error:
            extra = _EXTRAS.get(self._url.partition("://")[0])
            raise StorageError(f"{self} needs a back end: {install_line(extra) if extra else error}") from error
        except (ValueError, TypeError) as error:
            raise StorageError(f"cannot open {self}: {one_line(error)}") from error
        self._whole_files = WholeFiles() if self._http else None
        # Options that may route or secure requests in their own way, and proxies, are for s3fs to honour.
        plain = self._options.keys() <= _PLAIN_S3_OPTIONS and not getproxies()
        self._signed = SignedReads(self._fs.url) if hasattr(self._fs, "call_s3") and plain else None
        self._pid = os.getpid()
        return str(root)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_fs", "_pid", "_lease", "_whole_files", "_signed"))

    def for_scanning(self) -> Self:
        scanning = copy.copy(self)
        scanning._blocks = Blocks(self)
        return scanning

    @property
    def fs(self) -> Any:
        if self._pid != os.getpid():  # an event loop and its connections do not survive a fork
            self._connect()
        return self._fs

    def _path(self, name: str) -> str:
        return super()._path(name) + self._query

    def stat(self, name: str) -> File | None:
        self.fs.invalidate_cache()
        try:
            info = self._retry("read", name, lambda: self.fs.info(self._path(name)))
        except NotFoundError:
            return None
        is_listing = self._http and info.get("mimetype") == "text/html"
        return _file(name, info) if info["type"] == "file" and not is_listing else None

    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        self.fs.invalidate_cache()
        try:
            found = self._retry("list", "", lambda: self.fs.find(self.root, detail=True))
        except NotFoundError:
            return
        prefix = self.root.strip("/") + "/" if self.root.strip("/") else ""
        while found:
            path, info = found.popitem()
            path = path.lstrip("/")
            # Consoles mark an empty folder with an object whose name ends in a slash.
            if info["type"] != "file" or not path.startswith(prefix) or path.endswith("/"):
                continue
            name = path.removeprefix(prefix)
            parts = name.split("/")
            if not any(skip("/".join(parts[: end + 1])) for end in range(len(parts))):
                yield (info["size"] is None and self.stat(name)) or _file(name, info)  # a web page lists no sizes

    def read(self, name: str) -> bytes:
        data = self._read_signed(name)
        return self._get(name, 1 << 20) if data is None else data

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        if size == 0:  # a Range header cannot say that
            return b""
        if self._blocks and self._blocks.store.root == self.root:
            return self._blocks.read(name, offset, size)
        if data := self._read_signed(name, range(offset, offset + size)):
            return data
        get = partial(self._get, name, size, start=offset, end=offset + size)
        try:
            return self._whole_files.read(self._path(name), offset, size, get) if self._whole_files else get()
        except StorageError as error:  # A range that starts past the end is refused with 416, which s3fs calls EINVAL.
            codes = {getattr(error.__cause__, part, None) for part in ("status", "code", "errno")}
            if codes & {416, errno.EINVAL} and (file := self.stat(name)) and file.size <= offset:
                return b""
            raise

    def forget(self, name: str) -> None:
        if self._blocks:
            self._blocks.forget(name)
        if self._whole_files:
            self._whole_files.forget(self._path(name))

    def _read_signed(self, name: str, span: range | None = None) -> bytes | None:
        return self._signed.read(self._path(name), PATIENCE_S, span) if self.fs and self._signed else None

    def _get(self, name: str, size: int, **span: int) -> bytes:
        patience = PATIENCE_S + size / SLOW_BYTES_PER_S

        def get() -> bytes:
            nonlocal patience
            try:
                return bytes(
                    self.fs.cat_file(self._path(name), **span, **{"timeout": patience} if self.fs.async_impl else {})
                )
            except TimeoutError:
                patience *= 2
                raise

        return self._retry("read", name, get)

    def open(self, name: str, buffer: int = 8 << 20) -> IO[bytes]:
        if (file := self.stat(name)) is None:
            raise NotFoundError(f"cannot read {self.describe(name)}: not found")
        return io.BufferedReader(ByRanges(self, name, file.size), buffer)

    def stage(self, name: str) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=1 << 20)  # it has no name, so a kill leaves nothing

    def publish(self, staged: IO[bytes], name: str) -> None:
        def upload() -> None:
            staged.seek(0)
            self.fs.put_file(f"/dev/fd/{staged.fileno()}", self._path(name))

        if self._lease:
            self._lease.check()
        self._retry("write", name, upload)

    def delete(self, name: str) -> None:
        with suppress(NotFoundError):
            self._retry("delete", name, lambda: self.fs.rm_file(self._path(name)))

    def clear_unfinished(self) -> None:
        """S3 keeps, and charges for, the parts of an upload that was killed."""
        if hasattr(self.fs, "call_s3"):
            bucket, _, prefix = (self.root.rstrip("/") + "/").partition("/")
            with suppress(OSError):  # not every policy allows this
                for one in self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", ()):
                    if one["Key"].startswith(prefix + "shard-"):
                        self.fs.call_s3(
                            "abort_multipart_upload", Bucket=bucket, Key=one["Key"], UploadId=one["UploadId"]
                        )

    @contextmanager
    def lock(self) -> Generator[None]:
        def put(content: bytes, only_if_absent: bool) -> bool:
            try:
                self.fs.pipe_file(self._path(LEASE), content, mode="create" if only_if_absent else "overwrite")
            except FileExistsError:
                return False
            return True

        if self._http:
            raise StorageError(f"cannot write to {self}: HTTP is for reading")
        lease = Lease(self, lambda content, absent: self._retry("write", LEASE, lambda: put(content, absent)))
        with lease:
            self._lease = lease
            try:
                yield
            finally:
                self._lease = None


def _file(name: str, info: Mapping[str, Any]) -> File:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return File(name, info["size"] or 0, f"{info['size']}-{version}")
