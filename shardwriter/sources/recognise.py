"""Tells what a file or a folder holds, and opens it as that.

A file that was named is told by its first bytes. A folder is one of our datasets, or holds files of one kind (such as
shards) that far outweigh its images, or else is a tree of images. --source-type overrules all this.
"""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from shardwriter.errors import OptionError
from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.tar_reader import READ_ERRORS, decompressed
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import FILE_KINDS, SourceOptions
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import HEAD_BYTES, TREE_TYPES, FileKind, images, tar
from shardwriter.sources.kinds.own import OwnSource, is_ours, refuse_datasets_inside
from shardwriter.sources.kinds.webdataset import WebDatasetSource
from shardwriter.sources.source import Archives, Source
from shardwriter.sources.tables.find import HUGGING_FACE_TABLES
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import HIDDEN_IMAGES, is_hidden_image
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden

_LISTED_KINDS: list[FileKind] = [import_module(f"shardwriter.sources.kinds.{name}").KIND for name in FILE_KINDS]
KINDS = {kind.name: kind for kind in (*_LISTED_KINDS, images.KIND)}

# Files of a kind are a folder's source if they are this many times the size of its images. So shards win over the
# preview image beside them, and photos win over their own backup.
_OUTWEIGHS_IMAGES = 10
_AS_OWN_SOURCES = "pass each as a source of its own"


class _Contents(NamedTuple):
    """What a folder holds, going by the names of its files."""

    images: int
    image_bytes: int
    files: dict[str, list[File]]  # by the name of their kind


def kind_of_file(store: Store, file: File, options: SourceOptions, stored_types: Sequence[str]) -> FileKind:
    """`stored_types` are those of a dataset's sources, for a file that does not show what it is."""
    kind = _kind_asked_for([options.source_type]) or _kind_by_content(store, file) or _kind_asked_for(stored_types)
    if kind:
        return kind
    if file.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".txt")):
        advice = "to use it for captions, pass the images' folder and --captions with this file"
    elif file.name.lower().endswith((".zip", ".exe")):
        advice = "it does not start as a zip does. If it is a self-extracting one, pass --source-type zip"
    else:
        advice = "sources are folders, or files of these kinds: " + ", ".join(one.title for one in _LISTED_KINDS)
    raise OptionError(f"cannot tell what {store.describe(file.name)} is: {advice}")


def _kind_asked_for(source_types: Sequence[str]) -> FileKind | None:
    for source_type in source_types:
        for kind in _LISTED_KINDS:
            if kind.has_head and kind.is_asked_for(source_type):
                return kind
    return None


def _kind_by_content(store: Store, file: File) -> FileKind | None:
    try:
        with store.open(file.name, buffer=4096) as stored:
            head = decompressed(stored).read(HEAD_BYTES)
    except READ_ERRORS as error:
        raise OptionError(f"{store.describe(file.name)} is cut short or damaged: {error}") from error
    for kind in _LISTED_KINDS:
        if kind.has_head and kind.has_head(head):
            return kind
    # A damaged image is to be a reject, and the oldest tars have no magic number, so for these the name is enough.
    for kind in (images.KIND, tar.KIND):
        if kind.has_name(file.name):
            return kind
    return None


def _kind_by_name(path: str) -> FileKind | None:
    for kind in _LISTED_KINDS:
        if kind.has_name(path):
            return kind
    return None


def open_files(store: Store, files: Sequence[File], kind: FileKind, options: SourceOptions) -> Source:
    """Opens files of one kind in the folder `store`."""
    if kind.one_file_per_source and len(files) > 1:
        raise OptionError(f"{store} holds {len(files)} {kind.name} files: pass each as a source of its own")
    source = kind.open(store, sorted(files), options)
    if kind is not images.KIND:
        source.archives = store, files
    return source


