"""Indexes other people's shards where they lie. The shards themselves are only read.

Each shard gets an index and a ledger in a folder of their own, and the manifest is written last. A second run reads
only the shards whose ledgers do not fit, so a stopped run continues, and an update costs what has changed.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from shardwriter.commands.index.describe import change_between, describe, pattern_of
from shardwriter.commands.index.ledger import (
    Ledger,
    TakenNames,
    entry_of,
    has_sound_index,
    index_shard,
    read_ledger,
    renumber_classes,
)
from shardwriter.commands.index.repair import repair, repair_catalogs
from shardwriter.errors import BuildError, DatasetError, OptionError
from shardwriter.format import names, versions
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import Reading
from shardwriter.format.manifest import Manifest
from shardwriter.format.removals import Removals, index_of, with_removals, without_removed
from shardwriter.format.table import ShardTable
from shardwriter.options import BuildOptions, RefreshOptions, flag_of
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.sources.kinds.own import refuse_datasets_inside
from shardwriter.sources.kinds.webdataset import labels_in
from shardwriter.sources.patterns import is_pattern, matching
from shardwriter.sources.source import in_order
from shardwriter.sources.splits import EVERY_SPLIT, files_of_split
from shardwriter.sources.trees.tar import TAR_SUFFIX
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden, is_system_file
from shardwriter.storage.store import LEASE

_PROCESSES_FROM_BYTES = 200 << 20  # Below this, starting processes costs more than they save.
_SMALL_FILE_THREADS = 16
_REMOTE_SHARD_THREADS = 8
_HOW_TO_CHANGE = "pass --update, or --index for a second set"


def index_folder(
    shards: Store,
    indexes: Store | None,
    update: bool = False,
    workers: int | None = None,
    encoders: Sequence[Any] = (),
    **given: Any,
) -> Manifest:
    """`shards` is a folder, a pattern or one tar. `given` are `split` and the fields of `Reading`."""
    skipped: dict[str, int] = {}
    if is_pattern(shards):
        shards, files = matching(shards)
    elif single := shards.stat(""):
        files = [single._replace(name=shards.name)]
        shards = shards.parent
    else:
        ours = _our_own(shards) if indexes is None else None
        if ours:
            return _repaired(ours, given)
        files, compressed = _tars_in(shards)
        skipped["compressed tars skipped, which only `shardwriter build` reads"] = compressed
    if not files:
        raise OptionError(f"{shards} holds no uncompressed .tar shards; `shardwriter build` takes other sources")

    indexes = indexes or shards.below(names.FOREIGN_FOLDER)
    old = _old_manifest(indexes)
    options = BuildOptions.parse(given, _kept_options(old, update, bool(given), len(files)))
    reading = Reading.of(options)
    by_name = {file.name: file for file in files}
    chosen, split = files_of_split(sorted(by_name), options.split, shards.name)
    files = [by_name.pop(name) for name in chosen]
    other_splits = sorted(by_name.values())
    skipped[f"shards outside the split {split}"] = len(other_splits)

    with indexes.lock():
        indexes.clear_unfinished()
        indexes.write(names.MARKER, names.MARKER_TEXT)
        versions.repair(indexes)
        if Manifest.read_published(indexes) != old:
            raise BuildError(f"another writer has just changed {indexes}; run this command again")
        stored = StoredDataset.of(shards, indexes, old) if old else None
        ledgers = _fitting_ledgers(indexes, files)
        if old and not update:
            if len(ledgers) != len(files) or pattern_of(chosen) != old.pattern:
                raise BuildError(f"the shards in {shards} are not those indexed: {_HOW_TO_CHANGE}")
            _refuse_other_reading(shards, old, reading)
        ledgers = _with_sound_indexes(indexes, ledgers)
        # Reading the first release's shards anew could change their samples, and void a loader's state.
        if stored and not update and _is_from_first_release(stored.manifest) and len(ledgers) == len(files):
            repair_catalogs(stored)
            return stored.manifest

        wanted, taken = asdict(reading), TakenNames.of(stored)
        unread = [file for file in files if file not in ledgers or ledgers[file].get("reading") != wanted]
        ledgers |= _index_shards(partial(index_shard, shards, indexes, reading, taken), unread, workers, shards.remote)

        classes: list[str] = []
        class_names = {name for ledger in ledgers.values() for name in ledger["classes"]}
        if class_names:
            # With the other splits' classes included, a class has the same number in every split.
            classes = _ordered_classes(class_names | labels_in(shards, other_splits, options), old, reading)
            numbers = {name: number for number, name in enumerate(classes)}
            for file, ledger in ledgers.items():
                renumber_classes(indexes, taken, file, ledger, numbers)

        removals = Removals.read(indexes, old.removed if old else None)
        if removals:  # A ledger describes all of its shard, and the version only what is not hidden.
            taken_over = map_on_threads(partial(_taken_over, indexes, removals), ledgers.values(), _SMALL_FILE_THREADS)
            removals = removals.releasing(np.concatenate(list(taken_over)))
            hidden = map_on_threads(partial(_with_hidden, indexes, removals), ledgers.values(), _SMALL_FILE_THREADS)
            whole, ledgers = ledgers, dict(zip(ledgers, hidden))
            for file in unread:
                if entry_of(whole[file]) != entry_of(ledgers[file]):  # The scan's catalog has the hidden captions.
                    indexes.delete(names.catalog_name(entry_of(whole[file]).index_name))

        manifest, to_write = describe(shards, [ledgers[file] for file in files], reading, split, classes, skipped)
        manifest, removals_files = with_removals(manifest, removals)
        if old and manifest.removed != old.removed:
            to_write |= removals_files
        if stored and stored.columns:
            from shardwriter.building.adding.refresh import files_still_needed, refresh

            table = ShardTable.from_bytes(to_write[manifest.table])
            new = StoredDataset(shards, indexes, replace(manifest, columns=stored.manifest.columns), table)
            manifest = refresh(stored, new, RefreshOptions(encoders=encoders, workers=workers)).manifest
            to_write = files_still_needed(to_write, new.manifest, manifest)
        change = change_between(stored, [entry_of(ledgers[file]) for file in files])
        manifest = versions.commit(stored or indexes, manifest, to_write, change)
        repair_catalogs(StoredDataset.of(shards, indexes, manifest))
        return manifest


def _taken_over(indexes: Store, removals: Removals, ledger: Ledger) -> np.ndarray:
    return removals.keys_taken_over(index_of(indexes, entry_of(ledger)))


def _with_hidden(indexes: Store, removals: Removals, ledger: Ledger) -> Ledger:
    return {**ledger, "entry": without_removed(indexes, entry_of(ledger), removals)}


def _our_own(store: Store) -> StoredDataset | None:
    """The dataset in this folder, if shardwriter built it."""
    try:
        dataset = StoredDataset.at(store)
    except DatasetError:
        if store.stat(names.MARKER):  # It is ours, but unfinished or damaged.
            raise
        return None
    return None if dataset.manifest.foreign else dataset


def _repaired(dataset: StoredDataset, given: Mapping[str, Any]) -> Manifest:
    if given:
        flag = flag_of(min(given))
        raise OptionError(f"{flag} goes with other people's shards, and shardwriter built {dataset.shards}")
    repair(dataset)
    return dataset.manifest


def _tars_in(folder: Store) -> tuple[list[File], int]:
    """The uncompressed tars, and the number of compressed ones."""
    listed = list(folder.walk(is_hidden))
    refuse_datasets_inside(folder, (file.name for file in listed), "pass them to the Loader as a list")
    plain = [file for file in listed if file.name.endswith(".tar")]
    all_tars = [file for file in listed if TAR_SUFFIX.search(file.name)]
    return plain, len(all_tars) - len(plain)


def _old_manifest(indexes: Store) -> Manifest | None:
    """That of an earlier run, if one finished. A folder that holds anything but an earlier run's files is refused."""
    present = {file.name for file in indexes.walk(is_system_file)} - {LEASE}
    if not present:
        return None
    if names.MARKER in present:
        old = Manifest.read(indexes) if present & {names.MANIFEST, names.version_name(1)} else None
        if old is None or old.foreign:
            return old
    raise BuildError(f"{indexes} holds other files, such as {min(present)}: choose a new or empty folder for --index")


