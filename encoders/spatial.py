"""Lets a user's encoder say which of its fields are laid out like the image."""

from collections.abc import Sequence
from typing import Any

from shardwriter.encoders.protocol import Encoder
from shardwriter.errors import OptionError


class _Spatial:
    """The encoder, with those fields named in its identity. From there they reach the manifest and the loader."""

    def __init__(self, encoder: Encoder, spatial: Sequence[str]) -> None:
        self.name, self.fields, self.reads = encoder.name, encoder.fields, encoder.reads
        self.chunk_size, self.prepare, self.encode = encoder.chunk_size, encoder.prepare, encoder.encode
        self.identity = {**encoder.identity, "spatial": sorted(spatial)}


def with_spatial_fields(encoder: Encoder) -> Encoder:
    spatial: Any = getattr(encoder, "spatial", None)
    if not spatial:
        return encoder
    if spatial is True:
        spatial = list(encoder.fields)
    if not isinstance(spatial, list | tuple | set) or not set(spatial) <= set(encoder.fields):
        raise OptionError(
            f"the encoder {encoder.name} has spatial = {spatial!r}, which must be True or a list of some of its "
            f"fields: {', '.join(encoder.fields)}"
        )
    return _Spatial(encoder, list(spatial))
