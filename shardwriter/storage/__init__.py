"""Folders on a local disk or any fsspec store, behind one interface."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.storage.local import LocalStore
from shardwriter.storage.store import File, Store, redact

__all__ = ["File", "LocalStore", "Location", "OptionsFor", "Store", "open_store", "read_location", "redact"]

Location = str | os.PathLike[str]

_SAME_STORE = {"s3a": "s3", "gcs": "gs", "https": "http", "abfss": "abfs", "az": "abfs"}


class OptionsFor(dict[str, Any]):
    """Options that only stores of the same kind as `url` get, so that a bucket's keys reach no other service."""

    def __init__(self, url: str = "", options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options or {})
        self.kind = _kind_of(url)


def _kind_of(url: str) -> str:
    protocol = url.partition("://")[0].rpartition("::")[2]
    return _SAME_STORE.get(protocol, protocol)


def open_store(location: Location, options: Mapping[str, Any] | None = None) -> Store:
    """The folder at a path or URL. Nothing is read or created yet."""
    url = os.fspath(location).removeprefix("file://")
    if "://" not in url:
        return LocalStore(url)
    from shardwriter.storage.remote import RemoteStore  # fsspec is slow to import

    if isinstance(options, OptionsFor) and options.kind != _kind_of(url):
        options = None
    return RemoteStore(url, options or {})


def read_location(location: Location, options: Mapping[str, Any] | None = None, limit: int | None = None) -> bytes:
    """The file at a path or URL. One of more than `limit` bytes is an OptionError, and is not read."""
    store = open_store(location, options)
    if limit is None:
        return store.read("")
    file = store.stat("")
    if file and file.size > limit:
        raise OptionError(f"{store} has {file.size:,} bytes, and the limit for such a file is {limit:,}")
    data = store.read("") if file and file.size else store.read_start("", limit + 1)  # a pipe tells no size
    if len(data) > limit:
        raise OptionError(f"{store} has more than {limit:,} bytes, the limit for such a file")
    return data
