"""A folder at any depth, local or remote."""

import os
from array import array
from collections.abc import Iterable
from functools import partial

from shardwriter.errors import AccessError, Rejected
from shardwriter.format.sample import string_code
from shardwriter.sources.trees.tree import Read, Tree, check_file_size, clean_path
from shardwriter.storage import File, Store


class FolderTree(Tree):
    kind = "folder"

    def __init__(self, store: Store, files: Iterable[File]) -> None:
        super().__init__()
        self.store, self.remote = store, store.remote
        self._versions, self._ctimes = array("Q"), array("Q")
        for file in files:
            self._versions.append(file.version)
            self._ctimes.append(file.ctime)
            self.add(file.name, file.size, string_code(file.stamp) if file.stamp else 0)

    def file(self, number: int) -> File:
        stamp = str(self.stamps[number] or "")
        return File(self.stored_name(number), self.sizes[number], stamp, self._versions[number], self._ctimes[number])

    def reader(self, file: int) -> Read:
        broken_link = self.stamps[file] == 0  # A store lists one without a stamp.
        return partial(
            read_file, self.store, self.stored_name(file), self.sizes[file], broken_link, self._versions[file]
        )


def read_file(store: Store, name: str, size: int, broken_link: bool = False, version: int = 0) -> bytes:
    # Any other failure stops the build, which then resumes. As a reject, an unplugged disk or an
    # expired token would silently cost the rest of the data.
    shown = name or store.url.rpartition("/")[2]
    if broken_link:
        raise Rejected("unreadable", f"{shown} is a broken link")
    check_file_size(shown, size)
    try:
        return store.read_listed(name, size, version)
    except AccessError:
        if store.remote:
            raise
        raise Rejected("unreadable", f"no permission to read {shown}") from None


def path_in(tree: Tree, store: Store) -> str | None:
    """Where a location lies in a source that is a folder: empty for the folder itself, and None if elsewhere."""
    if not isinstance(tree, FolderTree) or store.remote != tree.remote:
        return None
    for resolve in (str,) if store.remote else (str, os.path.realpath):
        root, path = (resolve(one.root).rstrip("/") + "/" for one in (tree.store, store))
        if path.startswith(root):
            return clean_path(path.removeprefix(root)).rstrip("/")
    return None
