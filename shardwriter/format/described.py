"""What the small members of a sample say about it: its source, its captions and its metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwriter.format.columns import CAPTIONS
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Indexed
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest
from shardwriter.format.sample import user_metadata
from shardwriter.storage import Store


class Described(NamedTuple):
    """What the members of one sample say about it."""

    source: str
    captions: list[str]
    metadata: dict[str, Any]


def describe(key: str, members: Mapping[str, bytes], indexed: Indexed | None) -> Described:
    """`indexed` says how the members are understood, if another tool wrote them."""
    if indexed:
        return Described(key, indexed.captions(members), indexed.record(members))
    return describe_ours(json.loads(members["json"]))


def describe_ours(record: Mapping[str, Any]) -> Described:
    """From the parsed json member of a sample that we wrote."""
    return Described(record["source"], [caption for caption in record["captions"] if caption], user_metadata(record))


def with_added(described: Described, added: Mapping[str, Any]) -> Described:
    """With what the columns of values hold for this sample, by field."""
    if not added:
        return described
    metadata = described.metadata | {field: value for field, value in added.items() if field != CAPTIONS}
    return Described(described.source, added.get(CAPTIONS, described.captions), metadata)


def describe_shard(shards: Store, index: Index, manifest: Manifest) -> list[Described]:
    """Reads the members that describe each of a shard's samples."""
    indexed = Indexed(manifest) if manifest.foreign else None
    names = [member for member in (DESCRIBING_MEMBERS if indexed else ["json"]) if member in index.members]
    contents = [index.read_members(shards, member) for member in names]
    described = []
    for key, *stored in zip(index.keys(), *contents):
        members = dict(zip(names, stored))
        if indexed:
            members = {member: indexed.unpacked(member, data) for member, data in members.items()}
        described.append(describe(key, members, indexed))
    return described
