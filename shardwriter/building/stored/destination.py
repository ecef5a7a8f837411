"""The folder that a build writes to: whose it is, what it holds, and what may be cleared away.

A shard is committed by three files, in this order: its tar, its index and its ledger. None is ever overwritten,
so what a kill leaves of an uncommitted shard is deleted before its number is used again.

A change to a published dataset first writes an undo file. It says that a tar without a ledger is that change's,
and it holds the small files that the change overwrites just before it publishes its manifest.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any

from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.recipe import revision_of
from shardwriter.building.stored.revision import PRESENT
from shardwriter.building.stored.source_records import InputsLedger
from shardwriter.errors import BuildError, DatasetError
from shardwriter.format import names
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, parse_rejects
from shardwriter.format.table import ShardTable
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_system_file
from shardwriter.storage.store import LEASE

# The small files that every version of a dataset has under the same names.
_OVERWRITTEN = (names.SIZES, names.REJECTS, names.HUGGING_FACE)
_START_OF_OUR_TARS = re.compile(rb"[0-9a-f]{24}\.json\0")  # the name of the first member
_START_BYTES = 30
_LEDGER_READERS = 16


class Destination:
    """A survey of the folder as it is now. Making one changes nothing."""

    def __init__(self, store: Store) -> None:
        self.store = store
        if store.stat(""):
            raise BuildError(f"the destination {store} is a file; choose a new or empty folder")
        self._sizes = {file.name: file.size for file in store.walk(is_system_file)}
        self.manifest = self._read_manifest()
        others = sorted(name for name in self._sizes if not name.startswith((names.MARKER, LEASE)))
        if others and not self.manifest and names.MARKER not in self._sizes:
            raise BuildError(
                f"the destination {store} holds files that shardwriter did not write, such as {others[0]}; "
                "choose a new or empty folder"
            )
        # Shards with lower numbers than this were published, now or earlier. Higher ones are an interrupted run's.
        self.published_below = self.manifest.next_shard if self.manifest else 0
        self._shards: dict[str, int] = {}  # the size of each published one, by name
        if self.manifest:
            table = ShardTable.read(store, self.manifest)
            self._shards = {name.decode(): size for name, size in table.shards[["name", "size"]].tolist()}
        self._numbers = {number for number in map(names.shard_number, self._sizes) if number is not None}
        self._unpublished = {number for number in self._numbers if number >= self.published_below}

    def _read_manifest(self) -> Manifest | None:
        if names.MANIFEST not in self._sizes:
            return None
        try:
            return Manifest.read(self.store)
        except DatasetError:
            if names.MARKER in self._sizes:
                raise
            return None  # Another tool wrote a file of that name.

    def lost_files(self) -> list[str]:
        """The published files that are missing, and the shards that have another size."""
        if not self.manifest:
            return []
        shards = [name for name, size in self._shards.items() if not self._has_shard(name, size)]
        return shards + [name for name in self.manifest.files if name not in self._sizes]

    def has_damaged_files(self) -> bool:
        """Whether one of the small files is not as it was published, and cannot be put back."""
        return any(self._as_published(name) is None for name in _OVERWRITTEN)

    def inputs_ledger(self, settings: Mapping[str, Any]) -> InputsLedger:
        """What the published dataset, whose stored `settings` these are, was built from."""
        if not self.manifest:
            return InputsLedger()
        content = self._read_sealed(names.inputs_name(self.manifest.checksum))
        return InputsLedger.parse(content, self.manifest, settings)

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

    @cached_property
    def ledgers(self) -> dict[int, Ledger]:
        """By number, those of the published shards and of the shards that an interrupted run committed.

        The ledger of a published shard that is lost gets an empty recipe. So its samples still count as part of the
        dataset, and none of them is kept or serves again.
        """
        published = {number for number in self._numbers if names.shard_name(number) in self._shards}
        numbers = sorted(filter(self._has_ledger, published | self._unpublished))
        ledgers = {}
        for ledger in map_on_threads(partial(Ledger.read, self.store), numbers, _LEDGER_READERS):
            if ledger is None:
                continue
            if ledger.entry is None or self._has_shard(ledger.entry.name, ledger.entry.size):
                ledgers[ledger.number] = ledger
            elif ledger.entry.name in self._shards:
                ledgers[ledger.number] = replace(ledger, recipe={})
        self._refuse_unknown_shards(ledgers.keys())
        return ledgers

    def _refuse_unknown_shards(self, with_ledger: Collection[int]) -> None:
        for name, size in self._shards.items():
            if self._sizes.get(name) == size and names.index_name(name) not in self._sizes:
                raise BuildError(
                    f"the index of {self.store.describe(name)} is missing: `shardwriter index` rebuilds it"
                )
            if names.shard_number(name) not in with_ledger:
                raise BuildError(
                    f"{self.store} has no sound ledger for {name}, so it cannot be compared with a source; "
                    "build into a new folder"
                )
        for number in sorted(self._unpublished):
            if names.shard_name(number) in self._sizes and not self._is_ours(number):
                raise self._in_the_way(names.shard_name(number))

    def claim(self) -> Iterator[int]:
        """Make ready to write, and give the free shard numbers. The caller holds the lock."""
        committed = self.ledgers.keys()
        if names.MARKER not in self._sizes:
            self.store.write(names.MARKER, names.MARKER_TEXT)
        if self.manifest:
            published = {name: self._as_published(name) for name in _OVERWRITTEN}
            # Latin-1 gives every byte a character, so JSON can hold any file.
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

    def next_shard_after(self, written: Iterable[Ledger]) -> int:
        """The lowest number above all that have named a shard. One that only rejects took stays free."""
        used = [ledger.number for ledger in (*self.ledgers.values(), *written) if ledger.entry]
        return max(self.published_below, max(used) + 1)

    def needs_clearing(self, unpublished: bool) -> bool:
        """Whether `clear_away` has anything to do."""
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
        """The files to delete. Ledgers and the undo file come last, because after a kill they show what is ours."""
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
        """One of the small files as the manifest describes it, from its own place or from the undo file."""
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
        if name not in self._sizes:
            return {}
        return dict(json.loads(unsealed(self.store.read(name)) or b"{}"))

    def _is_ours(self, number: int) -> bool:
        """Whether a build wrote the files of this unpublished number. A user may have put a shard here too."""
        if self._has_ledger(number):
            return True
        tar = names.shard_name(number)
        if tar not in self._sizes or not _START_OF_OUR_TARS.match(self.store.read_range(tar, 0, _START_BYTES)):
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
