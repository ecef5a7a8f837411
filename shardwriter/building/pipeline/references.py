"""One input's references under one geometry: their sizes, their files, and their pixels if anything needs those."""

from collections.abc import Generator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from shardwriter.building.stored.samples import StoredSample
from shardwriter.errors import Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.references import CHECKSUM_FACT, MOST_REFERENCES, pack_files, size_facts, sizes_from
from shardwriter.format.sample import fact_column
from shardwriter.imaging import codec, formats
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.imaging.references import ReferenceGeometry
from shardwriter.options import BuildOptions, SampleOptions
from shardwriter.sources import Content
from shardwriter.sources.references import BAD_REFERENCE, NO_REFERENCE
from shardwriter.sources.source import digest_of_image

_FACT_BITS = 31  # An index holds a fact as an int32.


class FittedReferences:
    """Raises Rejected, from any method, if a reference cannot be used.

    Attributes:
        facts: Their sizes, and a checksum of the inputs by which an update knows that they are the same.
    """

    def __init__(
        self, content: Content, image: Picture, placement: Placement, geometry: Geometry, options: BuildOptions
    ) -> None:
        self._geometry, self._quality = geometry, options.quality
        self._inputs = content.references or ()
        if len(self._inputs) > MOST_REFERENCES:
            raise Rejected("too many references", f"it has {len(self._inputs)}, and the limit is {MOST_REFERENCES}")
        self._pictures = []
        for number, one in enumerate(self._inputs):
            with _blaming(number):
                self._pictures.append(Picture(one))

        earlier = content.finished.more_facts if content.finished else {}
        if content.references is None and CHECKSUM_FACT not in earlier and not options.optional_references:
            raise Rejected(NO_REFERENCE, "its source has none; --optional-references keeps it so")
        # A copy of one of our datasets leaves them as they are, unless it resizes the images or is told to.
        self._are_fitted = (
            CHECKSUM_FACT in earlier and placement == Placement.whole(image.size) and not options.reference_size
        )
        if self._are_fitted:
            self._placements = [Placement.whole(picture.size) for picture in self._pictures]
            self.facts = size_facts(sizes_from(earlier.__getitem__)) | {CHECKSUM_FACT: earlier[CHECKSUM_FACT]}
            return
        fitting = ReferenceGeometry.of(geometry, options.reference_size)
        self._placements = []
        for number, picture in enumerate(self._pictures):
            with _blaming(number):
                self._placements.append(fitting.place(picture.size, image.size, placement))
        of_inputs = checksum(b"".join(map(digest_of_image, self._inputs))) % 2**_FACT_BITS
        self.facts = size_facts([one.size for one in self._placements]) | {CHECKSUM_FACT: of_inputs}

    @property
    def count(self) -> int:
        return len(sizes_from(self.facts.__getitem__))

    def are_those_of(self, stored: StoredSample) -> bool:
        """Whether a stored sample of the same image was made from the same references."""
        if CHECKSUM_FACT not in stored.index.more_facts:
            return False
        return bool(stored.index.rows[fact_column(CHECKSUM_FACT)][0] == self.facts[CHECKSUM_FACT])

    @cached_property
    def pixels(self) -> list[np.ndarray]:
        rendered = []
        for number, (picture, placement) in enumerate(zip(self._pictures, self._placements)):
            with _blaming(number):
                rendered.append(picture.render(placement, self._geometry))
        return rendered

    def packed(self, image_format: str) -> bytes:
        files = []
        for number in range(len(self._pictures)):
            with _blaming(number):
                untouched = self._untouched(number, image_format)
            files.append(untouched or codec.encode(self.pixels[number], image_format, self._quality))
        return pack_files(files, image_format)

    def _untouched(self, number: int, image_format: str) -> bytes | None:
        """As with the image, a file that needs no change is not compressed again."""
        file, picture = self._inputs[number], self._pictures[number]
        wants_smaller_files = image_format != "png" and self._quality < SampleOptions.quality
        if wants_smaller_files or self._placements[number] != Placement.whole(picture.size):
            return None
        if self._are_fitted and isinstance(file, bytes) and formats.member_suffix(file) == image_format:
            return file
        return picture.untouched(image_format)


@contextmanager
def _blaming(number: int) -> Generator[None]:
    try:
        yield
    except Rejected as rejected:
        raise Rejected(BAD_REFERENCE, f"reference {number}, counted from 0: {rejected}") from rejected
