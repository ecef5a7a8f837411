"""One file for each kind of source.

`own`, `iterable` and `hugging_face` read one of our datasets or a Python object. Every other kind is a kind of file,
and its module has a `KIND` that says how to recognise such files and how to open them. To add one:

1. Write `kinds/NAME.py` with a `Source` and a `KIND`. `lmdb.py` is a short one to copy.
2. Add NAME to `FILE_KINDS` in `options.py`, which also makes it a value of --source-type.
3. Run `python tools/generate`, which puts it into the signature of `build` and the reference.

For numpy's files, the `KIND` in `kinds/npy.py` would be:

    KIND = FileKind(
        name="npy",
        title="NumPy",
        has_name=lambda path: path.endswith(".npy"),
        has_head=lambda head: head.startswith(b"\\x93NUMPY"),
        open=lambda store, files, options: NpySource(store.name, store, files),
    )
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwriter.options import SourceOptions
from shardwriter.sources.source import Source
from shardwriter.sources.trees.tar import TAR_SUFFIX
from shardwriter.storage import File, Store

HEAD_BYTES = 512
TREE_TYPES = ("folder", "kohya", "imagenet")  # the values of --source-type that read any tree of image files


@dataclass(frozen=True, kw_only=True)
class FileKind:
    """How files of one kind are recognised and opened.

    Attributes:
        name: The name of its module, and its value of --source-type.
        title: What messages call it.
        has_name: Whether a path in a folder names such a file. A folder's files are not opened to find out.
        has_head: Whether a file that starts with these `HEAD_BYTES` bytes, after any decompression, is one. It is
            None for a kind whose files are never given one by one.
        open: Makes the source from a folder, its files of this kind in sorted order, and the options.
        aliases: Other values of --source-type that ask for these files.
        is_tree: Whether the files hold a tree of image files, so that `TREE_TYPES` can read them.
        one_file_per_source: Whether each file is a source of its own. Otherwise those of a folder are one together.
        most_loose_images: A folder with more images than this beside such files is taken for a folder of images.
        make_a_source: Whether files of these names in a folder are one, where a single name says too little.
    """

    name: str
    title: str
    has_name: Callable[[str], bool]
    has_head: Callable[[bytes], bool] | None
    open: Callable[[Store, Sequence[File], SourceOptions], Source]
    aliases: tuple[str, ...] = ()
    is_tree: bool = False
    one_file_per_source: bool = False
    most_loose_images: int = 5
    make_a_source: Callable[[Sequence[str]], bool] = lambda paths: True

    def is_asked_for(self, source_type: str) -> bool:
        return source_type == self.name or source_type in self.aliases

    def can_be_read_as(self, source_type: str) -> bool:
        if source_type in TREE_TYPES:
            return self.is_tree
        return source_type == "auto" or self.is_asked_for(source_type)


def source_name(store: Store, files: Sequence[File]) -> str:
    """One file gives a source its own name, and several give it their folder's."""
    return archive_stem(files[0].name) if len(files) == 1 else store.name


def archive_stem(name: str) -> str:
    return re.sub(r"\.(zip|parquet|arrow|mdb|lmdb)$", "", TAR_SUFFIX.sub("", name), flags=re.IGNORECASE)
