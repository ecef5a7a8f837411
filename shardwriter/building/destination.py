"""The folder that a build writes to: whose it is, what it holds, and what may be cleared away."""

import json
import re
from dataclasses import replace
from typing import Any

from shardwriter.building.ledger import Ledger
from shardwriter.building.recipe import revision_of
from shardwriter.building.revision import PRESENT
from shardwriter.errors import BuildError, DatasetError
from shardwriter.format import names
from shardwriter.format.checksum import unsealed
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, parse_rejects
from shardwriter.format.table import Table
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store
from shardwriter.storage.litter import is_litter
from shardwriter.storage.store import LEASE


class Destination:
    """A survey of the folder as it is now. Making one changes nothing."""

    def __init__(self, store: Store) -> None:
        self.store = store
        if store.stat(""):
            raise BuildError(f"the destination {store} is a file; choose a new or empty folder")
        self._sizes = {file.name: file.size for file in store.walk(is_litter)}
        self.manifest: Manifest | None = None
        if names.MANIFEST in self._sizes:
            try:
                self.manifest = Manifest.read(store)
            except DatasetError:
                if names.MARKER in self._sizes:
                    raise
        others = sorted(name for name in self._sizes if not name.startswith(names.MARKER) and name != LEASE)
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

    def claim(self) -> None:
        if names.MARKER not in self._sizes:
            self.store.write(names.MARKER, names.MARKER_TEXT)

    def lost_files(self) -> list[str]:
        shards = [name for name, size in self._shards.items() if not self._has_shard(name, size)]
        return shards + [name for name in (self.manifest.files if self.manifest else ()) if name not in self._sizes]

    def inputs(self) -> dict[str, Any]:
        """What the published dataset was built from, in brief."""
        name = self.manifest and names.inputs_name(self.manifest.checksum)
        return json.loads(unsealed(self.store.read(name)) or b"{}") if name and name in self._sizes else {}

    def rejects(self) -> list[Reject]:
        if not self.manifest or names.REJECTS not in self._sizes:
            return []
        return parse_rejects(self.store.read(names.REJECTS))

    def revision(self) -> int:
        """That of the published shards or, in an unfinished build, of the last one committed."""
        for name in sorted(self._shards or self._sizes, reverse=True):
            number = names.shard_number(name)
            if number is None or names.ledger_name(number) not in self._sizes:
                continue
            if ledger := Ledger.read(self.store, number):
                return revision_of(ledger.recipe)
        return PRESENT

    def ledgers(self) -> dict[int, Ledger]:
        """Those of the published shards, and of the shards that an interrupted build committed. That of
        a published shard that is lost has no recipe, so its samples count as there and none serves again."""
        numbers = {number for name in self._sizes if (number := names.shard_number(name)) is not None}
        numbers = {n for n in numbers if n >= self.published_below or names.shard_name(n) in self._shards}
        listed = sorted(number for number in numbers if names.ledger_name(number) in self._sizes)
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
        for name in map(names.shard_name, numbers - ledgers.keys()):  # a kill can leave one of ours without its ledger
            if name in self._sizes and not re.match(rb"[0-9a-f]{24}\.json\0", self.store.read_range(name, 0, 30)):
                raise BuildError(f"{self.store.describe(name)} is not one of this dataset's shards: move it away")
        return ledgers

    def needs_clearing(self, unpublished: bool) -> bool:
        return bool(self._superseded(unpublished)) or LEASE in self._sizes

    def clear_away(self, unpublished: bool) -> None:
        """Delete the files of ours that the manifest does not need. The caller holds the lock."""
        for name in self._superseded(unpublished):
            self.store.delete(name)

    def _superseded(self, unpublished: bool) -> list[str]:
        assert self.manifest
        needed = {self.manifest.table, names.inputs_name(self.manifest.checksum)}
        superseded = []
        for name in filter(names.is_replaceable, self._sizes):
            number = names.shard_number(name)
            if number is None or number < self.published_below:
                stale = name not in needed and (number is None or names.shard_name(number) not in self._shards)
            else:  # it is ours if it has a ledger, which is why ledgers go last
                has_shard = names.shard_name(number) in self._sizes
                stale = names.ledger_name(number) in self._sizes and (unpublished or not has_shard)
            superseded += [name] * stale
        return sorted(superseded, key=lambda name: name.startswith(names.LEDGER_FOLDER))

    def _has_shard(self, name: str, size: int) -> bool:
        return self._sizes.get(name) == size and names.index_name(name) in self._sizes
