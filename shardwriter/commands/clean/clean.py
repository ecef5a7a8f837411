"""The outline of `clean`. It may be killed at any point, and the same command then finishes.

It first notes the files that will go. Then it replaces each deleted version with a marker, so that readers are told
what has happened, and only then deletes files. Without the note, a second run could not tell those files from
unfinished work.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from shardwriter.commands.clean.drop import choose_versions, read_history
from shardwriter.commands.clean.ours import garbage_among
from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format import followers, names, versions
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Change, Cleaned, Manifest
from shardwriter.format.removals import Removals
from shardwriter.messages import counted, human_bytes, printable
from shardwriter.storage import Store

_NOTE = names.LEDGER_FOLDER + "cleaning.ledger"
_SHOWN_IN_DRY_RUN = 20


@dataclass(frozen=True)
class Cleanup:
    """What `clean` deleted, or would delete. Printing it gives a summary.

    Attributes:
        versions: The numbers of the deleted versions.
        with_removed: Those of them that `keep` would have spared, had they not held removed samples.
        kept: The numbers of the versions that remain.
        files: The names of the deleted files.
        bytes: Their size together.
        unfinished_bytes: The size of the work of unfinished commands, which stays.
        dry_run: Whether nothing was deleted, because that was asked for.
    """

    versions: list[int]
    with_removed: list[int]
    kept: list[int]
    files: list[str]
    bytes: int
    unfinished_bytes: int
    dry_run: bool = False

    def __str__(self) -> str:
        lines = [f"{self._what_goes()}; {_versions_in_words(self.kept)} {'stay' if self.kept[1:] else 'stays'}"]
        if self.with_removed:
            lines.append(f"Removed samples are in {_versions_in_words(self.with_removed)}, which --keep cannot spare")
        if self.unfinished_bytes:
            lines.append(f"{human_bytes(self.unfinished_bytes)} of an unfinished command's work stay, for its next run")
        if self.dry_run:
            lines += [f"  {name}" for name in self.files[:_SHOWN_IN_DRY_RUN]]
            if len(self.files) > _SHOWN_IN_DRY_RUN:
                lines.append(f"  and {len(self.files) - _SHOWN_IN_DRY_RUN:,} more")
        return "\n".join(map(printable, lines))

    def _what_goes(self) -> str:
        things = [_versions_in_words(self.versions)] if self.versions else []
        if self.files:
            things.append(f"{counted(len(self.files), 'file')} of {human_bytes(self.bytes)}")
        if not things:
            return "Nothing to delete"
        return f"{'Would delete' if self.dry_run else 'Deleted'} {', with '.join(things)}"


def _versions_in_words(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"version {numbers[0]}"
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"versions {numbers[0]} to {numbers[-1]}"
    return f"versions {', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def clean(shards: Store, indexes: Store | None, keep: int, dry_run: bool) -> Cleanup:
    """Only the folder of the manifest is touched, and so never another tool's shards."""
    if dry_run:
        cleanup, _ = _plan(StoredDataset.at(shards, indexes), keep, dry_run)
        return cleanup
    with versions.changing(shards, indexes) as newest:
        cleanup, markers = _plan(newest, keep, dry_run)
        _delete(newest.indexes, markers, cleanup.files)
    return cleanup


def _plan(newest: StoredDataset, keep: int, dry_run: bool) -> tuple[Cleanup, list[Cleaned]]:
    """What is to be deleted, and the markers for the versions among it."""
    store = newest.indexes
    removals = Removals.read(store, newest.manifest.removed)
    sizes = {file.name: file.size for file in store.walk()}
    history = read_history(newest, sizes.keys())
    choice = choose_versions(newest, history, keep, removals)
    dropped = choice.too_old + choice.with_removed
    markers = [Cleaned(manifest.dataset_version, manifest.change) for manifest in dropped]
    markers += [Cleaned(number, Change("lost")) for number in history.lost]

    needed: set[str] = set()
    for manifest in choice.kept:
        needed |= versions.files_of(StoredDataset.of(newest.shards, store, manifest))
    unneeded = sizes.keys() - needed
    # The file of a version becomes its marker. A tar at the top, after its move to history/, was put there by the user.
    outdated = unneeded & (_noted(store) | _files_of_dropped(newest, dropped))
    outdated = {name for name in outdated if not name.endswith((".json", ".tar"))}
    garbage, unfinished = garbage_among(newest, unneeded - outdated, removals)

    files = sorted(outdated | garbage)
    cleanup = Cleanup(
        versions=sorted(marker.dataset_version for marker in markers),
        with_removed=[manifest.dataset_version for manifest in choice.with_removed],
        kept=[manifest.dataset_version for manifest in choice.kept],
        files=files,
        bytes=sum(sizes[name] for name in files),
        unfinished_bytes=sum(sizes[name] for name in unfinished),
        dry_run=dry_run,
    )
    return cleanup, markers


def _files_of_dropped(newest: StoredDataset, dropped: Iterable[Manifest]) -> set[str]:
    files: set[str] = set()
    for manifest in dropped:
        with suppress(NotFoundError, DamagedError):  # Its files are then found by their names.
            files |= versions.files_of(StoredDataset.of(newest.shards, newest.indexes, manifest))
    return files


def _noted(store: Store) -> set[str]:
    """The files that an earlier run did not live to delete."""
    try:
        return set(json.loads(unsealed(store.read(_NOTE)) or b"[]"))
    except NotFoundError:
        return set()


def _delete(store: Store, markers: Iterable[Cleaned], files: list[str]) -> None:
    if files:
        store.write(_NOTE, sealed(json.dumps(files).encode()))
    followers.write_all(store, {names.version_name(one.dataset_version): one.to_text().encode() for one in markers})
    # The index or ledger of an unfinished shard is what shows that its tar is ours, so tars go first.
    followers.for_each(store, store.delete, [name for name in files if name.endswith(".tar")])
    followers.for_each(store, store.delete, [name for name in files if not name.endswith(".tar")])
    store.delete(_NOTE)
