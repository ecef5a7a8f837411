"""Which colour space an opened image is in, by whatever means its format has to say so."""

import struct

from PIL import ExifTags, Image

from shardwriter.imaging import colour, heif, png, primaries

_UNCALIBRATED = 0xFFFF
_ADOBE_RGB_INDEX = "R03"
_JP2_SIGNATURE = b"\0\0\0\x0cjP  "
_BMP_FILE_HEADER_BYTES = 14  # The image's header follows it, and the profile's offset counts from there.
_BMP_V5_HEADER = struct.Struct("<I52x4s52xII4x")  # its size, the colour space, and the profile's offset and size
_BMP_EMBEDDED = b"DEBM"  # the colour space "MBED", as a little-endian number
UNREPORTED_FORMATS = ("BMP", "JPEG2000")  # whose embedded profiles Pillow does not read


def profile_of(image: Image.Image, data: bytes | None) -> bytes | None:
    """An ICC profile, or None for sRGB. `data` is the image's file, where that is at hand."""
    embedded: bytes | None = image.info.get("icc_profile")
    grey = colour.colour_space(image) == "L"
    if image.format == "PNG" and data:
        return png.profile(data, embedded, grey)
    if image.format in UNREPORTED_FORMATS and data:
        return embedded or unreported_profile(data)
    points = None
    if image.format in ("AVIF", "HEIF") and data:
        points = heif.code_points(data)
    nclx = image.info.get("nclx_profile")
    if not points and nclx:
        points = primaries.CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    if points:
        primaries.refuse_hdr(points.transfer)
        return embedded or primaries.profile_of_code_points(points, grey)
    if not embedded and image.mode == "RGB" and _is_camera_adobe_rgb(image):
        return primaries.adobe_rgb()
    return embedded


def copy_of(image: Image.Image) -> Image.Image:
    """Pillow's own copy forgets the format, and the colour that only the file tells. Raises Rejected for HDR."""
    file = getattr(image, "fp", None)  # Pillow lets go of it once the image is loaded.
    profile = None
    if file and image.format in ("PNG", "AVIF", "HEIF", *UNREPORTED_FORMATS):
        position = file.tell()
        file.seek(0)
        profile = profile_of(image, file.read())
        file.seek(position)
    copy = image.copy()
    copy.format = image.format
    if profile:
        copy.info["icc_profile"] = profile
    return copy


def unreported_profile(data: bytes) -> bytes | None:
    """The ICC profile in a BMP or JPEG 2000 file. None for any other file."""
    if data.startswith(b"BM"):
        return _bmp_profile(data)
    if data.startswith(_JP2_SIGNATURE):
        return _jp2_profile(data)
    return None


def _bmp_profile(data: bytes) -> bytes | None:
    """Only version 5 of the header has a place for one."""
    if len(data) < _BMP_FILE_HEADER_BYTES + _BMP_V5_HEADER.size:
        return None
    header_size, space, offset, size = _BMP_V5_HEADER.unpack_from(data, _BMP_FILE_HEADER_BYTES)
    if header_size < _BMP_V5_HEADER.size or space != _BMP_EMBEDDED:
        return None
    start = _BMP_FILE_HEADER_BYTES + offset
    return data[start : start + size]


def _jp2_profile(data: bytes) -> bytes | None:
    """The colour box starts with three bytes, of which the first is its method. Methods 2 and 3 give a profile."""
    box = _jp2_box(_jp2_box(data, b"jp2h"), b"colr")
    return box[3:] if box.startswith((b"\2", b"\3")) else None


def _jp2_box(data: bytes, kind: bytes) -> bytes:
    """The content of the first box of that kind. Its length, which counts the 8 bytes of its head, comes first."""
    start = data.find(kind, 4) - 4
    if start < 0:
        return b""
    return data[start + 8 : start + int.from_bytes(data[start : start + 4])]


def _is_camera_adobe_rgb(image: Image.Image) -> bool:
    """A camera that is set to Adobe RGB embeds no profile, and says so in two EXIF tags."""
    exif = image.info.get("exif")
    if not isinstance(exif, bytes) or _ADOBE_RGB_INDEX.encode() not in exif:  # spares parsing nearly all
        return False
    try:
        tags = image.getexif()
        space = tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
        index = tags.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
    except Exception:  # Pillow reports bad EXIF through many kinds of exception.
        return False
    return bool(space == _UNCALIBRATED and index == _ADOBE_RGB_INDEX)
