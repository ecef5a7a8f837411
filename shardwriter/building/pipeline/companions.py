"""Conditioning images and masks, which are resized and cropped with their image."""

from collections.abc import Iterable

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.fields import field_of
from shardwriter.format.npy import from_npy
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging import codec
from shardwriter.imaging.formats import is_image_name
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.options import BuildOptions
from shardwriter.sources.kinds.iterable import picture_of


def stored_members(members: Iterable[str], options: BuildOptions) -> dict[str, str]:
    """The name under which each of a source's own members is stored, unless it is dropped."""
    dropped = options.drop or ()
    return {one: _stored_name(one, options) for one in members if one not in dropped and field_of(one) not in dropped}


def _stored_name(member: str, options: BuildOptions) -> str:
    """A source's member becomes conditioning.png or mask.png if an option names it, or it has that name."""
    field = field_of(member)
    for name in COMPANIONS:
        given = getattr(options, name)
        if given in (member, field) or (field == name and (given or is_image_name(member))):
            return f"{name}.png"
    return member


def fitted(name: str, member: str, data: bytes, picture: Picture, placement: Placement, geometry: Geometry) -> bytes:
    try:
        own = Picture(picture_of(from_npy(data)) if member.endswith(".npy") else data)
        return _as_png(fit_companion(name, own, picture.size, placement, geometry))
    except Rejected as rejected:
        raise Rejected(f"bad {name}", str(rejected)) from rejected


def alpha_mask(picture: Picture, placement: Placement, geometry: Geometry) -> bytes:
    return _as_png(fit_companion("mask", picture.alpha(), picture.size, placement, geometry))


def _as_png(pixels: np.ndarray) -> bytes:
    return codec.encode(np.ascontiguousarray(pixels), "png", 100)
