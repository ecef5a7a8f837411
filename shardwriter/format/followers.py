"""What follows a commit, for the tools that know nothing of versions and read the folder as it lies.

The replaced tars move to history/, so that `*.tar` are exactly the shards. The *followers*, which are the few files
that keep their names from version to version, are written anew. manifest.json comes last, so one that lags behind the
newest version shows that a writer was killed here. Every step can be done twice, and none lists a folder.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from shardwriter.errors import NotFoundError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.manifest import Manifest
from shardwriter.format.publishing import checksums_of, shard_lists
from shardwriter.storage import Store


def publish(old: StoredDataset | None, new: StoredDataset, files: Mapping[str, bytes]) -> None:
    """Brings the folder from `old` to `new`, which is committed. `files` holds those of its files that are at hand."""
    store = new.indexes
    replaced, unused = _shards_left_behind(old, new)
    for_each(store, lambda tar: _copy_to_history(store, tar), replaced)

    followers = shard_lists(new.table, new.manifest.foreign)
    rejects = _new_rejects(old, new, files)
    if rejects is not None:
        followers[names.REJECTS] = rejects
    write_all(store, followers)

    # A ledger shows that a tar is ours, so it goes after its tar. That of a replaced tar stays with its versions.
    indexes = [names.index_name(tar) for tar in unused]
    for_each(store, store.delete, [*replaced, *unused, *indexes, *map(names.catalog_name, indexes)])
    ledgers = [names.ledger_of(tar) for tar in unused]
    if old and old.manifest.inputs_ledger not in (None, new.manifest.inputs_ledger):
        ledgers.append(str(old.manifest.inputs_ledger))
    for_each(store, store.delete, ledgers)
    store.write(names.MANIFEST, new.manifest.to_text().encode())


def _shards_left_behind(old: StoredDataset | None, new: StoredDataset) -> tuple[list[str], list[str]]:
    """The tars that only `old` has, and those that an interrupted run wrote and that neither version has."""
    same_shards = old and (old.manifest.table, old.manifest.next_shard) == (new.manifest.table, new.manifest.next_shard)
    if new.manifest.foreign or same_shards:
        return [], []
    live = set(new.table.names())
    replaced = [tar for tar in old.table.names() if tar not in live] if old else []
    numbers = range(old.manifest.next_shard if old else 0, new.manifest.next_shard)
    return replaced, [tar for tar in map(names.shard_name, numbers) if tar not in live]


def _copy_to_history(store: Store, tar: str) -> None:
    with suppress(NotFoundError):  # An earlier try has moved it, or it was lost and this version makes up for it.
        store.copy(tar, names.history_name(tar))


def _new_rejects(old: StoredDataset | None, new: StoredDataset, files: Mapping[str, bytes]) -> bytes | None:
    """None if rejects.jsonl is to stay as it is."""
    copy = new.manifest.rejects_copy
    if copy is None:
        return b""
    if copy in files:
        return files[copy]
    if old and old.manifest.rejects_copy == copy:
        return None
    return read_rejects(new.indexes, new.manifest)


def read_rejects(store: Store, manifest: Manifest) -> bytes | None:
    """This version's rejects.jsonl, from its own copy or from the follower. None if both are lost or damaged."""
    if manifest.rejects_copy is None:
        return b""
    for name in (manifest.rejects_copy, names.REJECTS):
        with suppress(NotFoundError):
            data = store.read(name)
            if is_as_committed(manifest, names.REJECTS, data):
                return data
    return None


def is_as_committed(manifest: Manifest, name: str, data: bytes) -> bool:
    return checksums_of({name: data})[name] == manifest.files.get(name)


def write_all(store: Store, files: Mapping[str, bytes]) -> None:
    for_each(store, lambda name: store.write(name, files[name]), files)


def for_each(store: Store, action: Callable[[str], object], files: Iterable[str]) -> None:
    """A remote store gets several requests at a time."""
    for _ in store.map_requests(action, files):
        pass
