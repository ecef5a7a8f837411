"""Tar archives, compressed or not, with tars inside them taken as folders."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO

from shardwriter.errors import BuildError, DamagedError, Rejected
from shardwriter.format.captions import SIDECAR_EXTENSIONS, check_caption_size
from shardwriter.format.sample import string_code
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.sources.packed import Runs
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
_TAR_ENDS = frozenset("rz2RZ")  # Looking at a name's last letter is far quicker than that search.
MAX_NESTING = 3
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # how tarfile keeps a byte of a name that it cannot decode
_TEXT_SUFFIXES = (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl", ".parquet")
_COMPRESSED = -1  # in place of the offset of a member that lies behind compression


class TarTree(Tree):
    """A first pass lists the members. Those of plain tars are then read by range. A compressed one is
    read a second time for its images, and its captions and tables are kept from the first pass."""

    kind = "tar"

    def __init__(self, store: Store, archives: Sequence[File], name_encoding: str | None = None) -> None:
        """Several archives are taken as folders of their names."""
        super().__init__()
        self.remote = store.remote
        self._store = store
        self._archives = archives
        # A record that is sent to a worker takes its store along, so each store pins only one archive.
        self._stores = [store.pinned(archive) for archive in archives]
        self._name_encoding = name_encoding
        self._archive_of, self._offsets = Runs(), array("q")
        self._texts = bytearray()  # the captions and tables of compressed tars, end to end
        self._is_in_texts = bytearray()  # for each file, whether its offset is one into `_texts`
        self._refused: dict[int, Read] = {}
        self._links_to: dict[int, list[int]] = {}  # for a file, the links that lead to it
        links: dict[str, list[int]] = {}  # by the path of their target
        # A file's stamp is its archive's, because tars that are made to be reproducible give every member one time.
        stamps = [string_code(archive.stamp) for archive in archives]
        self.stamps = Runs()
        for archive, path, member, reader in self._walk(self.notes):
            self.add(path, member.size, stamps[archive])
            self._archive_of.append(archive)
            self._offsets.append(member.offset)
            self._is_in_texts.append(False)
            if not path.isascii() and _UNDECODED_BYTE.search(path):
                self.note_garbled()
            if member.link:
                links.setdefault(clean_path(member.link), []).append(len(self) - 1)
            elif member.offset == _COMPRESSED and is_image_name(path):
                self.sequential = True
            elif member.offset == _COMPRESSED and path.lower().endswith(_TEXT_SUFFIXES):
                self._keep_text(path, member, reader, archives[archive])
        if links:
            self._follow_links(links)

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
        self._offsets[-1] = len(self._texts)
        self._is_in_texts[-1] = True
        self._texts += reader.read(member)

    def _follow_links(self, links: dict[str, list[int]]) -> None:
        """Give each link its target's content. Tar also stores the second of two hard-linked files as a link."""
        every_link = set(chain.from_iterable(links.values()))
        for file in range(len(self)):
            if file in every_link:
                continue
            paths = [self.path(file)]  # It grows by the links found, since other links may lead to those.
            while paths:
                for link in links.pop(paths.pop(), ()):
                    self._point(link, file)
                    paths.append(self.path(link))
        for link in chain.from_iterable(links.values()):
            self._refused[link] = refusal("unreadable", f"{self.path(link)} is a link to something outside the archive")

    def _point(self, link: int, target: int) -> None:
        for column in (self.sizes, self._offsets, self._is_in_texts):
            column[link] = column[target]
        if target in self._refused:
            self._refused[link] = self._refused[target]
        self._links_to.setdefault(target, []).append(link)

    def reader(self, file: int) -> Read:
        offset, size = self._offsets[file], self.sizes[file]
        if file in self._refused:
            return self._refused[file]
        if self._is_in_texts[file]:
            return partial(bytes, self._texts[offset : offset + size])
        if offset == _COMPRESSED:
            raise BuildError(f"{self.path(file)} is in a compressed tar, which is read only in order: decompress it")
        archive = self._archive_of[file]
        return partial(read_span, self._stores[archive], self._archives[archive].name, offset, size)

    def stream(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Read]]:
        for file, (archive, _, member, reader) in enumerate(self._walk(Counter())):
            wanted_files = [one for one in (file, *self._links_to.get(file, ())) if wanted(one)]
            if wanted_files and file in self._refused:
                yield file, self._refused[file]
            elif wanted_files and not member.link:
                read = read_now(reader, member, self._archives[archive].size)
                yield from ((one, read) for one in wanted_files)

    def _walk(self, notes: Counter[str]) -> Iterator[tuple[int, str, TarMember, TarReader]]:
        """For each file: its archive's number, its path, its member, and the reader that has just reached it."""
        for number, archive in enumerate(self._archives):
            prefix = TAR_SUFFIX.sub("", archive.name) + "/" if len(self._archives) > 1 else ""
            with self._stores[number].open(archive.name) as file:
                name = self._store.describe(archive.name)
                for path, member, reader in self._members(file, name, prefix, base=0, depth=1, notes=notes):
                    yield number, path, member, reader

    def _members(
        self, file: IO[bytes], name: str, prefix: str, base: int, depth: int, notes: Counter[str]
    ) -> Iterator[tuple[str, TarMember, TarReader]]:
        """`base` is where this tar starts in the outermost file, from whose start the members' offsets count."""
        if depth > MAX_NESTING:
            raise BuildError(f"{name} is a tar {depth} deep, and the limit is {MAX_NESTING}")
        if prefix:
            self.archive_folders.add(clean_path(prefix).removesuffix("/"))
        reader = TarReader(file, name, self._name_encoding, forward_only=base == _COMPRESSED)
        for member in reader:
            path = clean_path(member.name)
            offset = _COMPRESSED if reader.compressed or base == _COMPRESSED else base + member.offset
            if is_hidden_path(path):
                notes[HIDDEN_IMAGES] += is_hidden_image(path)
            elif path[-1:] in _TAR_ENDS and TAR_SUFFIX.search(path) and not member.link:
                folder = prefix + TAR_SUFFIX.sub("", path) + "/"
                yield from self._members(reader.open(member), f"{path} in {name}", folder, offset, depth + 1, notes)
            elif offset == member.offset and not member.link:
                yield prefix + path, member, reader
            else:
                link = prefix + member.link if member.link else ""
                yield prefix + path, member._replace(offset=offset, link=link), reader


def read_now(reader: TarReader, member: TarMember, archive_bytes: int) -> Read:
    """Read a member of a compressed tar before the reader moves past it, and give what hands the bytes over."""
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
