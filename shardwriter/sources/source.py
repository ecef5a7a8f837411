"""What a source is: something that lists cheap records, each of which can load its content.

A build lists all records first, to shuffle them and to see which have changed. It then loads only those that it needs,
on many threads. So listing must be cheap, and the reading belongs in `Record.load`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, overload

import numpy as np
import xxhash
from PIL import Image

from shardwriter.errors import Rejected
from shardwriter.format.sample import REGULARISATION, Facts, is_regularisation
from shardwriter.storage import File, Location, Store

MapFiles = Callable[[Callable[[File], Iterable[Any]], Sequence[File]], Iterable[Iterable[Any]]]
"""Like `map`, for a function that lists what is in a file. A cluster runs it on several files at once."""

Archives = tuple[Store, Sequence[File]]
"""A folder, and the files in it that hold a source's records."""


class Finished(NamedTuple):
    """Marks content that one of our builds has already fitted, so that it need not be decoded."""

    facts: Facts
    digest: bytes  # what `Content.image_digest` gives for it
    path: str  # in the source that it was first built from
    by_resolution: Mapping[int, "Content"] = {}  # the same input at each resolution that the sample has
    more_facts: Mapping[str, int] = {}


@dataclass(slots=True)
class Content:
    """One input, as it was read.

    Attributes:
        image: The bytes of an image file, a Pillow image, or a uint8 array of height × width × 1 or 3. Bytes are
            best, since the build then decodes them on every core, and keeps a JPEG that needs no change as it is.
        captions: One caption, or a list of any number of them.
        members: Further files to store with the image, by suffix, such as "depth.npy". Every input must have the same.
        metadata: Anything that JSON can hold. `where=` can filter by its numbers, strings and booleans.
        original_size: The width and height that the image had at first, if another tool has resized it.
        finished: Set only for a sample of one of our own datasets.
        added: Set only for a sample of indexed shards that have columns: those of `members` that come from there.
        references: The pictures that an edit model is given, in order, each like `image`. The list may be empty. None
            means that the source knows nothing of them.
    """

    image: bytes | Image.Image | np.ndarray
    captions: Sequence[str] = ()
    members: Mapping[str, bytes] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    original_size: tuple[int, int] | None = None
    finished: Finished | None = None
    added: Sequence[str] | None = None
    references: Sequence[bytes | Image.Image | np.ndarray] | None = None

    def image_digest(self) -> bytes:
        """Equal for equal images under any name, which is how an update knows what it need not encode."""
        return self.finished.digest if self.finished else digest_of_image(self.image)


def digest_of_image(image: bytes | Image.Image | np.ndarray) -> bytes:
    if isinstance(image, bytes):
        return digest_of(image)
    if isinstance(image, np.ndarray):
        height = len(image)
        return digest_of(b"%d %b" % (height, image.tobytes()))
    # The same bytes look different under another orientation, profile or palette.
    appearance = [image.info.get(name) for name in ("exif", "icc_profile", "transparency")]
    description = repr((image.mode, image.size, image.getpalette(), appearance))
    return digest_of(digest_of(image.tobytes()) + description.encode())


def digest_of(data: bytes) -> bytes:
    """128 bits, with the last one set, because numpy drops the zero bytes at the end of a string."""
    return (xxhash.xxh3_128_intdigest(data) | 1).to_bytes(16)


@dataclass(slots=True)
class Record:
    """One input, as it was listed.

    Attributes:
        path: Its name, which the sample's key is made from. It must be unique within the source, and the same wherever
            the source is mounted.
        stamp: Any text that changes whenever the content does, such as a file's size and modification time. An update
            loads only the records whose stamp has changed.
        load: Reads the content. It runs on a worker thread. If it raises `Rejected`, the input is counted as a reject
            and the build goes on.
        size: Roughly how many bytes the content has, by which the build bounds its memory.
        label: The number of its class, or the class's id, such as a folder's name.
        repeats: How many times an epoch delivers the sample.
        key: Set only for a sample that has a key already.
        is_position: Whether the path is only a position, such as a row's number. If its sample is removed, another
            picture may then take its place.
    """

    path: str
    stamp: str
    load: Callable[[], Content]
    size: int = 0
    label: int | str | None = None
    repeats: int = 1
    key: str | None = None
    is_position: bool = False

    def at_position(self) -> "Record":
        return replace(self, is_position=True)

    @classmethod
    def holding(
        cls, path: str, stamp: str, content: Content, size: int = 0, label: int | str | None = None
    ) -> "Record":
        """A record of content that has been read already. Unlike a lambda, this can be sent to another machine."""
        return cls(path, stamp, partial(_return, content), size, label)

    @classmethod
    def rejected(cls, path: str, rejected: Rejected) -> "Record":
        """A record of an input that is known to be bad, so that it is counted and listed among the rejects."""
        return cls(path, rejected.reason, partial(_raise, rejected.reason, rejected.detail))


def _return(content: Content) -> Content:
    return content


def _raise(reason: str, detail: str) -> NoReturn:
    raise Rejected(reason, detail)


