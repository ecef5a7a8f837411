"""Turns what a user gave as sources (paths, patterns and Python objects) into sources that are ready to open.

Finding and opening are two steps, because an update opens each source with the options that the dataset has stored
for it, and so must first know which of the dataset's sources it is.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from shardwriter.errors import OptionError
from shardwriter.options import SourceOptions, flag_of
from shardwriter.sources import recognise
from shardwriter.sources.files import FilesSource
from shardwriter.sources.files.checks import unmatched_rows
from shardwriter.sources.kinds import FileKind, archive_stem, images
from shardwriter.sources.kinds.hugging_face import HuggingFaceSource, is_hugging_face_dataset
from shardwriter.sources.kinds.iterable import IterableSource
from shardwriter.sources.patterns import locate
from shardwriter.sources.source import Archives, Source, SourceLike
from shardwriter.storage import File, Store, open_store

_ITERABLE_NAME = "samples"

# The options that only some sources follow: the values that ask for nothing, and those sources in words.
_FOR_SOME_SOURCES: dict[str, tuple[list[str | None], str]] = {
    "captions": ([None], "folders, zips and plain tars"),
    "labels": (["auto", "none"], "folders, zips and plain tars"),
    "file_column": ([None], "tables"),
    "rows": ([None], "tables"),
    "caption_per": (["auto"], "caption files"),
    "image_column": ([None], "rows and shards"),
    "reference": ([None], "folders, archives, rows and shards"),
    "where": ([None], "a source that shardwriter built or indexed"),
}


class Found(NamedTuple):
    """A source that is not open yet."""

    store: Store | None  # its folder, or None for a Python object
    names: tuple[str, ...]  # the names that it is likely to have once it is open
    open: Callable[[SourceOptions], Source]
    holds: Callable[[str], bool]  # whether it can be read as a given --source-type
    locations: tuple[str, ...] = ()  # the paths, patterns and URLs that it was given as
    archives: Callable[[SourceOptions], Archives | None] = lambda options: None  # those that `open` would read


@dataclass
class _FileGroup:
    """Files of one kind in one folder. They are one source, since a shell gives shards/*.tar as many paths."""

    store: Store
    kind: FileKind
    files: list[File] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)


def find_sources(
    given: SourceLike, options: SourceOptions, destination: Store | None = None, stored_types: Sequence[str] = ()
) -> list[Found]:
    """The sources in `given`, which is the `source` of `build`.

    `destination` is passed over where it lies inside a source. `stored_types` are what --source-type has been for the
    dataset's sources, and decide for a file that does not show what it is.
    """
    found = []
    groups: dict[tuple[str, str, str], _FileGroup] = {}
    for one in _each_of(given):
        if not isinstance(one, str | os.PathLike):
            found.append(_found_object(one))
            continue
        location = os.fspath(one)
        store, files = _locate(location, options)
        if files is None:
            open_folder = partial(recognise.open_folder, store, destination=destination)
            holds = partial(recognise.folder_holds, store)
            archives = partial(recognise.archives_in, store, destination=destination)
            found.append(Found(store, (store.name,), open_folder, holds, (location,), archives))
            continue
        for file, kind in _with_kinds(store, files, options, stored_types):
            key = store.root, kind.name, file.name if kind.one_file_per_source else ""
            group = groups.setdefault(key, _FileGroup(store, kind))
            group.files.append(file)
            group.locations.append(location)

    for group in _with_local_images_merged(groups.values()):
        locations = tuple(dict.fromkeys(group.locations))
        found.append(found_files(group.store, sorted(set(group.files)), group.kind.name, locations))
    return found


def found_files(store: Store, files: Sequence[File], kind_name: str, locations: tuple[str, ...] = ()) -> Found:
    """The source that these files of the folder `store` make together."""
    kind = recognise.KINDS[kind_name]
    names: tuple[str, ...] = (store.name,)
    if len(files) == 1 and kind is not images.KIND:
        names = (archive_stem(files[0].name), store.name)
    open_files = partial(recognise.open_files, store, files, kind)
    return Found(store, names, open_files, kind.can_be_read_as, locations, lambda options: (store, files))


def open_one(given: SourceLike, keywords: Mapping[str, Any]) -> Source:
    """The body of `open_source`."""
    options = SourceOptions.parse(keywords)
    found = find_sources(given, options)
    if len(found) > 1:
        names = ", ".join(one.names[0] for one in found)
        raise OptionError(f"open_source opens one source, and these are {len(found)}: open each of {names} by itself")
    source = found[0].open(options)
    check_use([source], options)
    if isinstance(source, FilesSource):
        source.records()  # It keeps its listing, which shows whether its tables fit.
        unmatched_rows([source], options.label_column)
    return source


def check_use(sources: Sequence[Source], options: SourceOptions) -> None:
    """Refuses an option that none of the sources follows, since it would pass unnoticed."""
    for name, (idle_values, goes_with) in _FOR_SOME_SOURCES.items():
        if getattr(options, name) in idle_values or any(name in source.follows for source in sources):
            continue
        message = f"{flag_of(name)} goes with {goes_with}, and the source is a {sources[0].kind}"
        advice = sources[0].advice_on(name)
        raise OptionError(f"{message}: {advice}" if advice else message)


def _each_of(given: SourceLike) -> Sequence[Any]:
    """A list holds several sources, unless it holds dicts: those are the samples of one."""
    if isinstance(given, list | tuple) and given and not any(isinstance(one, Mapping) for one in given):
        return given
    return [given]


def _found_object(given: Any) -> Found:
    name = given.name if isinstance(given, Source) else _ITERABLE_NAME
    return Found(None, (name,), partial(_open_object, given), holds=lambda source_type: True)


def _open_object(given: Any, options: SourceOptions) -> Source:
    if isinstance(given, FilesSource):
        given.check_companions(options)
    if isinstance(given, Source):
        return given
    if is_hugging_face_dataset(given):
        return HuggingFaceSource(given, options)
    can_iterate = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    if not can_iterate or isinstance(given, Mapping | bytes):
        raise OptionError(f"a source is a path, a URL or an iterable of dicts, not a {type(given).__name__}")
    return IterableSource(_ITERABLE_NAME, given, options)


def _locate(location: str, options: SourceOptions) -> tuple[Store, list[File] | None]:
    """Like `locate`, but a local folder must exist."""
    store, files = locate(open_store(location, options.source_access))
    if files is not None or store.remote or os.path.isdir(store.root):
        return store, files
    message = f"the source {store} does not exist"
    first_part = location.partition("/")[0]
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not os.path.exists(first_part):
        message += f"; for a dataset on the Hugging Face hub, write hf://datasets/{location}"
    raise OptionError(message)


def _with_kinds(
    store: Store, files: Iterable[File], options: SourceOptions, stored_types: Sequence[str]
) -> Iterator[tuple[File, FileKind]]:
    """One look at a file's content does for all files of its extension."""
    by_extension: dict[str, FileKind] = {}
    for file in files:
        extension = os.path.splitext(file.name)[1]
        if extension not in by_extension:
            by_extension[extension] = recognise.kind_of_file(store, file, options, stored_types)
        yield file, by_extension[extension]


def _with_local_images_merged(groups: Iterable[_FileGroup]) -> list[_FileGroup]:
    """The images of photos/*/*.jpg are one source that starts at photos/, so that its folders can be classes."""
    local_images, others = [], []
    for group in groups:
        if group.kind is images.KIND and not group.store.remote:
            local_images.append(group)
        else:
            others.append(group)
    if not local_images:
        return others

    top = local_images[0].store.above(os.path.commonpath([group.store.root for group in local_images]))
    merged = _FileGroup(top, images.KIND)
    for group in local_images:
        merged.locations += group.locations
        for file in group.files:
            merged.files.append(file._replace(name=os.path.relpath(f"{group.store.root}/{file.name}", top.root)))
    return [*others, merged]
