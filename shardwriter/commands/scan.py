"""Makes the index of someone else's shard by reading it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import OptionError, Rejected
from shardwriter.format import foreign
from shardwriter.format.checksum import RunningChecksum, checksum
from shardwriter.format.index import Index, member_columns, row_type
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import NO_LABEL, Facts, add_types, metadata_columns
from shardwriter.format.tar_reader import TarReader
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.imaging.picture import Picture
from shardwriter.storage import Store

_NOTHING = 0, 0, checksum(b"")


class Member(NamedTuple):
    offset: int
    data: bytes

    def columns(self) -> tuple[int, int, int]:
        return self.offset, len(self.data), checksum(self.data)


class Scanned(NamedTuple):
    found: Index
    checksum: int  # of the whole shard
    metadata: dict[str, str]
    rejects: list[Reject]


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


def samples_in(file: Any, where: str) -> Iterator[tuple[str, dict[str, Member]]]:
    if file.peek(3).startswith((b"\x1f\x8b", b"BZh", b"\xfd7z")):
        raise OptionError(f"{where} is compressed, so it cannot be read in place: `shardwriter build` takes it")
    reader = TarReader(file, where)
    files = (one for one in reader if not one.link and one.size <= MAX_FILE_BYTES)
    return foreign.grouped((one.name, Member(one.offset, reader.read(one))) for one in files)


def scan(store: Store, shard: str) -> Scanned:
    """Keys may repeat from shard to shard, so a sample's key starts with its shard's name. Whatever its
    format, the image is indexed as the member jpg, and the caption as txt."""
    found: dict[str, tuple[Facts, dict[str, Any], dict[str, tuple[int, int, int]]]] = {}
    rejects, pictured = [], dict[str, str | None]()
    with store.open(shard, 8 << 20 if store.remote else 1 << 18) as stored:
        file = _Hashing(stored)
        for own_key, members in samples_in(file, store.describe(shard)):
            key = f"{shard.removesuffix('.tar')}/{own_key}".encode(errors="backslashreplace").decode()
            if key in pictured:
                raise OptionError(
                    f"the members of {own_key} in {store.describe(shard)} are not side by side, so it is no "
                    "WebDataset shard: `shardwriter build` takes any tar"
                )
            pictured[key] = foreign.image_member(members)
            try:
                found[key] = _describe(members, pictured[key])
            except Rejected as rejected:
                rejects.append(Reject("", f"{shard}/{own_key}", rejected.reason, rejected.detail, key))
        whole = file.finish()

    beside = {suffix for *_, spans in found.values() for suffix in spans if "." in suffix}
    for key in [key for key in found if pictured[key] in beside]:  # its one picture is what the others have as a mask
        rejects.append(Reject("", key, "no image", f"its only picture is {pictured[key]}", key))
        del found[key]
    types: dict[str, str] = {}
    for _, metadata, _ in found.values():
        add_types(types, metadata)
    suffixes = sorted({suffix for *_, spans in found.values() for suffix in spans})
    rows = [
        (
            key.encode(),
            *facts,
            *metadata_columns(metadata, types).values(),
            *(one for suffix in suffixes for one in spans.get(suffix, _NOTHING)),
        )
        for key, (facts, metadata, spans) in found.items()
    ]
    dtype = row_type(suffixes, max((len(key.encode()) for key in found), default=1), metadata_columns({}, types))
    return Scanned(Index(shard, suffixes, np.array(rows, dtype)), whole, types, rejects)


def _describe(
    members: dict[str, Member], image: str | None
) -> tuple[Facts, dict[str, Any], dict[str, tuple[int, int, int]]]:
    size = 0, 0
    if image:
        members["jpg"] = members.pop(image)
        size = Picture(members["jpg"].data).size
    label = next((members.pop(name) for name in foreign.LABEL_MEMBERS if name in members), None)
    if caption := next((name for name in foreign.CAPTION_MEMBERS if name in members), None):
        members["txt"] = members.pop(caption)
    try:
        for suffix, member in members.items():
            if suffix.rpartition(".")[2] in foreign.CAPTION_MEMBERS:
                member.data.decode()
        metadata = foreign.parse_metadata(members["json"].data.decode("utf-8-sig")) if "json" in members else {}
        number = int(label.data) if label else own if type(own := metadata.get("label")) is int else NO_LABEL
    except ValueError as error:
        raise Rejected(
            "bad record", f"its caption is not UTF-8, its json not JSON or its cls no number: {error}"
        ) from error
    facts = Facts(*size, *(foreign.original_size(metadata) or size), *size, 0, 0, number, 1)
    return facts, metadata, {suffix: member.columns() for suffix, member in members.items()}


def without_imageless(scanned: Scanned) -> Scanned:
    """In a shard of images, a sample without one could not be batched with the others."""
    index = scanned.found
    if "jpg" not in index.members:
        return scanned
    has = index.rows[member_columns("jpg")[1]] > 0
    lacking = [
        Reject("", key.decode(), "no image", "it has no image member", key.decode()) for key in index.rows["key"][~has]
    ]
    return scanned._replace(found=Index(index.shard, index.members, index.rows[has]), rejects=scanned.rejects + lacking)
