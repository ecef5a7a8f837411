"""One source image: measured from its header, and decoded no larger than the result needs.

Making a `Picture` reads only the header, which gives the upright size. From that, `geometry.py` works out a
`Placement`, and `render` then makes the pixels. A "plain" file is an upright, opaque JPEG or PNG of 8 bits, which most
are. Those take a fast path that never opens them with Pillow.
"""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardwriter.errors import Rejected, one_line
from shardwriter.imaging import colour, exif, formats, jpeg, png
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.memory_budget import decoding
from shardwriter.imaging.profiles import profile_of
from shardwriter.imaging.resize import Box, centre_on, resize

_ASPECT_TOLERANCE = 0.02  # between a companion and its image


class _Turn(NamedTuple):
    """What makes the stored pixels upright, in this order."""

    mirror: bool = False  # left to right
    flip: bool = False  # top to bottom
    transpose: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self.mirror:
            pixels = pixels[:, ::-1]
        if self.flip:
            pixels = pixels[::-1]
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels


_UPRIGHT = _Turn()
_TURN_OF_ORIENTATION = {
    2: _Turn(mirror=True),
    3: _Turn(mirror=True, flip=True),
    4: _Turn(flip=True),
    5: _Turn(transpose=True),
    6: _Turn(flip=True, transpose=True),
    7: _Turn(mirror=True, flip=True, transpose=True),
    8: _Turn(mirror=True, transpose=True),
}
# An image is first shrunk by averaging only down to this multiple of the result, so that the chosen
# filter decides how sharp the result is.
_OVERSAMPLING = 2
_MOST_SHRINK = 8  # A JPEG decodes at 1/2, 1/4 or 1/8 of its size.
# Above this, an image takes a share of the memory budget, and is shrunk first even if its decoder cannot do that.
_LARGE_PIXELS = 4_000_000
# Bytes for each pixel that decoding and resizing hold at their peak.
_PILLOW_BYTES = 14
_JPEG_BYTES = 9  # for each decoded pixel
_PROGRESSIVE_JPEG_BYTES = 6  # more, for each stored pixel, since all coefficients are kept until the last scan


