"""Single requests to an fsspec file system. Subclasses know where S3, GCS and HTTP differ, and nothing here retries.

Where the file system is asynchronous, its coroutines are called, so that a request that stalls can be cancelled.
Their names start with an underscore, such as `_cat_file`. That is how fsspec names its asynchronous interface.
"""

import asyncio
import errno
import math
import os
import time
from collections.abc import Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

import fsspec
import fsspec.asyn

from shardwriter.storage.request import Request, Traffic
from shardwriter.storage.store import staged_name

T = TypeVar("T")
Info = Mapping[str, Any]

LISTING_S = 30.0  # how long a back end may answer from its cache of listings
USUAL_FILE_BYTES = 1 << 20  # assumed of a file whose size is not known, to judge whether its download has stalled
# These list a whole tree in one go, and raise if that fails.
_FLAT_LISTINGS = {"s3", "s3a", "gs", "gcs", "hf", "abfs", "abfss", "az"}


class Reply(NamedTuple):
    data: bytes
    info: Info | None = None  # what the same answer said about the file, in the words of `Backend.info`


def _drop_inherited_loop() -> None:
    """fsspec 2025.3.0 keeps its event loop across a fork, where no thread runs it and every call hangs.

    It has no public way to drop the loop, so this empties the two variables that hold it."""
    thread = fsspec.asyn.iothread[0]
    if thread and not thread.is_alive():
        fsspec.asyn.loop[0] = fsspec.asyn.iothread[0] = None


_drop_inherited_loop()
os.register_at_fork(after_in_child=_drop_inherited_loop)


class Backend:
    """Only the process that made it may use it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.fs, root = fsspec.core.url_to_fs(url, **options)
        self.root = str(root)
        self.traffic = Traffic()
        self.lists_flat = url.partition("://")[0] in _FLAT_LISTINGS
        layers = self.fs, getattr(self.fs, "fs", self.fs)  # a wrapper is async only if what it wraps is too
        self.is_async = all(isinstance(fs, fsspec.asyn.AsyncFileSystem) and fs.mirror_sync_methods for fs in layers)
        self._refreshed_at = -math.inf

    def call(self, request: Request, method: str, *arguments: Any, unstreamed_bytes: int = 0, **options: Any) -> Any:
        """Call a method of the file system. For `unstreamed_bytes`, see `Request.wait`."""
        if self.is_async:
            return self.wait(request, getattr(self.fs, f"_{method}")(*arguments, **options), unstreamed_bytes)
        return request.run(lambda: getattr(self.fs, method)(*arguments, **options))

    def wait(self, request: Request, coroutine: Coroutine[Any, Any, T], unstreamed_bytes: int = 0) -> T:
        return request.wait(asyncio.run_coroutine_threadsafe(coroutine, self.fs.loop), unstreamed_bytes)

    def refresh(self) -> None:
        """Forget the listings that the file system has cached."""
        self._refreshed_at = time.monotonic()
        self.fs.invalidate_cache()

    def info(self, request: Request, path: str) -> Info:
        if time.monotonic() - self._refreshed_at > LISTING_S:
            self.refresh()
        info: Info = self.call(request, "info", path)
        return info

    def get(self, request: Request, path: str, span: range | None, with_info: bool) -> Reply:
        """The bytes of a file, or of a span of it. `with_info` asks for its info too, where that comes free."""
        if span is None:
            return Reply(bytes(self.call(request, "cat_file", path, unstreamed_bytes=USUAL_FILE_BYTES)))
        if not self.is_async and type(self.fs).cat_file is fsspec.AbstractFileSystem.cat_file:
            return Reply(request.run(lambda: self._read_exactly(path, span)))
        data = self.call(request, "cat_file", path, start=span.start, end=span.stop, unstreamed_bytes=len(span))
        return Reply(bytes(data))

    def _read_exactly(self, path: str, span: range) -> bytes:
        """fsspec's own `cat_file` reads through a cache that fetches 5 MiB more than it is asked for."""
        with self.fs.open(path, "rb") as file:
            if isinstance(file, fsspec.spec.AbstractBufferedFile):
                file.cache = fsspec.caching.BaseCache(file.blocksize, file.cache.fetcher, file.size)
                span = range(span.start, min(span.stop, file.size))
            file.seek(span.start)
            return bytes(file.read(len(span)))

    def forget(self, path: str) -> None:
        """Drop any copy of a file."""

    def put(self, request: Request, local: str, path: str, exclusive: bool) -> None:
        """With `exclusive`, FileExistsError is raised if the back end can tell that the name is taken."""
        if self.is_async:  # an object store, where a file appears whole or not at all
            self.call(request, "put_file", local, path, mode="create" if exclusive else "overwrite")
            return
        staged = staged_name(path)
        self._make_folder_of(path)
        self.fs.put_file(local, staged)
        self.refresh()
        if exclusive and self.fs.exists(path):
            self.fs.rm_file(staged)
            raise FileExistsError(errno.EEXIST, "the name is taken")
        self.fs.mv(staged, path)
        self.refresh()

    def put_in_place(self, request: Request, data: bytes, path: str, exclusive: bool) -> None:
        """Like `put`, for a small file that readers may see half written."""
        if not self.is_async:
            self._make_folder_of(path)
        self.call(request, "pipe_file", path, data, mode="create" if exclusive else "overwrite")
        self.refresh()

    def _make_folder_of(self, path: str) -> None:
        self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)

    def abort_uploads(self, request: Request, folder: str) -> None:
        """Remove what a killed upload left outside the listing."""


class GcsBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {"use_listings_cache": False, **options})

    def get(self, request: Request, path: str, span: range | None, with_info: bool) -> Reply:
        if not with_info:
            return super().get(request, path, span, with_info)
        size = len(span) if span else USUAL_FILE_BYTES
        headers, data = self.call(
            request, "call", "GET", self.fs.url(path), headers=range_header(span), unstreamed_bytes=size
        )
        generation = headers.get("x-goog-generation")
        return Reply(data, {"generation": generation} if generation else None)


def range_header(span: range | None) -> dict[str, str]:
    return {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
