"""Where samples come from. A new kind of source is one file here and one line in `_recognise`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.options import BuildOptions
from shardwriter.sources.folder import FolderSource
from shardwriter.sources.iterable import IterableSource
from shardwriter.sources.source import Content, Record, Source
from shardwriter.storage import Store, open_store

__all__ = ["Content", "Record", "Source", "open_sources"]


def open_sources(given: Any, options: BuildOptions, destination: Store) -> list[Source]:
    several = isinstance(given, list | tuple) and given and not any(isinstance(one, Mapping) for one in given)
    if several and len(given) > 1 and options.source_name:
        raise OptionError("--source-name names one source, and there are several")
    sources: list[Source] = []
    for one in given if several else [given]:
        source = _recognise(one, options, destination)
        source.name = name = options.source_name or source.name
        # a/images and b/images may hold the same file names, which must still get different keys.
        taken, copies = {other.name for other in sources}, 1
        while source.name in taken:
            copies += 1
            source.name = f"{name}-{copies}"
        sources.append(source)
    return sources


def _recognise(given: Any, options: BuildOptions, destination: Store) -> Source:
    storage_options = options.source_storage_options or options.storage_options
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | os.PathLike):
        if isinstance(given, Mapping | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise OptionError(f"a source is a path, a URL or an iterable of dicts, not a {type(given).__name__}")
        return IterableSource("samples", given, storage_options)
    store = open_store(given, storage_options)
    if not store.remote and not os.path.exists(store.root):
        raise OptionError(f"the source {store} does not exist")
    if store.stat(""):
        raise OptionError(f"the source {store} is a file; pass a folder of images")
    return FolderSource(store.root.rstrip("/").rpartition("/")[2], store, options, destination)
