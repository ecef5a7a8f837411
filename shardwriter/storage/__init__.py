"""Folders on a local disk or any fsspec store, behind one interface.

`open_store` gives a `Store`, and the rest of the project asks nothing else. Below it:

- `local.py` and `remote.py` are the two kinds of store. Each call goes through `retry.py`, and `lease.py` keeps a
  second writer out.
- A remote store makes its single requests through a `backend.py`, with subclasses for S3 and HTTP. `request.py` watches
  each one for a stall.
- `range_file.py`, `blocks.py` and `coalesce.py` turn the reads that callers want into the ranges that are asked for.
"""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.storage.local import LocalStore
from shardwriter.storage.store import File, Store, protocol_of, redact

__all__ = ["File", "LocalStore", "Location", "OptionsFor", "Store", "open_store", "read_location", "redact"]

Location = str | os.PathLike[str]

# The other protocols under which fsspec knows a kind of store.
_SAME_STORE = {"s3a": "s3", "gcs": "gs", "https": "http", "abfss": "abfs", "az": "abfs"}


class OptionsFor(dict[str, Any]):
    """Options that only stores of the same kind as `url` get, so that a bucket's keys reach no other service."""

    def __init__(self, url: str = "", options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options or {})
        self.kind = _kind_of(url)


def _kind_of(url: str) -> str:
    protocol = protocol_of(url)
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
    has_known_size = file is not None and file.size > 0  # A pipe has none.
    data = store.read("") if has_known_size else store.read_start("", limit + 1)
    if len(data) > limit:
        raise OptionError(f"{store} has more than {limit:,} bytes, the limit for such a file")
    return data
