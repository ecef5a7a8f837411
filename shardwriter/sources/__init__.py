"""Where samples come from. `recognise` lists the kinds."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources import recognise
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds.iterable import IterableSource
from shardwriter.sources.kinds.own import OwnSource
from shardwriter.sources.kinds.parquet import ArrowSource, HuggingFaceSource
from shardwriter.sources.kinds.webdataset import WebDatasetSource
from shardwriter.sources.patterns import is_pattern, matching
from shardwriter.sources.source import Content, Record, Source
from shardwriter.storage import File, Store, open_store, redact

__all__ = ["Content", "Found", "Record", "Source", "check_tables", "check_use", "find_sources", "found_files"]


class Found(NamedTuple):
    """A source that is not open yet, since the options to open it with depend on which one it is."""

    store: Store | None  # its folder
    names: tuple[str, ...]  # those that it is likely to have
    open: Callable[[SourceOptions], Source]
    holds: Callable[[str], bool]  # whether it can be read as a --source-type
    locations: tuple[str, ...] = ()  # the paths, patterns or URLs that it was given as


def find_sources(
    given: Any, options: SourceOptions, destination: Store, stored_types: Sequence[str] = ()
) -> list[Found]:
    """`stored_types` are what --source-type has been for the dataset's sources."""
    several = isinstance(given, list | tuple) and given and not any(isinstance(one, Mapping) for one in given)
    return list(_find(given if several else [given], options, destination, stored_types))


def found_files(store: Store, files: Sequence[File], kind: str, locations: Iterable[str] = ()) -> Found:
    is_alone = len(files) == 1 and kind != "image"
    names = (recognise.archive_stem(files[0].name), store.name) if is_alone else (store.name,)
    open_files = partial(recognise.from_files, store, files, kind=kind)
    return Found(store, names, open_files, partial(recognise.fits, kind), tuple(dict.fromkeys(locations)))


def _find(
    given: Sequence[Any], options: SourceOptions, destination: Store, stored_types: Sequence[str]
) -> Iterator[Found]:
    # A shell expands shards/*.tar itself, so files of one kind in one folder are one source.
    gathered: dict[tuple[str, str, str], tuple[Store, list[File]]] = {}
    locations: dict[tuple[str, str, str], list[str]] = {}  # of each group in `gathered`
    for one in given:
        if not isinstance(one, str | os.PathLike):
            names = (one.name,) if isinstance(one, Source) else ("samples",)
            yield Found(None, names, partial(_from_object, one), lambda source_type: True)
            continue
        store, files = _locate(os.fspath(one), options)
        if files is None:
            open_folder = partial(recognise.from_folder, store, destination=destination)
            yield Found(store, (store.name,), open_folder, partial(recognise.folder_holds, store), (os.fspath(one),))
        kinds: dict[str, str] = {}  # one look at the content does for all files of an extension
        for file in files or ():
            extension = os.path.splitext(file.name)[1]
            kind = kinds[extension] = kinds.get(extension) or recognise.kind_of_file(store, file, options, stored_types)
            alone = file.name if kind in ("zip", "lmdb") else ""
            gathered.setdefault((store.root, kind, alone), (store, []))[1].append(file)
            locations.setdefault((store.root, kind, alone), []).append(os.fspath(one))
    image_groups = [key for key in gathered if key[1] == "image" and not gathered[key][0].remote]
    images = [gathered.pop(key) for key in image_groups]
    if images:  # from photos/*/*.jpg, whose folders may be classes
        above = images[0][0].above(os.path.commonpath([store.root for store, _ in images]))
        files = [
            file._replace(name=os.path.relpath(f"{store.root}/{file.name}", above.root))
            for store, some in images
            for file in some
        ]
        gathered[above.root, "image", ""] = above, files
        locations[above.root, "image", ""] = [one for key in image_groups for one in locations[key]]
    for (root, kind, alone), (store, files) in gathered.items():
        yield found_files(store, sorted(set(files)), kind, locations[root, kind, alone])


def _from_object(given: Any, options: SourceOptions) -> Source:
    if isinstance(given, Source):
        return given
    if any(kind.__module__.startswith("datasets.") for kind in type(given).__mro__):
        return HuggingFaceSource(given, options)
    if isinstance(given, Mapping | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise OptionError(f"a source is a path, a URL or an iterable of dicts, not a {type(given).__name__}")
    return IterableSource("samples", given, options)


def _locate(location: str, options: SourceOptions) -> tuple[Store, list[File] | None]:
    """A folder, or files with their folder."""
    store = open_store(location, options.source_access)
    if is_pattern(store):
        return matching(store)
    if file := store.stat(""):
        return store.parent, [file._replace(name=store.name)]
    if store.remote or os.path.isdir(store.root):
        return store, None
    like_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not os.path.exists(location.partition("/")[0])
    hub = f"; for a dataset on the Hugging Face hub, write hf://datasets/{location}"
    raise OptionError(f"the source {store} does not exist" + hub * bool(like_hub_id))


def check_use(sources: Sequence[Source], options: SourceOptions) -> None:
    """An option that no source can follow must not pass unnoticed."""
    files, rows = (FilesSource,), (ArrowSource, HuggingFaceSource, WebDatasetSource)
    needs: dict[str, tuple[Any, tuple[type, ...], str]] = {
        "captions": (options.captions, files, "folders, zips and plain tars"),
        "labels": (options.labels not in ("auto", "none"), files, "folders, zips and plain tars"),
        "file_column": (options.file_column, files, "tables"),
        "rows": (options.rows, files, "tables"),
        "caption_per": (options.caption_per != "auto", (*files, WebDatasetSource), "caption files"),
        "image_column": (options.image_column, rows, "rows and shards"),
        "where": (options.where, (OwnSource,), "a source that shardwriter built"),
    }
    for name, (given, kinds, described) in needs.items():
        if given and not any(isinstance(source, kinds) for source in sources):
            message = f"{flag_of(name)} goes with {described}, and the source is a {sources[0].kind}"
            if kinds == files and isinstance(sources[0], WebDatasetSource):
                message += ": --source-type tar reads its shards as plain tars"
            raise OptionError(message)


def check_tables(sources: Sequence[Source], label_column: str | None, may_miss: Collection[str | None]) -> None:
    """Once the sources are listed: a table must match an image of at least one of them."""
    ignored = all(isinstance(source, FilesSource) and source.ignores_label_column for source in sources)
    if ignored and label_column not in (None, "none"):
        raise OptionError(
            f"--label-column {label_column} gives no image a label, from a table or from JSON beside it: "
            "correct it, or leave it out"
        )
    _refuse_shared_rows([source for source in sources if isinstance(source, FilesSource)])
    uses = [source.table_uses for source in sources if isinstance(source, FilesSource)]
    for table in {table for some in uses for table in some} - set(may_miss):
        own = [some[table] for some in uses if table in some]
        if not (matched := np.logical_or.reduce([use.matched for use in own])).any():
            raise OptionError(own[0].complaint)
        sources[0].notes["table rows without an image"] += int((~matched).sum())


def _refuse_shared_rows(sources: Sequence[FilesSource]) -> None:
    """a/1.jpg and b/1.jpg are different images, and a row or a file for `1.jpg` describes one of them."""
    for first, second in combinations(sources, 2):
        for location in first.claimed.keys() & second.claimed.keys():
            if len(np.intersect1d(first.claimed[location], second.claimed[location])):
                raise OptionError(
                    f"{redact(location)} has names that fit images in both {first.name} and {second.name}: build one "
                    "of them, and --append the other with its own table or folder. If the dataset has both already, "
                    "give each its own with --update --append"
                )
