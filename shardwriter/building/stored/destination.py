"""The folder that a build writes to: whose it is, what it holds, and what may be cleared away.

A shard is committed by three files, in this order: its tar, its index and its ledger. None is ever overwritten,
so what a kill leaves of an uncommitted shard is deleted before its number is used again.

A change to a published dataset first writes a marker, which says that a tar without a ledger is that change's.
"""

import json
import logging
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from typing import Any

import numpy as np

from shardwriter.building.stored.ledger import Ledger
from shardwriter.building.stored.recipe import revision_of
from shardwriter.building.stored.revision import PRESENT
from shardwriter.building.stored.set_aside import bring_back, set_aside
from shardwriter.building.stored.source_records import InputsLedger
from shardwriter.building.stored.survey import Survey, survey
from shardwriter.errors import BuildError, ChangedError, DatasetError, OptionError, ShardwriterError
from shardwriter.format import followers, migration, names, versions
from shardwriter.format.checksum import unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, parse_rejects
from shardwriter.messages import counted
from shardwriter.storage import Store
from shardwriter.storage.store import LEASE

_START_OF_OUR_TARS = re.compile(rb"[0-9a-f]{24}\.json\0")  # the name of the first member
_START_BYTES = 30
_REFUSALS = (BuildError, ChangedError, DatasetError, OptionError)  # Unlike after other errors, the store still works.

_log = logging.getLogger(__name__)


