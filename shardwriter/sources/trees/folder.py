"""A folder at any depth, local or remote."""

from collections.abc import Iterable
from functools import partial

from shardwriter.errors import AccessError, Rejected
from shardwriter.format.sample import string_code
from shardwriter.sources.trees.tree import Read, Tree, check_file_size
from shardwriter.storage import File, Store


class FolderTree(Tree):
    kind = "folder"

    def __init__(self, store: Store, files: Iterable[File]) -> None:
        super().__init__()
        self.store, self.remote = store, store.remote
        for file in files:
            self.add(file.name, file.size, string_code(file.stamp) if file.stamp else 0)

    def file(self, number: int) -> File:
        return File(self.stored_name(number), self.sizes[number], str(self.stamps[number] or ""))

    def reader(self, file: int) -> Read:
        return partial(read_file, self.store, self.stored_name(file), self.sizes[file], not self.stamps[file])


def read_file(store: Store, name: str, size: int, broken_link: bool = False) -> bytes:
    # Any other failure stops the build, which then resumes. As a reject, an unplugged disk or an
    # expired token would silently cost the rest of the data.
    shown = name or store.url.rpartition("/")[2]
    if broken_link:
        raise Rejected("unreadable", f"{shown} is a broken link")
    check_file_size(shown, size)
    try:
        # Knowing the size halves the system calls. The byte more shows whether the file has grown since.
        known = b"" if store.remote else store.read_range(name, 0, size + 1)
        return known if known and len(known) == size else store.read(name)
    except AccessError:
        if store.remote:
            raise
        raise Rejected("unreadable", f"no permission to read {shown}") from None