class Picture:
    """Raises Rejected, from any method, for an image that cannot be used."""

    def __init__(self, source: bytes | Image.Image | np.ndarray, plain_size: Size | None = None) -> None:
        """With `plain_size`, the image is known to be upright sRGB of that size, and no header is read."""
        self._source = source
        self._turn = _UPRIGHT
        self._plain: formats.Header | None = None
        self._opened: Image.Image | None = None
        self._transform: colour.Transform | None = None
        self._kept: tuple[np.ndarray, int, colour.Transform | None] | None = None
        self.keeps_pixels = False  # Whether the first `render` decodes for the later ones, which must be no larger.
        self.broken_profile = False
        self.size: Size  # upright
        if isinstance(source, np.ndarray):
            self.size = source.shape[1], source.shape[0]
        elif plain_size:
            self.size = plain_size
        else:
            if isinstance(source, bytes):
                self._plain = jpeg.header(source) or png.header(source)
            self.size = self._plain.size if self._plain else self._read_header()
        formats.check_size(*self.size)
        if self._plain and self._plain.profile:
            self._use_profile(self._plain.profile, "L" if self._plain.grey else "RGB")

    def text(self, key: str) -> str:
        """The text of a PNG's chunk with this keyword, or "" if there is none."""
        source = self._source
        if isinstance(source, np.ndarray):
            return ""
        if not isinstance(source, bytes):
            value = source.info.get(key)
            return value.strip() if isinstance(value, str) else ""
        if not png.may_have_text(source, key):
            return ""
        # `info` has the chunks before the pixels. `text` has those after them too, and decodes the image to get there.
        with _rejecting():
            return str(self._image.info.get(key) or getattr(self._image, "text", {}).get(key, "")).strip()

    def alpha(self) -> "Picture":
        """The transparency as a grey picture, in which opaque is 255."""
        if isinstance(self._source, np.ndarray) or not self._image.has_transparency_data:
            return Picture(np.full((self.size[1], self.size[0], 1), 255, np.uint8))
        with _rejecting():
            alpha = Picture(colour.with_alpha(self._image).getchannel("A"), self.size)
        alpha._turn = self._turn
        return alpha

    def untouched(self, image_format: str) -> bytes | None:
        """The file without its metadata, if it is sound, of that format, and upright sRGB already."""
        if self._transform or self._turn != _UPRIGHT:
            return None
        if image_format == "jpg":
            return self._untouched_jpeg()
        if image_format == "png":
            return self._untouched_png()
        return None

    def _untouched_jpeg(self) -> bytes | None:
        data = self._jpeg
        stripped = jpeg.strip(data) if data else None
        if stripped is None:
            return None
        # The smallest scale still decodes every compressed bit, so it finds any damage.
        shrink = _MOST_SHRINK if min(self.size) >= 64 else 1
        with decoding(self._cost(_MOST_SHRINK)):
            pixels = jpeg.decode(stripped, self.size, grey=True, shrink=shrink)
        return None if pixels is None else stripped

    def _untouched_png(self) -> bytes | None:
        if not self._plain or self._jpeg or not isinstance(self._source, bytes):
            return None
        with decoding(self._cost(1)):
            stripped = png.strip(self._source)
            return stripped if png.is_sound(stripped, self._plain) else None

    def render(self, placement: Placement, geometry: Geometry) -> np.ndarray:
        # Turning and, on the fast paths, colour conversion come after the resize, where there are fewer pixels.
        formats.check_size(*placement.size)
        shrink = _shrink_for(min(self.size[0] / placement.resized[0], self.size[1] / placement.resized[1]))
        width, height = placement.window
        window = (height, width) if self._turn.transpose else (width, height)
        with decoding(self._cost(shrink)):
            pixels, shrink, transform = decoded = self._kept or self._decode(shrink, geometry)
            self._kept = decoded if self.keeps_pixels else None
            pixels = resize(pixels, window, geometry.filter, self._stored_box(placement, shrink))
        pixels = np.ascontiguousarray(self._turn.apply(pixels))
        if transform:
            pixels = colour.as_pixels(colour.apply_transform(colour.as_image(pixels), transform))
        return centre_on(pixels, placement.size, geometry.canvas_colour)

    @property
    def _image(self) -> Image.Image:
        if self._opened is None:
            assert not isinstance(self._source, np.ndarray)
            with _rejecting():
                self._opened = formats.open_image(self._source) if isinstance(self._source, bytes) else self._source
        return self._opened

    @property
    def _jpeg(self) -> bytes | None:
        """The file, if it is one that the fast decoder takes."""
        data = self._source
        if not isinstance(data, bytes) or not data.startswith(jpeg.SIGNATURE):
            return None
        return data if self._plain or self._image.mode in ("RGB", "L") else None

    def _read_header(self) -> Size:
        image = self._image
        formats.check_size(*image.size)
        self._turn = _TURN_OF_ORIENTATION.get(self._orientation(), _UPRIGHT)
        with _rejecting():
            profile = profile_of(image, self._source if isinstance(self._source, bytes) else None)
        if profile:
            self._use_profile(profile, colour.colour_space(image))
        return (image.height, image.width) if self._turn.transpose else image.size

    def _use_profile(self, profile: bytes, space: str) -> None:
        try:
            self._transform = colour.transform_for(profile, space)
        except (colour.BrokenProfile, TypeError):
            self.broken_profile = True

    def _orientation(self) -> int:
        if not isinstance(self._source, bytes):
            return exif.orientation_of(self._image)
        if self._image.format == "TIFF":
            return 1  # Pillow turns these itself
        return exif.orientation_of(self._source, self._image)

    def _decode(self, shrink: int, geometry: Geometry) -> tuple[np.ndarray, int, colour.Transform | None]:
        """The pixels, how far they are shrunk, and the colour conversion that is still to do."""
        if isinstance(self._source, np.ndarray):
            return self._source, 1, None
        if data := self._jpeg:
            found = self._plain or formats.Header(self._image.size, self._image.mode == "L")
            pixels = jpeg.decode(data, found.size, found.grey, shrink)
            if pixels is not None:
                return pixels, shrink, self._transform
        elif self._plain and isinstance(self._source, bytes) and self.size[0] * self.size[1] < _LARGE_PIXELS:
            pixels = png.decode(png.strip(self._source), self._plain.grey)
            if pixels is not None:
                return pixels, 1, self._transform
        shrink = shrink if self.size[0] * self.size[1] > _LARGE_PIXELS else 1
        with _rejecting():
            image = colour.to_srgb(self._image, self._transform, geometry.background)
            self._opened = None  # it holds the whole image
            return colour.as_pixels(image.reduce(shrink) if shrink > 1 else image), shrink, None

    def _cost(self, shrink: int) -> int:
        """Roughly the bytes that decoding and resizing hold at their peak, or 0 where that is too few to count."""
        pixels = self.size[0] * self.size[1]
        if pixels < _LARGE_PIXELS:
            return 0
        if not self._jpeg:
            return _PILLOW_BYTES * pixels
        cost = _JPEG_BYTES * pixels // shrink**2
        if self._image.info.get("progressive"):
            cost += _PROGRESSIVE_JPEG_BYTES * pixels
        return cost

    def _stored_box(self, placement: Placement, shrink: int) -> Box:
        """The placement's window, in the pixels as the file stores them and the decoder shrinks them."""

        def edges(axis: int, is_reversed: bool) -> tuple[float, float]:
            """Along an axis of the upright image: 0 is its width, and 1 its height."""
            resized, start, length = placement.resized[axis], placement.corner[axis], placement.window[axis]
            if is_reversed:
                start = resized - start - length
            stored = self.size[axis]
            return start * stored / resized / shrink, (start + length) * stored / resized / shrink

        across, down = (1, 0) if self._turn.transpose else (0, 1)
        left, right = edges(across, self._turn.mirror)
        top, bottom = edges(down, self._turn.flip)
        return left, top, right, bottom


def _shrink_for(reduction: float) -> int:
    """The largest of 1, 2, 4 and 8 by which an image may be shrunk before it is resized."""
    shrink = 1
    while shrink < _MOST_SHRINK and 2 * shrink * _OVERSAMPLING <= reduction:
        shrink *= 2
    return shrink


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


def has_same_aspect(size: Size, image: Size) -> bool:
    (own_width, own_height), (width, height) = size, image
    return abs(own_width * height - own_height * width) <= _ASPECT_TOLERANCE * (own_height * width)


def fit_companion(name: str, own: Picture, image: Size, placement: Placement, geometry: Geometry) -> np.ndarray:
    """A conditioning image or a mask, resized and cropped with its image, whose size is `image`.

    It may have any size, as long as it has the image's shape. A mask comes out with one channel."""
    (own_width, own_height), (width, height) = own.size, image
    if not has_same_aspect(own.size, image):
        raise Rejected("another shape", f"it is {own_width}x{own_height}, and the image is {width}x{height}")
    pixels = own.render(placement, replace(geometry, background=(0, 0, 0)))
    if name == "mask" and pixels.shape[2] == 3:
        pixels = colour.as_pixels(colour.as_image(pixels).convert("L"))
    return pixels
