"""The outline of `remove`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardwriter.building.adding.refresh import files_still_needed, refresh
from shardwriter.building.joining.ids import shard_starts
from shardwriter.building.removing.choose import Choice, Chooser, OlderRows, id_codes
from shardwriter.building.removing.history import former_selves, ledger_rows, present_keys, successors
from shardwriter.building.removing.rewrite import Rewriter
from shardwriter.errors import DamagedError, NotFoundError, OptionError
from shardwriter.format import versions
from shardwriter.format.catalog_repair import write_catalog
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Change, Manifest
from shardwriter.format.publishing import with_table
from shardwriter.format.removals import (
    Removals,
    contains,
    image_member,
    keys_and_images,
    pair_code,
    with_removals,
    without_removed,
)
from shardwriter.format.table import ShardEntry, ShardTable
from shardwriter.messages import counted, printable
from shardwriter.options import RefreshOptions
from shardwriter.sources.kinds.own import digest_of_stored, has_original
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
    by_shard = np.split(choice.is_chosen, shard_starts(old)[1:-1])
    doomed = {shard: rows for shard, rows in enumerate(by_shard) if rows.any()}
    found = Removals.union(old.map_reads(lambda shard: _record(old, shard, doomed[shard]), doomed))
    if choice.pruned:
        _refuse_renamed(old, choice)
        found = _with_pruned(old, found, choice.pruned)
    manifest = _commit(old, doomed, earlier, found, quiet) if found and not dry_run else old.manifest
    keys = [key.decode() for key in np.union1d(found.keys, found.released).tolist()]
    pruned = len(keys) - int(choice.is_chosen.sum())
    return Removal(keys, choice.removed_before, choice.unmatched, manifest, dry_run, pruned)


def _refuse_renamed(newest: StoredDataset, choice: Choice) -> None:
    """An old name would take a picture from the older versions only, and leave it in the newest."""
    for shard, row in successors(newest, ~choice.is_chosen, choice.pruned):
        values = newest.values(shard, ["key", "source"])
        raise OptionError(
            f"the list names a sample of an older version whose picture is now {values['source'][row]!r}, with the key "
            f"{values['key'][row]}, so nothing was removed. To remove it, list it as it is now"
        )


def _with_pruned(newest: StoredDataset, found: Removals, pruned: Sequence[OlderRows]) -> Removals:
    """A pruned sample's key may have passed to a sample that stays. Then only its picture is recorded."""
    every = Removals.union([found, *(_record(*rows) for rows in pruned)])
    taken = np.intersect1d(every.keys, np.setdiff1d(present_keys(newest), found.keys))
    return replace(every.releasing(taken), traced=np.setdiff1d(every.traced, taken))


def _record(dataset: StoredDataset, shard: int, is_doomed: np.ndarray) -> Removals:
    """All that the shard, its index and its ledger tell of the samples that go."""
    index = dataset.index(shard)
    record = Removals(keys=index.rows["key"][is_doomed])
    with suppress(NotFoundError, DamagedError):  # An older version's shard may be one that another tool has replaced.
        record = replace(record, ids=id_codes(dataset, shard, np.flatnonzero(is_doomed)))
    if (origins := ledger_rows(dataset, shard)) is not None:
        traced = origins["key"][is_doomed & has_original(dataset.manifest, origins["source"])]
        record = replace(record, digests=origins["digest"][is_doomed], traced=traced)
    member = image_member(index)
    if member is None:
        return record
    images = index.checksums(member)[is_doomed]
    # A build from a copy of this dataset knows an image by these digests, and not by that of its source.
    of_stored = [digest_of_stored([image]) for image in images]
    return replace(record, images=images, digests=np.concatenate([record.digests, of_stored]))


def _commit(
    old: StoredDataset, doomed: Mapping[int, np.ndarray], earlier: Removals, found: Removals, quiet: bool
) -> Manifest:
    rewriter = None if old.manifest.foreign else Rewriter(old, doomed)
    if rewriter:
        found = replace(found, spared=np.setdiff1d(rewriter.keys_with(found.digests), found.keys))
        found = Removals.union([found, former_selves(old, found)])
    same_image = [index.rows["key"][found.rows_with_image(index)] for index in old.map_shards(old.index)]
    spared = np.setdiff1d(np.concatenate([found.spared, *same_image]), found.keys)
    if rewriter and len(spared):
        found = replace(found, spared_digests=rewriter.digests_of(spared))
    removals = Removals.union([earlier, replace(found, spared=spared)])
    if not rewriter:
        removals = replace(removals, spared_pairs=_spared_pairs(old, removals))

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
    if len(spared):
        _log.warning(
            f"{counted(len(spared), 'other sample has', 'other samples have')} the same image as a removed one and "
            f"will stay, such as {spared[0].decode()}"
        )
    return manifest


def _spared_pairs(dataset: StoredDataset, removals: Removals) -> np.ndarray:
    """Those of earlier removals stay, so that a number whose duplicate has gone spares no other picture."""
    pairs = [
        pair_code(key, image)
        for index in dataset.map_shards(dataset.index)
        for key, image in keys_and_images(index, removals.rows_with_image(index))
        if contains(removals.spared, key)
    ]
    return np.union1d(removals.spared_pairs, np.array(pairs, "<u8"))


def _hide(dataset: StoredDataset, doomed: Mapping[int, np.ndarray], removals: Removals) -> list[ShardEntry]:
    """Other people's shards are not ours to rewrite, so each only gets an index without those rows."""
    entries = [dataset.table.entry(shard) for shard in range(dataset.manifest.shards)]
    hidden = dataset.map_reads(lambda shard: without_removed(dataset.indexes, entries[shard], removals), doomed)
    for shard, entry in zip(doomed, hidden):
        entries[shard] = entry
    return entries
