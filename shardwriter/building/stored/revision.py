"""Datasets whose inputs were read by an earlier release.

A release that takes other captions, metadata or pixels from the same file has a higher revision. A dataset
keeps its revision through reruns, resumes and appends, so that those cost what they always do. An update
of all its sources reads every input again, and that brings it to the present one.
"""

import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from shardwriter.format.checksum import fingerprint
from shardwriter.format.manifest import Manifest
from shardwriter.imaging import jpeg, png, profiles
from shardwriter.options import CAPTIONS, BuildOptions

FIRST = 1
PRESENT = 2

DEFAULT_SETTINGS: Mapping[str, Any] = BuildOptions().settings()

_FIRST_CAPTION_OPTIONS = (
    "captions",
    "file_column",
    "caption_column",
    "caption_per",
    "caption_encoding",
    "png_key",
    "skip_uncaptioned",
)
_ADOBE_RGB = b"R03\0"  # how a camera's EXIF names it
_NOT_PLAIN = re.compile(rb"\xff[\xe1\xe2\xee]")  # the JPEG markers of EXIF, profiles and Adobe's colour transform


def stored_settings(manifest: Manifest, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest's settings, with the default of each option that its release did not have."""
    settings = {**DEFAULT_SETTINGS, **manifest.settings}
    # The first release, which had no --name-encoding, stored "line" whether or not anyone had asked for it.
    by_first_release = "name_encoding" not in manifest.settings
    if by_first_release and settings["caption_per"] == "line" and flags.get("caption_per") != "line":
        settings["caption_per"] = DEFAULT_SETTINGS["caption_per"]
    return settings


def reading_of(options: BuildOptions, revision: int) -> str:
    """A fingerprint of how inputs are read, for their stamps. A table shows in the stamps of the inputs it touches."""
    settings = options.settings(CAPTIONS) | {"captions": None}
    # Defaults are left out, so that a release can add an option without changing any stamp.
    chosen = {name: value for name, value in settings.items() if value != DEFAULT_SETTINGS[name]}
    if revision == FIRST:
        chosen |= {name: settings[name] for name in _FIRST_CAPTION_OPTIONS}
        if options.caption_per != "file":
            chosen["caption_per"] = "line"
    return fingerprint([chosen, options.image_column])


def may_decode_differently(image: object) -> bool:
    """Whether the first revision may have missed an input's colour or orientation. It errs towards yes."""
    if isinstance(image, Image.Image):
        if image.format in profiles.UNREPORTED_FORMATS:
            return "icc_profile" in image.info
        return "nclx_profile" in image.info or _ADOBE_RGB in image.info.get("exif", b"")
    if not isinstance(image, bytes):
        return False
    if image.startswith(png.SIGNATURE):
        head = image[: image.find(b"IDAT")]
        return b"cICP" in head or b"cHRM" in head
    if image.startswith(jpeg.SIGNATURE):
        # It looked for EXIF and profiles up to the first scan marker, which may be a thumbnail's.
        head = image[: image.find(b"\xff\xda")]
        hidden = not jpeg.is_plain(image) and not _NOT_PLAIN.search(head)
        return hidden or _ADOBE_RGB in image
    return b"nclx" in image or _ADOBE_RGB in image or bool(profiles.unreported_profile(image))
