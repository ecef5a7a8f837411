"""Decodes one field of a batch, straight into its final buffer where the samples agree in shape."""

import json
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from shardwriter.errors import Rejected
from shardwriter.format.npy import from_npy, read_header
from shardwriter.format.sample import COMPANIONS
from shardwriter.imaging import codec, jpeg
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.loaders.batch import Batch
from shardwriter.loaders.damage import DamagedSample

PICTURES = ("image", *COMPANIONS)
_AS_STORED = Geometry()


def load_pictures(
    batch: Batch,
    data: Mapping[str, Sequence[bytes]],
    rows: np.ndarray,
    foreign: Sequence[bool],
    geometry: Geometry | None,
) -> None:
    stored = list(zip(rows["width"].tolist(), rows["height"].tolist()))
    placements = [geometry.place(size) if geometry else Placement.whole(size) for size in stored]
    for name, members in data.items():
        shapes = [(*placement.size[::-1], 1 if name == "mask" else 3) for placement in placements]
        pixels = batch.allocate(shapes, np.uint8)
        for at, (member, placement) in enumerate(zip(members, placements)):
            try:
                if placement == Placement.whole(stored[at]) and (not foreign[at] or jpeg.is_plain(member)):
                    codec.decode_into(member, pixels[at])
                else:
                    codec.copy_into(Picture(member).render(placement, geometry or _AS_STORED), pixels[at])
            except Rejected as error:  # only in other people's shards, whose images no build has decoded
                key = batch.fields["key"][at]
                problem = f"is unusable ({error})" if member else "is not there; fields= can leave it out"
                raise DamagedSample(f"the {name} of sample {key} {problem}", at, key) from error
        batch.fields[name] = pixels
    if geometry:
        batch.place(placements)


def members(data: Sequence[bytes], suffix: str) -> Any:
    """A member that a sample lacks is None."""
    if suffix == "npy":
        return arrays(data)
    if suffix in ("txt", "text", "caption"):
        return list(map(bytes.decode, data))
    if suffix == "json":
        return [json.loads(one) if one else None for one in data]
    return [one or None for one in data]


def arrays(data: Sequence[bytes]) -> Any:
    if all(data):
        header = read_header(data[0])
        if not header.fortran_order and all(map(bytes.startswith, data, repeat(header.raw))):
            joined = bytearray().join([memoryview(one)[len(header.raw) :] for one in data])
            return np.frombuffer(joined, header.dtype).reshape(len(data), *header.shape)
    return [from_npy(one).copy() if one else None for one in data]


def array_rows(data: Sequence[bytes], rows: np.ndarray) -> np.ndarray:
    """One row from each array. They may differ in their number of rows, and in nothing else."""
    first = from_npy(data[0])
    size = first[0].nbytes
    starts = [10 + one[8] + 256 * one[9] + row * size for one, row in zip(data, rows.tolist())]
    joined = bytearray().join([one[start : start + size] for one, start in zip(data, starts)])
    return np.frombuffer(joined, first.dtype).reshape(len(data), *first.shape[1:])
