"""Makes the index of someone else's shard by reading it once, from start to end.

`ShardSamples` says which members form a sample and what they mean, just as it does for a build. An image is not
decoded here: its header gives its size.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError, Rejected
from shardwriter.format.catalog import described_blocks
from shardwriter.format.checksum import RunningChecksum, checksum
from shardwriter.format.described import Described
from shardwriter.format.foreign import CAPTION_MEMBERS, Reading
from shardwriter.format.index import Index, row_type
from shardwriter.format.names import indexed_key
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL, Facts, add_types, metadata_columns
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.imaging.picture import Picture
from shardwriter.sources.kinds.shard_samples import BadSample, Member, ShardSample, ShardSamples, is_picture
from shardwriter.storage import File, Store

WITHOUT_CAPTION = "samples without a caption"
IMAGE_MEMBER = "jpg"  # An index has the image under this suffix, whatever its format is.
_MISSING_MEMBER = 0, 0, checksum(b"")  # its offset, size and checksum
_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh", b"\xfd7z")  # gzip, bzip2 and xz
_REMOTE_READ_BYTES, _LOCAL_READ_BYTES = 8 << 20, 1 << 18
_SKIP_BYTES = 1 << 20


class Scanned(NamedTuple):
    shard_index: Index
    checksum: int  # of the whole shard
    metadata: dict[str, str]  # the type of each key
    rejects: list[Reject]
    notes: Counter[str]
    gzipped: set[str]  # members that some samples store as .gz
    described_blocks: dict[str, bytes]  # for its catalog
    classes: list[str]  # in the order of their numbers in this index, if labels are names


class _Row(NamedTuple):
    """A sample, before the shard's classes are numbered and its columns are known."""

    key: str
    facts: Facts
    label: int | str | None
    captions: list[str]
    metadata: dict[str, Any]
    spans: dict[str, tuple[int, int, int]]  # offset, size and checksum by member


