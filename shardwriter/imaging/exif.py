"""A file's EXIF: reading it without decoding the pixels, and removing it without recompressing them.

A sample's further pictures, such as a `reference.jpg` in someone else's shard, are stored as they come. Their EXIF may
say where they were taken, so it is removed first.
"""

from PIL import ExifTags, Image

from shardwriter.errors import Rejected
from shardwriter.imaging import formats, jpeg, pillow, png

_CONTAINERS = (b"RIFF", b"II*\0", b"MM\0*")  # WebP and TIFF


def tags_of(data: bytes, opened: Image.Image | None = None) -> Image.Exif:
    """Its EXIF tags, with the orientation of its XMP if they have none. Empty if there is no readable EXIF.

    `opened` is the same file, where the caller has it."""
    try:
        if data.startswith(png.SIGNATURE):
            if not png.may_turn(data):
                return pillow.empty_exif()
            opened = formats.open_image(png.tags_alone(data))
        return pillow.exif_of(opened or formats.open_image(data))
    except Exception:  # Pillow reports bad EXIF through many kinds of exception.
        return pillow.empty_exif()


def orientation_of(source: bytes | Image.Image, opened: Image.Image | None = None) -> int:
    """From 1 to 8. Viewers show an image with unreadable EXIF as it is stored, which is 1."""
    try:
        tags = tags_of(source, opened) if isinstance(source, bytes) else source.getexif()
        orientation = int(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow parses a tag when it is asked for.
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def without_metadata(data: bytes, member: str) -> bytes:
    """A JPEG or PNG without its EXIF, XMP and thumbnails, and with its orientation and profile.

    Anything else is returned as it is, or Rejected if it is a picture with a GPS position."""
    if data.startswith(jpeg.SIGNATURE):
        bare = jpeg.strip(data)
        if bare is None:
            raise Rejected("truncated or damaged", f"its {member} is no whole JPEG; --drop {member} leaves it out")
        if jpeg.is_plain(data):
            return bare
        return jpeg.with_appearance(bare, data, _orientation_alone(data))
    if data.startswith(png.SIGNATURE):
        return png.with_exif(data, _orientation_alone(data)) if png.may_turn(data) else data
    may_have_exif = data.startswith(_CONTAINERS) or data[4:8] == b"ftyp"  # the latter is AVIF or HEIC
    if may_have_exif and ExifTags.IFD.GPSInfo in tags_of(data):
        raise Rejected("GPS position", f"its {member} says where it was taken; --drop {member} leaves it out")
    return data


def _orientation_alone(data: bytes) -> bytes:
    """EXIF with that one tag, or nothing for an upright picture."""
    orientation = orientation_of(data)
    if orientation == 1:
        return b""
    tags = pillow.empty_exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags.tobytes()
