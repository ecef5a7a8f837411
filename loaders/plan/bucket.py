"""A bucket is all that the samples of one batch must have in common.

That is the image's size, and in a dataset that has them also the resolution and the sizes of the references. The plan
knows a bucket only by its number among the sorted buckets.

So that numpy can sort many samples by bucket, a size is packed into one number, its *size code*. A whole bucket is
then a row of numbers, which sorts as the `Bucket` itself does.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwriter.format.table import ANY_SIZE
from shardwriter.imaging.buckets import Size

NO_RESOLUTION = 0  # that of a dataset which was made without --resolutions
NO_REFERENCE = 0  # in place of a size code, where a sample has fewer references than another


class Bucket(NamedTuple):
    """The size comes last, so that buckets which differ only in it are neighbours and can be merged into one."""

    resolution: int
    references: tuple[Size, ...]
    size: Size

    @property
    def pixels(self) -> int:
        """Those of a sample's image and references together. An image of any size counts as none."""
        return sum(width * height for width, height in (self.size, *self.references))

    def __str__(self) -> str:
        text = "x".join(map(str, self.size))
        if self.resolution != NO_RESOLUTION:
            text += f" at resolution {self.resolution}"
        if self.references:
            text += " with references of " + " and ".join(f"{width}x{height}" for width, height in self.references)
        return text


def size_code(size: Size) -> int:
    width, height = size
    return width << 32 | height


def size_of_code(code: int) -> Size:
    return code >> 32, code & 0xFFFFFFFF


ANY_SIZE_CODE = size_code(ANY_SIZE)


def bucket_codes(resolution: int, size_codes: np.ndarray, reference_codes: np.ndarray | None = None) -> np.ndarray:
    """Each sample's bucket as a row of numbers. `reference_codes` is samples × references, filled with NO_REFERENCE."""
    references = [] if reference_codes is None else [reference_codes]
    return np.column_stack([np.full(len(size_codes), resolution, np.int64), *references, size_codes])


def count_buckets(sorted_codes: np.ndarray) -> tuple[list[Bucket], np.ndarray]:
    """The buckets among these sorted rows of `bucket_codes`, and how many rows each has."""
    is_first = np.ones(len(sorted_codes), bool)
    is_first[1:] = (sorted_codes[1:] != sorted_codes[:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    buckets = [_bucket(*codes) for codes in sorted_codes[firsts].tolist()]
    return buckets, np.diff(firsts, append=len(sorted_codes))


@lru_cache(maxsize=1 << 16)  # Many shards then share one object.
def _bucket(resolution: int, *size_codes: int) -> Bucket:
    *references, image = size_codes
    reference_sizes = tuple(size_of_code(code) for code in references if code != NO_REFERENCE)
    return Bucket(resolution, reference_sizes, size_of_code(image))
