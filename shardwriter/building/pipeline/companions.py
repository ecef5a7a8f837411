"""The members that come with an input. Conditioning images and masks are resized and cropped with their image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.fields import field_of
from shardwriter.format.npy import from_npy
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging import codec
from shardwriter.imaging.formats import is_image_name
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.options import SampleOptions, SourceOptions
from shardwriter.sources.kinds.iterable import picture_of

FITTED_MEMBERS = tuple(f"{name}.png" for name in COMPANIONS)


@dataclass(frozen=True)
class OwnMembers:
    """Which of the members that come with one source's inputs are stored, and under which names."""

    dropped: Sequence[str]
    companions: Mapping[str, str | None]  # the values of --conditioning and --mask

    @classmethod
    def of(cls, sample: SampleOptions, source: SourceOptions) -> "OwnMembers":
        return cls(sample.drop or (), {name: getattr(source, name) for name in COMPANIONS})

    def stored_names(self, members: Iterable[str]) -> dict[str, str]:
        kept = [one for one in members if one not in self.dropped and field_of(one) not in self.dropped]
        return {member: self._stored_name(member) for member in kept}

    def _stored_name(self, member: str) -> str:
        """A member becomes conditioning.png or mask.png if an option names it, or if it has that name."""
        field = field_of(member)
        for name, given in self.companions.items():
            if given in (member, field):
                return f"{name}.png"
            if field == name and (given or is_image_name(member)):
                return f"{name}.png"
        return member


def fitted(name: str, member: str, data: bytes, picture: Picture, placement: Placement, geometry: Geometry) -> bytes:
    """The companion `name`, which the source has as `member`, placed like the sample's `picture`."""
    try:
        own = Picture(picture_of(from_npy(data)) if member.endswith(".npy") else data)
        return _as_png(fit_companion(name, own, picture.size, placement, geometry))
    except Rejected as rejected:
        raise Rejected(f"bad {name}", str(rejected)) from rejected


def alpha_mask(picture: Picture, placement: Placement, geometry: Geometry) -> bytes:
    return _as_png(fit_companion("mask", picture.alpha(), picture.size, placement, geometry))


def _as_png(pixels: np.ndarray) -> bytes:
    return codec.encode(np.ascontiguousarray(pixels), "png", 100)
