"""Opens image files with a Pillow of our own, so that the host program's stays as the program set it.

Pillow keeps its limits and switches in module variables: the largest image and text chunk, whether a truncated file
is filled in, and which formats it knows. Its defaults refuse a phone's 200-megapixel photo, and training scripts often
turn on `LOAD_TRUNCATED_IMAGES`. A build must give the same dataset whatever those are, and must not change them,
even for a moment, because the host's other threads would see that.

So this module imports the installed Pillow a second time, under another name, and sets that copy up. An image from
here has all the methods of a `PIL.Image.Image`, but its class is the copy's. Do not test for it with `isinstance`, and
do not `paste` it into an image that the host's Pillow made.
"""

import importlib
import importlib.util
import io
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from types import ModuleType, SimpleNamespace

import PIL
from PIL import Image

from shardwriter.errors import Rejected, ShardwriterError, import_extra

MAX_PIXELS = 300_000_000
MAX_PNG_CHUNK_BYTES = 64 << 20  # An editor's XMP packet can be far larger than Pillow's default of 1 MiB.

_COPY = "_shardwriter_pillow"
# Their warnings, such as "Corrupt EXIF data", name no file. What matters in them becomes a reject or a note.
_MODULES_THAT_WARN = ("Image", "JpegImagePlugin", "PngImagePlugin", "TiffImagePlugin")


def _import_package_again() -> None:
    """Pillow's modules import each other by relative names, so each of them follows the package into the copy."""
    spec = importlib.util.spec_from_file_location(_COPY, PIL.__file__, submodule_search_locations=list(PIL.__path__))
    assert spec and spec.loader
    sys.modules[_COPY] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_COPY])


_import_package_again()


@cache
def _image_module() -> ModuleType:
    """The copy's `PIL.Image`. It is loaded on first use, since plain JPEGs and PNGs are read without it."""
    modules = {name: importlib.import_module(f"{_COPY}.{name}") for name in _MODULES_THAT_WARN}
    muted = SimpleNamespace(**vars(warnings) | {"warn": lambda *arguments, **keywords: None})
    for module in modules.values():
        vars(module)["warnings"] = muted
    vars(modules["Image"])["MAX_IMAGE_PIXELS"] = MAX_PIXELS
    vars(modules["PngImagePlugin"])["MAX_TEXT_CHUNK"] = MAX_PNG_CHUNK_BYTES
    return modules["Image"]


def open_image(data: bytes, formats: Sequence[str]) -> Image.Image:
    """Like `PIL.Image.open`, which reads the header alone. `formats` are Pillow's names of those to try."""
    module = _image_module()
    if "HEIF" in formats:
        _register_heif()
    try:
        image: Image.Image = module.open(io.BytesIO(data), formats=formats)
    except module.UnidentifiedImageError:
        raise Rejected("not an image", f"no supported format starts with {data[:8]!r}") from None
    except module.DecompressionBombError:
        raise Rejected("too large", f"it has more than {MAX_PIXELS:,} pixels") from None
    return image


def exif_of(image: Image.Image) -> Image.Exif:
    """The EXIF in an image's header. A PNG's own `getexif` would decode the pixels, to look behind them too."""
    tags: Image.Exif = _image_module().Image.getexif(image)
    return tags


def empty_exif() -> Image.Exif:
    tags: Image.Exif = _image_module().Exif()
    return tags


@cache
def _register_heif() -> None:
    try:
        pillow_heif = import_extra("pillow_heif", "heic", "HEIC")
    except ShardwriterError as error:
        raise Rejected("missing decoder", str(error)) from error
    from PIL import ImageFile

    class StrictHeifFile(pillow_heif.HeifImageFile):  # type: ignore[name-defined,misc]
        def load(self) -> object:
            # pillow-heif asks the host's Pillow whether a damaged image may come out black. If it may, a decode
            # without Pillow comes first, and raises the error.
            if ImageFile.LOAD_TRUNCATED_IMAGES and self.fp:
                pillow_heif.open_heif(self.fp.getvalue()).data  # noqa: B018
            return super().load()

    _image_module().register_open("HEIF", StrictHeifFile)
