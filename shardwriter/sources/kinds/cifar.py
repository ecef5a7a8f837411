"""CIFAR-10 and CIFAR-100 in their Python form: pickled batches, in a tarball or unpacked."""

import io
import pickle
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardwriter.errors import BuildError
from shardwriter.options import SourceOptions
from shardwriter.sources.source import Content, LazyRecords, Record, Source
from shardwriter.sources.splits import choose_split
from shardwriter.sources.trees.tree import Read

_FILES = re.compile(r"(?P<train>data_batch_\d|train)|(?P<test>test_batch|test)|(?P<names>(?:batches\.)?meta)")
_IMAGE_BYTES = 3 * 32 * 32


def role_of(path: str) -> str | None:
    match = _FILES.fullmatch(path.rpartition("/")[2])
    return match and match.lastgroup


def is_cifar(paths: Iterable[str]) -> bool:
    names = {path.rpartition("/")[2] for path in paths}
    return bool(names & {"data_batch_1", "test_batch"} or ("meta" in names and names & {"train", "test"}))


class CifarSource(Source):
    def __init__(self, name: str, files: Iterable[tuple[str, Read]], stamp: str, options: SourceOptions) -> None:
        super().__init__(name)
        self._files, self._stamp, self._options = files, stamp, options

    def records(self) -> Sequence[Record]:
        files = {path.rpartition("/")[2]: read for path, read in self._files}
        split = self.split = choose_split(
            {role for name in files if (role := role_of(name))} - {"names"}, self._options.split, self.name
        )
        names = sorted(name for name in files if role_of(name) == split)
        self.notes[f"files outside the split {split}"] = sum(role_of(name) not in (split, "names") for name in files)
        coarse = (self._options.label_column or "").startswith("coarse")
        try:
            batches = [_unpickle(files[name]()) for name in names]
            meta = next((_unpickle(read()) for name, read in files.items() if role_of(name) == "names"), {})
            kind = "coarse_" if coarse else "fine_" if "fine_labels" in batches[0] else ""
            ids = [_text(name) for name in meta.get(f"{kind}label_names", ())]
            pixels = [np.frombuffer(batch["data"].state[-1], np.uint8).reshape(-1, 3, 32, 32) for batch in batches]
            labels = [batch[f"{kind}labels"] for batch in batches]
        except (pickle.UnpicklingError, AttributeError, EOFError, IndexError, KeyError, TypeError, ValueError) as error:
            raise BuildError(f"{self.name} does not hold CIFAR's batches: {error!r}") from error
        self.kind, self.classes = f"CIFAR-{100 if kind else 10}", {name: name for name in ids}
        places = [(batch, start) for batch, start in enumerate(np.cumsum([0, *map(len, pixels)]).tolist())]

        def record(at: int) -> Record:
            batch, start = next(place for place in reversed(places) if place[1] <= at)
            label, content = labels[batch][at - start], Content(pixels[batch][at - start].transpose(1, 2, 0))
            return Record.holding(
                f"{names[batch]}/{at - start:05d}", self._stamp, content, _IMAGE_BYTES, ids[label] if ids else label
            )

        return LazyRecords(places[-1][1], record)


class _Inert:
    """Stands in for numpy's classes. It keeps what the pickle hands it and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments[:1]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocol
            return lambda text, _: text.encode("latin-1")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")


def _unpickle(data: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in _DataOnly(io.BytesIO(data), encoding="bytes").load().items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
