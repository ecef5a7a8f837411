"""What a transform is."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.rng import Draws


class Choices(NamedTuple):
    """What is decided for each sample before it is read, because it decides what is read.

    Attributes:
        flipped: Whether the sample is mirrored, so that `latent_flip` is read in place of `latent`.
        caption: The number of the caption that is delivered, with its cached text features.
        caption_counts: How many captions the sample has. A transform does not change this.
    """

    flipped: np.ndarray
    caption: np.ndarray
    caption_counts: np.ndarray

    @classmethod
    def plain(cls, caption_counts: np.ndarray) -> "Choices":
        """Every sample as it is stored, with its first caption."""
        count = len(caption_counts)
        return cls(np.zeros(count, bool), np.zeros(count, np.int64), caption_counts)

    def between(self, start: int, stop: int) -> "Choices":
        return Choices(self.flipped[start:stop], self.caption[start:stop], self.caption_counts[start:stop])


class Transform:
    """The base class of a step that changes whole batches.

    A subclass overrides `apply`, and usually `check`. This one greys out a random square of the image, as inpainting
    is trained, and adds a mask of the hole:

    ```python
    from dataclasses import dataclass

    import numpy as np

    from shardwriter.loaders import Batch, Draws, Schema, Transform


    @dataclass(frozen=True)
    class CutHole(Transform):
        side: int = 16

        def check(self, schema: Schema) -> None:
            schema.need_uint8_image(self)
            schema.refuse_spatial(self, "which shows the image without the hole")
            schema.add("hole", like="mask")

        def apply(self, batch: Batch, draws: Draws) -> None:
            holes = []
            for image, rng in zip(batch.fields["image"], draws.generators()):
                height, width, _ = image.shape
                top = rng.integers(height - self.side + 1)
                left = rng.integers(width - self.side + 1)
                square = np.s_[top : top + self.side, left : left + self.side]
                hole = np.zeros((height, width, 1), np.uint8)
                hole[square] = 255
                image[square] = 128
                holes.append(hole)
            batch.fields["hole"] = holes
    ```

    With `transforms=[CutHole(), RandomFlip(), ToFloat()]` the hole flips with its image, and the trainer gets it as
    floats of the shape N×1×H×W.

    Three rules keep a run reproducible and resumable. Take all randomness from `draws`. Keep no state between calls,
    since batches are made on several threads and in any order. And for `processes=`, define the class at the top
    level of a module, so that it can be pickled.
    """

    def check(self, schema: Schema) -> None:
        """Runs once, when the loader is made.

        Ask for the fields that `apply` reads with `schema.need`, and announce those that it adds with `schema.add`.
        A transform that crops or resizes calls `schema.will_reframe` here and `batch.reframe` in `apply`. One that
        changes the caption's text calls `schema.will_edit_caption`.

        Args:
            schema: The fields as the earlier transforms leave them.
        """

    def choose(self, choices: Choices, draws: Draws) -> None:
        """Runs before samples are read. Only a transform that picks captions or flips samples needs it.

        Args:
            choices: To be changed in place. They may cover the samples of several batches.
            draws: For each sample, the same random numbers that `apply` will get.
        """

    def apply(self, batch: Batch, draws: Draws) -> None:
        """Changes one batch in place.

        Args:
            batch: `batch.fields` has the values, as numpy arrays and lists.
            draws: Random numbers that depend only on the seed, the epoch, the sample and this transform's place in
                the list. `draws.generators()` gives a numpy generator for each sample. `draws.uniform()` is faster
                and gives one number for each sample, the same on every call; `draws.fork("name")` gives others.
        """

    def __repr__(self) -> str:
        """How errors name the transform."""
        return type(self).__name__


def check_probability(transform: Transform, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise OptionError(f"{type(transform).__name__} takes a probability from 0 to 1, not {value!r}")
