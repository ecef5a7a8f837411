"""Tar archives, compressed or not, with tars inside them taken as folders."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from shardwriter.errors import BuildError, DamagedError, Rejected
from shardwriter.format.sample import string_code
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.imaging.formats import MAX_FILE_BYTES, is_image_name
from shardwriter.sources.trees.tree import Read, Tree, check_file_size, check_packed_size, clean_path, refusal
from shardwriter.storage import File, Store
from shardwriter.storage.litter import is_hidden_path

TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)
MAX_NESTING = 3
_TEXT_SUFFIXES = (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl", ".parquet")


class TarTree(Tree):
    """A first pass lists the members. Those of plain tars are then read by range. A compressed one is
    read a second time for its images, and its captions and tables are kept from the first pass."""

    kind = "tar"

    def __init__(self, store: Store, archives: Sequence[File]) -> None:
        """Several archives are taken as folders of their names."""
        super().__init__()
        self._store, self._archives, self.remote = store, archives, store.remote
        self._archive_of, self._offsets = array("I"), array("q")
        self._texts = bytearray()
        links: dict[str, list[int]] = {}
        for archive, path, member, reader in self._walk():
            # Tars that are made to be reproducible give every member the same time.
            self.add(path, member.size, string_code(archives[archive].stamp))
            self._archive_of.append(archive)
            self._offsets.append(member.offset)
            if member.link:
                links.setdefault(clean_path(member.link), []).append(len(self) - 1)
            elif member.offset < 0 and is_image_name(path):
                self.sequential = True
            elif member.offset < 0 and path.lower().endswith(_TEXT_SUFFIXES):
                if len(self._texts) + member.size > MAX_FILE_BYTES:
                    raise BuildError(f"the captions and tables in {store.describe(archives[archive].name)} pass "
                                     f"{MAX_FILE_BYTES:,} bytes at {path}: decompress the archive first")  # fmt: skip
                self._offsets[-1] = -2 - len(self._texts)
                self._texts += reader.read(member)
        # A link takes its target's content. Tar stores the second of two hard-linked files as one.
        self._linked: dict[int, list[int]] = {}
        self._broken = {link for some in links.values() for link in some}
        for file in range(len(self) if links else 0):
            names = [self.path(file)] if file not in self._broken else []
            while names:
                for link in links.pop(names.pop(), ()):
                    self.sizes[link], self._offsets[link] = self.sizes[file], self._offsets[file]
                    self._linked.setdefault(file, []).append(link)
                    names.append(self.path(link))
        self._broken -= {link for some in self._linked.values() for link in some}

    def reader(self, file: int) -> Read:
        offset, size = self._offsets[file], self.sizes[file]
        if file in self._broken:
            return partial(_unreadable, self.path(file))
        if offset < -1:
            return partial(bytes, self._texts[-2 - offset : -2 - offset + size])
        if offset == -1:
            raise BuildError(f"{self.path(file)} is in a compressed tar, which is read only in order: decompress it")
        return partial(read_span, self._store, self._archives[self._archive_of[file]].name, offset, size)

    def stream(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Read]]:
        for file, (_, path, member, reader) in enumerate(self._walk()):
            takers = [one for one in (file, *self._linked.get(file, ())) if wanted(one)]
            if takers and file in self._broken:
                yield file, self.reader(file)
            elif takers and not member.link:
                too_large = member.size > MAX_FILE_BYTES
                read = partial(check_file_size, path, member.size) if too_large else partial(bytes, reader.read(member))
                yield from ((one, read) for one in takers)  # type: ignore[misc]

    def _walk(self) -> Iterator[tuple[int, str, TarMember, TarReader]]:
        for number, archive in enumerate(self._archives):
            prefix = TAR_SUFFIX.sub("", archive.name) + "/" if len(self._archives) > 1 else ""
            with self._store.open(archive.name) as file:
                for path, member, reader in _members(file, self._store.describe(archive.name), prefix, 0, 1):
                    yield number, path, member, reader


def _members(
    file: IO[bytes], name: str, prefix: str, base: int, depth: int
) -> Iterator[tuple[str, TarMember, TarReader]]:
    """An offset is from the start of the outermost file, or -1 behind any compression."""
    if depth > MAX_NESTING:
        raise BuildError(f"{name} is a tar {depth} deep, and the limit is {MAX_NESTING}")
    reader = TarReader(file, name)
    for member in reader:
        path = clean_path(member.name)
        offset = -1 if reader.compressed or base < 0 else base + member.offset
        if is_hidden_path(path):
            continue
        if TAR_SUFFIX.search(path) and not member.link:
            folder = prefix + TAR_SUFFIX.sub("", path) + "/"
            yield from _members(reader.open(member), f"{path} in {name}", folder, offset, depth + 1)
        else:
            yield prefix + path, member._replace(offset=offset, link=member.link and prefix + member.link), reader


def read_now(reader: TarReader, member: TarMember, archive_bytes: int) -> Read:
    """For a member that cannot be come back to."""
    try:
        if reader.compressed:
            check_packed_size(member.name, member.size, archive_bytes)
        check_file_size(member.name, member.size)
    except Rejected as rejected:
        return refusal(rejected.reason, rejected.detail)
    return partial(bytes, reader.read(member))


def read_span(store: Store, name: str, offset: int, size: int) -> bytes:
    check_file_size("it", size)
    data = store.read_range(name, offset, size)
    if len(data) != size:
        raise DamagedError(f"{store.describe(name)} has become shorter since it was listed")
    return data


def _unreadable(path: str) -> bytes:
    raise Rejected("unreadable", f"{path} is a link to something outside the archive")
