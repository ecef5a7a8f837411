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
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms import bsrgan
from shardwriter.loaders.transforms.crop import Reframe, random_corners

_OPENCV = {
    "cv_nearest": cv2.INTER_NEAREST,
    "cv_bilinear": cv2.INTER_LINEAR,
    "cv_bicubic": cv2.INTER_CUBIC,
    "cv_area": cv2.INTER_AREA,
    "cv_lanczos": cv2.INTER_LANCZOS4,
}
_PILLOW = {
    f"pil_{name.lower()}": Image.Resampling[name]
    for name in ("NEAREST", "BILINEAR", "BICUBIC", "BOX", "HAMMING", "LANCZOS")
}
_BSRGAN = {"bsrgan": bsrgan.FULL, "bsrgan_light": bsrgan.LIGHT}
DEGRADATIONS = (*_OPENCV, *_PILLOW, *_BSRGAN)


@dataclass(frozen=True)
class SuperResolution(Reframe):
    """`image` becomes a square crop at `size`, and `low_res` is a copy of it at `size / factor`.

    The crop's side is a uniform share of the short side, within `crop`.
    """

    size: int
    factor: int = 4
    degradation: str = "pil_bicubic"
    crop: tuple[float, float] = (0.5, 1.0)
    random_crop: bool = True

    def __post_init__(self) -> None:
        values.checked("degradation", self.degradation, values.one_of(*DEGRADATIONS))
        if values.checked("size", self.size, values.whole(1)) % values.checked("factor", self.factor, values.whole(1)):
            raise OptionError(f"SuperResolution needs a size that factor divides, not {self.size} and {self.factor}")
        pair = isinstance(self.crop, tuple | list) and [isinstance(one, Real) for one in self.crop] == [True, True]
        if not pair or not 0 < self.crop[0] <= self.crop[1] <= 1:
            raise OptionError(f"crop= takes the least and the greatest share, above 0 and up to 1, not {self.crop!r}")

    def check(self, schema: Schema) -> None:
        super().check(schema)
        schema.any_size = False
        schema.add("low_res")

    def apply(self, batch: Batch, draws: Draws) -> None:
        sizes = np.array(self._sizes(batch))
        shares = self.crop[0] + draws.fork("share").uniform() * (self.crop[1] - self.crop[0])
        sides = np.maximum(1, (sizes.min(axis=1) * shares).astype(int))
        spare = sizes - sides[:, None]
        corners = random_corners(spare, draws) if self.random_crop else spare // 2
        crops = zip(sizes.tolist(), corners.tolist(), sides.tolist())
        self._place(batch, [Placement(size, corner, (side, side), (side, side)) for size, corner, side in crops])
        self._place(batch, [Placement.whole((self.size, self.size))] * len(batch), "area")
        batch.fields["low_res"] = list(map(self._degraded, batch.fields["image"], draws.fork("low").seeds.tolist()))

    def _degraded(self, image: np.ndarray, seed: int) -> np.ndarray:
        small = (self.size // self.factor,) * 2
        if self.degradation in _OPENCV:
            return cv2.resize(image, small, interpolation=_OPENCV[self.degradation])
        if self.degradation in _PILLOW:
            return np.array(Image.fromarray(image).resize(small, _PILLOW[self.degradation]))
        return bsrgan.degrade(image, self.factor, _BSRGAN[self.degradation], np.random.default_rng(seed))
