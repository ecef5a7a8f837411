"""Makes the index of someone else's shard by reading it."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError, Rejected
from shardwriter.format.checksum import RunningChecksum, checksum
from shardwriter.format.foreign import CAPTION_MEMBERS, Reading
from shardwriter.format.index import Index, row_type
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL, Facts, add_types, metadata_columns
from shardwriter.format.tar_reader import TarReader
from shardwriter.imaging.picture import Picture
from shardwriter.sources.kinds.shard_samples import BadSample, Member, ShardSample, ShardSamples, is_picture
from shardwriter.storage import File, Store

WITHOUT_CAPTION = "samples without a caption"
_NOTHING = 0, 0, checksum(b"")


class Scanned(NamedTuple):
    found: Index
    checksum: int  # of the whole shard
    metadata: dict[str, str]
    rejects: list[Reject]
    notes: Counter[str]
    gzipped: set[str]  # members that some samples store as .gz
    classes: list[str]  # in the order of their numbers in this index, if labels are names


class _Row(NamedTuple):
    key: str
    facts: Facts
    label: int | str | None
    has_caption: bool
    metadata: dict[str, Any]
    spans: dict[str, tuple[int, int, int]]  # offset, size and checksum by member


class _Hashing:
    """A file read forwards only, whose every byte goes through a checksum, also those skipped."""

    def __init__(self, file: Any) -> None:
        self._file, self.running, self.peek, self.tell = file, RunningChecksum(), file.peek, file.tell

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read(size)
        self.running.update(data)
        return data

    def seek(self, offset: int) -> None:
        while offset > self.tell() and self.read(min(offset - self.tell(), 1 << 20)):
            pass

    def finish(self) -> int:
        self.seek(2**62)
        return int(self.running.intdigest())


def scan(store: Store, shard: File, reading: Reading) -> Scanned:
    """Keys may repeat from shard to shard, so a sample's key starts with its shard's name."""
    where, prefix = store.describe(shard.name), shard.name.removesuffix(".tar")
    rows: list[_Row] = []
    bad: list[BadSample] = []
    imageless: list[BadSample] = []
    gzipped: set[str] = set()
    with store.pinned(shard).open(shard.name, 8 << 20 if store.remote else 1 << 18) as stored:
        file: Any = _Hashing(stored)
        if file.peek(3).startswith((b"\x1f\x8b", b"BZh", b"\xfd7z")):
            raise OptionError(f"{where} is compressed, so it cannot be read in place: `shardwriter build` takes it")
        tar = TarReader(file, where)
        samples = ShardSamples(tar, lambda member: partial(bytes, tar.read(member)), where, reading)
        for sample in samples:
            if isinstance(sample, BadSample):
                bad.append(sample)
                continue
            members = _indexed_members(sample)
            try:
                rows.append(_row(_key(prefix, sample.key), sample, members))
            except Rejected as rejected:
                bad.append(BadSample(sample.path, rejected))
                continue
            gzipped.update(suffix for suffix, member in members.items() if member.suffix.endswith(".gz"))
            if not sample.image:
                imageless.append(sample.no_image())
        whole = file.finish()

    # A shard of latents has no images. In a shard of images, a sample without one could not be batched.
    if len(imageless) < len(rows):
        rows, bad = [row for row in rows if "jpg" in row.spans], bad + imageless
    rejects = [
        Reject("", f"{shard.name}/{path}", rejected.reason, rejected.detail, _key(prefix, path))
        for path, rejected in bad
    ]
    index, types, classes = _index(shard.name, rows, where)
    samples.notes[WITHOUT_CAPTION] = sum(not row.has_caption for row in rows)
    return Scanned(index, whole, types, rejects, +samples.notes, gzipped, classes)


def _key(prefix: str, own_key: str) -> str:
    return f"{prefix}/{own_key}".encode(errors="backslashreplace").decode()


def _indexed_members(sample: ShardSample) -> dict[str, Member]:
    """Whatever their formats, the image is indexed as jpg and `depth.webp` as depth.png: one member for a field."""
    members: dict[str, Member] = {}
    for suffix, member in sample.others.items():
        field = suffix.rpartition(".")[0]
        if suffix in IMAGE_MEMBERS:  # a png beside the image must not pass for the image too
            suffix = f"{suffix}.{suffix}"
        elif field and is_picture(suffix) and f"{field}.png" not in sample.others | members:
            suffix = f"{field}.png"
        members[suffix] = member
    members |= {suffix: member for suffix, member in sample.texts.items() if suffix != "cls"}
    if sample.image:
        members["jpg"] = sample.image
    return members


def _row(key: str, sample: ShardSample, members: dict[str, Member]) -> _Row:
    size = Picture(sample.image.content()).size if sample.image else (0, 0)
    for suffix in sample.others.keys() & members.keys():
        content = members[suffix].content()
        if suffix.rpartition(".")[2] in CAPTION_MEMBERS:  # the loader delivers these as text
            try:
                content.decode()
            except UnicodeError:
                raise Rejected("bad record", f"its {suffix} is not UTF-8") from None
    described = sample.described
    facts = Facts(*size, *(described.original_size or size), *size, 0, 0, NO_LABEL, len(described.captions) or 1)
    spans = {suffix: (member.offset, member.size, checksum(member.read())) for suffix, member in members.items()}
    return _Row(key, facts, described.label, bool(described.captions), described.record, spans)


def _index(shard: str, rows: list[_Row], where: str) -> tuple[Index, dict[str, str], list[str]]:
    """The index, the types of its metadata, and its classes."""
    types: dict[str, str] = {}
    for row in rows:
        add_types(types, row.metadata)
    classes = list(dict.fromkeys(row.label for row in rows if isinstance(row.label, str)))
    if classes and any(isinstance(row.label, int) for row in rows):
        raise mixed_labels(where, classes[0])
    numbers: dict[Any, int] = {None: NO_LABEL} | {name: number for number, name in enumerate(classes)}
    suffixes = sorted({suffix for row in rows for suffix in row.spans})
    values = [
        (
            row.key.encode(),
            *row.facts._replace(label=row.label if isinstance(row.label, int) else numbers[row.label]),
            *metadata_columns(row.metadata, types).values(),
            *(value for suffix in suffixes for value in row.spans.get(suffix, _NOTHING)),
        )
        for row in rows
    ]
    dtype = row_type(suffixes, max((len(row.key.encode()) for row in rows), default=1), metadata_columns({}, types))
    return Index(shard, suffixes, np.array(values, dtype)), types, classes


def mixed_labels(where: str, name: str) -> OptionError:
    return OptionError(
        f"the labels in {where} are both numbers and names, such as {name!r}: "
        "pass --label-column none, or use `shardwriter build`, which takes them all for names"
    )
