"""The start of the pipeline: a shard's images and captions, read in large requests and prepared for the encoders.

A sample that cannot be encoded stays in its shard. So it does not become a reject here: its draft goes on, with the
reason in the place of that encoder's fields.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Self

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
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture

LEFT_OUT = 0  # the input of a row that a part need not have
NO_IMAGE = checksum(b"")  # the input of a sample that lacks its image


def image_checksums(index: Index) -> np.ndarray:
    member = image_member(index)
    if member is None:
        return np.full(len(index.rows), NO_IMAGE, np.uint64)
    return np.where(index.sizes(member) > 0, index.checksums(member), np.uint64(NO_IMAGE))


class RowJob(NamedTuple):
    """A sample, and the names of the encoders that must run on it."""

    position: int
    encoders: list[str]
    image: bytes  # empty if none of them reads it
    captions: list[str]
    references: bytes = b""  # their member, if any of them reads it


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
            return image_checksums(self.index)
        if encoder.reads == REFERENCES:
            return self._references_checksums()
        captions = self._captions_for(encoder.is_in_shards)
        inputs = np.array([LEFT_OUT if some is None else captions_checksum(some) for some in captions], np.uint64)
        if sees_references(encoder.identity):
            inputs[inputs != LEFT_OUT] ^= self._references_checksums()[inputs != LEFT_OUT]
        return inputs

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
        self.outputs[encoder.name] = not_finite(encoder, fields) or fields
        return self


@dataclass(frozen=True)
class RowPreparer:
    """Decodes an image once for each geometry that it is wanted in. It runs on the pipeline's threads."""

    encoders: Mapping[str, Encoder]  # by name
    geometries: Mapping[str, Geometry]  # by the encoder's name
    users_encoders: Collection[str]  # the names of those that are not ours

    def __call__(self, jobs: list[RowJob]) -> list[RowDraft]:
        return [self._draft(job) for job in jobs]

    def _draft(self, job: RowJob) -> RowDraft:
        draft = RowDraft(job.position, len(job.captions) or 1)
        rendered: dict[Geometry, np.ndarray] = {}
        files = unpack_files(job.references).values() if job.references else ()
        references = [_pixels(file, Geometry()) for file in files]
        for name in job.encoders:
            encoder, geometry = self.encoders[name], self.geometries[name]
            try:
                if encoder.reads == "pixels" and geometry not in rendered:
                    rendered[geometry] = _pixels(job.image, geometry)
                pixels = rendered[geometry] if encoder.reads == "pixels" else references
                prepared = prepared_for(encoder, pixels, job.captions, draft.notes, name in self.users_encoders)
                draft.unencoded[name] = {"": prepared}
            except Rejected as rejected:
                draft.outputs[name] = rejected
        return draft


def _pixels(image: bytes, geometry: Geometry) -> np.ndarray:
    if not image:
        raise Rejected("no image", "the sample has none")
    picture = Picture(image)
    return picture.render(geometry.place(picture.size), geometry)
