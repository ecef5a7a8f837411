"""The index that other people's shards may have beside them. A build reads their tars, and the index knows more."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from shardwriter.errors import AccessError, OptionError
from shardwriter.format.columns import columns_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import FOREIGN_FOLDER, MANIFEST
from shardwriter.format.table import ShardTable
from shardwriter.sources.splits import word_of
from shardwriter.storage import File, Store

_log = logging.getLogger(__name__)


class IndexBeside(NamedTuple):
    store: Store
    manifest: Manifest
    prefix: str  # what the index has before the name of each shard


def index_beside(shards: Store) -> IndexBeside | None:
    """It may also be in the folder above, if this one is a split of what was indexed. One with removals comes first."""
    places = [(shards, "")]
    is_bucket_or_host = shards.remote and "/" not in shards.url.rpartition("://")[2].strip("/")
    if word_of(shards.name) and not is_bucket_or_host:
        places.append((shards.parent, f"{shards.name}/"))
    stores = [(folder.below(FOREIGN_FOLDER), prefix) for folder, prefix in places]
    found = [IndexBeside(store, Manifest.read(store), prefix) for store, prefix in stores if _has_manifest(store)]
    return max(found, key=lambda index: bool(index.manifest.removed), default=None)


def warn_of_columns(source: str, index: IndexBeside | None) -> None:
    columns = columns_of(index.manifest).values() if index else ()
    if fields := [field for column in columns for field in column.fields]:
        _log.warning(
            f"A build reads only the tars of {source}, so it leaves out what `add` gave them: {', '.join(fields)}. "
            "To keep added captions and values, build from what `shardwriter export --to images` writes"
        )


def check_plain_tars(source: str, folder: Store, tars: Sequence[File]) -> None:
    """Indexed shards can pass for plain tars, whose files have no keys by which a removed sample could be known."""
    index = index_beside(folder)
    if index is None or not (index.manifest.removed or index.manifest.columns):
        return
    indexed = set(ShardTable.read(index.store, index.manifest).names())
    if indexed.isdisjoint(index.prefix + tar.name for tar in tars):
        return
    if index.manifest.removed:
        raise OptionError(
            f"`remove` has hidden samples in {source}, which would come back if it were read as plain tars: "
            "pass --source-type webdataset"
        )
    warn_of_columns(source, index)


def _has_manifest(indexes: Store) -> bool:
    try:
        return indexes.stat(MANIFEST) is not None
    except AccessError:  # The user may have been given the shards alone.
        return False
