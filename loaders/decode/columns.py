"""Decodes one field of a batch, straight into its final buffer where the samples agree in shape."""

import json
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from shardwriter.errors import OptionError, Rejected, one_line
from shardwriter.format.npy import from_npy, read_header
from shardwriter.imaging import codec, jpeg, png
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.transforms.transform import Choices

_AS_STORED = Geometry()
_COPIED_BYTES = 4096  # up to this size, copying an array costs less than making a view of it
_UNREADABLE = (Rejected, ValueError, RecursionError)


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
                if placement == Placement.whole(stored[at]) and _is_ready(name, member, stored[at], foreign[at]):
                    codec.decode_into(member, pixels[at])
                elif name == "image":
                    codec.copy_into(Picture(member).render(placement, geometry or _AS_STORED), pixels[at])
                else:
                    fitted = fit_companion(name, Picture(member), stored[at], placement, geometry or _AS_STORED)
                    codec.copy_into(fitted, pixels[at])
            except Rejected as error:  # only where no build has decoded the picture
                key = batch.fields["key"][at]
                problem = f"is unusable ({error})" if member else "is not there; fields= can leave it out"
                raise DamagedSample(f"the {name} of sample {key} {problem}", at, key) from error
        batch.fields[name] = pixels
    if geometry:
        batch.place(placements)


def _is_ready(name: str, member: bytes, size: Size, foreign: bool) -> bool:
    """Whether decoding alone gives upright sRGB of the image's size. The decoder would leave the rest of a larger
    buffer unwritten."""
    if name == "image":
        return not foreign or jpeg.is_plain(member)
    if not foreign and member.startswith(png.SIGNATURE):  # a build fits these, and copies members of other kinds
        return True
    header = jpeg.header(member)
    return header is not None and header.size == size


def members(batch: Batch, name: str, data: Sequence[bytes], suffix: str) -> Any:
    """A member that a sample lacks is None."""
    try:
        return _decoded(data, suffix)
    except _UNREADABLE:  # only in other people's shards
        for at, key in enumerate(batch.fields["key"]):
            try:
                _decoded(data[at : at + 1], suffix)
            except _UNREADABLE as error:
                raise DamagedSample(f"the {name} of sample {key} is unusable ({one_line(error)})", at, key) from error
        raise


def _decoded(data: Sequence[bytes], suffix: str) -> Any:
    if suffix == "npy":
        return _arrays(data)
    if suffix in ("txt", "text", "caption"):
        return list(map(bytes.decode, data))
    if suffix == "json":
        return [json.loads(one) if one else None for one in data]
    return [one or None for one in data]


def _arrays(data: Sequence[bytes]) -> Any:
    if all(data):
        header = read_header(data[0])
        alike = set(map(len, data)) == {header.size} and all(map(bytes.startswith, data, repeat(header.raw)))
        if alike and not header.fortran_order:
            sliceable = data if header.size <= _COPIED_BYTES else [memoryview(one) for one in data]
            joined = bytearray().join(map(itemgetter(slice(len(header.raw), None)), sliceable))
            return np.frombuffer(joined, header.dtype).reshape(len(data), *header.shape)
    return [from_npy(one).copy() if one else None for one in data]


def caption_rows(name: str, data: Sequence[bytes], choices: Choices) -> Any:
    """Each sample's row for its chosen caption: one array if the rows agree in shape, and a list if not."""
    first, counts = read_header(data[0]), choices.caption_counts.tolist()
    if all(map(bytes.startswith, data, repeat(first.raw))):
        kinds = {(first, count) for count in set(counts)}
    else:
        # A batch has few distinct headers, so each is parsed once. Bytes 8 and 9 give a header's length.
        examples = {(one[: 10 + one[8] + 256 * one[9]], count): one for one, count in zip(data, counts)}
        kinds = {(read_header(one), count) for (_, count), one in examples.items()}
    for header, count in kinds:
        if header.shape[:1] != (count,):
            raise OptionError(
                f"the stored {name} has the shape {header.shape}, and so no row for each of a sample's captions: "
                "leave it out of fields=, or mend its encoder, change that one's identity and update the dataset"
            )
    if len({(header.dtype, header.shape[1:], len(header.raw)) for header, _ in kinds}) > 1:
        return [from_npy(one)[row, ...].copy() for one, row in zip(data, choices.caption.tolist())]
    size = (first.size - len(first.raw)) // first.shape[0]
    starts = (len(first.raw) + size * choices.caption).tolist()
    joined = bytearray().join([one[start : start + size] for one, start in zip(data, starts)])
    return np.frombuffer(joined, first.dtype).reshape(len(data), *first.shape[1:])
