"""Turns committed shards into a dataset. The manifest goes last."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwriter.building.ledger import Ledger
from shardwriter.building.prepare import WITH_METADATA, WITHOUT_LABEL
from shardwriter.building.work import Reject
from shardwriter.encoders import Encoder
from shardwriter.format import names
from shardwriter.format.checksum import checksum
from shardwriter.format.fields import fields_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.table import ANY_SIZE, Table
from shardwriter.storage import Store


@dataclass(frozen=True)
class Edition:
    """All that one version of a dataset consists of."""

    ledgers: Sequence[Ledger]  # of its shards, in order
    rejects: Sequence[Reject]
    encoders: Sequence[Encoder]
    settings: dict[str, Any]
    sources: dict[str, str]
    source_notes: Counter[str]
    class_names: list[str]
    bucketed: bool
    next_shard: int


def rejects_file(rejects: Sequence[Reject]) -> bytes:
    lines = (json.dumps(reject._asdict(), ensure_ascii=False) + "\n" for reject in sorted(rejects))
    return "".join(lines).encode(errors="backslashreplace")


def publish(store: Store, edition: Edition, inputs: Mapping[str, Any]) -> Manifest:
    entries = [ledger.entry for ledger in edition.ledgers if ledger.entry]
    empty_caption = {
        name: array
        for encoder in edition.encoders
        if encoder.reads == "captions"
        for name, array in encoder.encode([encoder.prepare([""], Counter())])[0].items()
    }
    table = Table.of(entries, edition.bucketed, empty_caption)
    packed = table.to_bytes()
    sizes = {entry.name: count for entry, count in zip(entries, table.counts.sum(axis=1).tolist())}
    files = {
        names.table_name(checksum(packed)): packed,
        names.SIZES: json.dumps(sizes, indent=1).encode(),
        names.REJECTS: rejects_file(edition.rejects),
    }
    manifest = _manifest(edition, table, {name: f"{checksum(data):016x}" for name, data in files.items()})
    files[names.inputs_name(manifest.checksum)] = json.dumps(inputs, sort_keys=True).encode()
    files[names.MANIFEST] = manifest.to_text().encode()
    for name, data in files.items():
        store.write(name, data)
    return manifest


def _manifest(edition: Edition, table: Table, files: dict[str, str]) -> Manifest:
    samples = int(table.counts.sum())
    notes = Counter(edition.source_notes)
    for ledger in edition.ledgers:
        notes.update({note: int(counts.sum()) for note, counts in ledger.notes.items()})
    layout = edition.ledgers[0].layout
    metadata = layout.metadata if notes.pop(WITH_METADATA, 0) else None
    labelled = notes[WITHOUT_LABEL] < samples
    bucket_names = ["any" if tuple(size) == ANY_SIZE else "{}x{}".format(*size) for size in table.buckets.tolist()]
    aspect_error = sum(ledger.aspect_error for ledger in edition.ledgers) / samples
    return Manifest(
        samples=samples,
        shards=len(table.shards),
        bytes=int(table.shards["size"].sum()),
        pattern=names.brace_pattern([ledger.number for ledger in edition.ledgers]),
        buckets=dict(zip(bucket_names, table.counts.sum(axis=0).tolist())),
        mean_aspect_error=round(aspect_error, 6) if edition.bucketed else None,
        fields=fields_of(layout.members, labelled, bool(edition.class_names), metadata),
        members=layout.members,
        metadata=layout.metadata,
        class_names=edition.class_names,
        sources=edition.sources,
        rejects=dict(sorted(Counter(reject.reason for reject in edition.rejects).items())),
        notes=dict(sorted((+notes).items())),
        settings=edition.settings,
        encoders={encoder.name: encoder.identity for encoder in edition.encoders},
        table=next(iter(files)),
        files=files,
        next_shard=edition.next_shard,
    )
