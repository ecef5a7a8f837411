"""The first stage, which runs on threads: read, decode and fit one input."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shardwriter.building.holdings import Held, Holdings
from shardwriter.building.recipe import Layout
from shardwriter.building.work import Draft, Job, Origin, Outcome
from shardwriter.encoders import Encoder
from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.sample import NO_LABEL, Facts, Sample, metadata_columns, string_code, text_members
from shardwriter.imaging import codec
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture

WITHOUT_LABEL = "images without a label"
WITH_METADATA = "images with metadata"


@dataclass(frozen=True)
class Preparer:
    geometry: Geometry
    quality: int
    layout: Layout
    encoders: Sequence[Encoder]
    holdings: Holdings

    def __call__(self, work: Sequence[Job | Held]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for job in work:
            if isinstance(job, Held):
                outcomes.append(self.holdings.copy(job))
                continue
            try:
                outcomes.append(self._draft(job))
            except Rejected as rejected:
                outcomes.append(job.reject(rejected))
        return outcomes

    def _draft(self, job: Job) -> Draft:
        content = job.take_content()
        if sorted(content.members) != self.layout.own_members:
            detail = f"it has {sorted(content.members)} and the first inputs have {self.layout.own_members}"
            raise Rejected("different arrays", detail)
        picture = Picture(content.image)
        placement = self.geometry.place(picture.size)
        captions = list(content.captions) or [""]
        facts = Facts(*placement.size, *picture.size, *placement.resized, *placement.corner, job.label, len(captions))
        digest = content.image_digest()
        members = self._reusable(job.key, digest, captions)
        members |= text_members(facts, job.record.path, captions, content.metadata, self.layout.metadata)
        members |= content.members

        waiting = [encoder for encoder in self.encoders if f"{encoder.fields[0]}.npy" not in members]
        image = self.layout.image_member
        if image == "jpg" and image not in members and (untouched := picture.untouched_jpeg(placement)):
            members[image] = untouched
        # With no image stored and no encoder, it is still decoded, so that a damaged file is rejected.
        if (image not in members and (image or not self.encoders)) or any(e.reads == "pixels" for e in waiting):
            pixels = picture.render(placement, self.geometry)
            if image and image not in members:
                members[image] = codec.encode(pixels, image, self.quality)

        observed = {
            "images without a caption": not content.captions,
            "images with several captions": len(captions) > 1,
            WITHOUT_LABEL: job.label == NO_LABEL,
            WITH_METADATA: bool(content.metadata),
            "images enlarged": placement.resized[0] > picture.size[0] or placement.resized[1] > picture.size[1],
            "broken colour profiles ignored": picture.broken_profile,
        }
        notes = Counter([note for note, holds in observed.items() if holds])
        origin = Origin(string_code(job.source), job.stamp, digest)
        sample = Sample(job.key, facts, members, metadata_columns(content.metadata, self.layout.metadata))
        draft = Draft(sample, origin, notes, job.source, job.record.path)
        for encoder in self.encoders:
            # Captions are prepared even where their features are reused, because that counts the long ones.
            if encoder.reads == "captions" or encoder in waiting:
                prepared = encoder.prepare(captions if encoder.reads == "captions" else pixels, notes)
                if encoder in waiting:
                    draft.unencoded[encoder.name] = prepared
        return draft

    def _reusable(self, key: str, digest: str, captions: list[str]) -> dict[str, bytes]:
        """Members that the destination already holds for this image, made the way they would be now."""
        twin = self.holdings.twin(key, digest)
        if twin is None:
            return {}
        same = {step for step, _ in twin.ledger.recipe.items() & self.holdings.recipe.items()}
        image = self.layout.image_member
        members = [image] if image and "image" in same and image == twin.ledger.layout.image_member else []
        try:
            same_captions = json.loads(self.holdings.read(twin, ["json"]).members["json"])["captions"] == captions
            for encoder in self.encoders:
                if encoder.name in same and (encoder.reads == "pixels" or same_captions):
                    members += [f"{name}.npy" for name in encoder.fields]
            return self.holdings.read(twin, members).members
        except DamagedError:
            return {}
