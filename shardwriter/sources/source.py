"""What a source is: something that lists cheap records, each of which can load its content."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn, overload

import numpy as np
import xxhash
from PIL import Image

from shardwriter.errors import Rejected
from shardwriter.format.sample import Facts
from shardwriter.storage import File, Store

MapFiles = Callable[[Callable[[File], Iterable[Any]], Sequence[File]], Iterable[Iterable[Any]]]
"""Like `map`, for a function that lists what is in a file. A cluster runs it on several files at once."""


class Finished(NamedTuple):
    """Marks content that one of our builds has already fitted, so that it need not be decoded."""

    facts: Facts
    digest: bytes
    path: str  # in its first source


@dataclass(slots=True)
class Content:
    image: bytes | Image.Image | np.ndarray  # an array is uint8, height × width × 1 or 3
    captions: Sequence[str] = ()
    members: Mapping[str, bytes] = field(default_factory=dict)  # by suffix, such as "depth.npy"
    metadata: Mapping[str, Any] = field(default_factory=dict)  # what JSON can hold
    original_size: tuple[int, int] | None = None  # (width, height), if another tool resized the image
    finished: Finished | None = None

    def image_digest(self) -> bytes:
        """Equal for equal images under any name, which is how an update knows what it need not encode."""
        image = self.image
        if self.finished:
            return self.finished.digest
        if isinstance(image, bytes):
            return digest_of(image)
        if isinstance(image, np.ndarray):
            return digest_of(b"%d %b" % (len(image), image.tobytes()))
        about = [image.info.get(name) for name in ("exif", "icc_profile", "transparency")]
        return digest_of(
            digest_of(image.tobytes()) + repr((image.mode, image.size, image.getpalette(), about)).encode()
        )


def digest_of(data: bytes) -> bytes:
    """128 bits, with the last one set, because numpy drops the zero bytes at the end of a string."""
    return (xxhash.xxh3_128_intdigest(data) | 1).to_bytes(16)


@dataclass(slots=True)
class Record:
    path: str  # unique within the source, and the same wherever the source is mounted
    stamp: str  # changes whenever the content does
    load: Callable[[], Content]  # runs on a worker thread; raises Rejected for a bad input
    size: int = 0  # roughly the bytes that `load` holds
    label: int | str | None = None  # a number, or the id of a class
    repeats: int = 1
    key: str | None = None  # only for a sample that has one already

    @classmethod
    def holding(cls, path: str, stamp: str, content: Content, size: int, label: int | str | None = None) -> "Record":
        """Content that a stream has read already. Unlike a lambda, this can be sent to another machine."""
        return cls(path, stamp, partial(_given, content), size, label)

    @classmethod
    def rejected(cls, path: str, rejected: Rejected) -> "Record":
        return cls(path, rejected.reason, partial(_raise, rejected.reason, rejected.detail))


class LazyRecords(Sequence[Record]):
    """Records made on demand, so that a listing costs no object per input."""

    def __init__(self, count: int, make: Callable[[int], Record]) -> None:
        self._numbers, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, at: int) -> Record: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Record]: ...
    def __getitem__(self, at: int | slice) -> Record | Sequence[Record]:
        return [*map(self._make, self._numbers[at])] if isinstance(at, slice) else self._make(self._numbers[at])


class Source(ABC):
    """Subclass this to build from anything. `records` may set the attributes before it returns."""

    kind = "custom source"  # what the summary says it was taken for
    remote = False  # whether loading waits on a network, so that many loads should be in flight
    paths_may_repeat = True  # False saves a stream the memory of every path that it has given
    root = ""  # the folder that its paths start from, if there is one
    captions_are_classes = False  # whether a class's name is the caption of an image without one

    archives: tuple[Store, Sequence[File]] | None = None  # the files that hold its records, as they were listed

    def __init__(self, name: str) -> None:
        self.name = name  # part of every key
        self.total: int | None = None  # how many records a stream will give, if that is known
        self.classes: Mapping[str, str] = {}  # each class's name by its id, in label order, if known ahead
        self.metadata_types: dict[str, str] = {}  # "number", "string" or "boolean" by key, if known ahead
        self.split: str | None = None  # the one that was chosen, if it has any
        self.notes: Counter[str] = Counter()  # counts for the summary

    @property
    def description(self) -> str:
        return self.kind + (f", split {self.split}" if self.split else "")

    @abstractmethod
    def records(self) -> Sequence[Record] | Iterator[Record]:
        """Called once. A sequence, sorted by path, is shuffled as a whole. A stream is read in its
        own order and shuffled within each shard."""

    def spread(self, stream: Iterator[Record], map_files: MapFiles) -> Iterator[Record]:
        """What a cluster reads in place of the unread `stream` that `records` gave. A stream of several files may
        return the same records, listed with `map_files`."""
        return stream

    def other_paths(self) -> Iterable[str]:
        """Those of files that the source has seen and made no records of."""
        return ()

    def check_unchanged(self) -> None:
        """Called just before a dataset is published. It raises if the source has changed since it was listed."""
        if self.archives:
            store, files = self.archives
            store.check_unchanged(*files)


def classes_named(names: Iterable[str]) -> list[tuple[str, str]]:
    """Ids and names. ImageNet's names are not unique, so a name that comes again gets its number in its id."""
    first: dict[str, int] = {}
    return [(name if first.setdefault(name, at) == at else f"{name} ({at})", name) for at, name in enumerate(names)]


def in_order(class_ids: Iterable[str]) -> list[str]:
    """Sorted, and by value if all are numbers, so that the folder 10 is not class 2."""
    ids = sorted(set(class_ids))
    return sorted(ids, key=int) if all(map(str.isdecimal, ids)) else ids


def _given(content: Content) -> Content:
    return content


def _raise(reason: str, detail: str) -> NoReturn:
    raise Rejected(reason, detail)
