"""The pictures of one input under one geometry, which is called a rendition.

It has all that depends on the geometry: the image, the pictures that are fitted with it, and the pixels that encoders
still have to see. Decoding is the dear part, so it is done only if something needs the pixels. An image that already
has the right size and format is stored as it is, and an update takes from a stored sample of the same image whatever
still holds.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.building.pipeline import companions
from shardwriter.building.pipeline.companions import OwnMembers
from shardwriter.building.pipeline.references import FittedReferences
from shardwriter.building.stored.ledger import Layout
from shardwriter.building.stored.recipe import REFERENCES_STEP, Recipe, revision_of
from shardwriter.building.stored.revision import PRESENT, may_decode_differently
from shardwriter.building.stored.samples import StoredSample
from shardwriter.encoders import Encoder
from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.references import REFERENCES, REFERENCES_MEMBER
from shardwriter.format.sample import Facts, caption_count
from shardwriter.imaging import codec, formats
from shardwriter.imaging.exif import without_metadata
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.options import BuildOptions, SampleOptions
from shardwriter.sources import Content


@dataclass(slots=True)
class Given:
    """One input that has been read, with the options of its source."""

    job: Job
    content: Content
    picture: Picture
    captions: list[str]
    options: BuildOptions


@dataclass(slots=True)
class Rendition:
    facts: Facts
    members: dict[str, bytes] = field(default_factory=dict)
    more_facts: dict[str, int] = field(default_factory=dict)
    # By encoder, the pictures that it has still to run on. Each stands under the prefix that its outputs' members get,
    # which is "" for the image.
    unencoded: dict[str, dict[str, Any]] = field(default_factory=dict)
    references: FittedReferences | None = None


@dataclass(frozen=True)
class Renderer:
    """Makes the renditions of one geometry."""

    geometry: Geometry
    layout: Layout
    recipe: Recipe
    own_members: Mapping[str, OwnMembers]  # by source
    masks_from_alpha: bool
    encoders: Sequence[Encoder]
    resolution: int | None = None  # that of the geometry, if it is one of several

    def __call__(self, given: Given) -> Rendition:
        placement = self.geometry.place(given.picture.size)
        rendition = Rendition(_facts(given, placement))
        members = rendition.members

        pixels = None
        if stored := self._reusable(given.job):
            same_picture = revision_of(stored.recipe) == PRESENT
            if not same_picture:  # The same file may give other pixels than it gave then.
                pixels = self._add_image(members, given, placement, for_encoder=False)
                same_picture = self._shows_the_same(stored, members, given.content)
            if same_picture:
                members |= self._reused_members(stored)
        members |= self._own_members(given, placement)

        waiting = [one for one in self.encoders if one.reads == "pixels" and f"{one.fields[0]}.npy" not in members]
        if pixels is None:
            pixels = self._add_image(members, given, placement, for_encoder=bool(waiting))
        for encoder in waiting:
            assert pixels is not None
            rendition.unencoded[encoder.name] = {"": pixels}
        if REFERENCES_STEP in self.recipe:
            self._add_references(rendition, given, placement)
        return rendition

    def _reusable(self, job: Job) -> StoredSample | None:
        """Of a stored sample with resolutions, the one that may have been made with this geometry."""
        stored, buckets = job.reusable, self.geometry.buckets
        resolution = self.resolution or (buckets and math.isqrt(buckets.area))
        return stored.at_resolution(resolution) if stored and resolution else stored

    def _add_references(self, rendition: Rendition, given: Given, placement: Placement) -> None:
        references = FittedReferences(given.content, given.picture, placement, self.geometry, given.options)
        rendition.references = references
        rendition.more_facts |= references.facts
        members, stored = rendition.members, self._reusable(given.job)
        encoders = [one for one in self.encoders if one.reads == REFERENCES]
        if stored and references.are_those_of(stored):
            same = [one for one in encoders if stored.recipe.get(one.name) == self.recipe[one.name]]
            with suppress(DamagedError):  # They are made again.
                members |= stored.read([f"{one.name}.npy" for one in same]).members | members
        if self.layout.image_member:
            members[REFERENCES_MEMBER] = references.packed(self.layout.image_member)
        for encoder in encoders:
            if f"{encoder.name}.npy" not in members:
                rendition.unencoded[encoder.name] = {"": references.pixels}

    def _own_members(self, given: Given, placement: Placement) -> dict[str, bytes]:
        content, picture = given.content, given.picture
        if not content.members and not self.layout.own_members:
            return {}
        members = {}
        is_fitted = content.finished and placement == Placement.whole(picture.size)
        for member, name in self.own_members[given.job.source].stored_names(content.members).items():
            data = content.members[member]
            if name in companions.FITTED_MEMBERS and not is_fitted:
                data = companions.fitted(name.removesuffix(".png"), member, data, picture, placement, self.geometry)
            else:
                data = without_metadata(data, member)
            if name in self.layout.encoded_members and not content.finished and name not in (content.added or ()):
                raise Rejected(
                    "extra member", f"its own {member} would take the place of an encoder's; --drop leaves it out"
                )
            members[name] = data
        if self.masks_from_alpha:
            members["mask.png"] = companions.alpha_mask(picture, placement, self.geometry)

        own = members.keys() - self.layout.encoded_members
        expected = set(self.layout.own_members)
        if REFERENCES_STEP in self.recipe:
            expected.discard(REFERENCES_MEMBER)
        if missing := expected - own:
            name = min(missing)
            stem = name.rpartition(".")[0] or name
            raise Rejected(f"no {stem}", f"every sample must have {name}")
        if extra := own - expected:
            raise Rejected("extra member", f"it has {min(extra)}, which the first inputs lack; --drop leaves that out")
        return members

    def _add_image(
        self, members: dict[str, bytes], given: Given, placement: Placement, for_encoder: bool
    ) -> np.ndarray | None:
        """Puts the image into `members`, unless it is there. Returns its pixels if they had to be decoded."""
        content, picture, quality = given.content, given.picture, given.options.quality
        member = self.layout.image_member
        wants_smaller_files = member != "png" and quality < SampleOptions.quality
        if member and member not in members and not wants_smaller_files and placement == Placement.whole(picture.size):
            if content.finished and isinstance(content.image, bytes) and formats.member_suffix(content.image) == member:
                members[member] = content.image
            elif untouched := picture.untouched(member):
                members[member] = untouched

        must_encode = member and member not in members
        # With no image stored and no encoder it is still decoded, so that a damaged file is rejected.
        must_check = not member and not self.encoders and not content.finished
        if not (for_encoder or must_encode or must_check):
            return None
        pixels = picture.render(placement, self.geometry)
        if member and must_encode:
            members[member] = codec.encode(pixels, member, quality)
        return pixels

    def _shows_the_same(self, stored: StoredSample, members: dict[str, bytes], content: Content) -> bool:
        """Whether a sample of an earlier revision has the picture that is in `members`."""
        image = self.layout.image_member
        if image and image in stored.index.members and stored.recipe["image"] == self.recipe["image"]:
            return stored.has(image, members[image])
        return not may_decode_differently(content.image)

    def _reused_members(self, stored: StoredSample) -> dict[str, bytes]:
        """Those that a stored sample of the same picture has, made the way they would be now."""
        same_steps = {step for step, _ in stored.recipe.items() & self.recipe.items()}
        image = self.layout.image_member
        members = []
        if image and "image" in same_steps and image in stored.index.members:
            members.append(image)
        for encoder in self.encoders:
            if encoder.reads == "pixels" and encoder.name in same_steps:
                members += [f"{name}.npy" for name in encoder.fields]
        try:
            # A smaller resolution has only the spatial fields.
            return stored.read([member for member in members if member in stored.index.members]).members
        except DamagedError:
            return {}  # They are made again.


def _facts(given: Given, placement: Placement) -> Facts:
    job, content, picture = given.job, given.content, given.picture
    captions = caption_count(given.captions)
    original = content.original_size or picture.size
    if content.finished:  # it was resized and cropped before, and that crop is part of the true one
        before = content.finished.facts
        original = before.original_width, before.original_height
        placement = placement.after(_placement_of(before))
    resized, (left, top), _, size = placement
    # Where padding is left, the image begins inside the picture. That is stored as no crop.
    return Facts(*size, *original, *resized, max(0, left), max(0, top), job.label, captions, job.record.repeats)


def _placement_of(facts: Facts) -> Placement:
    """How a stored sample was made. A padded image lies in the middle, so its picture starts before the image does."""
    left = facts.crop_left - max(0, facts.width - facts.resized_width) // 2
    top = facts.crop_top - max(0, facts.height - facts.resized_height) // 2
    return Placement.cut((facts.resized_width, facts.resized_height), (left, top), (facts.width, facts.height))
