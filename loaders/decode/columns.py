"""Decodes one field of a batch, straight into its final buffer where the samples agree in shape.

A build has decoded every picture and checked every array that it stores. Other people's shards may hold anything, so
a member that does not decode raises DamagedSample, which says which sample is to blame.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter

import numpy as np

from shardwriter.errors import OptionError, Rejected, one_line
from shardwriter.format.fields import Field, Kind
from shardwriter.format.npy import Header, from_npy, read_header
from shardwriter.imaging import codec, jpeg, png
from shardwriter.imaging.buckets import Size
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture, fit_companion
from shardwriter.loaders.decode.batch import Batch, Column
from shardwriter.loaders.decode.damage import DamagedSample
from shardwriter.loaders.decode.transform import Choices

_AS_STORED = Geometry()
_COPIED_BYTES = 4096  # Up to this size, copying an array costs less than making a view of it.
_UNREADABLE = (Rejected, ValueError, RecursionError)
# An npy file starts with ten bytes, of which the last two give the length of the rest of its header.
_NPY_PREFIX, _NPY_LENGTH_LOW, _NPY_LENGTH_HIGH = 10, 8, 9


def load_pictures(
    batch: Batch,
    members: Mapping[str, Sequence[bytes]],
    rows: np.ndarray,
    foreign: Sequence[bool],
    geometry: Geometry | None,
) -> None:
    """Adds each picture field of `members` to the batch, fitted to the loader's `geometry` if it has one.

    `foreign` says which samples come from other people's shards.
    """
    stored_sizes = list(zip(rows["width"].tolist(), rows["height"].tolist()))
    placements = [geometry.place(size) if geometry else Placement.whole(size) for size in stored_sizes]
    for name, files in members.items():
        channels = 1 if batch.describe(name).is_mask else 3
        pixels = batch.allocate([(height, width, channels) for *_, (width, height) in placements], np.uint8)
        for at, (file, size, placement) in enumerate(zip(files, stored_sizes, placements)):
            try:
                if placement == Placement.whole(size) and _needs_only_decoding(name, file, size, foreign[at]):
                    codec.decode_into(file, pixels[at])
                else:
                    codec.copy_into(_fitted(name, file, size, placement, geometry or _AS_STORED), pixels[at])
            except Rejected as error:
                problem = f"is unusable ({error})" if file else "is not there; fields= can leave it out"
                raise _damaged(batch, name, at, problem) from error
        batch.fields[name] = pixels
    if geometry:
        batch.record_placements(placements)


def _needs_only_decoding(name: str, file: bytes, image_size: Size, foreign: bool) -> bool:
    """Whether decoding alone gives upright sRGB pixels of the image's size.

    The size matters because the decoder would leave the rest of a larger buffer unwritten.
    """
    if name == "image":
        return not foreign or jpeg.is_plain(file)
    if not foreign and file.startswith(png.SIGNATURE):  # A build fits a PNG to its image, and only copies the others.
        return True
    header = jpeg.header(file)
    return header is not None and header.size == image_size


def _fitted(name: str, file: bytes, image_size: Size, placement: Placement, geometry: Geometry) -> np.ndarray:
    if name == "image":
        return Picture(file).render(placement, geometry)
    return fit_companion(name, Picture(file), image_size, placement, geometry)


def require_encoded(batch: Batch, name: str, files: Sequence[bytes]) -> None:
    """`add` cannot leave a sample out as a build does, so one that it could not encode has nothing in that field."""
    if not all(files):
        raise _damaged(batch, name, files.index(b""), "is not there, since its input could not be encoded")


def decode_members(batch: Batch, field: Field, files: Sequence[bytes]) -> Column:
    """A field that is not a picture. A sample that lacks the member gets None, or "" if the field is text."""
    try:
        return _decoded(files, field.kind)
    except _UNREADABLE:
        # The samples were decoded together, so they are tried one by one to find which is to blame.
        for at, file in enumerate(files):
            try:
                _decoded([file], field.kind)
            except _UNREADABLE as error:
                raise _damaged(batch, field.name, at, f"is unusable ({one_line(error)})") from error
        raise


def _damaged(batch: Batch, name: str, at: int, problem: str) -> DamagedSample:
    key = batch.fields["key"][at]
    return DamagedSample(f"the {name} of sample {key} {problem}", at, key)


def _decoded(files: Sequence[bytes], kind: Kind) -> Column:
    if kind is Kind.ARRAY:
        return _arrays(files)
    if kind is Kind.TEXT:
        return list(map(bytes.decode, files))
    if kind is Kind.JSON:
        return [json.loads(file) if file else None for file in files]
    return [file or None for file in files]


def _arrays(files: Sequence[bytes]) -> Column:
    """If all npy files have the same header, their values joined end to end are the batch's array."""
    if all(files):
        header = read_header(files[0])
        same_length = set(map(len, files)) == {header.size}
        if same_length and _all_start_with(files, header) and not header.fortran_order:
            sliceable = files if header.size <= _COPIED_BYTES else [memoryview(file) for file in files]
            without_header = itemgetter(slice(len(header.raw), None))
            joined = bytearray().join(map(without_header, sliceable))
            return np.frombuffer(joined, header.dtype).reshape(len(files), *header.shape)
    return [from_npy(file).copy() if file else None for file in files]


