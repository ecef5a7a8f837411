"""A batch while transforms work on it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardwriter.errors import OptionError
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging.geometry import Placement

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
        helpers: Sequence[str],
        empty_caption: Mapping[str, np.ndarray],
    ) -> None:
        self.fields, self._rows = fields, rows
        self.helpers = helpers  # fields that are here for a transform, and are not handed over
        self.empty_caption = empty_caption
        self.names: dict[str, str] = {}  # what fields are called when they are handed over

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def pictures(self) -> list[str]:
        """The fields that move with the image."""
        return [name for name in self.fields if name in PICTURE_FIELDS and name != "low_res"]

    @staticmethod
    def allocate(shapes: Sequence[tuple[int, ...]], dtype: type) -> Any:
        """Room for a field: one array if the shapes agree, and a list of arrays if not."""
        if len(set(shapes)) == 1:
            return np.empty((len(shapes), *shapes[0]), dtype)
        return [np.empty(shape, dtype) for shape in shapes]

    @cached_property
    def _frame(self) -> dict[str, np.ndarray]:
        """As (height, width): the whole image at its present scale, and the part of it that is left."""
        columns = {
            "original_size": ("original_height", "original_width"),
            "resized": ("resized_height", "resized_width"),
            "crop_top_left": ("crop_top", "crop_left"),
            "target_size": ("height", "width"),
        }
        return {name: np.stack([self._rows[y], self._rows[x]], 1).astype(np.int64) for name, (y, x) in columns.items()}

    def place(self, placements: Sequence[Placement]) -> None:
        frame = self._frame
        resized, corner, _, size = np.array(placements)[..., ::-1].swapaxes(0, 1)
        scale = resized / frame["target_size"]
        frame["resized"] = np.rint(frame["resized"] * scale).astype(np.int64)
        frame["crop_top_left"] = np.rint(frame["crop_top_left"] * scale).astype(np.int64) + corner
        frame["target_size"] = size.copy()

    def mirror(self, flipped: np.ndarray) -> None:
        frame = self._frame
        right = frame["resized"][:, 1] - frame["target_size"][:, 1] - frame["crop_top_left"][:, 1]
        frame["crop_top_left"][flipped, 1] = np.maximum(0, right[flipped])

    def finish(self, conditioning: Sequence[str]) -> dict[str, Any]:
        fields = self.fields | {name: self._frame[name] for name in conditioning}
        return {
            self.names.get(name, name): _handed_over(name, fields[name]) for name in fields if name not in self.helpers
        }


def _handed_over(name: str, column: Any) -> Any:
    if isinstance(column, list) and isinstance(column[0], np.ndarray | torch.Tensor):
        if all(one is not None and one.shape == column[0].shape for one in column):
            column = torch.stack(column) if isinstance(column[0], torch.Tensor) else np.stack(column)
        elif name in PICTURE_FIELDS:
            raise OptionError(f"the {name}s of a batch differ in size: end the transforms with a crop or a resize")
        else:
            return [_tensor(one) for one in column]
    if isinstance(column, np.ndarray) and name in PICTURE_FIELDS:
        return torch.from_numpy(column).permute(0, 3, 1, 2)
    return _tensor(column)


def _tensor(value: Any) -> Any:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative
    return torch.from_numpy(value) if numeric else value
