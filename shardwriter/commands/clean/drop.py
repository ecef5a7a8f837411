"""Chooses the versions to delete: those beyond the number to keep, and those that hold a removed sample."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwriter.errors import DamagedError, NotFoundError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.followers import read_rejects
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import parse_rejects
from shardwriter.format.removals import Removals, is_among
from shardwriter.parallel import map_on_threads

_READERS = 16


class Choice(NamedTuple):
    kept: list[Manifest]
    too_old: list[Manifest]
    with_removed: list[Manifest]  # those that `keep` alone would have spared


def choose_versions(newest: StoredDataset, versions: Sequence[Manifest], keep: int, removals: Removals) -> Choice:
    """`versions` are all that have not been cleaned, oldest first. `removals` are those of the newest."""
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
