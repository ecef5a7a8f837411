"""Makes an input's rendition at each of its resolutions, and joins them into one, as `format/resolutions.py` describes.

Each is made by the `Renderer` that `--buckets` alone would use. That is shown the recipe and the input as they are at
its resolution, so it needs to know nothing of the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shardwriter.building.pipeline.rendition import Given, Renderer, Rendition
from shardwriter.building.stored.recipe import recipe_at
from shardwriter.encoders.spatial import spatial_encoders
from shardwriter.errors import Rejected
from shardwriter.format.npy import from_npy, to_npy
from shardwriter.format.references import pack_files
from shardwriter.format.resolutions import RESOLUTION, SIZE_FACTS, prefix_of, without_prefix
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.imaging import codec
from shardwriter.imaging.picture import Picture


class ResolutionsRenderer:
    """Stands in for a `renderer` whose geometry has resolutions."""

    def __init__(self, renderer: Renderer) -> None:
        self._geometry = renderer.geometry
        self._repeated = set(renderer.layout.repeated_members)
        self._for_largest = {
            resolution: replace(
                renderer, geometry=geometry, recipe=recipe_at(renderer.recipe, resolution), resolution=resolution
            )
            for resolution, geometry in renderer.geometry.by_resolution
        }
        spatial = spatial_encoders(renderer.encoders)
        self._spatial_fields = [field for encoder in spatial for field in encoder.fields]
        self._for_smaller = {at: replace(one, encoders=spatial) for at, one in self._for_largest.items()}

    def __call__(self, given: Given) -> Rendition:
        *smaller, largest = self._resolutions_of(given)
        # They go from the largest down, so that the image is decoded at a scale that serves them all.
        given.picture.keeps_pixels = True
        whole = self._for_largest[largest](self._given_at(given, largest))
        repeated_facts = [*SIZE_FACTS, *whole.more_facts]
        whole.more_facts[RESOLUTION] = largest

        for resolution in reversed(self._geometry.resolutions[:-1]):
            prefix = prefix_of(resolution)
            if resolution not in smaller:
                whole.more_facts |= {prefix + name: 0 for name in repeated_facts}
                continue
            rendition = self._for_smaller[resolution](self._given_at(given, resolution))
            facts = rendition.facts._asdict() | rendition.more_facts
            whole.more_facts |= {prefix + name: facts[name] for name in repeated_facts}
            members = {prefix + member: data for member, data in rendition.members.items()}
            whole.members |= {member: data for member, data in members.items() if member in self._repeated}
            for encoder, pictures in rendition.unencoded.items():
                whole.unencoded.setdefault(encoder, {}).update({prefix + own: one for own, one in pictures.items()})
        return whole

    def _resolutions_of(self, given: Given) -> list[int]:
        """A sample of one of our datasets keeps those that it has."""
        finished = given.content.finished
        stored = finished.by_resolution if finished else {}
        if not self._geometry.buckets:
            return sorted(stored)
        resolutions = self._geometry.resolutions_for(given.picture.size, stored)
        inherited = [field for field in self._spatial_fields if f"{field}.npy" in given.content.members]
        if not stored or not inherited:
            return resolutions

        # Such a field fits only the picture that it was made from. So a sample gains no resolution, unless it has none
        # of those that are wanted and its picture can stay as it is.
        wanted = [at for at in self._geometry.resolutions if at in stored] or resolutions[:1]
        if fitting := [at for at in wanted if self._geometry.at(at).keeps(self._given_at(given, at).picture.size)]:
            return fitting
        has = ",".join(map(str, stored))
        raise Rejected(f"no {inherited[0]}", f"it has one only at {has}; add that to --resolutions to keep the sample")

    def _given_at(self, given: Given, resolution: int) -> Given:
        """Such a sample's own pictures of this resolution serve if they fit as they are, and otherwise its largest."""
        finished = given.content.finished
        content = finished.by_resolution.get(resolution) if finished else None
        if content is None or content.finished is None:
            return given
        size = content.finished.facts.width, content.finished.facts.height
        if not self._geometry.at(resolution).keeps(size):
            return given
        return replace(given, content=content, picture=Picture(content.image, size))


def placeholders(members: Mapping[str, bytes], repeated_members: Sequence[str]) -> dict[str, bytes]:
    """For those of the repeated members that a sample lacks. Other tools' decoders would fail on empty files."""
    lacking = [member for member in repeated_members if member not in members]
    return {member: _placeholder(member.rpartition(".")[2], members[without_prefix(member)]) for member in lacking}


def _placeholder(extension: str, ordinary: bytes) -> bytes:
    if extension == "npy":  # Readers that are based on Arrow need the same type and number of axes in every sample.
        array = from_npy(ordinary)
        return to_npy(np.zeros([1] * array.ndim, array.dtype))
    if extension == "zip":
        return pack_files([], extension)
    return _one_pixel(extension) if extension in IMAGE_MEMBERS else b""


@lru_cache
def _one_pixel(image_format: str) -> bytes:
    return codec.encode(np.zeros((1, 1, 1), np.uint8), image_format, 1)
