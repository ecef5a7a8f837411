"""How a sample stores its references, the pictures that an edit model is given beside the caption.

Samples differ in how many they have, but all samples of a dataset have the same members, since other readers of tars
need that. So each of these holds something of all the references, in their order:

    references.zip         their image files, called 0.jpg, 1.jpg and so on
    reference_latents.npy  their latents, as channels × positions: each is flattened, and they stand end to end
    `more_facts`           reference0_width, reference0_height and so on, which are 0 beyond the last
"""

import io
import math
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwriter.format.sample import fact_column

REFERENCES = "references"  # the field, the name in a manifest's `needs`, and what their encoders read
REFERENCES_MEMBER = "references.zip"
REFERENCE_LATENTS = ("reference_latents", "reference_latents_flip")
MOST_REFERENCES = 10  # FLUX.2 takes this many, and other models fewer.

# The names of the width and the height of each reference, among a sample's `more_facts`.
SIZE_FACTS = [(f"reference{number}_width", f"reference{number}_height") for number in range(MOST_REFERENCES)]
CHECKSUM_FACT = "references_checksum"  # of the inputs that they were made from

_Size = tuple[int, int]


def sees_references(identity: Mapping[str, Any]) -> bool:
    """Whether an encoder of captions reads them together with the sample's references, as Qwen-Image-Edit's does."""
    return identity.get("sees_references") is True


def reads_references(reads: str, identity: Mapping[str, Any]) -> bool:
    """Whether an encoder's outputs depend on the references, alone or with the captions."""
    return reads == REFERENCES or sees_references(identity)


def size_facts(sizes: Sequence[_Size]) -> dict[str, int]:
    padded = [*sizes, *[(0, 0)] * (MOST_REFERENCES - len(sizes))]
    return {name: side for names, size in zip(SIZE_FACTS, padded) for name, side in zip(names, size)}


def sizes_from(fact: Callable[[str], int]) -> list[_Size]:
    """The reverse of `size_facts`. `fact` gives one of a sample's facts by its name."""
    return [(int(fact(width)), int(fact(height))) for width, height in SIZE_FACTS if fact(width)]


def sizes_in_row(row: np.void) -> list[_Size]:
    """From a sample's row of an index."""
    return sizes_from(lambda name: row[fact_column(name)])


def pack_files(files: Iterable[bytes], extension: str) -> bytes:
    # A bare ZipInfo has a fixed date and no compression, so the same files give the same bytes.
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for number, data in enumerate(files):
            archive.writestr(zipfile.ZipInfo(f"{number}.{extension}"), data)
    return packed.getvalue()


def unpack_files(packed: bytes) -> Mapping[str, bytes]:
    """By name, in the references' order."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def join_latents(latents: Sequence[np.ndarray]) -> np.ndarray:
    """Each is channels × height × width."""
    if not latents:
        return np.zeros((0, 0), np.float16)
    return np.concatenate([latent.reshape(len(latent), -1) for latent in latents], axis=1)


def split_latents(joined: np.ndarray, sizes: Sequence[_Size]) -> list[np.ndarray]:
    """The reverse of `join_latents`, for references of these sizes in pixels."""
    if not sizes:
        return []
    areas = [width * height for width, height in sizes]
    stride = math.isqrt(sum(areas) // joined.shape[1])
    parts = np.split(joined, np.cumsum(areas[:-1], dtype=int) // stride**2, axis=1)
    return [part.reshape(-1, height // stride, width // stride) for part, (width, height) in zip(parts, sizes)]
