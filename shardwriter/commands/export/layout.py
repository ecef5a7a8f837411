"""What `export` asks of each tool's layout. No layout has a place for everything, so each says what it left out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from shardwriter.format.sample import Facts
from shardwriter.format.stored_samples import StoredSample

Files = dict[str, bytes]  # by their names in the export
CROP_FIELDS = "original_size and crop_top_left"
_LONGEST_NAME = 50


class Converted(NamedTuple):
    files: Files
    left_out: list[str]  # what the sample has in the fields that were read, and the files do not


class Layout(Protocol):
    fields: Sequence[str]  # the pictures and arrays that it reads. `export` counts all others as left out.
    takes_resolutions: bool  # whether it has a place for more than the largest

    def convert(self, number: int, sample: StoredSample) -> Converted:
        """Runs on any thread. Raises Rejected for a sample that does not decode."""

    def last_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        """The name and the parts of each file that describes the others. The last one marks a whole export."""

    def left_out(self) -> Counter[str]:
        """What had to be left out because other samples lack it, once all are converted."""

    def advice(self) -> list[str]:
        """How to train on the export, once all samples are converted."""


def numbered_name(number: int, sample: StoredSample) -> str:
    """A safe name for a sample's files, without a suffix. The number keeps apart sources that had the same name."""
    file_name = sample.source.rpartition("/")[2]
    without_suffix = file_name.rsplit(".", 1)[0]
    safe_name = re.sub(r"[^\w-]+", "_", without_suffix)[:_LONGEST_NAME]
    return f"{number:06d}_{safe_name}"


def was_fitted(facts: Facts) -> bool:
    """Whether the image was resized or cropped, so that the file alone does not tell its original size."""
    return (facts.original_width, facts.original_height) != (facts.width, facts.height)
