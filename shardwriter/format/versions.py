"""Every change to a dataset commits a version, and leaves the earlier versions as they were.

A version is a manifest in versions/, and the files that it names never change. A writer goes through these steps:

    with changing(shards) as old:                 takes the lock, and finishes what a killed writer left
        ...                                       writes new shards or parts, under new names
        commit(old, manifest, files, change)      writes the small files, and then the version

The write of the version is exclusive. It is the commit: of two writers only one gets the number, whatever became of
their locks. Before it, readers see the old version, and after it the new one. `followers.py` does the rest.
"""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shardwriter.errors import BuildError, ExistsError
from shardwriter.format import followers, migration, names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.key_hashes import key_files, write_key_files
from shardwriter.format.manifest import FORMAT_VERSION, Change, Cleaned, Manifest, find_manifest, read_version
from shardwriter.format.needs import needs_of
from shardwriter.format.table import ShardTable
from shardwriter.storage import Store


@contextmanager
def changing(shards: Store, indexes: Store | None = None) -> Generator[StoredDataset]:
    """The newest version of a finished dataset. No other writer can begin while this lasts."""
    indexes, _ = find_manifest(shards, indexes)
    with indexes.lock():
        indexes.clear_unfinished()
        repair(indexes)
        yield StoredDataset.of(shards, indexes, Manifest.read(indexes))


def repair(store: Store) -> None:
    """Finishes what follows a commit, if its writer was killed. The caller holds the lock of the manifest's folder."""
    published = Manifest.read_published(store)
    old = StoredDataset.of(store, store, published) if published else None
    while manifest := Manifest.read_next(store, old.manifest if old else None):
        new = StoredDataset.of(store, store, manifest)
        followers.publish(old, new, files={})
        old = new
    if old and old.manifest.format_version == 1:
        migration.recover(old)


def commit(old: StoredDataset | Store, manifest: Manifest, files: Mapping[str, bytes], change: Change) -> Manifest:
    """Makes `manifest` the next version, and returns it with its number. The caller holds the lock.

    If it describes the same dataset as the old one, nothing is committed and the old one is returned.

    Args:
        old: The version that is changed, or the folder for a first version.
        manifest: The new manifest. Its shards, indexes and parts are written.
        files: The content of its new small files, such as a shard table, by name.
        change: What was done. Fields that only one of the two manifests has are added to it.

    Raises:
        BuildError: If another writer has committed that version. Nothing that a version needs was touched then.
    """
    store, earlier = (old, None) if isinstance(old, Store) else (old.indexes, old)
    if earlier and is_same_dataset(earlier.manifest, manifest):
        _mend(earlier, files)
        return earlier.manifest

    manifest = _numbered(manifest, change, earlier.manifest if earlier else None)
    manifest = replace(manifest, needs=needs_of(manifest))
    followers.write_all(store, files)
    if earlier and earlier.manifest.format_version == 1:
        migration.keep_as_version_1(earlier)
    table = _table_of(store, manifest, files, earlier)
    new = StoredDataset(store, store, manifest, table)
    write_key_files(new, earlier)
    try:
        store.write(names.version_name(manifest.dataset_version), manifest.to_text().encode(), exclusive=True)
    except ExistsError:
        raise BuildError(
            f"another writer has just committed version {manifest.dataset_version} of {store}, so this change was not "
            "made; run the command again"
        ) from None
    followers.publish(earlier, new, files)
    return manifest


def is_same_dataset(old: Manifest, new: Manifest) -> bool:
    """Whether the two differ in nothing but the record of how they came about."""
    record = ("format_version", "dataset_version", "change", "inputs", "previous_table", "next_shard")
    # `needs` follows from the rest, and is complete only once a manifest is committed.
    return replace(new, needs=old.needs, **{name: getattr(old, name) for name in record}) == old


def _mend(dataset: StoredDataset, files: Mapping[str, bytes]) -> None:
    """A command that changes nothing may still have made a lost or damaged file again."""
    if not files:
        return
    to_write = dict(files)
    if dataset.manifest.format_version == 1:  # It keeps no copy of its rejects.
        to_write.pop(dataset.manifest.rejects_copy or "", None)
    followers.write_all(dataset.indexes, to_write)
    followers.publish(dataset, dataset, files)


def _numbered(manifest: Manifest, change: Change, old: Manifest | None) -> Manifest:
    if old:
        added = [field for field in manifest.fields if field not in old.fields]
        dropped = [field for field in old.fields if field not in manifest.fields]
        change = replace(
            change,
            fields_added=list(dict.fromkeys([*change.fields_added, *added])),
            fields_dropped=list(dict.fromkeys([*change.fields_dropped, *dropped])),
        )
        manifest = replace(manifest, inputs=manifest.inputs or old.inputs_ledger, previous_table=old.table)
    number = old.dataset_version + 1 if old else 1
    return replace(manifest, format_version=FORMAT_VERSION, dataset_version=number, change=change)


def _table_of(store: Store, manifest: Manifest, files: Mapping[str, bytes], old: StoredDataset | None) -> ShardTable:
    if manifest.table in files:
        return ShardTable.from_bytes(files[manifest.table])
    if old and old.manifest.table == manifest.table:
        return old.table
    return ShardTable.read(store, manifest)


def list_versions(store: Store, newest: Manifest) -> list[Manifest | Cleaned]:
    """Every version up to `newest`, oldest first. It lists no folder, so it also works on a web server."""
    older = store.map_requests(lambda number: read_version(store, number), range(1, newest.dataset_version))
    return [*filter(None, older), newest]


def files_of(version: StoredDataset) -> set[str]:
    """The name of every file that this version needs in the folder of its manifest, apart from the followers.

    A tar has both of its names here, since it lies under either. Ledgers and catalogs need not exist.
    """
    manifest, table = version.manifest, version.table
    files = {names.version_name(manifest.dataset_version), *manifest.files} - set(names.FOLLOWERS)
    files.update(filter(None, [manifest.removed, manifest.inputs_ledger, manifest.rejects_copy]))
    files.update(version.column_files(), key_files(table))
    for shard, tar in enumerate(table.names()):
        files.update([table.index_name(shard), version.catalog_name(shard), names.ledger_of(tar)])
        if not manifest.foreign:
            files.update([tar, names.history_name(tar)])
    return files
