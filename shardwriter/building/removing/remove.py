"""The outline of `remove`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardwriter.building.adding.refresh import files_still_needed, refresh
from shardwriter.building.removing.choose import Choice, Chooser
from shardwriter.building.removing.history import successors
from shardwriter.building.removing.record import keys_and_sources, record, with_what_stays
from shardwriter.building.removing.rewrite import Rewriter
from shardwriter.building.stored.pictures import has_picture_among, samples_of
from shardwriter.errors import OptionError
from shardwriter.format import versions
from shardwriter.format.catalog_repair import write_catalog
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Change, Manifest
from shardwriter.format.publishing import with_table
from shardwriter.format.removals import Removals, with_removals, without_removed
from shardwriter.format.table import ShardEntry, ShardTable
from shardwriter.messages import counted, printable
from shardwriter.options import RefreshOptions
from shardwriter.storage import Store

_log = logging.getLogger(__name__)

_SHOWN_IN_DRY_RUN = 10


@dataclass(frozen=True)
class Removal:
    """What `remove` did, or would do. Printing it gives a summary.

    Attributes:
        keys: The keys of the samples that it removed.
        removed_before: How many entries of the list name samples that were removed earlier.
        unmatched: How many entries of the list name no sample.
        manifest: The dataset as it is now.
        dry_run: Whether nothing was changed, because that was asked for.
        pruned: How many of the removed samples only older versions had.
    """

    keys: list[str]
    removed_before: int
    unmatched: int
    manifest: Manifest
    dry_run: bool = False
    pruned: int = 0

    def __str__(self) -> str:
        lines = self._what_happened()
        if self.pruned:
            lines.append(f"{counted(self.pruned, 'sample was', 'samples were')} only in older versions")
        if self.removed_before:
            lines.append(f"{counted(self.removed_before, 'entry was', 'entries were')} removed before")
        if self.unmatched:
            lines.append(f"{counted(self.unmatched, 'entry matches', 'entries match')} no sample")
        return "\n".join(map(printable, lines))

    def _what_happened(self) -> list[str]:
        samples, manifest = counted(len(self.keys), "sample"), self.manifest
        if not self.keys:
            return ["No sample to remove"]
        if self.dry_run:
            more = ["  ..."] if len(self.keys) > _SHOWN_IN_DRY_RUN else []
            shown = [f"  {key}" for key in self.keys[:_SHOWN_IN_DRY_RUN]]
            return [
                f"Would {'hide' if manifest.foreign else 'remove'} {samples} of {manifest.samples:,}:",
                *shown,
                *more,
            ]
        now = f"version {manifest.dataset_version} has {manifest.samples:,}"
        if manifest.foreign:
            return [
                f"Hid {samples}; {now}",
                "The shards are another tool's and were not changed: they still hold the images, and other readers see "
                "them. `shardwriter build` from these shards makes a copy without them, but only if their index lies "
                "beside them and not in a folder given with --index",
            ]
        return [f"Removed {samples}; {now}", "Older versions hold their bytes until you run `shardwriter clean`"]


def remove(shards: Store, indexes: Store | None, choose: Chooser, dry_run: bool, quiet: bool) -> Removal:
    if dry_run:
        return _remove_from(StoredDataset.at(shards, indexes), choose, dry_run, quiet)
    with versions.changing(shards, indexes) as old:
        return _remove_from(old, choose, dry_run, quiet)


def _remove_from(old: StoredDataset, choose: Chooser, dry_run: bool, quiet: bool) -> Removal:
    earlier = Removals.read(old.indexes, old.manifest.removed)
    choice = choose(old, earlier)
    if choice.is_chosen.all():
        raise OptionError(
            f"this would remove every sample of {old.shards}, and a dataset cannot be empty: delete its folder instead"
        )
    by_shard = np.split(choice.is_chosen, old.table.shard_starts()[1:-1])
    doomed = {shard: rows for shard, rows in enumerate(by_shard) if rows.any()}
    present = Removals.union(old.map_reads(lambda shard: record(old, shard, doomed[shard]), doomed))
    _refuse_renamed(old, choice, present)
    found = Removals.union([present, *(record(*rows) for rows in choice.pruned)])
    manifest = old.manifest
    if found and not dry_run:
        removals, duplicates = with_what_stays(old, earlier, found, present.keys)
        manifest = _commit(old, doomed, removals, quiet)
        if len(duplicates):
            _log.warning(
                f"{counted(len(duplicates), 'other sample has', 'other samples have')} the same image as a removed one "
                f"and will stay, such as {min(duplicates['key']).decode()}"
            )
    keys = [key.decode() for key in found.keys.tolist()]
    pruned = len(keys) - len(present.keys)
    return Removal(keys, choice.removed_before, choice.unmatched, manifest, dry_run, pruned)


def _refuse_renamed(newest: StoredDataset, choice: Choice, going: Removals) -> None:
    """An old name would take a picture from the older versions only, and leave it in the newest."""
    for version, old_shard, rows in choice.pruned:
        gone = samples_of(version, old_shard)[rows]
        renamed = successors(newest, version, gone[~has_picture_among(gone, going.pictures)])
        if len(renamed):
            key = renamed[0].decode()
            source = next(source for one, source in keys_and_sources(newest) if one == key)
            raise OptionError(
                f"the list names a sample of an older version whose picture is now {source!r}, with the key "
                f"{key}, so nothing was removed. To remove it, list it as it is now"
            )


def _commit(old: StoredDataset, doomed: Mapping[int, np.ndarray], removals: Removals, quiet: bool) -> Manifest:
    rewriter = None if old.manifest.foreign else Rewriter(old, doomed)
    manifest, entries = rewriter.write(quiet) if rewriter else (old.manifest, _hide(old, doomed, removals))
    table = ShardTable.of(entries, manifest.mean_aspect_error is not None, old.table.empty_caption)
    manifest, table_files = with_table(manifest, table)
    manifest, removals_files = with_removals(manifest, removals)
    new = replace(old, manifest=manifest, table=table)
    if not rewriter:
        list(new.map_reads(partial(write_catalog, new), doomed))
    refreshed = refresh(old, new, RefreshOptions(quiet=quiet)).manifest
    files = files_still_needed(table_files | removals_files, manifest, refreshed)
    manifest = versions.commit(
        old, refreshed, files, Change("remove", removed=old.manifest.samples - refreshed.samples)
    )
    if rewriter:
        rewriter.end(manifest)
    return manifest


def _hide(dataset: StoredDataset, doomed: Mapping[int, np.ndarray], removals: Removals) -> list[ShardEntry]:
    """Other people's shards are not ours to rewrite, so each only gets an index without those rows."""
    entries = [dataset.table.entry(shard) for shard in range(dataset.manifest.shards)]
    hidden = dataset.map_reads(lambda shard: without_removed(dataset.indexes, entries[shard], removals), doomed)
    for shard, entry in zip(doomed, hidden):
        entries[shard] = entry
    return entries