def _is_from_first_release(manifest: Manifest) -> bool:
    return "reading" not in manifest.settings


def _kept_options(old: Manifest | None, update: bool, any_given: bool, tars: int) -> dict[str, Any]:
    """The earlier run's options that still hold. Options that are given without --update must say everything again."""
    if old is None or (any_given and not update):
        return {}
    kept = {"split": old.settings.get("split"), **old.settings.get("reading", {})}
    if _is_from_first_release(old) and not update:
        # It knew no splits, and so indexed every tar that it was given.
        kept["split"] = EVERY_SPLIT if tars == old.shards else None
    return kept


def _refuse_other_reading(shards: Store, old: Manifest, reading: Reading) -> None:
    for name, value in old.settings.get("reading", asdict(Reading())).items():
        if getattr(reading, name) != value:
            before = value or "the default"
            raise BuildError(f"{shards} was indexed with another {flag_of(name)}, {before}: {_HOW_TO_CHANGE}")


def _fitting_ledgers(indexes: Store, files: Sequence[File]) -> dict[File, Ledger]:
    """The ledgers of the shards that an earlier run has read, and that have not changed since."""
    found = map_on_threads(partial(read_ledger, indexes), files, _SMALL_FILE_THREADS)
    return {file: ledger for file, ledger in zip(files, found) if ledger}


def _with_sound_indexes(indexes: Store, ledgers: Mapping[File, Ledger]) -> dict[File, Ledger]:
    verdicts = map_on_threads(partial(has_sound_index, indexes), ledgers.values(), _SMALL_FILE_THREADS)
    return {file: ledgers[file] for file, is_sound in zip(ledgers, verdicts) if is_sound}


def _index_shards(
    work: Callable[[File], Ledger], files: Sequence[File], workers: int | None, remote: bool
) -> dict[File, Ledger]:
    ledgers = {}
    with closing(Progress(len(files), quiet=False, unit="shard")) as progress:
        for file, ledger in zip(files, _map_shards(work, files, workers or usable_cores(), remote)):
            ledgers[file] = ledger
            progress.advance()
    return ledgers


def _map_shards(work: Callable[[File], Ledger], files: Sequence[File], workers: int, remote: bool) -> Iterator[Ledger]:
    """Parsing tar headers and JSON holds the GIL, so large jobs go to processes."""
    if workers == 1 or len(files) < 2 or sum(file.size for file in files) < _PROCESSES_FROM_BYTES:
        yield from map_on_threads(work, files, _REMOTE_SHARD_THREADS if remote else 1)
        return
    processes = 2 * workers if remote else workers  # Some of them will be waiting for the network.
    pool = ProcessPoolExecutor(min(len(files), processes), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(work, files)
    finally:
        pool.shutdown(cancel_futures=True)


def _ordered_classes(class_names: set[str], old: Manifest | None, reading: Reading) -> list[str]:
    """The classes in the order of their numbers. Those of an earlier run keep theirs, if it read the same column."""
    earlier: list[str] = []
    if old and old.settings.get("reading", {}).get("label_column") == reading.label_column:
        earlier = old.class_ids
    return list(dict.fromkeys([*earlier, *in_order(class_names)]))
