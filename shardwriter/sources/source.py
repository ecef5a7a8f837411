"""What a source is: something that lists cheap records, each of which can load its content."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash
from PIL import Image


@dataclass(slots=True)
class Content:
    image: bytes | Image.Image
    captions: Sequence[str] = ()
    members: Mapping[str, bytes] = field(default_factory=dict)  # by suffix, such as "depth.npy"
    metadata: Mapping[str, Any] = field(default_factory=dict)  # what JSON can hold

    def image_digest(self) -> str:
        """Equal for equal images under any name, which is how an update knows what it need not encode."""
        image = self.image
        if isinstance(image, bytes):
            return xxhash.xxh3_128_hexdigest(image)
        digest = xxhash.xxh3_128(image.tobytes())
        about = [image.info.get(name) for name in ("exif", "icc_profile", "transparency")]
        digest.update(repr((image.mode, image.size, image.getpalette(), about)).encode())
        return digest.hexdigest()


@dataclass(slots=True)
class Record:
    path: str  # unique within the source, and the same wherever the source is mounted
    stamp: str  # changes whenever the content does
    load: Callable[[], Content]  # runs on a worker thread; raises Rejected for a bad input
    size: int = 0  # roughly the bytes that `load` holds
    label: int | str | None = None  # a number, or the name of a class


class Source(ABC):
    """Subclass this to build from anything."""

    kind = "custom source"  # what the summary says it was taken for
    remote = False  # whether loading waits on a network, so that many loads should be in flight

    def __init__(self, name: str) -> None:
        self.name = name  # part of every key
        self.total: int | None = None  # how many records a stream will give, if that is known
        self.class_names: Sequence[str] = ()  # in label order, if known before the records
        self.notes: Counter[str] = Counter()  # counts for the summary

    @abstractmethod
    def records(self) -> Sequence[Record] | Iterator[Record]:
        """Called once. A sequence, sorted by path, is shuffled as a whole. A stream is read in its
        own order and shuffled within each shard."""
