"""Makes the manifest of a new version, and the files that go with it. `versions.commit` writes them.

Each function gives a manifest and the content of its new files, by name. Those names come from the content, so that no
file of an earlier version is overwritten.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwriter.format import names
from shardwriter.format.checksum import checksum
from shardwriter.format.manifest import Manifest
from shardwriter.format.rejects import Reject, rejects_file
from shardwriter.format.table import ANY_SIZE, ShardTable

_MOST_NAMED_SHARDS = 1000


def dataset_files(table: ShardTable, rejects: Sequence[Reject], **about: Any) -> tuple[Manifest, dict[str, bytes]]:
    """`about` holds the fields of the manifest that cannot be worked out from the shard table and the rejects."""
    manifest = Manifest(samples=0, shards=0, bytes=0, buckets={}, rejects={}, table="", files={}, **about)
    manifest, table_files = with_table(manifest, table)
    manifest, rejects_files = with_rejects(manifest, rejects)
    return manifest, table_files | rejects_files


def with_table(manifest: Manifest, table: ShardTable) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest with these shards and their counts. Its `pattern` and `next_shard` are left to the caller."""
    packed = table.to_bytes()
    name = names.table_name(checksum(packed))
    others = {other: value for other, value in manifest.files.items() if other != manifest.table}
    buckets = ["any" if tuple(size) == ANY_SIZE else "{}x{}".format(*size) for size in table.buckets.tolist()]
    manifest = replace(
        manifest,
        samples=int(table.counts.sum()),
        shards=len(table.shards),
        bytes=int(table.shards["size"].sum()),
        buckets=dict(zip(buckets, table.counts.sum(axis=0).tolist())),
        table=name,
        files=others | checksums_of({name: packed, **shard_lists(table, manifest.foreign)}),
    )
    return manifest, {name: packed}


def with_rejects(manifest: Manifest, rejects: Sequence[Reject]) -> tuple[Manifest, dict[str, bytes]]:
    data = rejects_file(rejects)
    manifest = replace(
        manifest,
        rejects=dict(sorted(Counter(reject.reason for reject in rejects).items())),
        files=manifest.files | checksums_of({names.REJECTS: data}),
    )
    return manifest, {manifest.rejects_copy: data} if manifest.rejects_copy else {}


def checksums_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """As `Manifest.files` holds them."""
    return {name: f"{checksum(data):016x}" for name, data in files.items()}


def shard_lists(table: ShardTable, foreign: bool) -> dict[str, bytes]:
    """The files that tell other tools of the shards: sizes.json for open_clip, and one for `datasets`."""
    sizes = {table.name(shard): count for shard, count in enumerate(table.counts.sum(axis=1).tolist())}
    files = {names.SIZES: json.dumps(sizes, indent=1).encode()}
    if not foreign:
        # Left to guess, `datasets` takes a folder with more JSON files than shards for a JSON dataset.
        shards = list(sizes) if len(sizes) <= _MOST_NAMED_SHARDS else "shard-*.tar"
        config = {"configs": [{"config_name": "default", "data_files": shards}]}
        files[names.HUGGING_FACE] = json.dumps(config).encode()  # JSON is YAML.
    return files
