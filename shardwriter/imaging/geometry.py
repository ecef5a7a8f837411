"""Where an image of a given size ends up. This is arithmetic only; no pixel is touched."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwriter.errors import Rejected
from shardwriter.imaging.buckets import Buckets, Size, cover, nearest

Colour = tuple[int, int, int]


class Placement(NamedTuple):
    """Resize to `resized`, cut `window` out at `corner`, and centre that on a canvas of `size`."""

    resized: Size
    corner: tuple[int, int]  # left, top
    window: Size
    size: Size

    @classmethod
    def whole(cls, size: Size) -> "Placement":
        return cls(size, (0, 0), size, size)

    @classmethod
    def centred(cls, resized: Size, window: Size) -> "Placement":
        return cls(resized, ((resized[0] - window[0]) // 2, (resized[1] - window[1]) // 2), window, window)


@dataclass(frozen=True)
class Geometry:
    size: Size | None = None
    fit: str = "crop"
    buckets: Buckets | None = None
    upscale: bool = True
    filter: str = "lanczos"
    background: Colour = (255, 255, 255)  # behind transparent pixels
    given: tuple[Size, ...] = ()  # the few sizes that images have already, where none is asked for

    @property
    def bucketed(self) -> bool:
        """Whether images end up in a small number of sizes, so that they can be batched."""
        return bool(self.buckets or self.given) or (self.size is not None and self.fit != "short-side")

    @property
    def canvas_colour(self) -> Colour:
        return (0, 0, 0) if self.fit == "wide" else self.background

    def place(self, size: Size) -> Placement:
        if self.buckets:
            bucket, resized = self.buckets.choose(size)
            return Placement.centred(resized, bucket)
        target = self.size
        if target is None:
            return Placement.whole(size)
        if self.fit in ("pad", "short-side"):
            scales = target[0] / size[0], target[1] / size[1]
            scale = min(scales) if self.fit == "pad" else max(scales)
            scale = scale if self.upscale else min(scale, 1)
            whole = Placement.whole((max(1, nearest(size[0] * scale)), max(1, nearest(size[1] * scale))))
            return whole._replace(size=target) if self.fit == "pad" else whole
        if self.fit == "wide":
            too_small = size[0] < target[0] or nearest(target[0] * size[1] / size[0]) < target[1]
        else:
            too_small = not self.upscale and (size[0] < target[0] or size[1] < target[1])
        if too_small:
            raise Rejected("too small", f"{size[0]}x{size[1]} does not fill {target[0]}x{target[1]}")
        if self.fit == "stretch":
            return Placement.whole(target)
        cropped = Placement.centred(cover(size, target), target)
        return cropped._replace(size=(target[0], target[0])) if self.fit == "wide" else cropped
