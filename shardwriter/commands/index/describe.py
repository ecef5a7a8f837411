"""Makes the manifest and the shard table of other people's shards from their ledgers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from shardwriter.commands.index.ledger import Ledger, entry_of
from shardwriter.commands.index.scan import IMAGE_MEMBER, WITHOUT_CAPTION
from shardwriter.errors import BuildError, OptionError
from shardwriter.format import names
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import fields_of
from shardwriter.format.foreign import Reading
from shardwriter.format.manifest import Change, Manifest
from shardwriter.format.publishing import dataset_files
from shardwriter.format.rejects import Reject
from shardwriter.format.table import ShardEntry, ShardTable
from shardwriter.storage import Store

_MOST_LISTED = 30  # members and metadata keys in an error


def describe(
    shards: Store,
    ledgers: Sequence[Ledger],
    reading: Reading,
    split: str | None,
    classes: list[str],
    skipped: Mapping[str, int],
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest and the files to write. `skipped` counts the tars that were not indexed, under the reason."""
    entries = [entry_of(ledger) for ledger in ledgers]
    table = ShardTable.of(entries, bucketed=False, empty_caption={})
    samples = int(table.counts.sum())
    rejects = [Reject(*reject)._replace(source=shards.name) for ledger in ledgers for reject in ledger["rejects"]]
    if not samples:
        example = f", such as {rejects[0].path}: {rejects[0].detail}" if rejects else ""
        raise BuildError(f"the shards in {shards} hold no usable sample{example}")
    _refuse_shards_without_images(ledgers)

    members = sorted({member for ledger in ledgers for member in ledger["members"]})
    gzipped = sorted({member for ledger in ledgers for member in ledger["gzipped"]})
    metadata = _metadata_types(ledgers)
    labelled = any(ledger["labelled"] for ledger in ledgers)
    notes = Counter(skipped)
    for ledger in ledgers:
        notes += ledger["notes"]  # Adding also drops the notes whose count is 0.
    if notes[WITHOUT_CAPTION] == samples:
        _refuse_empty_column("--caption-column", reading.caption_column, [*members, *metadata])
    if not labelled:
        _refuse_empty_column("--label-column", reading.label_column, [*members, *metadata])

    source = "WebDataset, indexed in place"
    if split:
        source += f", split {split}"
    return dataset_files(
        table,
        rejects,
        pattern=pattern_of([entry.name for entry in entries]),
        mean_aspect_error=None,
        fields=fields_of(members, labelled, bool(classes), metadata if "json" in members else None),
        members=members,
        metadata=metadata,
        class_ids=classes,
        class_names=classes,
        sources={shards.name: source},
        notes=dict(sorted(notes.items())),
        settings={"split": split, "reading": asdict(reading), "gzipped": gzipped},
        encoders={},
        next_shard=0,
        foreign=True,
        longest_key=max(ledger["longest_key"] for ledger in ledgers),
    )


def change_between(old: StoredDataset | None, entries: Sequence[ShardEntry]) -> Change:
    """Counts by whole shards, so that no index is read. All that a changed shard had before count as changed."""
    before = {entry.name: entry for entry in map(old.table.entry, range(old.manifest.shards))} if old else {}
    added = changed = removed = 0
    for entry in entries:
        earlier = before.pop(entry.name, None)
        if earlier is None:
            added += entry.samples
        elif (earlier.checksum, earlier.index_checksum) != (entry.checksum, entry.index_checksum):
            changed += min(entry.samples, earlier.samples)
            added += max(0, entry.samples - earlier.samples)
            removed += max(0, earlier.samples - entry.samples)
    return Change("index", added, changed, removed + sum(entry.samples for entry in before.values()))


def pattern_of(shards: Sequence[str]) -> str:
    """A brace pattern that names exactly these shards: a range if they differ only in a number, and a list if not."""
    matches = [re.fullmatch(r"(?P<prefix>.*?)(?P<number>\d+)(?P<suffix>\D*)", name) for name in shards]
    numbered = [match for match in matches if match]
    forms = {(match["prefix"], len(match["number"]), match["suffix"]) for match in numbered}
    if len(numbered) == len(shards) and len(forms) == 1:
        prefix, digits, suffix = forms.pop()
        return names.brace_pattern([int(match["number"]) for match in numbered], prefix, digits, suffix)
    if len(shards) == 1:
        return shards[0]
    return "{" + ",".join(shards) + "}"


def _metadata_types(ledgers: Sequence[Ledger]) -> dict[str, str]:
    """The type of each metadata key. One whose type differs between shards is left out, as no filter could test it."""
    typed_keys = {pair for ledger in ledgers for pair in ledger["metadata"].items()}
    type_counts = Counter(key for key, _ in typed_keys)
    return {key: kind for key, kind in sorted(typed_keys) if type_counts[key] == 1}


def _refuse_shards_without_images(ledgers: Sequence[Ledger]) -> None:
    """All shards may lack images, as shards of latents do, but not just some."""
    if not any(IMAGE_MEMBER in ledger["members"] for ledger in ledgers):
        return
    for ledger in ledgers:
        if ledger["members"] and IMAGE_MEMBER not in ledger["members"]:
            name = entry_of(ledger).name
            raise BuildError(f"{name} has no images and other shards do: index those by a glob or a range")


def _refuse_empty_column(flag: str, column: str | None, present: Sequence[str]) -> None:
    """No sample has what this flag reads. If the user named a column, the name is probably wrong."""
    if column not in (None, "none"):
        listed = ", ".join(present[:_MOST_LISTED])
        raise OptionError(f"{flag} {column} gives nothing for any sample; they have {listed}")
