"""Pixels to a stored member, and a stored member back to pixels."""

import numpy as np
import simplejpeg

from shardwriter.errors import Rejected
from shardwriter.imaging import jpeg, png
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture

_LONGEST_SIDE = {"jpg": 65500, "webp": 16383, "png": png.LONGEST_SIDE}


def encode(pixels: np.ndarray, image_format: str, quality: int) -> bytes:
    height, width, channels = pixels.shape
    if max(width, height) > _LONGEST_SIDE[image_format]:
        raise Rejected("too large", f"{image_format} cannot hold {width}x{height}; pass --size or --buckets")
    if image_format == "jpg":
        space, subsampling = ("GRAY", "Gray") if channels == 1 else ("RGB", "420")
        return bytes(simplejpeg.encode_jpeg(pixels, quality, space, subsampling, fastdct=False))
    import cv2

    settings = [cv2.IMWRITE_WEBP_QUALITY, quality] if image_format == "webp" else []
    ordered = pixels if channels == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(f".{image_format}", ordered, settings)
    return encoded.tobytes()


def decode_into(data: bytes, out: np.ndarray) -> None:
    """Decode a member that needs no turning or colour conversion into `out`, which has its size."""
    grey = out.shape[2] == 1
    if data.startswith(jpeg.SIGNATURE):
        try:
            simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", buffer=out)
        except ValueError:  # only in other people's shards; the full path reads it or says why not
            picture = Picture(data)
            copy_into(picture.render(Placement.whole(picture.size), Geometry()), out)
    else:
        pixels = png.decode(data, grey)  # OpenCV reads WebP the same way
        assert pixels is not None
        out[...] = pixels


def copy_into(pixels: np.ndarray, out: np.ndarray) -> None:
    out[...] = as_rgb(pixels) if out.shape[2] == 3 else pixels[..., :1]


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.shape[2] == 3 else np.concatenate([pixels] * 3, axis=2)
