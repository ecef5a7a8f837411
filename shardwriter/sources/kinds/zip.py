"""A zip, which is read like the folder that it holds."""

from collections.abc import Sequence

from shardwriter.options import SourceOptions
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import FileKind, cifar, source_name
from shardwriter.sources.source import Source
from shardwriter.sources.trees.zip import ZipTree
from shardwriter.storage import File, Store


def _open(store: Store, files: Sequence[File], options: SourceOptions) -> Source:
    name = source_name(store, files)
    tree = ZipTree(store, files[0], options.name_encoding)
    if cifar.is_in(tree, options):
        return cifar.CifarSource(name, tree, options)
    return FilesSource(name, tree, options)


KIND = FileKind(
    name="zip",
    title="zip",
    has_name=lambda path: path.lower().endswith(".zip"),
    has_head=lambda head: head.startswith((b"PK\3\4", b"PK\5\6")),  # The second starts an empty zip.
    open=_open,
    is_tree=True,
    one_file_per_source=True,
    most_loose_images=0,  # A zip beside images is likely a backup of them.
)
