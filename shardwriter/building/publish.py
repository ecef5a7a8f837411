"""Turns committed shards into a dataset."""

import json
from collections.abc import Sequence

from shardwriter.building.pipeline.prepare import REPEATS, WITH_METADATA, WITHOUT_LABEL
from shardwriter.building.settings.request import Request
from shardwriter.building.stored.ledger import Ledger
from shardwriter.encoders import Encoder, empty_caption
from shardwriter.format import names
from shardwriter.format.checksum import sealed
from shardwriter.format.fields import fields_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.publishing import dataset_files
from shardwriter.format.rejects import Reject
from shardwriter.format.table import Table

_MOST_NAMED_SHARDS = 1000


def edition_of(
    request: Request,
    ledgers: Sequence[Ledger],
    rejects: Sequence[Reject],
    encoders: Sequence[Encoder],
    next_shard: int,
    outlived: Sequence[str],
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the files to write."""
    bucketed, layout, classes = request.geometry.bucketed, ledgers[0].layout, request.listing.classes.names
    table = Table.of([ledger.entry for ledger in ledgers if ledger.entry], bucketed, empty_caption(encoders))
    samples, notes = sum(ledger.samples for ledger in ledgers), request.source_notes()
    for ledger in ledgers:
        notes.update({note: int(counts.sum()) for note, counts in ledger.notes.items()})
    metadata = layout.metadata if notes.pop(WITH_METADATA, 0) else None
    manifest, files = dataset_files(
        table,
        rejects,
        {names.HUGGING_FACE: _for_hugging_face(table)},
        pattern=names.brace_pattern([ledger.number for ledger in ledgers]),
        mean_aspect_error=round(sum(ledger.aspect_error for ledger in ledgers) / samples, 6) if bucketed else None,
        fields=fields_of(layout.members, notes[WITHOUT_LABEL] < samples, bool(classes), metadata),
        members=layout.members,
        metadata=layout.metadata,
        class_ids=list(classes),
        class_names=list(classes.values()),
        sources=request.source_kinds(),
        notes=dict(sorted((+notes).items())),
        settings=request.settings,
        encoders={one.name: {**one.identity, "fields": list(one.fields), "reads": one.reads} for one in encoders},
        next_shard=next_shard,
        repeats=notes[REPEATS] > 0,
    )
    return manifest, {
        names.inputs_name(manifest.checksum): sealed(json.dumps(request.inputs(outlived), sort_keys=True).encode()),
        **files,
    }


def _for_hugging_face(table: Table) -> bytes:
    """Left to guess, `datasets` takes a folder with more JSON files than shards for a JSON dataset."""
    count = len(table.shards)
    files = list(map(table.name, range(count))) if count <= _MOST_NAMED_SHARDS else "shard-*.tar"
    return json.dumps({"configs": [{"config_name": "default", "data_files": files}]}).encode()  # JSON is YAML
