"""A listing of files, and a way to read each."""

import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator

from shardwriter.errors import Rejected
from shardwriter.imaging.formats import MAX_FILE_BYTES

Read = Callable[[], bytes]


def clean_path(name: str) -> str:
    """One spelling for a path, whichever system wrote it."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)
    if "\\" in name or "./" in name or "//" in name or name.startswith("/"):
        name = "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))
    return name


def check_file_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Rejected("too large", f"{name} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")


class Tree(ABC):
    """Files go by their numbers. The listing is columns, so a file costs little more than its name."""

    kind: str
    remote: bool
    sequential = False  # whether images can only be read in order, through `stream`

    def __init__(self) -> None:
        self._names, self._ends = bytearray(), array("q", [0])
        self.sizes, self.stamps = array("q"), array("Q")
        self._all_clean = True

    def __len__(self) -> int:
        return len(self.sizes)

    def add(self, name: str, size: int, stamp: int) -> None:
        self._names += name.encode(errors="surrogatepass")
        self._all_clean &= clean_path(name) == name
        self._ends.append(len(self._names))
        self.sizes.append(size)
        self.stamps.append(stamp)

    def stored_name(self, file: int) -> str:
        return self._names[self._ends[file] : self._ends[file + 1]].decode(errors="surrogatepass")

    def path(self, file: int) -> str:
        return self.stored_name(file) if self._all_clean else clean_path(self.stored_name(file))

    @abstractmethod
    def reader(self, file: int) -> Read:
        """It can be called on any thread, or sent to another machine. It raises Rejected for a bad file."""

    def stream(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Read]]:
        """The wanted files in the tree's own order."""
        return ((file, self.reader(file)) for file in range(len(self)) if wanted(file))
