"""Decodes `references` and `reference_latents`.

While transforms work on a batch, such a field has an entry for each sample like any other: the list of that sample's
arrays. `Batch.finish` turns that around, so that the trainer gets a tensor for each reference.
"""

from collections.abc import Sequence

import numpy as np

from shardwriter.format.fields import Field, Kind
from shardwriter.format.npy import from_npy
from shardwriter.format.references import sizes_in_row, split_latents, unpack_files
from shardwriter.imaging import codec
from shardwriter.imaging.buckets import Size
from shardwriter.loaders.decode.damage import DamagedSample


def decode_references(field: Field, files: Sequence[bytes], rows: np.ndarray) -> list[list[np.ndarray]]:
    """A build has checked all of these, so they need only decoding."""
    samples: list[list[np.ndarray]] = []
    for at, (file, row) in enumerate(zip(files, rows)):
        sizes = sizes_in_row(row)
        if not sizes:  # It may be from a dataset of a mix that has no such member.
            samples.append([])
        elif not file:
            key = row["key"].decode()
            raise DamagedSample(
                f"the {field.name} of sample {key} are not there, since `add` could not encode them", at, key
            )
        elif field.kind is Kind.ARRAY:
            samples.append([latent.copy() for latent in split_latents(from_npy(file), sizes)])
        else:
            samples.append(list(map(_pixels, unpack_files(file).values(), sizes)))
    return samples


def _pixels(file: bytes, size: Size) -> np.ndarray:
    width, height = size
    pixels = np.empty((height, width, 3), np.uint8)
    codec.decode_into(file, pixels)
    return pixels
