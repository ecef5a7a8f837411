"""The first stage, which runs on threads: read, decode and fit one input."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwriter.building.pipeline import companions
from shardwriter.building.pipeline.items import Draft, Job, Origin, Outcome
from shardwriter.building.stored.recipe import Layout, Recipe, kept_metadata, revision_of
from shardwriter.building.stored.reuse import Copy, Twin
from shardwriter.building.stored.revision import PRESENT, may_decode_differently
from shardwriter.encoders import Encoder
from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.sample import NO_LABEL, Facts, Sample, metadata_columns, string_code, text_members
from shardwriter.imaging import codec, formats
from shardwriter.imaging.buckets import nearest
from shardwriter.imaging.exif import without_metadata
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.options import BuildOptions
from shardwriter.sources import Content

WITHOUT_LABEL = "images without a label"
WITH_METADATA = "images with metadata"
REPEATS = "more occurrences in an epoch, through repeats"
SKIPPED = "no caption"  # the one reason for a reject that the user asked for


@dataclass(frozen=True)
class Preparer:
    options: BuildOptions
    geometry: Geometry
    layout: Layout
    recipe: Recipe
    encoders: Sequence[Encoder]
    options_of: Mapping[str, BuildOptions]  # by source

    def __call__(self, work: Sequence[Job | Copy]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for job in work:
            if isinstance(job, Copy):
                outcomes.append(job.draft())
                continue
            try:
                outcomes.append(self._draft(job))
            except Rejected as rejected:
                outcomes.append(job.reject(rejected))
        return outcomes

    def _draft(self, job: Job) -> Draft:
        content = job.take_content()
        finished = content.finished
        picture = Picture(content.image, finished.facts[:2] if finished else None)
        captions = self._captions(job, content, picture)
        placement = self.geometry.place(picture.size)
        facts = _facts(content, picture, placement, job, len(captions) or 1)
        members: dict[str, bytes] = {}
        pixels = None
        if job.twin:
            same_picture = revision_of(job.twin.recipe) == PRESENT
            if not same_picture:  # The same file may give other pixels than it gave then.
                pixels = self._add_image(members, content, picture, placement, for_encoder=False)
                same_picture = self._shows_the_same(job.twin, members, content)
            members |= self._reusable(job.twin, captions or [""], same_picture)
        path, metadata = finished.path if finished else job.record.path, kept_metadata(content, self.options)
        members |= text_members(facts, path, captions, metadata, self.layout.even_keys)
        members |= self._own_members(content, picture, placement, self.options_of[job.source])

        waiting = [encoder for encoder in self.encoders if f"{encoder.fields[0]}.npy" not in members]
        if pixels is None:
            for_encoder = any(one.reads == "pixels" for one in waiting)
            pixels = self._add_image(members, content, picture, placement, for_encoder)
        notes = _notes(picture, facts, bool(captions), bool(metadata))
        sample = Sample(job.key, facts, members, metadata_columns(metadata, self.layout.metadata))
        draft = Draft(
            sample, Origin(string_code(job.source), job.stamp, content.image_digest()), notes, job.source, path
        )
        for encoder in self.encoders:
            # Captions are prepared even where their features are reused, because that counts the long ones.
            if encoder.reads == "captions" or encoder in waiting:
                item = (captions or [""]) if encoder.reads == "captions" else pixels
                if any(own.name == encoder.name for own in self.options.encoders):
                    item = item.copy()  # A user's encoder may change it, while the others still wait to read it.
                prepared = encoder.prepare(item, notes)
                if encoder in waiting:
                    draft.unencoded[encoder.name] = prepared
        return draft

    def _captions(self, job: Job, content: Content, picture: Picture) -> list[str]:
        captions, options = list(content.captions), self.options_of[job.source]
        if not captions and not content.finished:
            captions = list(filter(None, [picture.text(options.png_key) or job.class_caption]))
        if not captions and options.skip_uncaptioned:
            raise Rejected(SKIPPED, "--skip-uncaptioned leaves it out")
        return captions

    def _own_members(
        self, content: Content, picture: Picture, placement: Placement, options: BuildOptions
    ) -> dict[str, bytes]:
        if not content.members and not self.layout.own_members:
            return {}
        members = {}
        unchanged = content.finished and placement == Placement.whole(picture.size)
        for member, name in companions.stored_members(content.members, options).items():
            data = content.members[member]
            if name in ("conditioning.png", "mask.png") and not unchanged:
                data = companions.fitted(name.removesuffix(".png"), member, data, picture, placement, self.geometry)
            else:
                data = without_metadata(data, member)
            if name in self.layout.encoded_members and not content.finished:
                raise Rejected(
                    "extra member", f"its own {member} would take the place of an encoder's; --drop leaves it out"
                )
            members[name] = data
        if self.options.mask == "alpha":
            members["mask.png"] = companions.alpha_mask(picture, placement, self.geometry)
        own = members.keys() - self.layout.encoded_members
        if missing := sorted(set(self.layout.own_members) - own):
            raise Rejected(f"no {missing[0].rpartition('.')[0] or missing[0]}", f"every sample must have {missing[0]}")
        if extra := sorted(own - set(self.layout.own_members)):
            raise Rejected("extra member", f"it has {extra[0]}, which the first inputs lack; --drop leaves that out")
        return members

    def _add_image(
        self, members: dict[str, bytes], content: Content, picture: Picture, placement: Placement, for_encoder: bool
    ) -> Any:
        """Store the image, and give its pixels if they had to be decoded."""
        image, source = self.layout.image_member, content.image
        lowered = image != "png" and self.options.quality < BuildOptions.quality  # the user wants smaller files
        if image and image not in members and placement == Placement.whole(picture.size) and not lowered:
            if content.finished and isinstance(source, bytes) and formats.member_suffix(source) == image:
                members[image] = source
            elif untouched := picture.untouched(image):
                members[image] = untouched
        # With no image stored and no encoder it is still decoded, so that a damaged file is rejected.
        unchecked = not image and not self.encoders and not content.finished
        if not for_encoder and not unchecked and (not image or image in members):
            return None
        pixels = picture.render(placement, self.geometry)
        if image and image not in members:
            members[image] = codec.encode(pixels, image, self.options.quality)
        return pixels

    def _shows_the_same(self, twin: Twin, members: dict[str, bytes], content: Content) -> bool:
        """Whether a twin of an earlier revision has the picture that is in `members`."""
        image = self.layout.image_member
        if image and image in twin.index.members and twin.recipe["image"] == self.recipe["image"]:
            return twin.holds(image, members[image])
        return not may_decode_differently(content.image)

    def _reusable(self, twin: Twin, captions: list[str], same_picture: bool) -> dict[str, bytes]:
        """Members that the destination already holds for this image, made the way they would be now."""
        same = {step for step, _ in twin.recipe.items() & self.recipe.items()}
        image = self.layout.image_member
        members = [image] if image and same_picture and "image" in same and image in twin.index.members else []
        try:
            same_captions = json.loads(twin.read(["json"]).members["json"])["captions"] == captions
            for encoder in self.encoders:
                if encoder.name in same and (same_picture if encoder.reads == "pixels" else same_captions):
                    members += [f"{name}.npy" for name in encoder.fields]
            return twin.read(members).members
        except DamagedError:
            return {}


def _facts(content: Content, picture: Picture, placement: Placement, job: Job, captions: int) -> Facts:
    original, resized, corner = content.original_size or picture.size, placement.resized, placement.corner
    if content.finished:  # it was resized and cropped before, and that crop is part of the true one
        before = content.finished.facts
        x, y = resized[0] / before.width, resized[1] / before.height
        original = before.original_width, before.original_height
        resized = nearest(before.resized_width * x), nearest(before.resized_height * y)
        corner = nearest(before.crop_left * x) + corner[0], nearest(before.crop_top * y) + corner[1]
    return Facts(*placement.size, *original, *resized, *corner, job.label, captions, job.record.repeats)


def _notes(picture: Picture, facts: Facts, captioned: bool, with_metadata: bool) -> Counter[str]:
    notes: Counter[str] = Counter()
    for note, count in (
        ("images without a caption", not captioned),
        ("images with several captions", facts.caption_count > 1),
        (WITHOUT_LABEL, facts.label == NO_LABEL),
        (WITH_METADATA, with_metadata),
        ("images enlarged", facts.resized_width > facts.original_width or facts.resized_height > facts.original_height),
        ("broken colour profiles ignored", picture.broken_profile),
        (REPEATS, facts.repeats - 1),
    ):
        if count:
            notes[note] = int(count)
    return notes
