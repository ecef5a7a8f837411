"""CIFAR-10 and CIFAR-100 in their Python form: pickled batches, in an archive or unpacked.

A pickle can run any code, so these are read with an unpickler that builds only plain data.
"""

import io
import pickle
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from shardwriter.errors import BuildError
from shardwriter.options import SourceOptions
from shardwriter.sources.kinds import FileKind, source_name
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.sources.splits import choose_split
from shardwriter.sources.trees.folder import FolderTree
from shardwriter.sources.trees.tree import Tree

_FILE_NAME = re.compile(r"(?P<train>data_batch_\d|train)|(?P<test>test_batch|test)|(?P<names>(?:batches\.)?meta)")
_IMAGE_BYTES = 3 * 32 * 32
_NOT_CIFAR = (pickle.UnpicklingError, AttributeError, EOFError, IndexError, KeyError, TypeError, ValueError)


def is_in(tree: Tree, options: SourceOptions) -> bool:
    """Whether an archive is to be read as CIFAR."""
    if options.source_type != "auto":
        return options.source_type == "cifar"
    return _are_cifar(map(tree.path, _cifar_files(tree)))


def _role_of(path: str) -> str | None:
    """What a file is by its name: a batch of "train" or "test", the "names" of the classes, or none of CIFAR's."""
    match = _FILE_NAME.fullmatch(path.rpartition("/")[2])
    return match.lastgroup if match else None


def _cifar_files(tree: Tree) -> list[int]:
    return [file for file in range(len(tree)) if _role_of(tree.path(file))]


def _are_cifar(paths: Iterable[str]) -> bool:
    """CIFAR-100's files have such common names that it takes two of them to tell."""
    names = {path.rpartition("/")[2] for path in paths}
    is_cifar_10 = "data_batch_1" in names or "test_batch" in names
    is_cifar_100 = "meta" in names and ("train" in names or "test" in names)
    return is_cifar_10 or is_cifar_100


class CifarSource(Source):
    may_bring_keys = False
    lies_in_archives = True

    def __init__(self, name: str, tree: Tree, options: SourceOptions) -> None:
        super().__init__(name)
        self._tree = tree
        self._options = options

    def records(self) -> Sequence[Record]:
        tree = self._tree
        files = _cifar_files(tree)
        stamp = " ".join(str(tree.stamps[file]) for file in files)
        readers = {tree.path(file).rpartition("/")[2]: read for file, read in tree.stream(files.__contains__)}
        roles = {name: _role_of(name) for name in readers}

        splits = {role for role in roles.values() if role and role != "names"}
        split = self.split = choose_split(splits, self._options.split, self.name)
        self.notes[f"files outside the split {split}"] = sum(role not in (split, "names") for role in roles.values())
        names = sorted(name for name, role in roles.items() if role == split)
        try:
            batches = [_unpickle(readers[name]()) for name in names]
            meta = next((_unpickle(readers[name]()) for name, role in roles.items() if role == "names"), {})
            prefix = self._label_prefix(batches[0])
            class_ids = [_text(name) for name in meta.get(f"{prefix}label_names", ())]
            pixels = [np.frombuffer(batch["data"].content, np.uint8).reshape(-1, 3, 32, 32) for batch in batches]
            labels = [batch[f"{prefix}labels"] for batch in batches]
        except _NOT_CIFAR as error:
            raise BuildError(f"{self.name} does not hold CIFAR's batches: {error!r}") from error
        self.kind = "CIFAR-100" if prefix else "CIFAR-10"
        self.classes = {name: name for name in class_ids}
        starts = [0, *accumulate(map(len, pixels))]

        def record(at: int) -> Record:
            batch = bisect_right(starts, at) - 1
            row = at - starts[batch]
            label = labels[batch][row]
            if class_ids:
                label = class_ids[label]
            content = Content(pixels[batch][row].transpose(1, 2, 0))
            return Record.holding(f"{names[batch]}/{row:05d}", stamp, content, _IMAGE_BYTES, label).at_position()

        return LazyRecords(starts[-1], record)

    def _label_prefix(self, batch: dict[str, Any]) -> str:
        """CIFAR-100 has `fine_labels` and `coarse_labels`, and CIFAR-10 has just `labels`."""
        if (self._options.label_column or "").startswith("coarse"):
            return "coarse_"
        return "fine_" if "fine_labels" in batch else ""


class _Inert:
    """Stands in for numpy's classes. It keeps what the pickle hands it and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        self._state = arguments[:1]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    @property
    def content(self) -> Any:
        """An array's bytes. They are the last of its state, or in pickle's protocol 5 its first argument."""
        return self._state[-1]


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # This is how Python 3 writes bytes in the old protocol.
            return lambda text, _: text.encode("latin-1")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")


def _unpickle(data: bytes) -> dict[str, Any]:
    loaded = _DataOnlyUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value for key, value in loaded.items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


KIND = FileKind(
    name="cifar",
    title="CIFAR",
    has_name=lambda path: _role_of(path) is not None,
    has_head=None,
    open=lambda store, files, options: CifarSource(source_name(store, files), FolderTree(store, files), options),
    make_a_source=_are_cifar,
)
