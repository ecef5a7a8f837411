"""A sample's further pictures are stored without recompressing, and must not say where they were taken."""

from PIL import ExifTags, Image

from shardwriter.errors import Rejected
from shardwriter.imaging import exif, jpeg, png

_CONTAINERS = (b"RIFF", b"II*\0", b"MM\0*")  # WebP and TIFF


def without_metadata(data: bytes, member: str) -> bytes:
    """A JPEG or PNG without its EXIF, XMP and thumbnails, and with its orientation and profile.

    Anything else is returned as it is, or Rejected if it is a picture with a GPS position."""
    if data.startswith(jpeg.SIGNATURE):
        if (bare := jpeg.strip(data)) is None:
            raise Rejected("truncated or damaged", f"its {member} is no whole JPEG; --drop {member} leaves it out")
        if jpeg.is_plain(data):
            return bare
        return jpeg.with_appearance(bare, data, _orientation_alone(data))
    if data.startswith(png.SIGNATURE):
        return png.with_exif(data, _orientation_alone(data)) if png.may_turn(data) else data
    if (data.startswith(_CONTAINERS) or data[4:8] == b"ftyp") and ExifTags.IFD.GPSInfo in exif.tags_of(data):
        raise Rejected("GPS position", f"its {member} says where it was taken; --drop {member} leaves it out")
    return data


def _orientation_alone(data: bytes) -> bytes:
    """EXIF with that one tag, or nothing for an upright picture."""
    if (orientation := exif.orientation_of(data)) == 1:
        return b""
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()
