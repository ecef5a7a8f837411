"""A tree is a listing of files, and a way to read each.

The listing is made once, and a file then goes by its number in it. Reading is separate: `reader` gives a small function
that a build calls later, on another thread or machine. A compressed tar cannot be read that way, so it is `sequential`,
and `stream` hands its files over in the order in which they lie.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.sources.packed import PackedTexts, Runs, appended
from shardwriter.storage.hidden import is_system_file

Read = Callable[[], bytes]

HIDDEN_IMAGES = "hidden images skipped"
# No photo packs this well, and a few such files would fill the memory from an archive of kilobytes.
LARGE_MEMBER_BYTES, MAX_PACKING_RATIO = 64 << 20, 100


def clean_path(name: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    if not name.isascii():
        # In Shift JIS, GBK and Big5, a backslash after a byte that is not ASCII is half of a character.
        name = re.sub(r"(?<=[\udc80-\udcff])\\", "%5C", unicodedata.normalize("NFC", name))
    if "\\" in name or "./" in name or "//" in name or name.startswith("/"):
        name = "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
    return name


def stem_of(path: str) -> str:
    """The path without its extension."""
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path


def check_file_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Rejected("too large", f"{name} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")


def check_packed_size(name: str, size: int, packed: int) -> None:
    check_file_size(name, size)
    if size > LARGE_MEMBER_BYTES and size > MAX_PACKING_RATIO * packed:
        raise Rejected(
            "too large",
            f"{name} unpacks to {size:,} bytes, over {MAX_PACKING_RATIO} times its packed size: unpack it first",
        )


def refusal(reason: str, detail: str) -> Read:
    """The reader of a file that is known to be bad. Calling it raises Rejected."""
    return partial(_refuse, reason, detail)


def _refuse(reason: str, detail: str) -> bytes:
    raise Rejected(reason, detail)


def is_hidden_image(path: str) -> bool:
    """Whether a hidden file is a picture of the user's, and not something that an operating system left."""
    return is_image_name(path) and not any(map(is_system_file, path.split("/")))


class Tree(ABC):
    """The listing is kept as columns, so a file costs little more memory than its name."""

    kind: str
    remote: bool
    sequential = False  # whether images can only be read in order, through `stream`

    def __init__(self) -> None:
        self._names = PackedTexts()
        self._all_clean = True  # whether `clean_path` leaves every name as it is
        self.sizes = array("i")
        self.stamps: array[int] | Runs = array("Q")  # Each changes when its file's content does.
        self.notes: Counter[str] = Counter()  # files that the listing leaves out
        self.has_garbled_names = False  # names that are not UTF-8, where no option says what they are
        self.archive_folders: set[str] = set()  # the folders that are tars

    def __len__(self) -> int:
        return len(self.sizes)

    def add(self, name: str, size: int, stamp: int) -> None:
        self._names.append(name)
        self._all_clean &= clean_path(name) == name
        self.sizes = appended(self.sizes, size)
        self.stamps.append(stamp)

    def note_garbled(self) -> None:
        self.has_garbled_names = True
        self.notes["names that are not UTF-8, which --name-encoding would spell rightly"] += 1

    def stored_name(self, file: int) -> str:
        return self._names[file]

    def path(self, file: int) -> str:
        return self._names[file] if self._all_clean else clean_path(self._names[file])

    def paths(self, files: np.ndarray) -> Iterator[str]:
        """Like `path` for each, and faster."""
        names = self._names.at(np.ascontiguousarray(files).data)
        return names if self._all_clean else map(clean_path, names)

    @abstractmethod
    def reader(self, file: int) -> Read:
        """It can be called on any thread, or sent to another machine. It raises Rejected for a bad file."""

    def stream(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Read]]:
        """The wanted files in the tree's own order."""
        return ((file, self.reader(file)) for file in range(len(self)) if wanted(file))
