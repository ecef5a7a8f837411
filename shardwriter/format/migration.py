"""Format 1 had one version, in manifest.json, and deleted whatever a change replaced.

Such a dataset opens as version 1. Its first change keeps that manifest among the versions, and rewrites no tar.
"""

import json
from contextlib import suppress

from shardwriter.errors import NotFoundError
from shardwriter.format import names
from shardwriter.format.checksum import unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import is_as_committed, read_rejects, write_all
from shardwriter.format.publishing import shard_lists


def keep_as_version_1(dataset: StoredDataset) -> None:
    store, manifest = dataset.indexes, dataset.manifest
    if store.stat(names.version_name(2)):  # Another writer has done this, and the commit will say so.
        return
    files = {names.version_name(1): manifest.to_text().encode()}
    if manifest.rejects_copy and (rejects := read_rejects(store, manifest)):
        files[manifest.rejects_copy] = rejects
    write_all(store, files)


def recover(dataset: StoredDataset) -> None:
    """Undoes or finishes a change that an earlier release was killed in. The caller holds the lock."""
    _undo(dataset)
    for name in superseded(dataset):
        dataset.indexes.delete(name)


def _undo(dataset: StoredDataset) -> None:
    """A change overwrote the small files before its manifest, and kept the earlier ones in an undo file."""
    store, manifest = dataset.indexes, dataset.manifest
    saved = None
    with suppress(NotFoundError):
        saved = json.loads(unsealed(store.read(names.UNDO)) or b"{}")
    if saved is None:
        return
    files = shard_lists(dataset.table, manifest.foreign)
    rejects = saved.get(names.REJECTS, "").encode("latin-1")
    if is_as_committed(manifest, names.REJECTS, rejects):
        files[names.REJECTS] = rejects
    write_all(store, {**files, names.CHANGING: names.CHANGING_TEXT})
    store.delete(names.UNDO)


def superseded(dataset: StoredDataset) -> list[str]:
    """The files that a change did not live to delete after its manifest. Ledgers come last."""
    manifest = dataset.manifest
    if manifest.foreign:
        return []
    live = set(dataset.table.names())
    needed = manifest.table, manifest.inputs_ledger, manifest.rejects_copy
    found = []
    for file in dataset.indexes.walk():
        number = names.shard_number(file.name)
        if number is not None:
            if number < manifest.next_shard and names.shard_name(number) not in live:
                found.append(file.name)
        elif names.is_small_file_of_a_build(file.name) and file.name not in needed:
            found.append(file.name)
    return sorted(found, key=lambda name: (name.startswith(names.LEDGER_FOLDER), name))
