"""Millions of short texts, at a fraction of the memory that a list of them takes."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload


class PackedTexts(Sequence[str]):
    def __init__(self) -> None:
        self._bytes = bytearray()  # end to end
        self._bounds = array("q", [0])

    def append(self, text: str) -> None:
        self._bytes += text.encode("utf-8", "surrogatepass")
        self._bounds.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def at(self, positions: Iterable[int]) -> Iterator[str]:
        packed, bounds = self._bytes, self._bounds
        return (packed[bounds[at] : bounds[at + 1]].decode("utf-8", "surrogatepass") for at in positions)

    def __iter__(self) -> Iterator[str]:
        return self.at(range(len(self)))

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[str]: ...
    def __getitem__(self, at: int | slice) -> str | Sequence[str]:
        """Positions count from the start only."""
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        return self._bytes[self._bounds[at] : self._bounds[at + 1]].decode("utf-8", "surrogatepass")