class Destination:
    """A survey of the folder as it is now. Making one changes nothing."""

    def __init__(self, store: Store, lists_later: bool = False) -> None:
        """With `lists_later`, a published dataset's folder is listed only if that turns out to be needed."""
        self.store = store
        if store.stat(""):
            raise BuildError(f"the destination {store} is a file; choose a new or empty folder")
        self.manifest = self._read_manifest()
        # Shards with lower numbers than this were published, now or earlier. Higher ones are an interrupted run's.
        self.published_below = self.manifest.next_shard if self.manifest else 0
        self.dataset = StoredDataset.of(store, store, self.manifest) if self.manifest else None
        if lists_later and self.manifest:
            return
        others = sorted(one for one in self._sizes if not one.startswith((names.MARKER, LEASE)))
        if others and not self.manifest and names.MARKER not in self._sizes:
            raise BuildError(
                f"the destination {store} holds files that shardwriter did not write, such as {others[0]}; "
                "choose a new or empty folder"
            )

    @cached_property
    def _survey(self) -> Survey:
        return survey(self.store, self.dataset.table if self.dataset else None)

    @property
    def _sizes(self) -> dict[str, int]:
        """Of every file that is no published shard's, by name."""
        return self._survey.others

    def _has(self, name: str) -> bool:
        """It does not list the folder for this."""
        return self.store.stat(name) is not None

    @cached_property
    def _unpublished(self) -> set[int]:
        numbers = map(names.shard_number, self._sizes)
        return {number for number in numbers if number is not None and number >= self.published_below}

    @cached_property
    def published_numbers(self) -> list[int]:
        """Those of the published shards, in the order of the shard table."""
        numbers = map(names.shard_number, self.dataset.table.names() if self.dataset else ())
        return [number for number in numbers if number is not None]

    def _read_manifest(self) -> Manifest | None:
        if not self._has(names.MANIFEST) and not self._has(names.version_name(1)):
            return None
        try:
            return Manifest.read(self.store)
        except DatasetError:
            if self._has(names.MARKER):
                raise
            return None  # Another tool wrote a file of that name.

    def lost_files(self) -> list[str]:
        """The published files that are missing, and the shards that have another size."""
        if not self.dataset:
            return []
        shards = [self.dataset.table.name(line) for line in np.flatnonzero(self._is_lost).tolist()]
        return shards + [name for name in self.dataset.manifest.files if name not in self._sizes]

    @cached_property
    def _is_lost(self) -> np.ndarray:
        """For each line of the shard table."""
        return np.asarray(~(self._survey.has_tar & self._survey.has_index))

    def has_damaged_files(self) -> bool:
        """Whether one of the followers is not as it was published."""
        assert self.manifest
        return not all(
            name in self._sizes and followers.is_as_committed(self.manifest, name, self.store.read(name))
            for name in names.FOLLOWERS
        )

    def inputs_ledger(self, settings: Mapping[str, Any]) -> InputsLedger:
        """What the published dataset, whose stored `settings` these are, was built from."""
        if not self.manifest:
            return InputsLedger()
        content = self._read_sealed(self.manifest.inputs_ledger or "")
        return InputsLedger.parse(content, self.manifest, settings)

    def rejects(self) -> list[Reject] | None:
        """None if their file is lost or damaged."""
        if not self.manifest:
            return []
        data = followers.read_rejects(self.store, self.manifest)
        return None if data is None else parse_rejects(data)

    def revision(self) -> int:
        """That of the published shards or, in an unfinished build, of the last one committed."""
        numbers = self.published_numbers if self.dataset else self._unpublished
        for number in sorted(numbers, reverse=True):
            if self._has(names.ledger_name(number)) and (ledger := Ledger.read(self.store, number)):
                return revision_of(ledger.recipe)
        return PRESENT

    @cached_property
    def ledgers(self) -> dict[int, Ledger]:
        """`each_ledger` by its number. This holds a row for every sample."""
        return {ledger.number: ledger for ledger in self.each_ledger()}

    def each_ledger(self) -> Iterator[Ledger]:
        """Those of the published shards, and of the shards that an interrupted run committed."""
        return chain(self.published_ledgers(), self.unpublished_ledgers.values())

    def published_ledgers(self, unread: Collection[int] = ()) -> Iterator[Ledger]:
        """In order, and read as they are taken. Of the `unread` ones, it only sees that they are there.

        The ledger of a shard that is lost gets an empty recipe. So its samples still count as part of the dataset, and
        none of them is kept or serves again.
        """
        self._refuse_incomplete_shards()
        lines = {number: line for line, number in enumerate(self.published_numbers) if number not in unread}
        for number, ledger in zip(lines, self._read_ledgers(lines)):
            if ledger is None or ledger.entry is None:
                raise self._without_ledger(names.shard_name(number))
            yield replace(ledger, recipe={}) if self._is_lost[lines[number]] else ledger

    @cached_property
    def unpublished_ledgers(self) -> dict[int, Ledger]:
        """By number, those of the shards that an interrupted run committed."""
        for number in sorted(self._unpublished):
            if names.shard_name(number) in self._sizes and not self._is_ours(number):
                raise self._in_the_way(names.shard_name(number))
        ledgers = filter(None, self._read_ledgers(sorted(filter(self._has_ledger, self._unpublished))))
        return {one.number: one for one in ledgers if not one.entry or self._has_shard(one.entry.name, one.entry.size)}

    def _read_ledgers(self, numbers: Iterable[int]) -> Iterator[Ledger | None]:
        return self.store.map_requests(partial(Ledger.read, self.store), numbers)

    def _refuse_incomplete_shards(self) -> None:
        if not self.dataset:
            return
        lacks_index = self._survey.has_tar & ~self._survey.has_index
        for line in np.flatnonzero(lacks_index | ~self._survey.has_ledger).tolist():
            name = self.dataset.table.name(line)
            if lacks_index[line]:
                raise BuildError(
                    f"the index of {self.store.describe(name)} is missing: `shardwriter index` rebuilds it"
                )
            raise self._without_ledger(name)

    def _without_ledger(self, shard: str) -> BuildError:
        return BuildError(
            f"{self.store} has no sound ledger for {shard}, so it cannot be compared with a source; "
            "build into a new folder"
        )

    def claim(self) -> Iterator[int]:
        """Make ready to write, and give the free shard numbers. The caller holds the lock."""
        committed = self.unpublished_ledgers.keys()
        self.bring_back_tars()
        if names.MARKER not in self._sizes:
            self.store.write(names.MARKER, names.MARKER_TEXT)
        if self.manifest:
            self.store.write(names.CHANGING, names.CHANGING_TEXT)
        cut_short = set(filter(self._is_ours, self._unpublished.difference(committed)))
        for number in sorted(cut_short):
            delete_shard(self.store, number)
        return self._free_numbers(committed, in_the_way=self._unpublished.difference(committed, cut_short))

    def bring_back_tars(self) -> None:
        """Those that a refused change has set aside. The caller holds the lock."""
        tars = map(names.shard_name, sorted(self._unpublished))
        aside = [tar for tar in tars if names.history_name(tar) in self._sizes]
        for tar in aside:
            if self._tar_size(tar) != self._sizes[names.history_name(tar)]:  # Someone has put another in its place.
                raise self._in_the_way(tar)
        bring_back(self.store, aside)
        for tar in aside:
            self._sizes[tar] = self._sizes.pop(names.history_name(tar))

    def set_tars_aside(self) -> None:
        """Those that a change has written and not published. The caller holds the lock."""
        tars = map(names.shard_name, filter(self._is_whole, sorted(self._unpublished)))
        in_sight = [tar for tar in tars if tar in self._sizes]
        set_aside(self.store, in_sight)
        if in_sight:
            _log.warning(
                f"{self.store} keeps {counted(len(in_sight), 'new shard')} in {names.HISTORY_FOLDER} for the next run, "
                "where other tools do not look; `shardwriter clean` frees that space"
            )

    def _free_numbers(self, committed: Collection[int], in_the_way: Collection[int]) -> Iterator[int]:
        for number in count(self.published_below):
            if number in in_the_way:
                raise self._in_the_way(names.index_name(names.shard_name(number)))
            if number not in committed:
                yield number

    def next_shard_after(self, written: Iterable[Ledger]) -> int:
        """The lowest number above all that have named a shard. One that only rejects took stays free."""
        used = [ledger.number for ledger in (*self.unpublished_ledgers.values(), *written) if ledger.entry]
        return max(self.published_below, max(used, default=-1) + 1)

    def needs_repair(self) -> bool:
        """Whether a writer was killed between its commit and its end."""
        if not self.dataset:
            return False
        if Manifest.read_published(self.store) != self.manifest:
            return True
        is_format_1 = self.dataset.manifest.format_version == 1
        return is_format_1 and (names.UNDO in self._sizes or bool(migration.superseded(self.dataset)))

    def needs_clearing(self, whole_shards: bool) -> bool:
        """Whether a killed writer has left files, or its lock."""
        return bool(self.leftovers(whole_shards)) or LEASE in self._sizes

    def leftovers(self, whole_shards: bool) -> list[str]:
        """The files of an interrupted change. The shards that it committed are among them only with `whole_shards`.

        Ledgers and the marker come last, because after a kill they show what is ours.
        """
        ours = set(filter(self._is_ours, self._unpublished))
        spared = set() if whole_shards else set(filter(self._is_whole, ours))
        doomed = ours - spared
        files = [name for name in self._sizes if names.shard_number(name) in doomed]
        files.sort(key=lambda name: (name.startswith(names.LEDGER_FOLDER), name))
        if names.CHANGING in self._sizes and not spared:
            files += [*self._uncommitted_small_files(), names.CHANGING]
        return files

    def _uncommitted_small_files(self) -> list[str]:
        """What a commit wrote just before the version that it did not live to write."""
        assert self.manifest
        needed: set[str | None] = set()
        for version in versions.list_versions(self.store, self.manifest):
            if isinstance(version, Manifest):
                needed.update([version.table, version.inputs_ledger, version.rejects_copy])
        return [name for name in self._sizes if names.is_small_file_of_a_build(name) and name not in needed]

    def clear_away(self, whole_shards: bool) -> None:
        """Deletes the `leftovers`. The caller holds the lock."""
        for name in self.leftovers(whole_shards):
            self.store.delete(name)

    def end_change(self, manifest: Manifest, written: Iterable[Ledger]) -> None:
        """Once `manifest` is committed, this deletes the last traces of the change that `claim` began.

        The commit has dealt with all numbers below its `next_shard`. Higher ones are ledgers of nothing but rejects.
        """
        for number in sorted({*self.unpublished_ledgers, *(ledger.number for ledger in written)}):
            if number >= manifest.next_shard:
                delete_shard(self.store, number)
        if self.manifest:
            self.store.delete(names.CHANGING)

    def _read_sealed(self, name: str) -> dict[str, Any]:
        """Empty if the file is lost or damaged."""
        if not name or not self._has(name):
            return {}
        return dict(json.loads(unsealed(self.store.read(name)) or b"{}"))

    def _is_ours(self, number: int) -> bool:
        """Whether a build wrote the files of this unpublished number. A user may have put a shard here too."""
        if self._has_ledger(number):
            return True
        tar = names.shard_name(number)
        if tar not in self._sizes or not _START_OF_OUR_TARS.match(self.store.read_range(tar, 0, _START_BYTES)):
            return False
        # The first revision wrote no marker.
        is_changing = names.CHANGING in self._sizes or names.UNDO in self._sizes
        return not self.manifest or is_changing or self.revision() != PRESENT

    def _is_whole(self, number: int) -> bool:
        tar = names.shard_name(number)
        return self._has_ledger(number) and self._tar_size(tar) is not None and names.index_name(tar) in self._sizes

    def _has_ledger(self, number: int) -> bool:
        return names.ledger_name(number) in self._sizes

    def _has_shard(self, name: str, size: int) -> bool:
        return self._tar_size(name) == size and names.index_name(name) in self._sizes

    def _tar_size(self, tar: str) -> int | None:
        """That of an unpublished tar, which may have been set aside."""
        return self._sizes.get(tar, self._sizes.get(names.history_name(tar)))

    def _in_the_way(self, name: str) -> BuildError:
        return BuildError(f"{self.store.describe(name)} is not one of this dataset's files: move it away")


@contextmanager
def locked(store: Store) -> Generator[Destination]:
    """Takes the lock, finishes what a killed writer left, and surveys the folder.

    If a change to a published dataset is refused meanwhile, its new tars are set aside.
    """
    with store.lock():
        store.clear_unfinished()
        versions.repair(store)
        destination = Destination(store)
        destination.bring_back_tars()
        try:
            yield destination
        except _REFUSALS:
            if destination.manifest:
                _set_aside_after_refusal(store, destination.manifest)
            raise


def _set_aside_after_refusal(store: Store, published: Manifest) -> None:
    try:
        destination = Destination(store)
        if destination.manifest == published:  # If not, another writer has taken over.
            destination.set_tars_aside()
    except ShardwriterError as error:  # It must not hide the refusal.
        _log.warning(f"Other tools may see shards in {store} that are no part of the dataset: {error}")


def repaired(store: Store) -> Destination:
    with store.lock():
        store.clear_unfinished()
        versions.repair(store)
    return Destination(store)


def delete_shard(store: Store, number: int) -> None:
    tar = names.shard_name(number)
    index = names.index_name(tar)
    for name in (names.catalog_name(index), index, tar, names.ledger_name(number)):
        store.delete(name)
