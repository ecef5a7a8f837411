"""Any mode, depth, profile and transparency to 8-bit sRGB, or to grey where the image is grey."""

import io
import struct
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from shardwriter.imaging.geometry import Colour
from shardwriter.imaging.primaries import refuse_hdr

Transform = ImageCms.ImageCmsTransform

_GREY_MODES = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
_SRGB = ImageCms.createProfile("sRGB")


class BrokenProfile(Exception):
    pass


def colour_space(image: Image.Image) -> str:
    """The mode in which the image's profile applies."""
    return "L" if image.mode in _GREY_MODES else image.mode if image.mode in ("CMYK", "LAB") else "RGB"


@lru_cache(maxsize=64)
def transform_for(profile: bytes, space: str) -> Transform | None:
    """None where the profile is sRGB in effect. That is measured, because names say little."""
    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        _refuse_hdr_profile(profile)
        if (space, parsed.profile.xcolor_space.strip()) == ("L", "RGB"):
            return None  # Editors leave the colour profile on when they save in grey.
        transform = ImageCms.buildTransform(parsed, _SRGB, space, "RGB")
    except (OSError, ImageCms.PyCMSError, ValueError, struct.error) as error:
        raise BrokenProfile from error
    if space not in ("L", "RGB"):
        return transform
    levels = np.linspace(0, 255, 18).astype(np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(18, -1, 3)).convert(space)
    shift = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(shift).mean() > 0.5 else None


def _refuse_hdr_profile(profile: bytes) -> None:
    """Since ICC 4.4, a profile may name its transfer function in a cicp tag."""
    count = int.from_bytes(profile[128:132])
    for name, offset, _ in struct.iter_unpack(">4sII", profile[132 : 132 + 12 * count]):
        if name == b"cicp":
            refuse_hdr(*struct.unpack_from(">9xB", profile, offset))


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
    elif image.mode[0] in "IF":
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
    # Pillow scales a PNG's pixels to 8 bits, but not the colour that stands for transparent.
    stored, clear = [tile.args for tile in getattr(image, "tile", ())], image.info.get("transparency")
    if clear is not None and stored in (["L;2"], ["L;4"], ["RGB;16B"]):
        image.load()
        image.info["transparency"] = (
            tuple(one >> 8 for one in clear) if image.mode == "RGB" else clear * (85 if stored == ["L;2"] else 17)
        )
    wanted = "LA" if colour_space(image) == "L" else "RGBA"
    image = _to_eight_bits(image) if image.mode[0] in "IF" else image
    return image if image.mode == wanted else image.convert(wanted)


def as_pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values = np.asarray(image)
    if image.mode == "F":
        white = next((top for top in (1, 255) if np.nanmax(values) <= top * 1.5), 65535)
    else:
        white = 65535 if values.max() <= 65535 else 2**31 - 1
    scaled = np.nan_to_num(values.astype(np.float32), copy=False)
    scaled *= 255 / white
    grey = Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey
