"""Where an image of a given size ends up. This is arithmetic only; no pixel is touched.

A `Geometry` is what the user asked for, such as "crop to 512". For an image of some size it gives a `Placement`:
one resize, one cut and perhaps padding. An image may be placed several times: by a build, by a second build from
that dataset, by the loader's `size=` and by each transform. A `Crop` keeps track of which part of the original is
left after all of them.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.imaging.buckets import Buckets, Size, cover, nearest

Colour = tuple[int, int, int]
Pixels = TypeVar("Pixels", int, np.ndarray)  # one length, or an array of them for a whole batch


@dataclass(slots=True)
class Crop(Generic[Pixels]):
    """Along one axis, the part of the original image that a picture shows, in the picture's own pixels."""

    whole: Pixels  # the length that the uncropped image would have at this scale
    start: Pixels  # where the picture starts in it, which is negative if the picture starts with padding
    length: Pixels

    def then(self, later: "Crop[Pixels]", rounded: Callable[[Any], Pixels]) -> "Crop[Pixels]":
        """What is left of the original once this picture has been resized and cropped again, as `later` says.

        The caller chooses the rounding, because builds round halves up and the loader rounds them to even, and
        both stored datasets and running jobs depend on their results.
        """
        scale = later.whole / self.length
        return Crop(rounded(self.whole * scale), rounded(self.start * scale) + later.start, later.length)

    def mirrored_start(self) -> Pixels:
        """Where the picture starts once it is mirrored: the margin that was cut from its far side."""
        far_margin: Pixels = self.whole - self.length - self.start
        return far_margin


class Placement(NamedTuple):
    """Resize to `resized`, cut `window` out at `corner`, and centre that on a canvas of `size`.

    Sizes are (width, height), and the corner is (left, top) in resized pixels.
    """

    resized: Size
    corner: tuple[int, int]
    window: Size
    size: Size

    @classmethod
    def whole(cls, size: Size) -> "Placement":
        """Resize to `size`, and cut nothing."""
        return cls(size, (0, 0), size, size)

    @classmethod
    def cut(cls, resized: Size, corner: tuple[int, int], window: Size) -> "Placement":
        """Resize to `resized`, and cut `window` out at `corner`."""
        return cls(resized, corner, window, window)

    @classmethod
    def centred(cls, resized: Size, window: Size) -> "Placement":
        """Resize to `resized`, and cut `window` out of the middle."""
        left = (resized[0] - window[0]) // 2
        top = (resized[1] - window[1]) // 2
        return cls(resized, (left, top), window, window)

    def after(self, earlier: "Placement") -> "Placement":
        """The one placement of the original that equals `earlier` followed by this one."""
        if self == Placement.whole(earlier.size):  # Copying a dataset asks this for every sample.
            return earlier
        across, down = (earlier._crop(axis).then(self._crop(axis), nearest) for axis in (0, 1))
        return self._replace(resized=(across.whole, down.whole), corner=(across.start, down.start))

    def _crop(self, axis: int) -> Crop[int]:
        return Crop(self.resized[axis], self.corner[axis], self.size[axis])


@dataclass(frozen=True)
class Geometry:
    """How images are fitted: into `buckets`, to `size` in the way that `fit` names, or not at all."""

    size: Size | None = None
    fit: str = "crop"
    buckets: Buckets | None = None
    upscale: bool = True
    filter: str = "lanczos"
    background: Colour = (255, 255, 255)  # behind transparent pixels
    given: tuple[Size, ...] = ()  # the few sizes that images have already, where none is asked for
    # With resolutions, each of them and its own geometry, ascending. The other fields are then those of the largest.
    by_resolution: tuple[tuple[int, "Geometry"], ...] = ()

    @classmethod
    def of_resolutions(cls, geometries: Mapping[int, "Geometry"]) -> "Geometry":
        return replace(geometries[max(geometries)], by_resolution=tuple(sorted(geometries.items())))

    @property
    def resolutions(self) -> list[int]:
        return [resolution for resolution, _ in self.by_resolution]

    def at(self, resolution: int) -> "Geometry":
        """That of one resolution. A geometry without any is the same at all."""
        return dict(self.by_resolution)[resolution] if self.by_resolution else self

    def resolutions_for(self, size: Size, stored: Collection[int] = ()) -> list[int]:
        """The resolutions that an image of this size gets, with those among them at which it is `stored` already.

        Without upscaling it skips those that it would be enlarged for. If that is all of them, it gets the smallest
        at which its short side is long enough for a bucket, and keeps its size there.
        """
        if self.upscale:
            return self.resolutions
        possible = {at: one.buckets for at, one in self.by_resolution if one.buckets and one.buckets.can_hold(size)}
        filled = [at for at, buckets in possible.items() if at in stored or buckets.is_filled_by(size)]
        return filled or list(possible)[:1] or self.resolutions[-1:]  # `place` rejects it at that last one.

    @property
    def bucketed(self) -> bool:
        """Whether images end up in a small number of sizes, so that they can be batched."""
        if self.buckets or self.given:
            return True
        return self.size is not None and self.fit != "short-side"

    @property
    def canvas_colour(self) -> Colour:
        return (0, 0, 0) if self.fit == "wide" else self.background

    def place(self, size: Size) -> Placement:
        """Raises Rejected if an image of this size is too small."""
        if self.buckets:
            bucket, resized = self.buckets.choose(size)
            return Placement.centred(resized, bucket)
        target = self.size
        if target is None:
            return Placement.whole(size)

        scales = target[0] / size[0], target[1] / size[1]
        if self.fit == "short-side":
            return Placement.whole(self._scaled(size, max(scales)))
        if self.fit == "pad":
            return Placement.whole(self._scaled(size, min(scales)))._replace(size=target)

        if self._is_too_small(size, target):
            raise Rejected("too small", f"{size[0]}x{size[1]} does not fill {target[0]}x{target[1]}")
        if self.fit == "stretch":
            return Placement.whole(target)
        cropped = Placement.centred(cover(size, target), target)
        if self.fit == "wide":  # StyleGAN's wide crop lies on a square canvas.
            return cropped._replace(size=(target[0], target[0]))
        return cropped

    def keeps(self, size: Size) -> bool:
        """Whether an image of this size stays as it is."""
        try:
            return self.place(size) == Placement.whole(size)
        except Rejected:
            return False

    def _scaled(self, size: Size, scale: float) -> Size:
        if not self.upscale:
            scale = min(scale, 1)
        return max(1, nearest(size[0] * scale)), max(1, nearest(size[1] * scale))

    def _is_too_small(self, size: Size, target: Size) -> bool:
        width, height = size
        if self.fit == "wide":  # It is scaled to the target's width, and never enlarged.
            return width < target[0] or nearest(target[0] * height / width) < target[1]
        return not self.upscale and (width < target[0] or height < target[1])
