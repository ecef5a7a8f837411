"""How torchvision's v2 transforms see a conditioning image or a hint. Importing this imports torchvision."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional


class Guide(tv_tensors.Mask):  # type: ignore[misc]
    """It keeps its colours, as a mask does. But a mask is resampled by nearest neighbour, which loses thin lines,
    so this takes the image's interpolation."""


def _like_an_image(operation: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(guide: Guide, *args: Any, **kwargs: Any) -> Any:
        return tv_tensors.wrap(operation(guide.as_subclass(torch.Tensor), *args, **kwargs), like=guide)

    return kernel


for _name in ("resize", "resized_crop", "affine", "rotate", "perspective", "elastic"):
    functional.register_kernel(_name, Guide)(_like_an_image(getattr(functional, _name)))
