"""What `export` asks of each tool's layout."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from shardwriter.commands.samples import Opened
from shardwriter.format.sample import Facts

Files = dict[str, bytes]
CROP = "original_size and crop_top_left"


class Converted(NamedTuple):
    files: Files
    left_out: list[str]  # what the sample has in the members that were read, and the files do not


class Layout(Protocol):
    members: tuple[str, ...]  # those that it reads. `export` counts all others as left out.

    def convert(self, number: int, sample: Opened) -> Converted:
        """Runs on any thread. Raises Rejected for a sample that does not decode."""

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        """The files that describe the others, each in parts. The last one marks a whole export."""

    def left_out(self) -> Counter[str]:
        """What had to be left out because other samples lack it, once all are converted."""

    def advice(self) -> list[str]:
        """How to train on it, once all are converted."""


def was_fitted(facts: Facts) -> bool:
    """Whether the stored image alone does not tell its original size and its crop."""
    return (facts.original_width, facts.original_height) != (facts.width, facts.height)
