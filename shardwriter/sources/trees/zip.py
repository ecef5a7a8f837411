"""A zip archive as a tree. Members are read by range, so threads do not wait for each other."""

import posixpath
import re
from array import array
from functools import partial

from shardwriter.errors import BuildError, OptionError, Rejected
from shardwriter.imaging.formats import is_image_name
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
from shardwriter.sources.trees.zip_format import BadZipError, DirectoryEntry, Member, read_directory, read_member
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden_path

_LONGEST_CHAIN_OF_LINKS = 8


class ZipTree(Tree):
    """A file's stamp has its CRC in the upper 32 bits, and its size in the lower."""

    kind = "zip"
    stamps: "array[int]"

    def __init__(self, store: Store, archive: File, name_encoding: str | None = None) -> None:
        super().__init__()
        self.remote = store.remote
        self._store = store.pinned(archive)
        self._name = archive.name
        self._name_encoding = name_encoding
        self._offsets, self._packed_sizes, self._methods = array("q"), array("q"), array("H")
        self._links: list[int] = []
        self._broken_links: set[int] = set()
        self._doubtful_name: str | None = None  # one whose backslash may be half of a character
        self._all_images_have_backslashes = True
        try:
            with self._store.open(archive.name) as file:
                for entry in read_directory(file):
                    self._add_entry(entry)
        except (BadZipError, UnicodeError) as error:
            raise BuildError(f"{store.describe(archive.name)} is cut short or is not a zip: {error}") from error
        if self._links:
            self._follow_links()
        self._check_backslashes()

    def _add_entry(self, entry: DirectoryEntry) -> None:
        path = self._name_of(entry)
        if path.endswith(("/", "\\")):  # a folder
            return
        if is_hidden_path(clean_path(path)):
            self.notes[HIDDEN_IMAGES] += is_hidden_image(clean_path(path))
            return
        if entry.is_encrypted:
            raise BuildError(f"{self._store.describe(self._name)} has a password: unpack it first")
        if entry.is_link:
            self._links.append(len(self))
        if self._all_images_have_backslashes and b"\\" not in entry.raw_name and is_image_name(path):
            self._all_images_have_backslashes = False
        member = entry.member
        self.add(path, member.size, (member.crc << 32) | (member.size & 0xFFFFFFFF))
        self._offsets.append(member.offset)
        self._packed_sizes.append(member.packed_size)
        self._methods.append(member.method)

    def _name_of(self, entry: DirectoryEntry) -> str:
        """Without the UTF-8 flag, a name is in whatever code page the packing machine had."""
        raw = entry.raw_name
        if entry.name_is_utf8 or (raw.isascii() and not entry.extra):
            return raw.decode().partition("\0")[0]  # Other tools end a name at a NUL too.
        if name := entry.unicode_name():
            return name
        try:
            return raw.decode(self._name_encoding or "utf-8")  # macOS writes UTF-8 without setting the flag
        except UnicodeError:
            if self._name_encoding:
                where = self._store.describe(self._name)
                raise OptionError(
                    f"--name-encoding: the name {raw!r} in {where} is not {self._name_encoding}"
                ) from None
        self.note_garbled()
        # In Shift JIS, GBK and Big5, a backslash after a byte that is not ASCII is half of a character.
        escaped = re.sub(rb"(?<=[\x80-\xff])\\", b"%5C", raw)
        if escaped != raw:
            self._doubtful_name = raw.decode("cp437")
        return escaped.decode("cp437")  # the format's default, in which every byte is a character

    def _check_backslashes(self) -> None:
        """In a Western code page such a backslash ends a folder's name, and those folders may be classes."""
        if self._doubtful_name and self._all_images_have_backslashes:
            raise OptionError(
                f"{self._store.describe(self._name)} has names that are not UTF-8, such as {self._doubtful_name!r}, "
                "whose backslash may or may not end a folder's name: pass --name-encoding, such as cp850 or cp932"
            )

    def _follow_links(self) -> None:
        """A link's content is the path of its target. Point each link at the target's bytes instead."""
        by_path = {self.path(file): file for file in range(len(self))}
        targets = {link: by_path.get(self._target_of(link)) for link in self._links}
        for link, target in targets.items():
            for _ in range(_LONGEST_CHAIN_OF_LINKS):
                if target in targets:
                    target = targets[target]
            if target is None or target in targets:
                self._broken_links.add(link)
                continue
            for column in (self._offsets, self._methods, self.sizes, self._packed_sizes, self.stamps):
                column[link] = column[target]

    def _target_of(self, link: int) -> str:
        try:
            target = self.reader(link)().decode(self._name_encoding or "utf-8", "replace")
        except Rejected:
            return ""
        return clean_path(posixpath.normpath(posixpath.join(posixpath.dirname(self.path(link)), target)))

    def reader(self, file: int) -> Read:
        if file in self._broken_links:
            return refusal("unreadable", f"{self.path(file)} is a link to something outside the archive")
        crc = self.stamps[file] >> 32
        member = Member(self._offsets[file], self._methods[file], self.sizes[file], self._packed_sizes[file], crc)
        return partial(_read, self._store, self._name, self.stored_name(file), member)


def _read(store: Store, archive: str, name: str, member: Member) -> bytes:
    check_file_size(name, member.packed_size)
    check_packed_size(name, member.size, member.packed_size)
    return read_member(partial(store.read_range, archive), member)
