"""One source image: measured from its header, and decoded no larger than the result needs."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace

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
# An image is first shrunk by averaging only down to this multiple of the result, so that the chosen
# filter decides how sharp the result is.
_OVERSAMPLING = 2
_SHRINK_ABOVE_PIXELS = 4_000_000  # for formats whose decoder cannot shrink, where it only saves copies


class Picture:
    """Raises Rejected, from any method, for an image that cannot be used."""

    def __init__(self, source: bytes | Image.Image | np.ndarray, plain_size: Size | None = None) -> None:
        """With `plain_size`, the image is known to be upright sRGB of that size, and no header is read."""
        self._source, self._turn = source, _UPRIGHT
        self._opened: Image.Image | None = None
        self._transform: colour.Transform | None = None
        self.broken_profile = False
        if isinstance(source, np.ndarray):
            plain_size = source.shape[1], source.shape[0]
        self._plain = (
            (jpeg.header(source) or png.header(source)) if isinstance(source, bytes) and not plain_size else None
        )
        self.size: Size = plain_size or (self._plain.size if self._plain else self._read_header())
        formats.check_size(*self.size)
        if self._plain and self._plain.profile:
            self._use_profile(self._plain.profile, "L" if self._plain.grey else "RGB")

    def text(self, key: str) -> str:
        """A PNG's text chunk."""
        source = self._source
        if isinstance(source, Image.Image):
            return value.strip() if isinstance(value := source.info.get(key), str) else ""
        if not isinstance(source, bytes) or not source.startswith(png.SIGNATURE) or b"Xt" + key.encode() not in source:
            return ""
        with _rejecting():
            return str(self._image.info.get(key) or getattr(self._image, "text", {}).get(key, "")).strip()

    def alpha(self) -> "Picture":
        """Opaque is 255."""
        if isinstance(self._source, np.ndarray) or not self._image.has_transparency_data:
            return Picture(np.full((1, 1, 1), 255, np.uint8))
        with _rejecting():
            alpha = Picture(colour.with_alpha(self._image).getchannel("A"), self.size)
        alpha._turn = self._turn
        return alpha

    def untouched(self, image_format: str) -> bytes | None:
        """The file without its metadata, if it is sound, of that format, and upright sRGB already."""
        data = self._jpeg
        if self._transform or self._turn != _UPRIGHT:
            return None
        if image_format == "png" and self._plain and not data and isinstance(self._source, bytes):
            with decoding(self._cost(1)):
                return stripped if png.is_sound(stripped := png.strip(self._source), self._plain) else None
        if image_format != "jpg" or not data:
            return None
        if (bare := jpeg.strip(data)) is None:
            return None
        with decoding(self._cost(8)):  # The smallest scale still decodes every compressed bit.
            sound = jpeg.decode(bare, self.size, grey=True, shrink=8 if min(self.size) >= 64 else 1)
        return None if sound is None else bare

    def render(self, placement: Placement, geometry: Geometry) -> np.ndarray:
        # Turning and, on the fast paths, colour conversion come after the resize, where there are fewer pixels.
        formats.check_size(*placement.size)
        mirror, flip, transpose = self._turn
        reduction = min(self.size[0] / placement.resized[0], self.size[1] / placement.resized[1])
        shrink = 1 << min(3, max(0, int(reduction / _OVERSAMPLING).bit_length() - 1))
        window = (placement.window[1], placement.window[0]) if transpose else placement.window
        with decoding(self._cost(shrink)):
            pixels, shrink, transform = self._decode(shrink, geometry)
            pixels = resize(pixels, window, geometry.filter, self._stored_box(placement, shrink))
        if self._turn != _UPRIGHT:
            pixels = pixels[:: -1 if flip else 1, :: -1 if mirror else 1]
            pixels = pixels.swapaxes(0, 1) if transpose else pixels
        pixels = np.ascontiguousarray(pixels)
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
        return (
            data
            if isinstance(data, bytes)
            and data.startswith(jpeg.SIGNATURE)
            and (self._plain or self._image.mode in ("RGB", "L"))
            else None
        )

    def _read_header(self) -> Size:
        image = self._image
        formats.check_size(*image.size)
        self._turn = _TURNS.get(self._orientation(), _UPRIGHT)
        with _rejecting():
            profile = profile_of(image, self._source if isinstance(self._source, bytes) else None)
        if profile:
            self._use_profile(profile, colour.colour_space(image))
        return (image.height, image.width) if self._turn[2] else image.size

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
        elif self._plain and isinstance(self._source, bytes) and not self._cost(shrink):
            pixels = png.decode(png.strip(self._source), self._plain.grey)
            if pixels is not None:
                return pixels, 1, self._transform
        shrink = shrink if self.size[0] * self.size[1] > _SHRINK_ABOVE_PIXELS else 1
        with _rejecting():
            image = colour.to_srgb(self._image, self._transform, geometry.background)
            self._opened = None  # it holds the whole image
            return colour.as_pixels(image.reduce(shrink) if shrink > 1 else image), shrink, None

    def _cost(self, shrink: int) -> int:
        """Roughly the bytes that decoding and resizing hold at their peak."""
        pixels = self.size[0] * self.size[1]
        if pixels < _SHRINK_ABOVE_PIXELS:
            return 0
        if not self._jpeg:
            return 14 * pixels
        return 9 * pixels // shrink**2 + 6 * pixels * bool(self._image.info.get("progressive"))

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


def fit_companion(name: str, own: Picture, image: Size, placement: Placement, geometry: Geometry) -> np.ndarray:
    """It may have any size, as long as it has the image's shape. A mask comes out with one channel."""
    wide, high = own.size[0] * image[1], own.size[1] * image[0]
    if abs(wide - high) > _ASPECT_TOLERANCE * high:
        raise Rejected("another shape", "it is {}x{}, and the image is {}x{}".format(*own.size, *image))
    pixels = own.render(placement, replace(geometry, background=(0, 0, 0)))
    if name == "mask" and pixels.shape[2] == 3:
        pixels = colour.as_pixels(colour.as_image(pixels).convert("L"))
    return pixels
