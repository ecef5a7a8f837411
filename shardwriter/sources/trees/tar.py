"""Tar archives, compressed or not, with tars inside them taken as folders."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from shardwriter.errors import BuildError, DamagedError, Rejected
from shardwriter.format.captions import SIDECAR_EXTENSIONS, check_caption_size
from shardwriter.format.sample import string_code
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.sources.trees.tree import (
    HIDDEN_IMAGES,
    Read,
    Tree,
    check_file_size,
    check_packed_size,
    clean_path,
    is_hidden_image,
    refusal,
)
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden_path

TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
MAX_NESTING = 3
_TEXT_SUFFIXES = (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
# In place of an offset: a member behind compression, and one of those whose text is kept, from this number down.
_COMPRESSED, _IN_TEXTS = -1, -2


class TarTree(Tree):
    """A first pass lists the members. Those of plain tars are then read by range. A compressed one is
    read a second time for its images, and its captions and tables are kept from the first pass."""

    kind = "tar"

    def __init__(self, store: Store, archives: Sequence[File], name_encoding: str | None = None) -> None:
        """Several archives are taken as folders of their names."""
        super().__init__()
        self._store, self._archives, self.remote = store, archives, store.remote
        self._stores = [store.pinned(archive) for archive in archives]  # apart, since each goes along with its records
        self._name_encoding = name_encoding
        self._archive_of, self._offsets = array("I"), array("q")
        self._texts = bytearray()
        self._refused: dict[int, Read] = {}
        links: dict[str, list[int]] = {}
        for archive, path, member, reader in self._walk(self.notes):
            # Tars that are made to be reproducible give every member the same time.
            self.add(path, member.size, string_code(archives[archive].stamp))
            self._archive_of.append(archive)
            self._offsets.append(member.offset)
            if not path.isascii() and re.search("[\udc80-\udcff]", path):
                self.note_garbled()
            if member.link:
                links.setdefault(clean_path(member.link), []).append(len(self) - 1)
            elif member.offset < 0 and is_image_name(path):
                self.sequential = True
            elif member.offset < 0 and path.lower().endswith(_TEXT_SUFFIXES):
                self._keep_text(path, member, reader, archives[archive])
        self._follow(links)

    def _keep_text(self, path: str, member: TarMember, reader: TarReader, archive: File) -> None:
        try:
            check_packed_size(path, member.size, archive.size)
            if path.rpartition(".")[2].lower() in SIDECAR_EXTENSIONS:
                check_caption_size(path, member.size)
        except Rejected as rejected:
            self._refused[len(self) - 1] = refusal(rejected.reason, rejected.detail)
            return
        if len(self._texts) + member.size > MAX_FILE_BYTES:
            raise BuildError(
                f"the captions and tables in {self._store.describe(archive.name)} pass {MAX_FILE_BYTES:,} bytes at "
                f"{path}: decompress the archive first"
            )
        self._offsets[-1] = _IN_TEXTS - len(self._texts)
        self._texts += reader.read(member)

    def _follow(self, links: dict[str, list[int]]) -> None:
        """A link takes its target's content. Tar stores the second of two hard-linked files as one."""
        self._linked: dict[int, list[int]] = {}
        every_link = {link for some in links.values() for link in some}
        for file in range(len(self) if links else 0):
            names = [self.path(file)] if file not in every_link else []
            while names:
                for link in links.pop(names.pop(), ()):
                    self.sizes[link], self._offsets[link] = self.sizes[file], self._offsets[file]
                    if file in self._refused:
                        self._refused[link] = self._refused[file]
                    self._linked.setdefault(file, []).append(link)
                    names.append(self.path(link))
        for link in (link for some in links.values() for link in some):
            self._refused[link] = refusal("unreadable", f"{self.path(link)} is a link to something outside the archive")

    def reader(self, file: int) -> Read:
        offset, size = self._offsets[file], self.sizes[file]
        if file in self._refused:
            return self._refused[file]
        if offset <= _IN_TEXTS:
            start = _IN_TEXTS - offset
            return partial(bytes, self._texts[start : start + size])
        if offset == _COMPRESSED:
            raise BuildError(f"{self.path(file)} is in a compressed tar, which is read only in order: decompress it")
        archive = self._archive_of[file]
        return partial(read_span, self._stores[archive], self._archives[archive].name, offset, size)

    def stream(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Read]]:
        for file, (archive, _, member, reader) in enumerate(self._walk(Counter())):
            takers = [one for one in (file, *self._linked.get(file, ())) if wanted(one)]
            if takers and file in self._refused:
                yield file, self._refused[file]
            elif takers and not member.link:
                read = read_now(reader, member, self._archives[archive].size)
                yield from ((one, read) for one in takers)

    def _walk(self, notes: Counter[str]) -> Iterator[tuple[int, str, TarMember, TarReader]]:
        for number, archive in enumerate(self._archives):
            prefix = TAR_SUFFIX.sub("", archive.name) + "/" if len(self._archives) > 1 else ""
            with self._stores[number].open(archive.name) as file:
                for found in self._members(file, self._store.describe(archive.name), prefix, 0, 1, notes):
                    yield number, *found

    def _members(
        self, file: IO[bytes], name: str, prefix: str, base: int, depth: int, notes: Counter[str]
    ) -> Iterator[tuple[str, TarMember, TarReader]]:
        """An offset is from the start of the outermost file."""
        if depth > MAX_NESTING:
            raise BuildError(f"{name} is a tar {depth} deep, and the limit is {MAX_NESTING}")
        if prefix:
            self.archive_folders.add(clean_path(prefix).removesuffix("/"))
        reader = TarReader(file, name, self._name_encoding)
        for member in reader:
            path = clean_path(member.name)
            offset = _COMPRESSED if reader.compressed or base == _COMPRESSED else base + member.offset
            if is_hidden_path(path):
                notes[HIDDEN_IMAGES] += is_hidden_image(path)
            elif TAR_SUFFIX.search(path) and not member.link:
                folder = prefix + TAR_SUFFIX.sub("", path) + "/"
                yield from self._members(reader.open(member), f"{path} in {name}", folder, offset, depth + 1, notes)
            else:
                yield prefix + path, member._replace(offset=offset, link=member.link and prefix + member.link), reader


def read_now(reader: TarReader, member: TarMember, archive_bytes: int) -> Read:
    """For a member that cannot be come back to."""
    try:
        check_packed_size(member.name, member.size, archive_bytes)
    except Rejected as rejected:
        return refusal(rejected.reason, rejected.detail)
    return partial(bytes, reader.read(member))


def read_span(store: Store, name: str, offset: int, size: int) -> bytes:
    check_file_size("it", size)
    data = store.read_range(name, offset, size)
    if len(data) != size:
        raise DamagedError(f"{store.describe(name)} has become shorter since it was listed")
    return data
