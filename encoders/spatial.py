"""Which encoders make fields that are laid out like the pictures, and so must run at each of a sample's resolutions."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from shardwriter.format.fields import KNOWN_FIELDS


class _Described(Protocol):
    """An encoder, or what a dataset remembers of one."""

    @property
    def fields(self) -> Sequence[str]: ...
    @property
    def reads(self) -> str: ...
    @property
    def identity(self) -> Mapping[str, Any]: ...


E = TypeVar("E", bound=_Described)


def spatial_encoders(encoders: Sequence[E]) -> list[E]:
    """Those with a field that is known or declared to be spatial, or that has a mirror among these."""
    fields = {field for encoder in encoders for field in encoder.fields}

    def is_spatial(field: str) -> bool:
        has_mirror = f"{field}_flip" in fields or (field.endswith("_flip") and field.removesuffix("_flip") in fields)
        return has_mirror or (field in KNOWN_FIELDS and KNOWN_FIELDS[field].spatial)

    return [
        encoder
        for encoder in encoders
        if encoder.reads != "captions"
        and (isinstance(encoder.identity.get("spatial"), list) or any(map(is_spatial, encoder.fields)))
    ]
