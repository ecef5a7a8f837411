"""A batch while transforms work on it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardwriter.errors import OptionError
from shardwriter.format.fields import CONDITIONING
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging.geometry import Placement
from shardwriter.loaders.decode.buffers import Buffers

PICTURE_FIELDS = ("image", "hint", "low_res", *COMPANIONS)


class Batch:
    """`fields` holds a numpy array or a list for each field, with an entry per sample.

    A picture is height × width × channels. Whatever moves its pixels reports that through `place`
    or `mirror`, so that the crop coordinates stay true.
    """

    def __init__(
        self,
        fields: dict[str, Any],
        rows: np.ndarray,
        loaded: Sequence[str],
        picture_names: frozenset[str],
        helpers: Sequence[str],
        spatial: Sequence[str],
        empty_caption: Mapping[str, np.ndarray],
        buffers: Buffers,
    ) -> None:
        self.fields, self._rows, self._buffers = fields, rows, buffers
        self.loaded = loaded  # the fields that come from the dataset
        self.sizes = [name for name in loaded if name in CONDITIONING]
        self.picture_names = picture_names
        self.helpers = helpers  # fields that are here for a transform, and are not handed over
        self.spatial = spatial  # cached fields that are laid out like the image, and cannot move with it
        self.empty_caption = empty_caption
        self.flipped = np.zeros(len(rows), bool)
        self.names: dict[str, str] = {}  # what fields are called when they are handed over

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def pictures(self) -> list[str]:
        """The fields that move with the image."""
        return [name for name in self.fields if name in self.picture_names and name != "low_res"]

    def require_bytes(self, user: object) -> None:
        """What a function or a torchvision transform returns is only known now."""
        for name in self.pictures:
            if (kind := self.fields[name][0].dtype) != np.uint8:
                raise OptionError(
                    f"{user} works on uint8 pixels and got {kind}: put it before the transform that made those"
                )

    def conditioning(self, name: str) -> np.ndarray:
        return np.asarray(self._frame[name].clip(0))

    def allocate(self, shapes: Sequence[tuple[int, ...]], dtype: type) -> Any:
        """Room for a field: one array if the shapes agree, and a list of arrays if not."""
        if len(set(shapes)) == 1:
            return self._buffers.empty((len(shapes), *shapes[0]), dtype)
        return [np.empty(shape, dtype) for shape in shapes]

    @cached_property
    def _frame(self) -> dict[str, np.ndarray]:
        """As (height, width): the whole image at its present scale, and the part of it that is left.

        The corner is negative where there is padding.
        """
        columns = {
            "original_size": ("original_height", "original_width"),
            "resized": ("resized_height", "resized_width"),
            "crop_top_left": ("crop_top", "crop_left"),
            "target_size": ("height", "width"),
        }
        frame = {name: np.stack([self._rows[y], self._rows[x]], 1).astype(np.int64) for name, (y, x) in columns.items()}
        padding = frame["target_size"] - frame["resized"]
        return frame | {"crop_top_left": np.where(padding > 0, -(padding // 2), frame["crop_top_left"])}

    def place(self, placements: Sequence[Placement]) -> None:
        frame = self._frame
        resized, corner, window, size = np.array(placements)[..., ::-1].swapaxes(0, 1)
        scale = resized / frame["target_size"]
        frame["resized"] = np.rint(frame["resized"] * scale).astype(np.int64)
        frame["crop_top_left"] = (
            np.rint(frame["crop_top_left"] * scale).astype(np.int64) + corner - (size - window) // 2
        )
        frame["target_size"] = size.copy()

    def mirror(self, flipped: np.ndarray) -> None:
        frame = self._frame
        right = frame["resized"][:, 1] - frame["target_size"][:, 1] - frame["crop_top_left"][:, 1]
        frame["crop_top_left"][flipped, 1] = right[flipped]
        self.flipped ^= flipped

    def finish(self) -> dict[str, Any]:
        fields = self.fields | {name: self.conditioning(name) for name in self.sizes}
        names = [name for name in fields if name not in self.helpers]
        handed = {
            self.names.get(name, name): _handed_over(name, fields[name], name in self.picture_names) for name in names
        }
        if len(handed) < len(names):
            raise OptionError(f"Rename would give two fields one name, with {self.names}")
        return handed


def _handed_over(name: str, column: Any, is_picture: bool) -> Any:
    if isinstance(column, list) and isinstance(
        next((one for one in column if one is not None), None), np.ndarray | torch.Tensor
    ):
        if all(one is not None and one.shape == column[0].shape for one in column):
            column = torch.stack(column) if isinstance(column[0], torch.Tensor) else np.stack(column)
        elif is_picture:
            raise OptionError(f"the {name}s of a batch differ in size: end the transforms with a crop or a resize")
        else:
            return [_tensor(one) for one in column]
    if isinstance(column, np.ndarray) and is_picture:
        return torch.from_numpy(column).permute(0, 3, 1, 2)
    return _tensor(column)


def _tensor(value: Any) -> Any:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative
    return torch.from_numpy(value) if numeric else value
