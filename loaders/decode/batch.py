"""A batch while transforms work on it.

Until the last transform has run, a batch holds numpy arrays and lists, and pictures have their channels last, as
OpenCV and Pillow want them. `Batch.finish` turns that into the dict of tensors that the trainer gets, without copying
what is already one array.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch

from shardwriter.errors import OptionError
from shardwriter.format.fields import Field, Kind, Origin
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Crop, Placement
from shardwriter.imaging.resize import resize
from shardwriter.loaders.decode.buffers import Buffers
from shardwriter.loaders.decode.schema import BatchSpec

Column = np.ndarray | list[Any]
"""One field of a batch, with an entry for each sample."""

NUMERIC_KINDS = "biufc"  # the kinds of numpy's dtypes that torch has too
_HORIZONTAL = 1  # in pairs of (height, width) and (top, left)


class Batch:
    """The samples of one batch, as `Transform.apply` gets them. The loader makes the trainer's dict from it.

    Attributes:
        fields: Each field by name, with an entry for each sample. It is a numpy array with the samples along its
            first axis, or a list: of strings, say, or of arrays that may differ in shape. Code that goes through it
            sample by sample works on both. A picture is height × width × channels, and uint8 until `ToFloat`.
            A transform may change the values in place, replace a field or add one.
            In `references` and `reference_latents`, a sample's entry is a list with an array for each reference.
    """

    def __init__(self, fields: dict[str, Any], rows: np.ndarray, spec: BatchSpec, buffers: Buffers) -> None:
        self.fields = fields
        self.spec = spec
        self.empty_caption = spec.empty_caption  # A transform that changes a per-caption field replaces this too.
        self.own_empty_caption: dict[str, list[np.ndarray]] = {}  # each sample's, for text that saw its references
        self.flipped = np.zeros(len(rows), bool)  # which samples have been mirrored
        self.new_names: dict[str, str] = {}  # what fields are called when they are handed over
        self._rows = rows
        self._buffers = buffers

    def __len__(self) -> int:
        return len(self._rows)

    def describe(self, name: str) -> Field:
        """What kind of field has this name. One that nobody has announced counts as an array."""
        return self.spec.possible.get(name) or Field(name, Kind.ARRAY, Origin.TRANSFORM)

    @property
    def pictures(self) -> list[str]:
        """The names of the image and of the pictures that move with it."""
        return [name for name in self.all_pictures if not self.describe(name).own_size]

    @property
    def all_pictures(self) -> list[str]:
        """The names of all pictures, including those that have a size of their own, such as `low_res`."""
        return [name for name in self.fields if name in self.spec.picture_names]

    @property
    def reference_pictures(self) -> list[str]:
        """The names of the fields in which each sample has a list of pictures."""
        return [name for name in self.fields if self.describe(name).has_reference_pictures]

    def image_sizes(self) -> list[Size]:
        """The (width, height) that each sample's image has now."""
        return [(image.shape[1], image.shape[0]) for image in self.fields["image"]]

    def require_uint8(self, transform: object) -> None:
        """Refuses pictures that a function or torchvision has converted, which `Schema` cannot know beforehand."""
        for name in self.pictures:
            dtype = self.fields[name][0].dtype
            if dtype != np.uint8:
                raise OptionError(
                    f"{transform} works on uint8 pixels and got {dtype}: put it before the transform that made those"
                )

    def allocate(self, shapes: Sequence[tuple[int, ...]], dtype: type[np.generic]) -> Column:
        """Uninitialised room for a field, given each sample's shape: one array if they agree, and a list if not."""
        if len(set(shapes)) == 1:
            return self._buffers.empty((len(shapes), *shapes[0]), dtype)
        return [np.empty(shape, dtype) for shape in shapes]

    def reframe(self, placements: Sequence[Placement], filter: str = "lanczos") -> None:
        """Resizes and crops the pictures of each sample together, and updates `crop_top_left` and `target_size`.

        The transform must have called `Schema.will_reframe`.

        Args:
            placements: One for each sample, from `Placement.cut`, `Placement.centred` or `Placement.whole`.
            filter: The resampling filter, as `Resize` takes it.
        """
        if fixed := [*self.spec.spatial_fields, *self.reference_pictures]:  # `will_reframe` would have refused these.
            raise OptionError(
                f"a transform calls batch.reframe, which the cached {fixed[0]} cannot follow: "
                "call schema.will_reframe(self) in its check, and take that field out of fields="
            )
        for name in self.pictures:
            pairs = zip(self.fields[name], placements, strict=True)
            self.fields[name] = [_placed(pixels, placement, filter) for pixels, placement in pairs]
        self.record_placements(placements)

    def mirror(self, flipped: np.ndarray) -> None:
        """Mirrors the pictures and `crop_top_left` of the samples for which `flipped` is true.

        The transform must have called `Schema.will_mirror`, and marked the same samples in `Choices.flipped`.
        """
        for name in self.all_pictures:
            pictures = self.fields[name]
            for at in np.flatnonzero(flipped).tolist():
                # OpenCV drops the last axis of a picture with one channel.
                pictures[at] = cv2.flip(pictures[at], 1).reshape(pictures[at].shape)
        for name in self.reference_pictures:
            for at in np.flatnonzero(flipped).tolist():
                self.fields[name][at] = [cv2.flip(picture, 1) for picture in self.fields[name][at]]
        self.flipped ^= flipped
        if self.spec.size_fields:
            self._crop.start[flipped, _HORIZONTAL] = self._crop.mirrored_start()[flipped, _HORIZONTAL]
            self._update_crop_fields()

    def record_placements(self, placements: Sequence[Placement]) -> None:
        """Updates `crop_top_left` and `target_size` for pictures that have already been placed in this way."""
        if not self.spec.size_fields:
            return
        # A placement has its pairs as (width, height), and a batch has them the other way round.
        pairs = np.array(placements)[..., ::-1]
        resized, corner, window, size = pairs.swapaxes(0, 1)
        padding = (size - window) // 2
        self._crop = self._crop.then(Crop(resized, corner - padding, size), _rounded)
        self._update_crop_fields()

    def load_size_fields(self) -> None:
        """Fills in those of `original_size`, `crop_top_left` and `target_size` that are loaded, as they are stored."""
        if "original_size" in self.spec.size_fields:
            self.fields["original_size"] = self._stored_pairs("original_height", "original_width")
        self._update_crop_fields()

    def _update_crop_fields(self) -> None:
        if "crop_top_left" in self.spec.size_fields:
            self.fields["crop_top_left"] = self._crop.start.clip(0)  # Padding is not a crop.
        if "target_size" in self.spec.size_fields:
            self.fields["target_size"] = self._crop.length.copy()

    @cached_property
    def _crop(self) -> Crop[np.ndarray]:
        """What is left of each original image. It starts as the build left it."""
        whole = self._stored_pairs("resized_height", "resized_width")
        corner = self._stored_pairs("crop_top", "crop_left")
        size = self._stored_pairs("height", "width")
        # An index has the corner 0 for a padded image, which lies in the middle of its canvas.
        padding = (size - whole) // 2
        return Crop(whole, np.where(size > whole, -padding, corner), size)

    def _stored_pairs(self, vertical: str, horizontal: str) -> np.ndarray:
        return np.stack([self._rows[vertical], self._rows[horizontal]], axis=1).astype(np.int64)

    def finish(self, by_sample: bool = False) -> dict[str, Any]:
        """The dict that the trainer gets. The loader calls this after the last transform."""
        finished = {}
        for name, column in self.fields.items():
            if name in self.spec.hidden:
                continue
            new_name = self.new_names.get(name, name)
            if new_name in finished:
                raise OptionError(f"Rename would give two fields one name, with {self.new_names}")
            if name in self.spec.reference_names:
                finished[new_name] = _references_for_trainer(self.describe(name), column, by_sample)
            else:
                finished[new_name] = _for_trainer(name, column, name in self.spec.picture_names)
        return finished


