"""The first stage, which runs on threads: read, decode and fit one input.

`rendition.py` makes its pictures. This file adds what does not depend on the geometry, such as the captions.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwriter.building.inputs.caption_edits import Edits
from shardwriter.building.inputs.job import Job
from shardwriter.building.inputs.removed import refuse_removed_image
from shardwriter.building.pipeline.companions import OwnMembers
from shardwriter.building.pipeline.encode import Unencoded
from shardwriter.building.pipeline.references import FittedReferences
from shardwriter.building.pipeline.rendition import Given, Renderer, Rendition
from shardwriter.building.pipeline.resolutions import ResolutionsRenderer
from shardwriter.building.stored.ledger import Layout, Origin
from shardwriter.building.stored.recipe import Recipe
from shardwriter.building.stored.samples import StoredSample
from shardwriter.encoders import Encoder
from shardwriter.encoders.protocol import DROPPED_CAPTION, TRUNCATED, CaptionsAndReferences, Fields, why_not_finite
from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.caption_edits import edit_for
from shardwriter.format.npy import to_npy
from shardwriter.format.references import sees_references
from shardwriter.format.rejects import Reject
from shardwriter.format.removals import Removals
from shardwriter.format.resolutions import note_of, resolutions_in
from shardwriter.format.sample import (
    NO_LABEL,
    Facts,
    Sample,
    is_kept,
    is_regularisation,
    metadata_columns,
    string_code,
    text_members,
)
from shardwriter.imaging.codec import as_rgb
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.options import BuildOptions, SampleOptions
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
    unencoded: Unencoded = field(default_factory=dict)

    takes_values = False  # A shard stores an encoder's fields as npy members.

    @property
    def caption_count(self) -> int:
        return self.sample.facts.caption_count

    def with_fields(self, encoder: Encoder, fields: Fields, prefix: str) -> "Draft | Reject":
        for name, array in fields.items():
            self.sample.members[f"{prefix}{name}.npy"] = to_npy(array)
        if problem := not_finite(encoder, fields):
            return Reject(self.source, self.path, problem.reason, problem.detail, self.sample.key)
        return self


def prepared_for(encoder: Encoder, pixels: Any, captions: list[str], notes: Counter[str], is_users: bool) -> Any:
    """For an encoder that reads references, `pixels` is the list of those."""
    if sees_references(encoder.identity):
        references = [as_rgb(one).copy() for one in pixels]
        return encoder.prepare(CaptionsAndReferences([*(captions or [""]), DROPPED_CAPTION], references), notes)
    item = (captions or [""]) if encoder.reads == "captions" else pixels
    if is_users:
        item = item.copy()  # A user's encoder may change it, while the others still wait to read it.
    return encoder.prepare(item, notes)


def not_finite(encoder: Encoder, fields: Fields) -> Rejected | None:
    """Why these outputs of an encoder must not be stored, if there is a reason."""
    problem = why_not_finite(encoder, fields)
    return Rejected("not finite", problem) if problem else None


@dataclass(frozen=True)
class Preparer:
    geometry: Geometry
    layout: Layout
    recipe: Recipe
    options: Mapping[str, BuildOptions]  # by source
    own_members: Mapping[str, OwnMembers]  # by source
    masks_from_alpha: bool
    encoders: Sequence[Encoder]
    users_encoders: Collection[str]  # the names of those that are not ours
    removals: Removals | None
    caption_edits: Edits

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
        if edits := self.caption_edits.get(job.source):
            captions = edit_for(edits, captions, is_regularisation(content.metadata)).apply(captions, job.key)
        rendition = self._renderer(Given(job, content, picture, captions, options))
        facts, members = rendition.facts, rendition.members
        metadata = kept_metadata(content, options.drop)
        notes = _notes(picture, facts, bool(captions), bool(metadata))

        if stored := job.reusable:
            reused = self._reused_text_features(stored, captions or [""], rendition.references)
            members = reused | members  # What the input brings goes before what is stored.
            if "text_hidden.npy" in reused and stored.notes.get(TRUNCATED):
                notes[TRUNCATED] = stored.notes[TRUNCATED]
        path = finished.path if finished else job.record.path
        members |= text_members(facts, path, captions, metadata, self.layout.even_keys, rendition.more_facts)

        for resolution in resolutions_in(rendition.more_facts):
            notes[note_of(resolution)] = 1
        if rendition.references and not rendition.references.count:
            notes["images without a reference"] = 1
        columns = metadata_columns(metadata, self.layout.metadata)
        sample = Sample(job.key, facts, members, columns, rendition.more_facts)
        origin = Origin(string_code(job.source), job.stamp, content.image_digest())
        if self.removals:
            refuse_removed_image(self.removals, job, origin.digest, members.get(self.layout.image_member or ""))
        draft = Draft(sample, origin, notes, job.source, path)
        for encoder in self.encoders:
            if sees_references(encoder.identity):
                if f"{encoder.fields[0]}.npy" not in members:
                    assert rendition.references
                    prepared = self._prepared_for(encoder, rendition.references.pixels, captions, notes)
                    draft.unencoded[encoder.name] = {"": prepared}
            elif encoder.reads == "captions":
                # Even if its fields are there, preparing is what counts the captions that are too long for CLIP.
                prepared = self._prepared_for(encoder, None, captions, notes)
                if f"{encoder.fields[0]}.npy" not in members:
                    draft.unencoded[encoder.name] = {"": prepared}
            elif pictures := rendition.unencoded.get(encoder.name):
                draft.unencoded[encoder.name] = {
                    prefix: self._prepared_for(encoder, pixels, captions, notes) for prefix, pixels in pictures.items()
                }
        return draft

    @cached_property
    def _renderer(self) -> Callable[[Given], Rendition]:
        renderer = Renderer(
            self.geometry, self.layout, self.recipe, self.own_members, self.masks_from_alpha, self.encoders
        )
        return ResolutionsRenderer(renderer) if self.geometry.resolutions else renderer

    def _brings_text_features(self, content: Content) -> bool:
        added = content.added or ()
        return any(one.reads == "captions" and f"{one.fields[0]}.npy" in added for one in self.encoders)

    def _prepared_for(self, encoder: Encoder, pixels: Any, captions: list[str], notes: Counter[str]) -> Any:
        return prepared_for(encoder, pixels, captions, notes, is_users=encoder.name in self.users_encoders)

    def _reused_text_features(
        self, stored: StoredSample, captions: list[str], references: FittedReferences | None
    ) -> dict[str, bytes]:
        """Those that a stored sample has of the same captions, made the way they would be now."""
        members = []
        for encoder in self.encoders:
            if sees_references(encoder.identity) and not (references and references.are_those_of(stored)):
                continue
            if encoder.reads == "captions" and stored.recipe.get(encoder.name) == self.recipe[encoder.name]:
                members += [f"{name}.npy" for name in encoder.fields]
        try:
            if not members or json.loads(stored.read(["json"]).members["json"])["captions"] != captions:
                return {}
            return stored.read(members).members
        except DamagedError:
            return {}  # They are made again.


def kept_metadata(content: Content, dropped: Sequence[str] | None) -> Mapping[str, Any]:
    if not dropped:
        return content.metadata
    return {key: value for key, value in content.metadata.items() if is_kept(key, dropped)}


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
