"""Antialiased resizing. It agrees with Pillow's to within rounding, at several times the speed."""

import math

import cykooz_resizer as resizer
import numpy as np

from shardwriter.imaging.buckets import Size, nearest
from shardwriter.imaging.geometry import Colour

Box = tuple[float, float, float, float]  # left, top, right, bottom

_ALGORITHMS = {
    "lanczos": resizer.ResizeAlg.convolution(resizer.FilterType.lanczos3),
    "bicubic": resizer.ResizeAlg.convolution(resizer.FilterType.catmull_rom),
    "box": resizer.ResizeAlg.convolution(resizer.FilterType.box),
}
FILTERS = (*_ALGORITHMS, "area")
_PIXEL_TYPES = {1: resizer.PixelType.U8, 3: resizer.PixelType.U8x3}
_LANCZOS_REACH = 3


def resize(pixels: np.ndarray, size: Size, filter: str, box: Box | None = None) -> np.ndarray:
    """`box`, or the whole image, at `size`. Only the part that is kept is computed."""
    height, width, channels = pixels.shape
    left, top, right, bottom = box or (0, 0, width, height)
    starts_on_a_pixel = left % 1 == 0 and top % 1 == 0
    if starts_on_a_pixel and (right - left, bottom - top) == size:
        return pixels[int(top) : int(bottom), int(left) : int(right)]
    if filter == "area":
        return _area(pixels, size, (left, top, right, bottom))

    # The resizer copies its input, so it gets only the pixels that the filter reaches.
    x0, x1 = _reached(left, right, size[0], width)
    y0, y1 = _reached(top, bottom, size[1], height)
    if 2 * (x1 - x0) > width:  # Parts of rows are copied twice, so beyond half the width, whole rows cost less.
        x0, x1 = 0, width
    reached = np.ascontiguousarray(pixels[y0:y1, x0:x1]).tobytes()
    source = resizer.ImageData(x1 - x0, y1 - y0, _PIXEL_TYPES[channels], reached)
    result = resizer.ImageData(*size, _PIXEL_TYPES[channels])
    left, top = left - x0, top - y0
    crop = resizer.CropBox(left, top, _extent(left, right - x0, x1 - x0), _extent(top, bottom - y0, y1 - y0))
    resizer.Resizer().resize(source, result, resizer.ResizeOptions(_ALGORITHMS[filter], crop_box=crop))
    shape = size[1], size[0], channels
    return np.frombuffer(result.get_buffer(), np.uint8, math.prod(shape)).reshape(shape)


def centre_on(pixels: np.ndarray, size: Size, colour: Colour) -> np.ndarray:
    height, width, channels = pixels.shape
    if (width, height) == size:
        return pixels
    if len(set(colour)) > 1:  # A grey image on a coloured canvas needs all three channels.
        channels = 3
    canvas = np.empty((size[1], size[0], channels), np.uint8)
    canvas[0] = colour[:channels]
    canvas[1:] = canvas[0]  # Copying a row is faster than spreading one pixel over all of them.
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def _reached(start: float, stop: float, outputs: int, limit: int) -> tuple[int, int]:
    """The pixels along one axis that the filter reads, to make `outputs` pixels of those from `start` to `stop`."""
    reach = _LANCZOS_REACH * max(1, (stop - start) / outputs) + 1
    return max(0, math.floor(start - reach)), min(limit, math.ceil(stop + reach))


def _extent(start: float, stop: float, limit: int) -> float:
    """The resizer refuses a box that ends past the image, even by a rounding error."""
    extent = min(stop, limit) - start
    return extent if start + extent <= limit else math.nextafter(extent, 0)


def _area(pixels: np.ndarray, size: Size, box: Box) -> np.ndarray:
    """OpenCV takes no fractional box, so its edges are rounded to whole pixels."""
    import cv2

    left, top = min(nearest(box[0]), pixels.shape[1] - 1), min(nearest(box[1]), pixels.shape[0] - 1)
    part = pixels[top : max(top + 1, nearest(box[3])), left : max(left + 1, nearest(box[2]))]
    return cv2.resize(part, size, interpolation=cv2.INTER_AREA).reshape(size[1], size[0], -1)
