"""One source image: measured from its header, and decoded no larger than the result needs."""

from collections.abc import Generator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from shardwriter.errors import Rejected, one_line
from shardwriter.imaging import colour, formats, jpeg
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.resize import Box, centre_on, resize

# What makes each EXIF orientation upright: mirror left to right, mirror top to bottom, then transpose.
_TURNS = {
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}
_UPRIGHT = (False, False, False)
# A JPEG is decoded at reduced scale only down to this multiple of the result, so that the chosen
# filter, and not the decoder's averaging, decides how sharp the result is.
_OVERSAMPLING = 2


class Picture:
    """Raises Rejected, from any method, for an image that cannot be used."""

    def __init__(self, source: bytes | Image.Image) -> None:
        data = source if isinstance(source, bytes) and source.startswith(jpeg.SIGNATURE) else None
        with _rejecting():
            image = self._image = formats.open_image(source) if isinstance(source, bytes) else source
            formats.check_size(*image.size)
            self._jpeg = data if image.mode in ("RGB", "L") else None
            if not data:
                image.load()  # A PNG's EXIF may follow its pixels, and loading turns a TIFF upright.
        self._turn = _TURNS.get(_orientation(image), _UPRIGHT)
        self.size: Size = (image.height, image.width) if self._turn[2] else image.size
        self.broken_profile = False
        self._transform = None
        if profile := image.info.get("icc_profile"):
            try:
                self._transform = colour.transform_for(profile, colour.colour_space(image))
            except (colour.BrokenProfile, TypeError):
                self.broken_profile = True

    def untouched_jpeg(self, placement: Placement) -> bytes | None:
        """The file without its metadata, if it is a sound JPEG whose pixels need no change."""
        if not self._jpeg or self._transform or self._turn != _UPRIGHT or placement != Placement.whole(self.size):
            return None
        stripped = jpeg.strip(self._jpeg) if b"\xff\xd9" in self._jpeg else self._jpeg
        # The smallest scale still decodes every compressed bit.
        sound = jpeg.decode(stripped, self.size, grey=True, shrink=8 if min(self.size) >= 64 else 1)
        return None if sound is None else stripped

    def render(self, placement: Placement, geometry: Geometry) -> np.ndarray:
        # Turning and colour conversion come after the resize, where there are fewer pixels.
        formats.check_size(*placement.size)
        mirror, flip, transpose = self._turn
        reduction = min(self.size[0] / placement.resized[0], self.size[1] / placement.resized[1])
        shrink = next((k for k in (8, 4, 2) if reduction >= k * _OVERSAMPLING), 1)
        pixels = self._jpeg and jpeg.decode(self._jpeg, self._image.size, self._image.mode == "L", shrink)
        transform = self._transform
        if not isinstance(pixels, np.ndarray):
            with _rejecting():
                pixels = colour.to_srgb(self._image, transform, geometry.background)
            shrink, transform = 1, None

        window = placement.window
        window = (window[1], window[0]) if transpose else window
        pixels = resize(pixels, window, geometry.filter, self._stored_box(placement, shrink))
        pixels = pixels[:: -1 if flip else 1, :: -1 if mirror else 1]
        pixels = np.ascontiguousarray(pixels.swapaxes(0, 1) if transpose else pixels)
        if transform:
            pixels = colour.as_pixels(colour.apply_transform(colour.as_image(pixels), transform))
        return centre_on(pixels, placement.size, geometry.canvas_colour)

    def _stored_box(self, placement: Placement, shrink: int) -> Box:
        """The placement's window, in the pixels as the file stores them and the decoder shrinks them."""
        mirror, flip, transpose = self._turn
        edges = []
        for axis, reverse in zip((1, 0) if transpose else (0, 1), (mirror, flip)):
            resized, start, length = placement.resized[axis], placement.corner[axis], placement.window[axis]
            start = resized - start - length if reverse else start
            edges.append([edge * self.size[axis] / resized / shrink for edge in (start, start + length)])
        (left, right), (top, bottom) = edges
        return left, top, right, bottom


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image with unreadable EXIF as it is stored.
        return 1


@contextmanager
def _rejecting() -> Generator[None]:
    """Pillow's decoders report bad data through many kinds of exception."""
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Exception as error:
        too_large = "too large" in str(error).lower() or "too much memory" in str(error).lower()
        raise Rejected("too large" if too_large else "truncated or damaged", one_line(error)) from error
