"""Any mode, depth, profile and transparency to 8-bit sRGB, or to grey where the image is grey."""

import io
import struct
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from shardwriter.imaging.geometry import Colour
from shardwriter.imaging.primaries import ICC_HEADER_BYTES, ICC_TAG, refuse_hdr

Transform = ImageCms.ImageCmsTransform

_DEEP_GREY_MODES = {"I", "F", "I;16", "I;16B", "I;16L", "I;16N"}  # with more than 8 bits
_GREY_MODES = {"1", "L", "LA", "La", *_DEEP_GREY_MODES}
_TO_EIGHT_BITS = {"L;2": 255 // 3, "L;4": 255 // 15}  # the factor for a PNG's grey of 2 and 4 bits
_SRGB = ImageCms.createProfile("sRGB")


class BrokenProfile(Exception):
    """The profile cannot be used. Viewers then show the image as if it had none, and so do we."""


def colour_space(image: Image.Image) -> str:
    """The mode in which the image's profile applies."""
    if image.mode in _GREY_MODES:
        return "L"
    return image.mode if image.mode in ("CMYK", "LAB") else "RGB"


@lru_cache(maxsize=64)
def transform_for(profile: bytes, space: str) -> Transform | None:
    """None where the profile is sRGB in effect. That is measured, because names say little."""
    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        _refuse_hdr_profile(profile)
        if space == "L" and parsed.profile.xcolor_space.strip() == "RGB":
            return None  # Editors leave the colour profile on when they save in grey.
        transform = ImageCms.buildTransform(parsed, _SRGB, space, "RGB")
    except (OSError, ImageCms.PyCMSError, ValueError, struct.error) as error:
        raise BrokenProfile from error
    if space in ("L", "RGB") and not _changes_colours(transform, space):
        return None
    return transform


def _changes_colours(transform: Transform, space: str) -> bool:
    """Whether it moves a grid of colours by more than half a level on average."""
    levels = np.linspace(0, 255, 18).astype(np.uint8)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1)
    probe = Image.fromarray(grid.reshape(len(levels), -1, 3)).convert(space)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return bool(np.abs(shift).mean() > 0.5)


def _refuse_hdr_profile(profile: bytes) -> None:
    """Since ICC 4.4, a profile may name its transfer function in a cicp tag."""
    first_tag = ICC_HEADER_BYTES + 4  # after the number of tags
    count = int.from_bytes(profile[ICC_HEADER_BYTES:first_tag])
    for name, offset, _ in ICC_TAG.iter_unpack(profile[first_tag : first_tag + count * ICC_TAG.size]):
        if name == b"cicp":
            _primaries, transfer = struct.unpack_from(">8xBB", profile, offset)
            refuse_hdr(transfer)


def apply_transform(image: Image.Image, transform: Transform | None) -> Image.Image:
    wanted = "L" if image.mode == "L" else "RGB"
    converted = transform.apply(image) if transform else image
    return converted if converted.mode == wanted else converted.convert(wanted)


def to_srgb(image: Image.Image, transform: Transform | None, background: Colour) -> Image.Image:
    space = colour_space(image)
    alpha = None
    if image.has_transparency_data:
        image = with_alpha(image)
        alpha = image.getchannel("A")
    elif image.mode in _DEEP_GREY_MODES:
        image = _to_eight_bits(image)
    image = apply_transform(image if image.mode == space else image.convert(space), transform)
    return _on_background(image, alpha, background) if alpha else image


def _on_background(image: Image.Image, alpha: Image.Image, background: Colour) -> Image.Image:
    stays_grey = image.mode == "L" and len(set(background)) == 1
    # The canvas is made from the image, because `paste` needs both to come from the same Pillow. See `pillow.py`.
    canvas = image.convert("L" if stays_grey else "RGB")
    canvas.paste(background[0] if stays_grey else background, (0, 0, *image.size))
    canvas.paste(image, mask=alpha)
    return canvas


def with_alpha(image: Image.Image) -> Image.Image:
    """LA or RGBA, for an image that has transparency in any form."""
    _scale_transparent_colour(image)
    wanted = "LA" if colour_space(image) == "L" else "RGBA"
    image = _to_eight_bits(image) if image.mode in _DEEP_GREY_MODES else image
    return image if image.mode == wanted else image.convert(wanted)


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent."""
    transparent = image.info.get("transparency")
    tiles = getattr(image, "tile", [])  # They tell the stored depth, until the image is loaded.
    if transparent is None or len(tiles) != 1:
        return
    stored_mode = tiles[0].args
    if stored_mode == "RGB;16B":
        image.load()
        image.info["transparency"] = tuple(value >> 8 for value in transparent)
    elif stored_mode in ("L;2", "L;4"):
        image.load()
        image.info["transparency"] = transparent * _TO_EIGHT_BITS[stored_mode]


def as_pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values = np.asarray(image)
    scaled = np.nan_to_num(values.astype(np.float32), copy=False)
    scaled *= 255 / _white_of(values)
    np.rint(scaled.clip(0, 255, out=scaled), out=scaled)
    grey = Image.fromarray(scaled.astype(np.uint8))
    transparent = image.info.get("transparency")
    if transparent is not None:
        grey.putalpha(Image.fromarray(values != transparent).convert("L"))
    return grey


def _white_of(values: np.ndarray) -> int:
    """Files of 32 bits do not say which value is white, so it is the first usual one that fits."""
    if values.dtype.kind != "f":
        return 65535 if values.max() <= 65535 else 2**31 - 1
    brightest = np.nanmax(values)
    for white in (1, 255):
        if brightest <= 1.5 * white:  # Floats may overshoot.
            return white
    return 65535