def open_folder(store: Store, options: SourceOptions, destination: Store | None) -> Source:
    wanted = options.source_type
    if wanted == "shardwriter" or (wanted == "auto" and is_ours(store)):
        return OwnSource(store.name, StoredDataset.at(store), options)

    tree = _list_folder(store, destination)
    contents = _contents_of(tree)
    kind = _prevailing_kind(contents, wanted)
    if kind is None:
        if wanted not in ("auto", *TREE_TYPES):
            raise OptionError(f"{store} holds nothing of --source-type {wanted}")
        return FilesSource(store.name, tree, options)

    if kind is tar.KIND and wanted == "auto":
        refuse_datasets_inside(store, map(tree.stored_name, range(len(tree))), _AS_OWN_SOURCES)
    files = contents.files[kind.name]
    source = open_files(store, files, kind, options)
    read_too = sum(source.also_reads(tree.path(file)) for file in range(len(tree)))
    source.notes["loose images skipped, which --source-type folder would take instead"] = contents.images
    skipped = len(tree) - contents.images - len(files) - read_too
    if isinstance(source, WebDatasetSource):
        tables = sum(tree.path(file) in HUGGING_FACE_TABLES for file in range(len(tree)))
        source.notes["tables beside the shards skipped, which --source-type tar would apply"] = tables
        skipped -= tables
    source.notes["other files skipped"] += skipped
    return source


def archives_in(store: Store, options: SourceOptions, destination: Store | None) -> Archives | None:
    """The files that `open_folder` would take for the folder's source, if that is not its images."""
    if options.source_type == "shardwriter" or is_ours(store):
        return None
    tree = _list_folder(store, destination)
    refuse_datasets_inside(store, map(tree.stored_name, range(len(tree))), _AS_OWN_SOURCES)
    contents = _contents_of(tree)
    kind = _prevailing_kind(contents, options.source_type)
    return (store, contents.files[kind.name]) if kind else None


def _list_folder(store: Store, destination: Store | None) -> FolderTree:
    """Every file but the hidden ones and those of the destination, which may lie inside the source."""
    destination_path = os.path.relpath(destination.root, store.root) if destination else None
    hidden_images: set[str] = set()

    def is_skipped(path: str) -> bool:
        if not is_hidden(path):
            return path == destination_path
        if is_hidden_image(path):
            hidden_images.add(path)
        return True

    tree = FolderTree(store, store.walk(is_skipped))
    tree.notes[HIDDEN_IMAGES] = len(hidden_images)
    return tree


def _contents_of(tree: FolderTree) -> _Contents:
    image_count = image_bytes = 0
    files: dict[str, list[File]] = {}
    for file in range(len(tree)):
        path = tree.stored_name(file)
        if is_image_name(path):
            image_count += 1
            image_bytes += tree.sizes[file]
        elif not path.endswith(SIDECAR_EXTENSIONS):
            kind = _kind_by_name(path)
            if kind:
                files.setdefault(kind.name, []).append(tree.file(file))
    return _Contents(image_count, image_bytes, files)


def _prevailing_kind(contents: _Contents, source_type: str) -> FileKind | None:
    """The kind whose files are the folder's source, or None if its images are."""
    for kind in _LISTED_KINDS:
        files = contents.files.get(kind.name)
        if not files or not kind.make_a_source([file.name for file in files]):
            continue
        if kind.is_asked_for(source_type):
            return kind
        outweighs = sum(file.size for file in files) > _OUTWEIGHS_IMAGES * contents.image_bytes
        if source_type in ("auto", "imagenet") and outweighs and contents.images <= kind.most_loose_images:
            return kind
    return None


def folder_holds(store: Store, source_type: str) -> bool:
    """Whether the folder can be read as this --source-type."""
    if source_type == "auto":
        return True
    if is_ours(store):
        return source_type == "shardwriter"
    if source_type in TREE_TYPES:
        return True
    kinds = (_kind_by_name(file.name) for file in store.walk(is_hidden))
    return any(kind and kind.is_asked_for(source_type) for kind in kinds)
