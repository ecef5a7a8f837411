"""The features that a release must know to read or change a version, and how to tell that a version uses each.

A manifest lists them in `needs`, and a release refuses a dataset that needs what it does not know. Every commit works
the list out anew, so a dataset that has dropped such a feature opens in older releases again.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from shardwriter.format.array_storage import is_bfloat16, padding_of
from shardwriter.format.references import REFERENCES, REFERENCES_MEMBER, sees_references


class Manifest(Protocol):
    """What is asked of a manifest here. The real one is not imported, since reading it takes `KNOWN_NEEDS`."""

    @property
    def members(self) -> list[str]: ...

    @property
    def resolutions(self) -> list[int]: ...

    @property
    def needs(self) -> list[str]: ...

    @property
    def encoders(self) -> dict[str, dict[str, Any]]: ...

    @property
    def columns(self) -> dict[str, dict[str, Any]]: ...


def _encoded_fields(manifest: Manifest) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Each with its encoder's identity. Those that a column hides count too, since dropping it would uncover them."""
    hidden = [column["made_from"].get("in_shards") for column in manifest.columns.values()]
    for identity in [*manifest.encoders.values(), *filter(None, hidden)]:
        for field in identity["fields"]:
            yield identity, field


def _has_bfloat16(manifest: Manifest) -> bool:
    return any(is_bfloat16(identity, field) for identity, field in _encoded_fields(manifest))


def _has_varying_length(manifest: Manifest) -> bool:
    return any(padding_of(identity, field) for identity, field in _encoded_fields(manifest))


def _has_resolutions(manifest: Manifest) -> bool:
    geometries = [column["made_from"].get("geometry") or {} for column in manifest.columns.values()]
    return bool(manifest.resolutions) or any("resolutions" in geometry for geometry in geometries)


def has_references(manifest: Manifest) -> bool:
    """Whether it holds their pictures or their latents.

    A user's own member may have the same name. So a build with references puts them in `needs`, and commits keep that.
    """
    has_pictures = REFERENCES in manifest.needs and REFERENCES_MEMBER in manifest.members
    return has_pictures or any(identity["reads"] == REFERENCES for identity in manifest.encoders.values())


def _uses_references(manifest: Manifest) -> bool:
    return has_references(manifest) or any(sees_references(identity) for identity, _ in _encoded_fields(manifest))


KNOWN_NEEDS: Mapping[str, Callable[[Manifest], bool]] = {
    "bfloat16": _has_bfloat16,
    "resolutions": _has_resolutions,
    REFERENCES: _uses_references,
    "varying-length": _has_varying_length,
}


def needs_of(manifest: Manifest) -> list[str]:
    return sorted(name for name, is_used in KNOWN_NEEDS.items() if is_used(manifest))
