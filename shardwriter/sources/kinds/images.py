"""Image files that were named one by one or by a glob. They are read as a folder that holds nothing else."""

from collections.abc import Sequence

from shardwriter.format.captions import SIDECAR_EXTENSIONS
from shardwriter.imaging.formats import is_image_name
from shardwriter.options import SourceOptions
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds import FileKind
from shardwriter.sources.source import Source
from shardwriter.sources.tables.find import is_own_table
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import clean_path, stem_of
from shardwriter.storage import File, Store


def _open(store: Store, images: Sequence[File], options: SourceOptions) -> Source:
    return FilesSource(store.name, FolderTree(store, [*images, *_sidecars_and_tables(store, images)]), options)


def _sidecars_and_tables(store: Store, images: Sequence[File]) -> list[File]:
    """The files that describe these images. Only the folders that lead to an image are walked."""
    paths = {clean_path(image.name) for image in images}
    sidecar_stems = paths | set(map(stem_of, paths))  # for a.jpg.txt and for a.txt
    folders = {path.rsplit("/", levels)[0] for path in paths for levels in range(1, path.count("/") + 1)}

    def is_unrelated(name: str) -> bool:
        path = clean_path(name)
        extension = path.rpartition(".")[2].lower()
        is_sidecar = extension in (*SIDECAR_EXTENSIONS, "json") and stem_of(path) in sidecar_stems
        return not (is_sidecar or path in folders or is_own_table(path))

    return list(store.walk(is_unrelated))


KIND = FileKind(name="image", title="image", has_name=is_image_name, has_head=None, open=_open, is_tree=True)
