"""Which image files are read, and within what limits."""

from typing import NamedTuple

from PIL import Image

from shardwriter.errors import Rejected
from shardwriter.imaging import pillow

MAX_PIXELS = pillow.MAX_PIXELS
MAX_FILE_BYTES = 1 << 30

# A name only marks a file as an input. Its content decides how it is read.
_EXTENSIONS = """jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif avifs heic heif hif jp2 j2k
    ppm pgm pbm pnm tga psd qoi jxl"""
EXTENSIONS = frozenset(_EXTENSIONS.split())

# Pillow knows more, among them EPS, which it reads by running another program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "PSD", "QOI", "TGA")
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SUFFIX_BY_START = {b"\xff\xd8": "jpg", b"\x89P": "png", b"RI": "webp"}


class Header(NamedTuple):
    """The header of a JPEG or PNG that is upright and opaque.

    `jpeg.py` and `png.py` read these themselves, because Pillow's parsing costs more than decoding a small image.
    """

    size: tuple[int, int]
    grey: bool
    profile: bytes | None = None


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def is_image(data: bytes) -> bool:
    return is_lossless(data) is not None


def member_suffix(data: bytes) -> str | None:
    """The suffix of an image in one of the three formats that a build stores, and None for anything else."""
    return _SUFFIX_BY_START.get(data[:2])


def open_image(data: bytes) -> Image.Image:
    """Read the header alone."""
    if not data:
        raise Rejected("empty file", "it has 0 bytes")
    return pillow.open_image(data, ["HEIF"] if _is_heic(data) else _FORMATS)


def _is_heic(data: bytes) -> bool:
    """The file starts with a box that lists its brands. An AVIF may have HEIF's brand first, and its own after."""
    box, first_brand, other_brands = data[4:8], data[8:12], data[12:40]
    return box == b"ftyp" and first_brand in _HEIF_BRANDS and b"avif" not in other_brands


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Rejected("too large", f"{width}x{height} is more than {MAX_PIXELS:,} pixels")
    if width * height == 0:
        raise Rejected("too small", f"{width}x{height} has no pixels")


def is_lossless(source: bytes | Image.Image) -> bool | None:
    """None for what is not an image."""
    try:
        image = open_image(source) if isinstance(source, bytes) else source
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders report a damaged header through many kinds of exception.
        return None
    if image.format == "WEBP":
        return isinstance(source, bytes) and b"VP8L" in source[:4096]  # the chunk that holds lossless pixels
    return image.format not in _LOSSY_FORMATS
