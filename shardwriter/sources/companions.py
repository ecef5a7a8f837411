"""Finds each image's conditioning image or mask in a folder of them."""

import os

from shardwriter.imaging.formats import is_image_name
from shardwriter.options import BuildOptions
from shardwriter.sources.sidecars import stem_of
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import Tree, clean_path
from shardwriter.storage import open_store
from shardwriter.storage.litter import is_hidden


class CompanionFolder:
    """It is empty if `location` is no folder of images, as when it names a column of a table."""

    def __init__(self, location: str, source: Tree, options: BuildOptions) -> None:
        store, tree = open_store(location, options.source_access), source
        self.inside = clean_path(location) + "/"  # its path in the source, or empty if it lies elsewhere
        if isinstance(tree, FolderTree) and store.root.startswith(tree.store.root.rstrip("/") + "/"):
            self.inside = clean_path(os.path.relpath(store.root, tree.store.root)) + "/"
        elif not any(tree.path(file).startswith(self.inside) for file in range(len(tree))):
            tree, self.inside = FolderTree(store, store.walk(is_hidden)), ""
        self._tree, self._files = tree, dict[str, int]()
        for file in range(len(tree)):
            if (path := tree.path(file)).startswith(self.inside) and is_image_name(path):
                self._files[stem_of(path.removeprefix(self.inside))] = file

    def __len__(self) -> int:
        return len(self._files)

    def find(self, path: str) -> tuple[Tree, int] | None:
        """images/a.jpg goes with conditioning/a.png as well as with conditioning/images/a.png."""
        stem = stem_of(path)
        file = self._files.get(stem, self._files.get(stem.partition("/")[2]) if self.inside else None)
        return None if file is None else (self._tree, file)
