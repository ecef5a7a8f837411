"""Which tables describe a source's images, and where each lies."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shardwriter.errors import AccessError, OptionError, Rejected
from shardwriter.options import LABEL_WORDS, SourceOptions
from shardwriter.sources.tables.read import read_bytes
from shardwriter.sources.tables.table import MAX_CELL
from shardwriter.sources.trees.folder import FolderTree, path_in
from shardwriter.sources.trees.tree import Read, Tree, clean_path
from shardwriter.storage import Store, open_store, redact

HUGGING_FACE_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class FoundTable(NamedTuple):
    name: str  # for messages
    option: str | None  # "captions" or "labels", or None if it was found without an option
    read: Read
    location: str | None = None  # as an option gives it
    file: int | None = None  # its number, if it lies in the tree
    folder: str | None = None  # the folder of the tree from which its names start, if they do

    @property
    def base_name(self) -> str:
        return self.name.rpartition("/")[2]


def is_own_table(path: str) -> bool:
    """Whether it has the name of Hugging Face's or StyleGAN's table, which are read without any option."""
    return path.rpartition("/")[2].lower() in (*HUGGING_FACE_TABLES, "dataset.json")


def named_tables(tree: Tree, captions: Sequence[str], options: SourceOptions) -> Iterator[FoundTable]:
    """The tables of --captions and --labels. Each is a file anywhere, or a path in the source."""
    named = [("captions", location) for location in captions]
    if options.labels not in LABEL_WORDS:
        named.append(("labels", options.labels))
    for option, location in named:
        yield _named_table(tree, option, location, open_store(location, options.source_access))


def _named_table(tree: Tree, option: str, location: str, store: Store) -> FoundTable:
    table = FoundTable(redact(location), option, partial(read_bytes, store), location)
    exists = store.remote or store.stat("") is not None
    path = path_in(tree, store)
    if path is None and not exists:
        path = clean_path(location)
    file = _file_at(tree, path) if path else None
    if file is None:
        return table
    if not exists:
        table = table._replace(read=partial(_read_in_tree, tree, file))
    folder = tree.path(file).rpartition("/")[0]
    return table._replace(file=file, folder=folder if folder and is_own_table(tree.path(file)) else None)


def _file_at(tree: Tree, path: str) -> int | None:
    return next((file for file in range(len(tree)) if tree.path(file) == path), None)


def own_table(tree: Tree, file: int) -> FoundTable:
    path = tree.path(file)
    read = partial(_read_in_tree, tree, file)
    return FoundTable(path, None, read, file=file, folder=path.rpartition("/")[0])


def tables_beside(store: Store) -> Iterator[FoundTable]:
    """Hugging Face's tables in the folder that holds an archive."""
    for name in names_of_tables_beside(store):
        yield FoundTable(store.describe(name), None, partial(read_bytes, store, name))


def names_of_tables_beside(store: Store) -> Iterator[str]:
    for name in HUGGING_FACE_TABLES:
        with suppress(AccessError):  # a signed URL opens one file only
            if store.stat(name):
                yield name


def _read_in_tree(tree: Tree, file: int) -> bytes:
    try:
        if isinstance(tree, FolderTree) and tree.sizes[file] > MAX_CELL:  # `read_bytes` allows it more than an image.
            return read_bytes(tree.store, tree.stored_name(file))
        return tree.reader(file)()
    except Rejected as rejected:
        raise OptionError(f"cannot read the table {tree.path(file)}: {rejected.detail}") from None
