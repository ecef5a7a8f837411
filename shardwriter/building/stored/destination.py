"""The folder that a build writes to: whose it is, what it holds, and what may be cleared away.

A shard is committed by three files, in this order: its tar, its index and its ledger. None is ever overwritten,
so what a kill leaves of an uncommitted shard is deleted before its number is used again.

A change to a published dataset first writes an undo file. It says that a tar without a ledger is that change's,
and it holds the small files that the change overwrites just before it publishes its manifest.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.recipe import revision_of
from shardwriter.building.stored.revision import PRESENT
from shardwriter.errors import BuildError, DatasetError
from shardwriter.format import names
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, parse_rejects
from shardwriter.format.table import Table
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_system_file
from shardwriter.storage.store import LEASE

_OVERWRITTEN = (names.SIZES, names.REJECTS, names.HUGGING_FACE)
_START_OF_OUR_TARS = re.compile(rb"[0-9a-f]{24}\.json\0")


class Destination:
    """A survey of the folder as it is now. Making one changes nothing."""

    def __init__(self, store: Store) -> None:
        self.store = store
        if store.stat(""):
            raise BuildError(f"the destination {store} is a file; choose a new or empty folder")
        self._sizes = {file.name: file.size for file in store.walk(is_system_file)}
        self.manifest: Manifest | None = None
        if names.MANIFEST in self._sizes:
            try:
                self.manifest = Manifest.read(store)
            except DatasetError:
                if names.MARKER in self._sizes:
                    raise
        others = sorted(name for name in self._sizes if not name.startswith((names.MARKER, LEASE)))
        if others and not self.manifest and names.MARKER not in self._sizes:
            raise BuildError(
                f"the destination {store} holds files that shardwriter did not write, such as {others[0]}; "
                "choose a new or empty folder"
            )
        self.published_below = self.manifest.next_shard if self.manifest else 0
        self._shards: dict[str, int] = {}
        if self.manifest:
            table = Table.read(store, self.manifest)
            self._shards = {name.decode(): size for name, size in table.shards[["name", "size"]].tolist()}
        self._numbers = {number for name in self._sizes if (number := names.shard_number(name)) is not None}
        self._unpublished = {number for number in self._numbers if number >= self.published_below}

    def lost_files(self) -> list[str]:
        shards = [name for name, size in self._shards.items() if not self._has_shard(name, size)]
        return shards + [name for name in (self.manifest.files if self.manifest else ()) if name not in self._sizes]

    def has_damaged_files(self) -> bool:
        """Whether one of the small files is not as it was published, and cannot be put back."""
        return any(self._as_published(name) is None for name in _OVERWRITTEN)

    def inputs(self) -> dict[str, Any]:
        """What the published dataset was built from, in brief."""
        return self._read_sealed(names.inputs_name(self.manifest.checksum)) if self.manifest else {}

    def rejects(self) -> list[Reject] | None:
        """None if their file is lost or damaged."""
        if not self.manifest or not self.manifest.rejects:
            return []
        data = self._as_published(names.REJECTS)
        return None if data is None else parse_rejects(data)

    def revision(self) -> int:
        """That of the published shards or, in an unfinished build, of the last one committed."""
        for name in sorted(self._shards or self._sizes, reverse=True):
            number = names.shard_number(name)
            if number is None or not self._has_ledger(number):
                continue
            if ledger := Ledger.read(self.store, number):
                return revision_of(ledger.recipe)
        return PRESENT

    def ledgers(self) -> dict[int, Ledger]:
        """Those of the published shards, and of the shards that an interrupted build committed. That of
        a published shard that is lost has no recipe, so its samples count as there and none serves again."""
        numbers = self._unpublished | {number for number in self._numbers if names.shard_name(number) in self._shards}
        listed = sorted(filter(self._has_ledger, numbers))
        ledgers = {}
        for ledger in filter(None, map_on_threads(lambda number: Ledger.read(self.store, number), listed, 16)):
            if ledger.entry is None or self._has_shard(ledger.entry.name, ledger.entry.size):
                ledgers[ledger.number] = ledger
            elif ledger.entry.name in self._shards:
                ledgers[ledger.number] = replace(ledger, recipe={})
        for name, size in self._shards.items():
            if self._sizes.get(name) == size and names.index_name(name) not in self._sizes:
                raise BuildError(
                    f"the index of {self.store.describe(name)} is missing: `shardwriter index` rebuilds it"
                )
            if names.shard_number(name) not in ledgers:
                raise BuildError(
                    f"{self.store} has no sound ledger for {name}, so it cannot be compared with a source; "
                    "build into a new folder"
                )
        for number in sorted(self._unpublished):
            if names.shard_name(number) in self._sizes and not self._is_ours(number):
                raise self._in_the_way(names.shard_name(number))
        return ledgers

    def claim(self, committed: Collection[int]) -> Iterator[int]:
        """Make ready to write, and give the free shard numbers. The caller holds the lock."""
        if names.MARKER not in self._sizes:
            self.store.write(names.MARKER, names.MARKER_TEXT)
        if self.manifest:
            published = {name: self._as_published(name) for name in _OVERWRITTEN}
            undo = {name: data.decode("latin-1") for name, data in published.items() if data is not None}
            self.store.write(names.UNDO, sealed(json.dumps(undo).encode()))
        cut_short = set(filter(self._is_ours, self._unpublished.difference(committed)))
        for number in sorted(cut_short):
            delete_shard(self.store, number)
        return self._free_numbers(committed, in_the_way=self._unpublished.difference(committed, cut_short))

    def _free_numbers(self, committed: Collection[int], in_the_way: Collection[int]) -> Iterator[int]:
        for number in count(self.published_below):
            if number in in_the_way:
                raise self._in_the_way(names.index_name(names.shard_name(number)))
            if number not in committed:
                yield number

    def needs_clearing(self, unpublished: bool) -> bool:
        return bool(self._superseded(unpublished) or self._overwritten()) or LEASE in self._sizes

    def clear_away(self, unpublished: bool) -> None:
        """Leave the published dataset as it was written, with no other file of ours beside it. The shards that an
        interrupted change committed go only with `unpublished`. The caller holds the lock."""
        self.store.clear_unfinished()
        for name, data in self._overwritten().items():
            self.store.write(name, data)
        for name in self._superseded(unpublished):
            self.store.delete(name)

    def _superseded(self, unpublished: bool) -> list[str]:
        """In an order that lets the next build go on after a kill: what shows a file to be ours outlasts it."""
        assert self.manifest
        needed = {self.manifest.table, names.inputs_name(self.manifest.checksum)}
        ours = set(filter(self._is_ours, self._unpublished))
        spared = set() if unpublished else set(filter(self._is_whole, ours))
        superseded = []
        for name in filter(names.is_replaceable, self._sizes):
            number = names.shard_number(name)
            if number is None:
                stale = name not in needed
            elif number < self.published_below:
                stale = names.shard_name(number) not in self._shards
            else:
                stale = number in ours and number not in spared
            if stale:
                superseded.append(name)
        superseded.sort(key=lambda name: (name.startswith(names.LEDGER_FOLDER), name))
        if names.UNDO in self._sizes and not spared:
            superseded.append(names.UNDO)
        return superseded

    def _overwritten(self) -> dict[str, bytes]:
        """The small files that an interrupted change replaced, as they were before it."""
        if names.UNDO not in self._sizes:
            return {}
        earlier = {name: self._from_undo(name) for name in _OVERWRITTEN if self._in_place(name) is None}
        return {name: data for name, data in earlier.items() if data is not None}

    def _as_published(self, name: str) -> bytes | None:
        data = self._in_place(name)
        return self._from_undo(name) if data is None else data

    def _in_place(self, name: str) -> bytes | None:
        return self._if_published(name, self.store.read(name)) if name in self._sizes else None

    def _from_undo(self, name: str) -> bytes | None:
        text = self._read_sealed(names.UNDO).get(name)
        return None if text is None else self._if_published(name, text.encode("latin-1"))

    def _if_published(self, name: str, data: bytes) -> bytes | None:
        assert self.manifest
        return data if self.manifest.files.get(name) == f"{checksum(data):016x}" else None

    def _read_sealed(self, name: str) -> dict[str, Any]:
        """Empty if the file is lost or damaged."""
        return json.loads(unsealed(self.store.read(name)) or b"{}") if name in self._sizes else {}

    def _is_ours(self, number: int) -> bool:
        """Whether a build wrote the files of this unpublished number. A user may have put a shard here too."""
        if self._has_ledger(number):
            return True
        tar = names.shard_name(number)
        if tar not in self._sizes or not _START_OF_OUR_TARS.match(self.store.read_range(tar, 0, 30)):
            return False
        # The first revision wrote no undo file.
        return not self.manifest or names.UNDO in self._sizes or self.revision() != PRESENT

    def _is_whole(self, number: int) -> bool:
        tar = names.shard_name(number)
        return self._has_ledger(number) and tar in self._sizes and names.index_name(tar) in self._sizes

    def _has_ledger(self, number: int) -> bool:
        return names.ledger_name(number) in self._sizes

    def _has_shard(self, name: str, size: int) -> bool:
        return self._sizes.get(name) == size and names.index_name(name) in self._sizes

    def _in_the_way(self, name: str) -> BuildError:
        return BuildError(f"{self.store.describe(name)} is not one of this dataset's files: move it away")


def delete_shard(store: Store, number: int) -> None:
    tar = names.shard_name(number)
    for name in (names.index_name(tar), tar, names.ledger_name(number)):
        store.delete(name)
