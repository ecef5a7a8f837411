"""What the build asks of an encoder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np


class Encoder(Protocol):
    """It may also have `spatial`: a list of the fields that are laid out like the image, or True for all."""

    name: str
    fields: Sequence[str]  # each is stored as the member FIELD.npy
    reads: str  # "pixels" (uint8, height × width × 1 or 3, as fitted) or "captions" (a list of strings)
    identity: dict[str, Any]  # JSON that changes whenever the outputs would, apart from its "model" name
    chunk_size: int  # how many inputs `encode` likes to get at a time

    def prepare(self, item: Any, notes: Counter[str], /) -> Any:
        """Work for one sample that can run on any thread. What it adds to `notes` shows in the summary."""

    def encode(self, prepared: Sequence[Any], /) -> Sequence[Mapping[str, np.ndarray]]:
        """The fields of each sample, in order. An encoder of captions gives a row per caption."""
