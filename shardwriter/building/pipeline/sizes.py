"""Estimates how many bytes each field takes in some drafts, and runs the models on as few of them as it can.

Making a draft is cheap, so many are counted: their stored members, their captions, and the inputs that wait for each
encoder. Running a model is not. So an encoder gets a few inputs at a time, until the mean size of its output is known
well enough. That takes one round for latents, and many for text whose length varies.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from shardwriter.building.pipeline.encode import Encodable, Unencoded, encode_stage
from shardwriter.encoders.protocol import Encoder, Fields
from shardwriter.format import tar
from shardwriter.format.array_storage import padding_of
from shardwriter.format.npy import to_npy

MEASURED_SAMPLES = 256  # how many a dry run draws from all of its inputs
_ROUND = 8
_LEAST_IF_VARYING = 64  # A few long captions may hold most of the bytes, and one round would miss them.
_STANDARD_ERROR = 0.02  # as a share of the mean
_NUMBER_BYTES = 8


@dataclass
class _Input:
    """One input on its way through an encoder, of whose output only the sizes are kept."""

    unencoded: Unencoded
    caption_count: int
    takes_values: bool
    sizes: dict[str, int] = field(default_factory=dict)  # by field

    def with_fields(self, encoder: Encoder, fields: Fields, prefix: str) -> Self:
        self.sizes = {name: _stored_size(value) for name, value in fields.items()}
        return self


def _stored_size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return tar.size_of([to_npy(value)])
    return len(value.encode()) if isinstance(value, str) else _NUMBER_BYTES


class _Tally:
    """One encoder's inputs of one kind, such as the images at one resolution."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._inputs = 0
        self._waiting: list[_Input] = []
        self._measured: list[dict[str, int]] = []
        is_padded = any(padding_of(encoder.identity, name) for name in encoder.fields)
        self._least = _LEAST_IF_VARYING if is_padded or encoder.reads not in ("pixels", "captions") else _ROUND

    def add(self, one: _Input) -> None:
        self._inputs += 1
        if self._waiting or not self._is_known():
            self._waiting.append(one)
        if len(self._waiting) == _ROUND:
            self._measure()

    def _is_known(self) -> bool:
        totals = [sum(sizes.values()) for sizes in self._measured]
        if len(totals) < self._least:
            return False
        standard_error = statistics.stdev(totals) / len(totals) ** 0.5
        return bool(standard_error <= _STANDARD_ERROR * statistics.mean(totals))

    def _measure(self) -> None:
        self._measured += [one.sizes for one in encode_stage(self._waiting, self._encoder) if isinstance(one, _Input)]
        self._waiting = []

    def totals(self) -> dict[str, float]:
        self._measure()
        return {
            name: self._inputs * statistics.fmean(one[name] for one in self._measured) for name in self._measured[0]
        }


class EncodedSizes:
    """What the encoders would add to the drafts that it is given. These must come in a random order."""

    def __init__(self, encoders: Sequence[Encoder]) -> None:
        self._encoders = {encoder.name: encoder for encoder in encoders}
        self._tallies: dict[tuple[str, str, int], _Tally] = {}

    def add(self, draft: Encodable) -> None:
        for name, inputs in draft.unencoded.items():
            encoder = self._encoders[name]
            # Samples with more captions are told apart by their number, up to the next power of two.
            rows = draft.caption_count.bit_length() if encoder.reads == "captions" else 0
            for prefix, prepared in inputs.items():
                tally = self._tallies.setdefault((name, prefix, rows), _Tally(encoder))
                tally.add(_Input({name: {prefix: prepared}}, draft.caption_count, draft.takes_values))

    def totals(self) -> dict[str, float]:
        """The bytes of each field, over all the drafts and all their resolutions."""
        totals: dict[str, float] = defaultdict(float)
        for tally in self._tallies.values():
            for name, size in tally.totals().items():
                totals[name] += size
        return totals
