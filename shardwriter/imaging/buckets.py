"""Aspect buckets, with the same answers as kohya's sd-scripts. Sizes are (width, height)."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardwriter.errors import OptionError, Rejected

Size = tuple[int, int]


def nearest(value: float) -> int:
    """Halves round up, unlike Python's `round`."""
    return math.floor(value + 0.5)


def cover(size: Size, target: Size) -> Size:
    """`size` scaled until it just covers `target`."""
    is_wider = size[0] / size[1] > target[0] / target[1]
    scale = target[1] / size[1] if is_wider else target[0] / size[0]
    return nearest(size[0] * scale), nearest(size[1] * scale)


@dataclass(frozen=True)
class Buckets:
    """Sizes of at most `area` pixels, whose sides are multiples of `step` from `shortest` to `longest`."""

    area: int
    step: int
    shortest: int
    longest: int
    upscale: bool

    @classmethod
    def around(
        cls,
        target: Size,
        step: int,
        shortest: int | None,
        longest: int | None,
        upscale: bool,
        asked_by: str = "--buckets",
    ) -> "Buckets":
        """Buckets of about the area of `target`, with sides from half to twice its side by default."""
        area = target[0] * target[1]
        side = math.isqrt(area)
        if side < step:
            raise OptionError(f"{asked_by} {side} is smaller than --bucket-step {step}: lower the step")
        for flag, value in (("--bucket-min", shortest), ("--bucket-max", longest)):
            if value is not None and value % step:
                raise OptionError(f"{flag} {value} is not a multiple of --bucket-step {step}")
            if value is not None and not upscale:
                raise OptionError(f"{flag} does nothing with --no-upscale, where images set their own buckets")
        shortest = shortest or max(step, side // 2 // step * step)
        longest = longest or 2 * side // step * step
        if not shortest <= side // step * step <= longest:
            raise OptionError(f"--bucket-min {shortest} to --bucket-max {longest} leaves out the side, {side}")
        return cls(area, step, shortest, longest, upscale)

    @cached_property
    def sizes(self) -> list[Size]:
        """The list to choose from. Without upscaling there is none: any multiple of the step can occur."""
        side = self._floor(math.isqrt(self.area))
        sizes = {(side, side)}
        for x in range(self.shortest, self.longest + 1, self.step):
            y = min(self.longest, self._floor(self.area // x))
            if y >= self.shortest:
                sizes |= {(x, y), (y, x)}
        return sorted(sizes)

    def choose(self, size: Size) -> tuple[Size, Size]:
        """The bucket, and the size that the image is resized to before it is cropped to it."""
        if self.upscale:
            bucket = self._nearest(size)
            return bucket, cover(size, bucket)
        try:
            resized = size if size[0] * size[1] <= self.area else self._shrink(size[0] / size[1])
        except ZeroDivisionError:  # It is so long that its short side rounds to nothing.
            resized = (0, 0)
        bucket = self._floor(resized[0]), self._floor(resized[1])
        if 0 in bucket:
            detail = f"{size[0]}x{size[1]} leaves a side shorter than the bucket step, {self.step}"
            raise Rejected("too small", detail)
        return bucket, resized

    def can_hold(self, size: Size) -> bool:
        """Whether `choose` has a bucket for an image of this size."""
        try:
            self.choose(size)
        except Rejected:
            return False
        return True

    def is_filled_by(self, size: Size) -> bool:
        """Whether an image of this size would get its bucket without being enlarged, were upscaling allowed."""
        width, height = self._nearest(size)
        return size[0] >= width and size[1] >= height

    def _nearest(self, size: Size) -> Size:
        if size in self.sizes:
            return size
        aspect = size[0] / size[1]
        return min(self.sizes, key=lambda other: abs(other[0] / other[1] - aspect))

    def _shrink(self, aspect: float) -> Size:
        """Put either the width or the height on the grid, whichever keeps the aspect better."""

        def snap(value: float) -> int:
            return self._floor(nearest(value))

        exact_width = math.sqrt(self.area * aspect)
        width, height = snap(exact_width), snap(self.area / exact_width)
        error_by_width = abs(width / snap(width / aspect) - aspect)
        error_by_height = abs(snap(height * aspect) / height - aspect)
        if error_by_width < error_by_height:
            return width, nearest(width / aspect)
        return nearest(height * aspect), height

    def _floor(self, value: int) -> int:
        return value - value % self.step
