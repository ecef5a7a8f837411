"""Which image files are read, and within what limits."""

import io
import warnings
from functools import cache
from typing import NamedTuple

from PIL import Image, PngImagePlugin, UnidentifiedImageError

from shardwriter.errors import Rejected, ShardwriterError, import_extra

MAX_PIXELS = 300_000_000
MAX_FILE_BYTES = 1 << 30
MAX_PNG_CHUNK_BYTES = 64 << 20

# A name only marks a file as an input. Its content decides how it is read.
_EXTENSIONS = """jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif avifs heic heif hif jp2 j2k
    ppm pgm pbm pnm tga psd qoi jxl"""
EXTENSIONS = frozenset(_EXTENSIONS.split())

# Pillow knows more, among them EPS, which it reads by running another program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "PSD", "QOI", "TGA")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Pillow's limits are global, and lower than a phone photo or an editor's XMP packet needs.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_CHUNK_BYTES)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` rejects these
warnings.filterwarnings("ignore", message="(Possibly c|C)orrupt EXIF data|Truncated File Read", module="PIL")


class Header(NamedTuple):
    """Of a file that needs no turning or compositing. Pillow's parsing costs more than decoding a small image."""

    size: tuple[int, int]
    grey: bool
    profile: bytes | None = None


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def is_image(data: bytes) -> bool:
    return is_lossless(data) is not None


def member_suffix(data: bytes) -> str | None:
    """Of an image that a build has stored."""
    return {b"\xff\xd8": "jpg", b"\x89P": "png", b"RI": "webp"}.get(data[:2])


def open_image(data: bytes) -> Image.Image:
    """Read the header alone."""
    if not data:
        raise Rejected("empty file", "it has 0 bytes")
    try:
        if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[12:40]:
            _register_heif()
            return Image.open(io.BytesIO(data), formats=["HEIF"])
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise Rejected("not an image", f"no supported format starts with {data[:8]!r}") from None
    except Image.DecompressionBombError:
        raise Rejected("too large", f"it has more than {MAX_PIXELS:,} pixels") from None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Rejected("too large", f"{width}x{height} is more than {MAX_PIXELS:,} pixels")
    if width * height == 0:
        raise Rejected("too small", f"{width}x{height} has no pixels")


def is_lossless(source: bytes | Image.Image) -> bool | None:
    """None for what is not an image."""
    try:
        image = open_image(source) if isinstance(source, bytes) else source
    except (Rejected, OSError, ValueError):
        return None
    if image.format == "WEBP":
        return isinstance(source, bytes) and b"VP8L" in source[:4096]
    return image.format not in ("JPEG", "MPO", "AVIF", "HEIF", "JPEG2000")


@cache
def _register_heif() -> None:
    try:
        import_extra("pillow_heif", "heic", "HEIC").register_heif_opener()
    except ShardwriterError as error:
        raise Rejected("missing decoder", str(error)) from error
