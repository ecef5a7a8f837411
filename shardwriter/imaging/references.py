"""Where a reference picture ends up. This is arithmetic only, as in `geometry.py`.

One that has its image's aspect is taken to show the same scene, so it is resized and cropped with the image. Any other
goes into an aspect bucket of its own. Buckets are few, so that enough samples agree in shape to fill a batch.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from shardwriter.imaging.buckets import Buckets, Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import has_same_aspect


@dataclass(frozen=True)
class ReferenceGeometry:
    buckets: Buckets | None  # for those of another aspect. Without any, they keep their sizes as the images do.
    upscale: bool = True  # Otherwise one that would not fill its bucket is not enlarged, but cut to the buckets' step.

    @classmethod
    def of(cls, geometry: Geometry, side: int | None) -> Self:
        """The buckets have the area of a square with this `side`, or else the area that images get."""
        if side is None and geometry.buckets:
            side = math.isqrt(geometry.buckets.area)
        elif side is None and (sizes := [geometry.size] if geometry.size else geometry.given):
            side = math.isqrt(max(map(math.prod, sizes)))
        if side is None:
            return cls(None)
        step = geometry.buckets.step if geometry.buckets else _step_for(side)
        return cls(Buckets.around((side, side), step, None, None, upscale=True), geometry.upscale)

    def place(self, size: Size, image_size: Size, of_image: Placement) -> Placement:
        """Raises Rejected if a reference of this size is too small."""
        if has_same_aspect(size, image_size):
            return of_image
        buckets = self.buckets
        if buckets and not self.upscale and not buckets.is_filled_by(size):
            buckets = replace(buckets, upscale=False)
        return Geometry(buckets=buckets).place(size)


def _step_for(side: int) -> int:
    """A power of two, as the strides of VAEs are. Small pictures need a finer one to keep their aspect."""
    if side >= 512:
        return 64
    return 32 if side >= 64 else 1 << max(0, side.bit_length() - 2)
