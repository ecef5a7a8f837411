"""Chooses the versions to delete: those beyond the number to keep, and those that hold a removed sample."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardwriter.errors import DamagedError, DatasetError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import read_rejects
from shardwriter.format.manifest import Manifest, read_version
from shardwriter.format.names import is_version, version_name
from shardwriter.format.rejects import parse_rejects
from shardwriter.format.removals import Removals, is_among
from shardwriter.parallel import map_on_threads

_READERS = 16


class Choice(NamedTuple):
    kept: list[Manifest]
    too_old: list[Manifest]
    with_removed: list[Manifest]  # those that `keep` alone would have spared


class History(NamedTuple):
    versions: list[Manifest]  # all that have not been cleaned, oldest first
    lost: list[int]  # the numbers of those whose file is damaged or missing


def read_history(newest: StoredDataset, present: Collection[str]) -> History:
    """`present` are the names of the files in the manifest's folder."""
    store, lost = newest.indexes, []

    def read(number: int) -> Manifest | None:
        name = version_name(number)
        with suppress(DamagedError):
            if version := read_version(store, number):
                return version if isinstance(version, Manifest) else None
            if name in present:  # The version may be sound, and its files would pass for garbage.
                raise _unread(store.describe(name))
        lost.append(number)
        return None

    last = newest.manifest.dataset_version
    older = list(filter(None, map_on_threads(read, range(1, last), _READERS)))
    if later := [name for name in present if is_version(name) and int(Path(name).stem) > last]:
        raise _unread(store.describe(min(later)))
    return History([*older, newest.manifest], sorted(lost))


def _unread(version: str) -> DatasetError:
    return DatasetError(f"cannot read {version}, so nothing was deleted; run the command again")


def choose_versions(newest: StoredDataset, history: History, keep: int, removals: Removals) -> Choice:
    """`removals` are those of the newest. The lost versions go too, unless `keep` asks for one."""
    versions = history.versions
    if history.lost:
        sound = sum(manifest.dataset_version > history.lost[-1] for manifest in versions)
        if keep > sound:
            raise DamagedError(
                f"{newest.indexes.describe(version_name(history.lost[-1]))} is damaged or missing, so nothing was "
                f"deleted: restore it, or give up that version and the older ones with --keep {sound}"
            )
    choice = Choice(kept=[], too_old=list(versions[:-keep]), with_removed=[])
    # No version has a sample that its own removals name, so the newest one's shards need no look.
    verdicts = dict.fromkeys(newest.table.shards["index_checksum"].tolist(), False)
    for manifest in versions[-keep:]:
        may_hold = manifest.removed != newest.manifest.removed
        if may_hold and _holds_removed(newest, manifest, removals, verdicts):
            choice.with_removed.append(manifest)
        else:
            choice.kept.append(manifest)
    return choice


def _holds_removed(newest: StoredDataset, manifest: Manifest, removals: Removals, verdicts: dict[int, bool]) -> bool:
    """`verdicts` remembers each index that has been read, by its checksum, since versions share most of them."""
    try:
        version = StoredDataset.of(newest.shards, newest.indexes, manifest)
        checksums = version.table.shards["index_checksum"].tolist()
        unread = [shard for shard, checksum in enumerate(checksums) if checksum not in verdicts]
        found = map_on_threads(partial(_shard_holds_removed, version, removals), unread, _READERS)
        verdicts.update({checksums[shard]: verdict for shard, verdict in zip(unread, found)})
    except (NotFoundError, DamagedError):  # Nobody can tell any more, and a removal must be certain.
        return True
    if any(verdicts[checksum] for checksum in checksums):
        return True
    # A sample may have been a reject before its file was mended, and a reject has the input's path.
    rejected = [reject.key.encode() for reject in parse_rejects(read_rejects(newest.indexes, manifest) or b"")]
    return bool(is_among(np.array(rejected, bytes), removals.keys).any())


def _shard_holds_removed(version: StoredDataset, removals: Removals, shard: int) -> bool:
    return bool(removals.removed_rows(version.index(shard)).any())
