"""A file's EXIF, read without decoding its pixels."""

from PIL import ExifTags, Image

from shardwriter.imaging import formats, png


def tags_of(data: bytes, opened: Image.Image | None = None) -> Image.Exif:
    """With the orientation of its XMP, if EXIF has none. Empty for what is no picture, or has unreadable EXIF.

    `opened` is the same file, where the caller has it."""
    try:
        if data.startswith(png.SIGNATURE):
            if not png.may_turn(data):
                return Image.Exif()
            opened = formats.open_image(png.tags_alone(data))
        return Image.Image.getexif(opened or formats.open_image(data))  # a PNG's own method would decode it
    except Exception:  # Pillow reports bad EXIF through many kinds of exception.
        return Image.Exif()


def orientation_of(source: bytes | Image.Image, opened: Image.Image | None = None) -> int:
    """From 1 to 8. Viewers show an image with unreadable EXIF as it is stored, which is 1."""
    try:
        tags = tags_of(source, opened) if isinstance(source, bytes) else source.getexif()
        orientation = int(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow parses a tag when it is asked for.
        return 1
    return orientation if 1 <= orientation <= 8 else 1