def _placed(pixels: np.ndarray, placement: Placement, filter: str) -> np.ndarray:
    """Cuts and resizes in one step, so that no pixel outside the window is computed."""
    resized, (left, top), window, _ = placement
    scale_x = pixels.shape[1] / resized[0]
    scale_y = pixels.shape[0] / resized[1]
    box = left * scale_x, top * scale_y, (left + window[0]) * scale_x, (top + window[1]) * scale_y
    placed = resize(pixels, window, filter, box)
    return placed if placed.flags.writeable else placed.copy()


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(values), np.int64)


def _for_trainer(name: str, column: Any, is_picture: bool) -> Any:
    """Arrays of one shape become one tensor, and other arrays a list of tensors. Anything else stays as it is."""
    if _is_list_of_arrays(column):
        if all(value is not None and value.shape == column[0].shape for value in column):
            column = torch.stack(column) if isinstance(column[0], torch.Tensor) else np.stack(column)
        elif is_picture:
            raise OptionError(f"the {name}s of a batch differ in size: end the transforms with a crop or a resize")
        else:
            return [_as_tensor(value) for value in column]
    if is_picture and isinstance(column, np.ndarray):
        return torch.from_numpy(column).permute(0, 3, 1, 2)
    return _as_tensor(column)


def _references_for_trainer(field: Field, samples: Sequence[Sequence[np.ndarray]], by_sample: bool) -> list[Any]:
    """A tensor for each reference, or `by_sample` a list of tensors for each sample."""
    if by_sample:
        return [[tensor[0] for tensor in _references_for_trainer(field, [one], False)] for one in samples]
    if len({tuple(array.shape for array in one) for one in samples}) > 1:
        raise OptionError(f"a transform has left the {field.name} of a batch with different numbers or sizes")
    return [_for_trainer(field.name, list(arrays), field.has_reference_pictures) for arrays in zip(*samples)]


def _is_list_of_arrays(column: Any) -> bool:
    """A sample that lacks the member has None there."""
    if not isinstance(column, list):
        return False
    first = next((value for value in column if value is not None), None)
    return isinstance(first, np.ndarray | torch.Tensor)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in NUMERIC_KINDS and value.dtype.isnative:
        return torch.from_numpy(value)
    return value
