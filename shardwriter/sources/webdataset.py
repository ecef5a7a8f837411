"""Other people's WebDataset shards, such as img2dataset's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from shardwriter.errors import DamagedError, Rejected
from shardwriter.format import cells, foreign
from shardwriter.format.captions import decode_text
from shardwriter.format.tar_reader import TarReader
from shardwriter.imaging.formats import MAX_FILE_BYTES
from shardwriter.options import BuildOptions
from shardwriter.sources.source import Content, Record, Source
from shardwriter.sources.splits import files_of_split
from shardwriter.sources.trees.tar import read_span
from shardwriter.sources.trees.tree import Read, check_file_size
from shardwriter.storage import File, Store

_SNIFFED_MEMBERS = 60
_SMALL_MEMBER = 4096
# img2dataset's own bookkeeping, and the photo's EXIF, which may hold its place.
_DROPPED = ("exif", "key", "status", "error_message", "width", "height", "original_width", "original_height")


class WebDatasetSource(Source):
    def __init__(self, name: str, store: Store, shards: Sequence[File], options: BuildOptions) -> None:
        super().__init__(name)
        self._store, self._options = store, options
        by_name = {shard.name: shard for shard in shards}
        names, self.split = files_of_split(sorted(by_name), options.split, name)
        self._shards = [by_name[one] for one in names]
        self.kind = f"WebDataset of {len(names):,} shard{'s' * (len(names) > 1)}"
        self.notes[f"shards outside the split {self.split}"] = len(shards) - len(names)
        self.paths_may_repeat = False

    def records(self) -> Iterator[Record]:
        # On a cluster the images are left where they are, for its workers to read.
        scan = partial(_records, self._store, self._options, self.map_files is not None or not self._store.remote)
        return chain.from_iterable((self.map_files or map)(scan, self._shards))


def sniff(store: Store, shards: Sequence[File]) -> dict[str, set[str]]:
    """The suffixes of each of the first samples, by key."""
    names: list[str] = []
    for shard in shards:
        with store.open(shard.name) as file, suppress(DamagedError):  # that is reported when it is read
            for member in islice(TarReader(file, shard.name), _SNIFFED_MEMBERS):
                names.append(member.name)
        if len(names) > 2:
            break
    groups = [(key, set(members)) for key, members in foreign.grouped((name, None) for name in names)]
    return dict(groups[:-1] if len(names) >= _SNIFFED_MEMBERS and len(groups) > 1 else groups)


def _records(store: Store, options: BuildOptions, by_range: bool, shard: File) -> Iterator[Record]:
    seen: set[str] = set()
    beside: set[str] = set()  # such as mask.png, which cannot stand in for a missing image
    try:
        for key, members in foreign.grouped(_members(store, shard.name, by_range)):
            image = foreign.image_member(members, options.image_column)
            path = f"{shard.name}/{key}" + (f".{image}" if image else "")
            try:
                if image is None or ("." in image and image in beside):
                    raise Rejected("no image", f"its members are {', '.join(members)}")
                if key in seen:
                    raise Rejected("duplicate id", f"{key} comes twice in {shard.name}, and not side by side")
                seen.add(key)
                beside |= members.keys() - {image}
                label_member = next((members.pop(name) for name in foreign.LABEL_MEMBERS if name in members), None)
                text = label_member[1]().decode(errors="replace").strip() if label_member else ""
                label = cells.label(int(text) if text.removeprefix("-").isdecimal() else text)
                reads = {suffix: read for suffix, (_, read) in members.items()}
                load = partial(_load, reads, image, path, options.caption_encoding, options.caption_column)
                yield Record(path, shard.stamp, load, sum(size for size, _ in members.values()), label)
            except Rejected as rejected:
                yield Record.rejected(path if rejected.reason != "duplicate id" else f"{path}#{len(seen)}", rejected)
    except DamagedError as error:
        cause = str(error).removeprefix(store.describe(shard.name))
        yield Record.rejected(shard.name, Rejected("damaged shard", f"after {len(seen):,} samples, it{cause}"))


def _members(store: Store, shard: str, by_range: bool) -> Iterator[tuple[str, tuple[int, Read]]]:
    with store.open(shard) as file:
        reader = TarReader(file, store.describe(shard))
        for member in reader:
            read: Any
            if member.size > MAX_FILE_BYTES:
                read = partial(check_file_size, member.name, member.size)
            elif by_range and not reader.compressed and member.size > _SMALL_MEMBER:
                read = partial(read_span, store, shard, member.offset, member.size)
            else:
                read = partial(bytes, reader.read(member))
            yield member.name, (member.size, read)


def _load(reads: Mapping[str, Read], image: str, path: str, encoding: str, caption_key: str | None) -> Content:
    members = {suffix: read() for suffix, read in reads.items()}
    try:
        metadata = foreign.parse_metadata(members.pop("json", b"{}"))
    except ValueError as error:
        raise Rejected("bad record", f"its json member is not JSON: {error}") from error
    captions = []
    for suffix in [caption_key] if caption_key else foreign.CAPTION_MEMBERS:
        if suffix in members:
            captions += cells.captions(
                decode_text(members.pop(suffix), f"the caption of {path}", encoding).replace("\r\n", "\n")
            )
    if not captions:
        captions = cells.captions(metadata.pop(caption_key or "caption", None))
    elif metadata.get("caption") in captions:
        del metadata["caption"]
    if "txt" in members:  # another member is the caption
        members["other_caption.txt"] = members.pop("txt")
    size = foreign.original_size(metadata)
    from_img2dataset = "status" in metadata and "key" in metadata
    kept = {key: value for key, value in metadata.items() if key not in (_DROPPED if from_img2dataset else ("exif",))}
    return Content(members.pop(image), captions, members, kept, size)
