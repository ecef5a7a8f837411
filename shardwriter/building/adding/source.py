"""The start of the pipeline: a shard's images and captions, read in large requests and prepared for the encoders.

A sample that cannot be encoded stays in its shard. So it does not become a reject here: its draft goes on, with the
reason in the place of that encoder's fields.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from shardwriter.building.adding.encoders import AddedEncoder
from shardwriter.building.pipeline.encode import Unencoded
from shardwriter.building.pipeline.prepare import not_finite, prepared_for
from shardwriter.encoders.protocol import Encoder, Fields
from shardwriter.errors import BuildError, Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS, captions_checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import Indexed
from shardwriter.format.index import Index
from shardwriter.format.references import REFERENCES, REFERENCES_MEMBER, reads_references, sees_references, unpack_files
from shardwriter.format.removals import image_member
from shardwriter.format.resolutions import index_at, prefix_of
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture

LEFT_OUT = 0  # the input of a row that a part need not have
NO_IMAGE = checksum(b"")  # the input of a sample that lacks its image


def image_checksums(index: Index) -> np.ndarray:
    member = image_member(index)
    if member is None:
        return np.full(len(index.rows), NO_IMAGE, np.uint64)
    return np.where(index.sizes(member) > 0, index.checksums(member), np.uint64(NO_IMAGE))


def _reads_smaller(encoder: AddedEncoder) -> bool:
    """Whether it reads the smaller resolutions from the shards. With a geometry, it makes them from the one image."""
    return bool(encoder.smaller_resolutions) and not encoder.geometry


class RowJob(NamedTuple):
    """A sample, and the names of the encoders that must run on it."""

    position: int
    encoders: list[str]
    image: bytes  # empty if none of them reads it
    captions: list[str]
    references: bytes = b""  # their member, if any of them reads it
    smaller: Mapping[int, "RowJob"] = {}  # the same at its smaller resolutions, if any of them runs there


class ShardInputs:
    """What the encoders read of one shard. Nothing is read before it is needed, or twice."""

    def __init__(self, dataset: StoredDataset, shard: int) -> None:
        self._dataset = dataset
        self._shard = shard

    @cached_property
    def index(self) -> Index:
        return self._dataset.index(self._shard)

    def of(self, encoder: AddedEncoder) -> np.ndarray:
        """The checksum of each row's input."""
        if encoder.reads == "pixels":
            return self._plus_smaller(image_checksums(self.index), encoder, image_member(self.index))
        if encoder.reads == REFERENCES:
            return self._plus_smaller(self._references_checksums(), encoder, REFERENCES_MEMBER)
        captions = self._captions_for(encoder.is_in_shards)
        inputs = np.array([LEFT_OUT if some is None else captions_checksum(some) for some in captions], np.uint64)
        if sees_references(encoder.identity):
            inputs[inputs != LEFT_OUT] ^= self._references_checksums()[inputs != LEFT_OUT]
        return inputs

    def _plus_smaller(self, checksums: np.ndarray, encoder: AddedEncoder, member: str | None) -> np.ndarray:
        """A member's checksums, plus those that it has at the smaller resolutions which the encoder reads."""
        total = checksums.copy()
        if member and _reads_smaller(encoder):
            for resolution in encoder.smaller_resolutions:
                total += self.index.checksums(prefix_of(resolution) + member)
        return total

    def _references_checksums(self) -> np.ndarray:
        if REFERENCES_MEMBER not in self.index.members:
            raise BuildError(
                f"the text features of {self._dataset.shards} were made with references whose pictures it does not "
                "hold: change the captions in its source, and run `shardwriter build --update`"
            )
        return self.index.checksums(REFERENCES_MEMBER)

    def _captions_for(self, only_replaced: bool) -> Sequence[list[str] | None]:
        return self._replaced_captions if only_replaced else self._captions

    @cached_property
    def _captions(self) -> list[list[str]]:
        return self._dataset.shard_values(self._shard, self.index)["captions"]

    @cached_property
    def _replaced_captions(self) -> list[list[str] | None]:
        return self._dataset.added_values(self._shard, [CAPTIONS])[CAPTIONS]

    def reads(self, wanted: Sequence[tuple[AddedEncoder, np.ndarray]]) -> list[Callable[[], list[RowJob]]]:
        """Each of these makes few requests, and gives some of the jobs. `wanted` has each encoder's rows."""
        reads = self._reads_of_largest(wanted)
        if readers := {encoder.name for encoder, _ in wanted if _reads_smaller(encoder)}:
            return [partial(self._with_smaller, read, readers) for read in reads]
        return reads

    def _with_smaller(self, read: Callable[[], list[RowJob]], readers: set[str]) -> list[RowJob]:
        """The jobs that `read` gives. Those for one of the `readers` also get their pictures at each resolution."""
        return [job if readers.isdisjoint(job.encoders) else job._replace(smaller=self._smaller(job)) for job in read()]

    def _smaller(self, job: RowJob) -> dict[int, RowJob]:
        image, own_index = image_member(self.index) or "", self.index.only(job.position)
        wanted = [member for member, data in ((image, job.image), (REFERENCES_MEMBER, job.references)) if data]
        smaller = {}
        for resolution in self._dataset.manifest.resolutions[:-1]:
            index = index_at(own_index, resolution)
            if index and index is not own_index:
                members = index.read_sample(self._dataset.shards, 0, wanted).members
                smaller[resolution] = job._replace(
                    image=members.get(image, b""), references=members.get(REFERENCES_MEMBER, b"")
                )
        return smaller

    def _reads_of_largest(self, wanted: Sequence[tuple[AddedEncoder, np.ndarray]]) -> list[Callable[[], list[RowJob]]]:
        encoders: dict[int, list[str]] = {}
        captions: dict[int, list[str]] = {}
        with_image: set[int] = set()
        with_references: set[int] = set()
        for encoder, rows in wanted:
            if reads_references(encoder.reads, encoder.identity):
                with_references.update(rows.tolist())
            for position in rows.tolist():
                encoders.setdefault(position, []).append(encoder.name)
                if encoder.reads == "pixels":
                    with_image.add(position)
                elif encoder.reads == "captions":
                    captions[position] = self._captions_for(encoder.is_in_shards)[position] or []

        member, manifest = image_member(self.index), self._dataset.manifest
        indexed = Indexed(manifest) if manifest.foreign else None

        def jobs_from(read: Callable[[], Mapping[int, bytes]]) -> list[RowJob]:
            images = read()
            if indexed and member:
                images = {position: indexed.unpacked(member, data) for position, data in images.items()}
            references: dict[int, bytes] = {}
            for read_references in reads_of_references(with_references.intersection(images)):
                references |= read_references()
            return [job(at, image, references.get(at, b"")) for at, image in images.items()]

        def jobs_from_references(read: Callable[[], Mapping[int, bytes]]) -> list[RowJob]:
            return [job(at, b"", references) for at, references in read().items()]

        def reads_of_references(positions: set[int]) -> list[Callable[[], dict[int, bytes]]]:
            return self.index.reads_of(self._dataset.shards, REFERENCES_MEMBER, sorted(positions))

        def job(at: int, image: bytes, references: bytes) -> RowJob:
            return RowJob(at, encoders[at], image, captions.get(at, []), references)

        with_image &= set(np.flatnonzero(image_checksums(self.index) != NO_IMAGE).tolist())
        reads = self.index.reads_of(self._dataset.shards, member, sorted(with_image)) if member else []
        without_image = dict.fromkeys(sorted(encoders.keys() - with_image - with_references), b"")
        return [
            *(partial(jobs_from, read) for read in (*reads, without_image.copy)),
            *(partial(jobs_from_references, read) for read in reads_of_references(with_references - with_image)),
        ]


