"""A conditioning image or a mask, resized and cropped with its image."""

from dataclasses import replace

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.imaging import colour
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture

_ASPECT_TOLERANCE = 0.02


def fit_companion(name: str, own: Picture, image: Size, placement: Placement, geometry: Geometry) -> np.ndarray:
    """It may have any size, as long as it has the image's shape. A mask comes out with one channel."""
    wide, high = own.size[0] * image[1], own.size[1] * image[0]
    if abs(wide - high) > _ASPECT_TOLERANCE * high:
        raise Rejected("another shape", "it is {}x{}, and the image is {}x{}".format(*own.size, *image))
    pixels = own.render(placement, replace(geometry, background=(0, 0, 0)))
    if name == "mask" and pixels.shape[2] == 3:
        pixels = colour.as_pixels(colour.as_image(pixels).convert("L"))
    return pixels
