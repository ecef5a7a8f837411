"""The small files that make shards and their indexes a dataset: the shard table, the manifest and a few lists.

`build` and `index` both end here. The manifest is written last, so a reader that finds it finds everything else too.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardwriter.format import names
from shardwriter.format.checksum import checksum
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, rejects_file
from shardwriter.format.table import ANY_SIZE, ShardTable
from shardwriter.parallel import map_on_threads
from shardwriter.storage import Store


def dataset_files(
    table: ShardTable, rejects: Sequence[Reject], more_files: Mapping[str, bytes], **about: Any
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the content of each file to write, by name.

    `about` holds the fields of the manifest that cannot be worked out from the shard table and the rejects.
    """
    packed = table.to_bytes()
    table_name = names.table_name(checksum(packed))
    sizes = {table.name(shard): count for shard, count in enumerate(table.counts.sum(axis=1).tolist())}
    files = {
        table_name: packed,
        names.SIZES: json.dumps(sizes, indent=1).encode(),
        names.REJECTS: rejects_file(rejects),
        **more_files,
    }
    buckets = ["any" if tuple(size) == ANY_SIZE else "{}x{}".format(*size) for size in table.buckets.tolist()]
    manifest = Manifest(
        samples=sum(sizes.values()),
        shards=len(sizes),
        bytes=int(table.shards["size"].sum()),
        buckets=dict(zip(buckets, table.counts.sum(axis=0).tolist())),
        rejects=dict(sorted(Counter(reject.reason for reject in rejects).items())),
        table=table_name,
        files={name: f"{checksum(data):016x}" for name, data in files.items()},
        **about,
    )
    return manifest, files | {names.MANIFEST: manifest.to_text().encode()}


def write_dataset_files(store: Store, files: Mapping[str, bytes]) -> None:
    """The manifest goes last, because it says that the rest is there."""
    others = [name for name in files if name != names.MANIFEST]
    writers = len(others) if store.remote else 1
    list(map_on_threads(lambda name: store.write(name, files[name]), others, writers))
    store.write(names.MANIFEST, files[names.MANIFEST])