@dataclass(slots=True)
class RowDraft:
    """A sample's rows on their way to the parts."""

    position: int
    caption_count: int
    notes: Counter[str] = field(default_factory=Counter)
    unencoded: Unencoded = field(default_factory=dict)
    outputs: dict[str, Fields | Rejected] = field(default_factory=dict)  # by encoder

    takes_values = True

    def with_fields(self, encoder: Encoder, fields: Fields, prefix: str) -> Self:
        so_far = self.outputs.get(encoder.name, {})
        if not isinstance(so_far, Rejected):  # A sample has a field at all of its resolutions or at none.
            named = {prefix + name: value for name, value in fields.items()}
            self.outputs[encoder.name] = not_finite(encoder, fields) or {**so_far, **named}
        return self


@dataclass(frozen=True)
class RowPreparer:
    """Decodes an image once for each geometry that it is wanted in. It runs on the pipeline's threads."""

    encoders: Mapping[str, Encoder]  # by name
    geometries: Mapping[str, Geometry]  # by the encoder's name
    smaller_resolutions: Mapping[str, Sequence[int]]  # by the encoder's name
    users_encoders: Collection[str]  # the names of those that are not ours

    def __call__(self, jobs: list[RowJob]) -> list[RowDraft]:
        return [self._draft(job) for job in jobs]

    def _draft(self, job: RowJob) -> RowDraft:
        draft = RowDraft(job.position, len(job.captions) or 1)
        pixels_of = cache(_pixels)
        for name in job.encoders:
            encoder, prepared = self.encoders[name], {}
            try:
                for prefix, (one, geometry) in self._at_each_resolution(job, name).items():
                    if encoder.reads == "pixels":
                        pixels: Any = pixels_of(one.image, geometry)
                    else:
                        files = unpack_files(one.references).values() if one.references else ()
                        pixels = [pixels_of(file, Geometry()) for file in files]
                    prepared[prefix] = prepared_for(
                        encoder, pixels, job.captions, draft.notes, name in self.users_encoders
                    )
                draft.unencoded[name] = prepared
            except Rejected as rejected:
                draft.outputs[name] = rejected
        return draft

    def _at_each_resolution(self, job: RowJob, name: str) -> dict[str, tuple[RowJob, Geometry]]:
        """What an encoder reads and how that is fitted, by the prefix of its outputs."""
        geometry = self.geometries[name]
        inputs = {"": (job, geometry)}
        for resolution in self.smaller_resolutions[name]:
            if geometry.resolutions:
                inputs[prefix_of(resolution)] = job, geometry.at(resolution)
            elif resolution in job.smaller:
                inputs[prefix_of(resolution)] = job.smaller[resolution], geometry
        return inputs


def _pixels(image: bytes, geometry: Geometry) -> np.ndarray:
    if not image:
        raise Rejected("no image", "the sample has none")
    picture = Picture(image)
    return picture.render(geometry.place(picture.size), geometry)
