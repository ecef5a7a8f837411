"""A folder on any fsspec store."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import IO, Any

import fsspec

from shardwriter.errors import NotFoundError, StorageError, install_line, one_line
from shardwriter.storage.store import File, Store

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
# What back ends call the thing that changes with a file's content, best first.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "created")


class RemoteStore(Store):
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url)
        self._url, self._options = url, dict(options)
        self.root = self._connect()

    def _connect(self) -> str:
        try:
            self._fs, root = fsspec.core.url_to_fs(self._url, **self._options)
        except ImportError as error:
            extra = _EXTRAS.get(self._url.partition("://")[0])
            raise StorageError(f"{self} needs a back end: {install_line(extra) if extra else error}") from error
        except (ValueError, TypeError) as error:
            raise StorageError(f"cannot open {self}: {one_line(error)}") from error
        self._pid = os.getpid()
        return str(root)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fs": None, "_pid": None}

    @property
    def fs(self) -> Any:
        if self._pid != os.getpid():  # an event loop and its connections do not survive a fork
            self._connect()
        return self._fs

    def stat(self, name: str) -> File | None:
        self.fs.invalidate_cache()
        try:
            info = self._retry("read", name, lambda: self.fs.info(self._path(name)))
        except NotFoundError:
            return None
        return _file(name, info) if info["type"] == "file" else None

    def walk(self, skip: Callable[[str], bool] = lambda name: False) -> Iterator[File]:
        self.fs.invalidate_cache()
        try:
            found = self._retry("list", "", lambda: self.fs.find(self.root, detail=True))
        except NotFoundError:
            return
        prefix = self.root.strip("/") + "/" if self.root.strip("/") else ""
        for path, info in found.items():
            path = path.lstrip("/")
            # Consoles mark an empty folder with an object whose name ends in a slash.
            if info["type"] != "file" or not path.startswith(prefix) or path.endswith("/"):
                continue
            parts = path.removeprefix(prefix).split("/")
            if not any(skip("/".join(parts[: end + 1])) for end in range(len(parts))):
                yield _file("/".join(parts), info)

    def read(self, name: str) -> bytes:
        return self._retry("read", name, lambda: bytes(self.fs.cat_file(self._path(name))))

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        if size == 0:  # a Range header cannot say that
            return b""
        path = self._path(name)
        return self._retry("read", name, lambda: bytes(self.fs.cat_file(path, start=offset, end=offset + size)))

    def stage(self, name: str) -> IO[bytes]:
        return tempfile.TemporaryFile(buffering=1 << 20)  # it has no name, so a kill leaves nothing

    def publish(self, staged: IO[bytes], name: str) -> None:
        def upload() -> None:
            staged.seek(0)
            self.fs.put_file(f"/dev/fd/{staged.fileno()}", self._path(name))

        self._retry("write", name, upload)

    def delete(self, name: str) -> None:
        with suppress(NotFoundError):
            self._retry("delete", name, lambda: self.fs.rm_file(self._path(name)))

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()


def _file(name: str, info: Mapping[str, Any]) -> File:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return File(name, info["size"] or 0, f"{info['size']}-{version}")
