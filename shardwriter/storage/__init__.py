"""Folders on a local disk or any fsspec store, behind one interface."""

import os
from collections.abc import Mapping
from typing import Any

from shardwriter.storage.local import LocalStore
from shardwriter.storage.store import File, Store, redact

__all__ = ["File", "LocalStore", "Location", "Store", "open_store", "read_location", "redact"]

Location = str | os.PathLike[str]


def open_store(location: Location, options: Mapping[str, Any] | None = None) -> Store:
    """The folder at a path or URL. Nothing is read or created yet."""
    url = os.fspath(location).removeprefix("file://")
    if "://" not in url:
        return LocalStore(url)
    from shardwriter.storage.remote import RemoteStore  # fsspec is slow to import

    return RemoteStore(url, options or {})


def read_location(location: Location, options: Mapping[str, Any] | None = None) -> bytes:
    """The file at a path or URL."""
    return open_store(location, options).read("")
