"""The first stage, which runs on threads: read, decode and fit one input.

Decoding is the dear part, so it is done only if something needs the pixels. An image that already has the right size
and format is stored as it is, and an update takes from a stored sample of the same image whatever still holds.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.removed import refuse_removed_image
from shardwriter.building.pipeline import companions
from shardwriter.building.pipeline.companions import OwnMembers
from shardwriter.building.stored.ledger import Layout, Origin
from shardwriter.building.stored.recipe import Recipe, revision_of
from shardwriter.building.stored.revision import PRESENT, may_decode_differently
from shardwriter.building.stored.samples import StoredSample
from shardwriter.encoders import Encoder
from shardwriter.encoders.protocol import Fields
from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.npy import to_npy
from shardwriter.format.rejects import Reject
from shardwriter.format.removals import Removals
from shardwriter.format.sample import NO_LABEL, Facts, Sample, metadata_columns, string_code, text_members
from shardwriter.imaging import codec, formats
from shardwriter.imaging.exif import without_metadata
from shardwriter.imaging.geometry import Geometry, Placement
from shardwriter.imaging.picture import Picture
from shardwriter.options import SampleOptions
from shardwriter.sources import Content

WITHOUT_LABEL = "images without a label"
WITH_METADATA = "images with metadata"
REPEATS = "more occurrences in an epoch, through repeats"
SKIPPED = "no caption"  # the one reason for a reject that the user asked for


@dataclass(slots=True)
class Draft:
    """A sample on its way to a shard. The encoders add their members to it."""

    sample: Sample
    origin: Origin
    notes: Mapping[str, int]  # counts for the summary
    source: str = ""  # This and `path` name it if an encoder's output makes it a reject.
    path: str = ""
    unencoded: dict[str, Any] = field(default_factory=dict)  # by encoder, what that has still to run on

    takes_values = False  # A shard stores an encoder's fields as npy members.

    @property
    def caption_count(self) -> int:
        return self.sample.facts.caption_count

    def with_fields(self, encoder: Encoder, fields: Fields) -> "Draft | Reject":
        for name, array in fields.items():
            self.sample.members[f"{name}.npy"] = to_npy(array)
        if problem := not_finite(fields):
            return Reject(self.source, self.path, problem.reason, problem.detail, self.sample.key)
        return self


def prepared_for(encoder: Encoder, pixels: Any, captions: list[str], notes: Counter[str], is_users: bool) -> Any:
    item = (captions or [""]) if encoder.reads == "captions" else pixels
    if is_users:
        item = item.copy()  # A user's encoder may change it, while the others still wait to read it.
    return encoder.prepare(item, notes)


def not_finite(fields: Fields) -> Rejected | None:
    """Why these outputs of an encoder must not be stored, if there is a reason."""
    for name, value in fields.items():
        if isinstance(value, np.ndarray | float) and not np.isfinite(value).all():
            return Rejected("not finite", f"its {name} holds NaN or a value too large to store")
    return None


@dataclass(frozen=True)
class Preparer:
    geometry: Geometry
    layout: Layout
    recipe: Recipe
    options: Mapping[str, SampleOptions]  # by source
    own_members: Mapping[str, OwnMembers]  # by source
    masks_from_alpha: bool
    encoders: Sequence[Encoder]
    users_encoders: Collection[str]  # the names of those that are not ours
    removals: Removals | None

    def __call__(self, work: Sequence[Job | StoredSample]) -> list[Draft | Reject]:
        drafts: list[Draft | Reject] = []
        for item in work:
            if isinstance(item, StoredSample):
                drafts.append(copy_of(item))
                continue
            try:
                drafts.append(self._draft(item))
            except Rejected as rejected:
                drafts.append(Reject(item.source, item.record.path, rejected.reason, rejected.detail, item.key))
        return drafts

    def _draft(self, job: Job) -> Draft:
        options = self.options[job.source]
        content = job.content()
        finished = content.finished
        picture = Picture(content.image, (finished.facts.width, finished.facts.height) if finished else None)
        captions = _captions(job, content, picture, options, self._brings_text_features(content))
        placement = self.geometry.place(picture.size)
        facts = _facts(content, picture, placement, job, len(captions) or 1)

        members: dict[str, bytes] = {}
        pixels = None
        if job.reusable:
            same_picture = revision_of(job.reusable.recipe) == PRESENT
            if not same_picture:  # The same file may give other pixels than it gave then.
                pixels = self._add_image(members, content, picture, placement, options.quality, for_encoder=False)
                same_picture = self._shows_the_same(job.reusable, members, content)
            members |= self._reused_members(job.reusable, captions or [""], same_picture)
        path = finished.path if finished else job.record.path
        metadata = kept_metadata(content, options.drop)
        members |= text_members(facts, path, captions, metadata, self.layout.even_keys)
        members |= self._own_members(content, picture, placement, job.source)

        waiting = [encoder for encoder in self.encoders if f"{encoder.fields[0]}.npy" not in members]
        if pixels is None:
            for_encoder = any(encoder.reads == "pixels" for encoder in waiting)
            pixels = self._add_image(members, content, picture, placement, options.quality, for_encoder)

        notes = _notes(picture, facts, bool(captions), bool(metadata))
        sample = Sample(job.key, facts, members, metadata_columns(metadata, self.layout.metadata))
        origin = Origin(string_code(job.source), job.stamp, content.image_digest())
        if self.removals:
            refuse_removed_image(self.removals, job, origin.digest, members.get(self.layout.image_member or ""))
        draft = Draft(sample, origin, notes, job.source, path)
        for encoder in self.encoders:
            if encoder in waiting:
                draft.unencoded[encoder.name] = self._prepared_for(encoder, pixels, captions, notes)
            elif encoder.reads == "captions":  # Its fields are there, but preparing is what counts the long captions.
                self._prepared_for(encoder, pixels, captions, notes)
        return draft

    def _brings_text_features(self, content: Content) -> bool:
        added = content.added or ()
        return any(one.reads == "captions" and f"{one.fields[0]}.npy" in added for one in self.encoders)

    def _prepared_for(self, encoder: Encoder, pixels: Any, captions: list[str], notes: Counter[str]) -> Any:
        return prepared_for(encoder, pixels, captions, notes, is_users=encoder.name in self.users_encoders)

    def _own_members(self, content: Content, picture: Picture, placement: Placement, source: str) -> dict[str, bytes]:
        if not content.members and not self.layout.own_members:
            return {}
        members = {}
        is_fitted = content.finished and placement == Placement.whole(picture.size)
        for member, name in self.own_members[source].stored_names(content.members).items():
            data = content.members[member]
            if name in ("conditioning.png", "mask.png") and not is_fitted:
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
        if missing := set(self.layout.own_members) - own:
            name = min(missing)
            stem = name.rpartition(".")[0] or name
            raise Rejected(f"no {stem}", f"every sample must have {name}")
        if extra := own - set(self.layout.own_members):
            raise Rejected("extra member", f"it has {min(extra)}, which the first inputs lack; --drop leaves that out")
        return members

    def _add_image(
        self,
        members: dict[str, bytes],
        content: Content,
        picture: Picture,
        placement: Placement,
        quality: int,
        for_encoder: bool,
    ) -> np.ndarray | None:
        """Puts the image into `members`, unless it is there. Returns its pixels if they had to be decoded."""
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

    def _reused_members(self, stored: StoredSample, captions: list[str], same_picture: bool) -> dict[str, bytes]:
        """Those that a stored sample of this image has, made the way they would be now."""
        same_steps = {step for step, _ in stored.recipe.items() & self.recipe.items()}
        image = self.layout.image_member
        members = []
        if image and same_picture and "image" in same_steps and image in stored.index.members:
            members.append(image)
        try:
            same_captions = json.loads(stored.read(["json"]).members["json"])["captions"] == captions
            for encoder in self.encoders:
                same_input = same_picture if encoder.reads == "pixels" else same_captions
                if same_input and encoder.name in same_steps:
                    members += [f"{name}.npy" for name in encoder.fields]
            return stored.read(members).members
        except DamagedError:
            return {}  # They are made again.


def kept_metadata(content: Content, dropped: Sequence[str] | None) -> Mapping[str, Any]:
    if not dropped:
        return content.metadata
    if "metadata" in dropped:
        return {}
    return {key: value for key, value in content.metadata.items() if key not in dropped}


def copy_of(stored: StoredSample) -> Draft:
    try:
        return Draft(stored.read(), stored.origin, stored.notes)
    except DamagedError as error:
        remedy = "delete that shard, and --update with all of the dataset's sources makes it again"
        raise DamagedError(f"{error}; {remedy}") from None


def _captions(job: Job, content: Content, picture: Picture, options: SampleOptions, are_encoded: bool) -> list[str]:
    captions = list(content.captions)
    if not captions and not content.finished and not are_encoded:
        fallback = picture.text(options.png_key) or job.class_caption
        if fallback:
            captions = [fallback]
    if not captions and options.skip_uncaptioned:
        raise Rejected(SKIPPED, "--skip-uncaptioned leaves it out")
    return captions


def _facts(content: Content, picture: Picture, placement: Placement, job: Job, captions: int) -> Facts:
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