class LazyRecords(Sequence[Record]):
    """A sequence of records that are made on demand, so that millions of inputs cost no object each.

    Args:
        count: How many records there are.
        make: Makes the record at a position.
    """

    def __init__(self, count: int, make: Callable[[int], Record]) -> None:
        self._positions = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Record]:
        return map(self._make, self._positions)

    @overload
    def __getitem__(self, at: int) -> Record: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Record]: ...
    def __getitem__(self, at: int | slice) -> Record | Sequence[Record]:
        if isinstance(at, slice):
            return [self._make(position) for position in self._positions[at]]
        return self._make(self._positions[at])


class Source(ABC):
    """Lists the inputs of a build. To build from anything, subclass this and write `records`:

        import shardwriter
        from functools import partial
        from pathlib import Path
        from shardwriter.sources import Content, Record, Rejected, Source

        class Scans(Source):
            def records(self):
                return [
                    Record(path.name, stamp=str(path.stat().st_mtime_ns), load=partial(load_scan, path))
                    for path in sorted(Path("photos").glob("*.jpg"))
                ]

        def load_scan(path):
            if path.name.startswith("draft"):
                raise Rejected("draft", f"{path.name} is not final")
            return Content(path.read_bytes(), captions=["a scan"])

        shardwriter.build(Scans("scans"), "scans/", size=256)

    The attributes are optional. Set them in the class, in `__init__`, or in `records` before it returns.

    Attributes:
        name: Part of every key, so that two sources may have the same paths.
        kind: What the summary calls the source.
        remote: Whether loading waits on a network, so that many loads should be in flight.
        total: How many records an iterator will give, for the progress bar.
        classes: Each class's name by its id, in the order of their numbers. Without this, the ids that records have
            as labels are numbered as they appear.
        metadata_types: "number", "string" or "boolean" by key. Without this, the first samples tell them.
        split: The split that was chosen, if the source has any.
        notes: Counts for the summary, by what they count.
        paths_may_repeat: Set it to False if they cannot. The build then need not remember every path of an iterator.
        captions_are_classes: Whether an image without a caption gets its class's name as one.
        has_references: Whether its contents have `references`, which a build then stores.
    """

    kind = "custom source"
    remote = False
    paths_may_repeat = True
    captions_are_classes = False
    has_references = False

    # The rest of the class attributes serve the built-in sources.
    follows: frozenset[str] = frozenset()  # which it follows of the options that `check_use` asks about
    root = ""  # the folder that its paths start from, if there is one
    may_bring_keys = True  # whether a record may have a `key`, which another source's sample may have too
    archives: Archives | None = None  # as they were listed
    lies_in_archives = False  # whether it reads nothing but those, and the tables and folders that options name

    def __init__(self, name: str) -> None:
        self.name = name
        self.total: int | None = None
        self.classes: Mapping[str, str] = {}
        self.metadata_types: dict[str, str] = {}
        self.split: str | None = None
        self.notes: Counter[str] = Counter()

    @abstractmethod
    def records(self) -> Sequence[Record] | Iterator[Record]:
        """Lists the inputs. A build calls this once.

        Return a sequence, sorted by path, if you can: it is shuffled as a whole. An iterator is read in its own order
        and shuffled only within each shard.
        """

    @property
    def description(self) -> str:
        return f"{self.kind}, split {self.split}" if self.split else self.kind

    def check_unchanged(self) -> None:
        """Called just before a dataset is published. It raises if the source has changed since it was listed."""
        if self.archives:
            store, files = self.archives
            store.check_unchanged(*files)

    def other_paths(self) -> Iterable[str]:
        """The paths of files that the source has seen and made no records of, such as those of other splits."""
        return ()

    def also_reads(self, path: str) -> bool:
        """Whether it uses this file from the folder of its `archives`, which then does not count as skipped."""
        return False

    def advice_on(self, option: str) -> str:
        """What a user could do about an option that it does not follow, if anything."""
        return ""


class Indexable(Protocol):
    """A map-style dataset, such as torch's, which need not have `__iter__`."""

    def __getitem__(self, index: int, /) -> object: ...


SourceLike: TypeAlias = Location | Source | Iterable[object] | Indexable
"""What a user may give as a source. An iterable holds either dicts, which are samples, or several sources."""


def classes_named(names: Iterable[str]) -> list[tuple[str, str]]:
    """Ids and names. ImageNet's names are not unique, so a name that comes again gets its number in its id."""
    classes, seen = [], set()
    for number, name in enumerate(names):
        class_id = f"{name} ({number})" if name in seen else name
        classes.append((class_id, name))
        seen.add(name)
    return classes


def in_order(class_ids: Iterable[str]) -> list[str]:
    """Sorted, and by value if all are numbers, so that the folder 10 is not class 2."""
    ids = sorted(set(class_ids))
    return sorted(ids, key=int) if all(map(str.isdecimal, ids)) else ids


def load_flagged(load: Callable[[], Content], flag: bool) -> Content:
    """With metadata that says whether it is a regularisation image. A sample that is one already stays one."""
    content = load()
    return replace(content, metadata={**content.metadata, REGULARISATION: flag or is_regularisation(content.metadata)})
