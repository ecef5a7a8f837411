"""Pairs of a sharp image and a small one, as latent-diffusion trains super-resolution."""

from dataclasses import dataclass
from numbers import Real

import cv2
import numpy as np
from PIL import Image

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.imaging.geometry import Placement
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws
from shardwriter.loaders.transforms import bsrgan
from shardwriter.loaders.transforms.crop import random_corners

_OPENCV = {
    "cv_nearest": cv2.INTER_NEAREST,
    "cv_bilinear": cv2.INTER_LINEAR,
    "cv_bicubic": cv2.INTER_CUBIC,
    "cv_area": cv2.INTER_AREA,
    "cv_lanczos": cv2.INTER_LANCZOS4,
}
_PILLOW = {
    "pil_nearest": Image.Resampling.NEAREST,
    "pil_bilinear": Image.Resampling.BILINEAR,
    "pil_bicubic": Image.Resampling.BICUBIC,
    "pil_box": Image.Resampling.BOX,
    "pil_hamming": Image.Resampling.HAMMING,
    "pil_lanczos": Image.Resampling.LANCZOS,
}
_BSRGAN = {"bsrgan": bsrgan.FULL, "bsrgan_light": bsrgan.LIGHT}
DEGRADATIONS = (*_OPENCV, *_PILLOW, *_BSRGAN)


@dataclass(frozen=True)
class SuperResolution(Transform):
    """Turns `image` into a square crop, and adds `low_res`, a small and degraded copy of it.

    Args:
        size: The side of `image` afterwards, in pixels.
        factor: How many times smaller `low_res` is. It must divide `size`.
        degradation: How `low_res` is made. OpenCV resizes with "cv_nearest", "cv_bilinear", "cv_bicubic", "cv_area"
            or "cv_lanczos", and Pillow with "pil_nearest", "pil_bilinear", "pil_bicubic", "pil_box", "pil_hamming" or
            "pil_lanczos". "bsrgan" and "bsrgan_light" also add blur, noise and JPEG artefacts.
        crop: The least and the greatest share of the image's short side that the crop takes. The share is drawn
            uniformly.
        random_crop: Whether the crop lies at a random place, and not in the middle.
    """

    size: int
    factor: int = 4
    degradation: str = "pil_bicubic"
    crop: tuple[float, float] = (0.5, 1.0)
    random_crop: bool = True

    def __post_init__(self) -> None:
        values.checked("degradation", self.degradation, values.one_of(*DEGRADATIONS))
        size = values.checked("size", self.size, values.whole(1))
        factor = values.checked("factor", self.factor, values.whole(1))
        if size % factor:
            raise OptionError(f"SuperResolution needs a size that factor divides, not {self.size} and {self.factor}")
        if not _is_pair_of_numbers(self.crop) or not 0 < self.crop[0] <= self.crop[1] <= 1:
            raise OptionError(f"crop= takes the least and the greatest share, above 0 and up to 1, not {self.crop!r}")

    def check(self, schema: Schema) -> None:
        schema.will_reframe(self)
        schema.any_size = False
        schema.add("low_res")

    def apply(self, batch: Batch, draws: Draws) -> None:
        batch.require_uint8(self)
        batch.reframe(self._squares(batch, draws))
        batch.reframe([Placement.whole((self.size, self.size))] * len(batch), "area")
        seeds = draws.fork("low").seeds.tolist()
        batch.fields["low_res"] = list(map(self._degraded, batch.fields["image"], seeds))

    def _squares(self, batch: Batch, draws: Draws) -> list[Placement]:
        sizes = np.array(batch.image_sizes())
        least, greatest = self.crop
        shares = least + draws.fork("share").uniform() * (greatest - least)
        sides = np.maximum(1, (sizes.min(axis=1) * shares).astype(int))
        margins = sizes - sides[:, None]
        corners = random_corners(margins, draws) if self.random_crop else margins // 2
        crops = zip(sizes.tolist(), corners.tolist(), sides.tolist())
        return [Placement.cut(size, corner, (side, side)) for size, corner, side in crops]

    def _degraded(self, image: np.ndarray, seed: int) -> np.ndarray:
        side = self.size // self.factor
        if self.degradation in _OPENCV:
            return cv2.resize(image, (side, side), interpolation=_OPENCV[self.degradation])
        if self.degradation in _PILLOW:
            return np.array(Image.fromarray(image).resize((side, side), _PILLOW[self.degradation]))
        return bsrgan.degrade(image, self.factor, _BSRGAN[self.degradation], np.random.default_rng(seed))


def _is_pair_of_numbers(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(one, Real) for one in value)