class _Hashing:
    """A file whose every byte goes through a checksum once, including those that are skipped or read again."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._running = RunningChecksum()
        self._hashed = 0  # how many bytes from the start
        self.peek = file.peek
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        start = self.tell()
        data: bytes = self._file.read(size)
        self._running.update(data[self._hashed - start :])
        self._hashed = max(self._hashed, start + len(data))
        return data

    def seek(self, offset: int) -> None:
        if offset < self.tell():  # The tar reader looks at an unusual header twice.
            self._file.seek(offset)
        while self.tell() < offset:
            if not self.read(min(offset - self.tell(), _SKIP_BYTES)):
                break

    def finish(self) -> int:
        """Reads the rest of the file, and returns the checksum of all of it."""
        while self.read(_SKIP_BYTES):
            pass
        return int(self._running.intdigest())


def scan(store: Store, shard: File, reading: Reading) -> Scanned:
    where = store.describe(shard.name)
    rows: list[_Row] = []
    bad: list[BadSample] = []
    imageless: list[BadSample] = []
    gzipped: set[str] = set()
    with store.pinned(shard).open(shard.name, _REMOTE_READ_BYTES if store.remote else _LOCAL_READ_BYTES) as stored:
        file: Any = _Hashing(stored)
        if file.peek(3).startswith(_COMPRESSED_STARTS):
            raise OptionError(f"{where} is compressed, so it cannot be read in place: `shardwriter build` takes it")
        tar = TarReader(file, where)

        def read_now(member: TarMember) -> Callable[[], bytes]:
            data = tar.read(member)  # There is no going back to it later.
            return lambda: data

        samples = ShardSamples(tar, read_now, where, reading)
        for sample in samples:
            if isinstance(sample, BadSample):
                bad.append(sample)
                continue
            members = _indexed_members(sample)
            try:
                rows.append(_row(indexed_key(shard.name, sample.key), sample, members))
            except Rejected as rejected:
                bad.append(BadSample(sample.path, rejected))
                continue
            gzipped.update(suffix for suffix, member in members.items() if member.suffix.endswith(".gz"))
            if not sample.image:
                imageless.append(sample.no_image())
        shard_checksum = file.finish()

    # A shard of latents has no images. In a shard of images, a sample without one could not be batched.
    if len(imageless) < len(rows):
        rows = [row for row in rows if IMAGE_MEMBER in row.spans]
        bad += imageless
    rejects = [
        Reject("", f"{shard.name}/{path}", rejected.reason, rejected.detail, indexed_key(shard.name, path))
        for path, rejected in bad
    ]
    index, types, classes = _index(shard.name, rows, where)
    samples.notes[WITHOUT_CAPTION] = sum(not row.captions for row in rows)
    notes = Counter({note: count for note, count in samples.notes.items() if count > 0})
    described = described_blocks(Described(row.key, row.captions, row.metadata) for row in rows)
    return Scanned(index, shard_checksum, types, rejects, notes, gzipped, described, classes)


def _indexed_members(sample: ShardSample) -> dict[str, Member]:
    """The members by their suffixes in the index, where a field has one suffix whatever format each sample has.

    So the image is always jpg, and `depth.webp` is depth.png.
    """
    members: dict[str, Member] = {}
    for suffix, member in sample.others.items():
        field = suffix.rpartition(".")[0]
        if suffix in IMAGE_MEMBERS:  # A png beside the image must not pass for the image too.
            suffix = f"{suffix}.{suffix}"
        elif field and is_picture(suffix) and f"{field}.png" not in sample.others | members:
            suffix = f"{field}.png"
        members[suffix] = member
    # The label itself goes into the index, so its member is never read again.
    members |= {suffix: member for suffix, member in sample.texts.items() if suffix != "cls"}
    if sample.image:
        members[IMAGE_MEMBER] = sample.image
    return members


def _row(key: str, sample: ShardSample, members: dict[str, Member]) -> _Row:
    size = Picture(sample.image.content()).size if sample.image else (0, 0)
    for suffix in sample.others.keys() & members.keys():
        content = members[suffix].content()  # This rejects a .gz member that does not unpack.
        if suffix.rpartition(".")[2] in CAPTION_MEMBERS:  # The loader delivers these as text.
            try:
                content.decode()
            except UnicodeError:
                raise Rejected("bad record", f"its {suffix} is not UTF-8") from None
    described = sample.described
    original_size = described.original_size or size
    caption_count = len(described.captions) or 1  # A sample without a caption has the empty one.
    # Nothing says how another tool has cropped the image, so it counts as resized and whole.
    resized, corner = size, (0, 0)
    facts = Facts(*size, *original_size, *resized, *corner, NO_LABEL, caption_count)
    spans = {suffix: (member.offset, member.size, checksum(member.read())) for suffix, member in members.items()}
    return _Row(key, facts, described.label, described.captions, described.record, spans)


def _index(shard: str, rows: list[_Row], where: str) -> tuple[Index, dict[str, str], list[str]]:
    """The index, the types of its metadata, and its classes."""
    types: dict[str, str] = {}
    for row in rows:
        add_types(types, row.metadata)
    classes = list(dict.fromkeys(row.label for row in rows if isinstance(row.label, str)))
    if classes and any(isinstance(row.label, int) for row in rows):
        raise mixed_labels(where, classes[0])
    class_numbers = {name: number for number, name in enumerate(classes)}
    suffixes = sorted({suffix for row in rows for suffix in row.spans})

    values = []
    for row in rows:
        facts = row.facts
        if row.label is not None:
            facts = facts._replace(label=row.label if isinstance(row.label, int) else class_numbers[row.label])
        spans = chain.from_iterable(row.spans.get(suffix, _MISSING_MEMBER) for suffix in suffixes)
        values.append((row.key.encode(), *facts, *metadata_columns(row.metadata, types).values(), *spans))
    key_bytes = max((len(row.key.encode()) for row in rows), default=1)
    dtype = row_type(suffixes, key_bytes, metadata_columns({}, types))
    return Index(shard, suffixes, np.array(values, dtype)), types, classes


def mixed_labels(where: str, example: str) -> OptionError:
    return OptionError(
        f"the labels in {where} are both numbers and names, such as {example!r}: "
        "pass --label-column none, or use `shardwriter build`, which takes them all for names"
    )