def _all_start_with(files: Sequence[bytes], header: Header) -> bool:
    return all(map(bytes.startswith, files, repeat(header.raw)))


def unpadded_rows(field: Field, files: Sequence[bytes], choices: Choices) -> list[np.ndarray]:
    """Read-only views of each sample's array, or of its chosen caption's row, for `padding.set_padded`."""
    arrays = list(map(from_npy, files))
    if not field.per_caption:
        return arrays
    return [array[row] for array, row in zip(arrays, choices.caption.tolist())]


def decode_caption_rows(name: str, files: Sequence[bytes], choices: Choices) -> Column:
    """Each sample's row for its chosen caption: one array if the rows agree in shape, and a list if not."""
    headers = _distinct_headers(files, choices.caption_counts.tolist())
    for header, caption_count in headers:
        if header.shape[:1] != (caption_count,):
            raise OptionError(
                f"the stored {name} has the shape {header.shape}, and so no row for each of a sample's captions: "
                "leave it out of fields=, or mend its encoder, change that one's identity and update the dataset"
            )
    row_layouts = {(header.dtype, header.shape[1:], len(header.raw)) for header, _ in headers}
    if len(row_layouts) > 1:
        return [from_npy(file)[row, ...].copy() for file, row in zip(files, choices.caption.tolist())]

    header, caption_count = headers.pop()
    row_bytes = (header.size - len(header.raw)) // caption_count
    starts = (len(header.raw) + row_bytes * choices.caption).tolist()
    sliceable: Sequence[bytes | memoryview] = files
    if row_bytes > _COPIED_BYTES:
        sliceable = [memoryview(file) for file in files]
    joined = bytearray().join([file[start : start + row_bytes] for file, start in zip(sliceable, starts)])
    return np.frombuffer(joined, header.dtype).reshape(len(files), *header.shape[1:])


def _distinct_headers(files: Sequence[bytes], caption_counts: Sequence[int]) -> set[tuple[Header, int]]:
    """Each pair of an npy header and a number of captions that occurs. A batch has few, so each is parsed once."""
    first = read_header(files[0])
    if _all_start_with(files, first):
        return {(first, count) for count in set(caption_counts)}
    examples = {}
    for file, count in zip(files, caption_counts):
        header_end = _NPY_PREFIX + file[_NPY_LENGTH_LOW] + 256 * file[_NPY_LENGTH_HIGH]
        examples[file[:header_end], count] = file
    return {(read_header(file), count) for (_, count), file in examples.items()}
