"""Millions of short texts or numbers, at a fraction of the memory that a list of them takes."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

_WIDER = {"b": "i", "i": "q"}  # array's codes for 1, 4 and 8 bytes


def appended(numbers: "array[int]", number: int) -> "array[int]":
    """The same array with one more number, or a copy with wider items if the number does not fit."""
    try:
        numbers.append(number)
    except OverflowError:
        if numbers.typecode not in _WIDER:
            raise
        return appended(array(_WIDER[numbers.typecode], numbers), number)
    return numbers


class Runs:
    """A list of numbers that seldom change from one to the next. It keeps each run of equal ones once."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._values: list[int] = []
        self._length = 0

    def append(self, value: int) -> None:
        if not self._values or value != self._values[-1]:
            self._starts.append(self._length)
            self._values.append(value)
        self._length += 1

    def __getitem__(self, at: int) -> int:
        return self._values[bisect_right(self._starts, at) - 1]


class PackedTexts(Sequence[str]):
    def __init__(self) -> None:
        self._bytes = bytearray()  # end to end
        self._bounds = array("i", [0])

    def append(self, text: str) -> None:
        self._bytes += text.encode("utf-8", "surrogatepass")
        self._bounds = appended(self._bounds, len(self._bytes))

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
