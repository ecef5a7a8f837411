"""Indexes other people's shards where they lie. One of our own datasets goes to `repair`."""

import multiprocessing
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

from shardwriter.commands.repair import repair
from shardwriter.commands.scan import scan, without_imageless
from shardwriter.errors import BuildError, DatasetError, NotFoundError, OptionError
from shardwriter.format import names
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.edition import edition, write_edition
from shardwriter.format.fields import fields_of
from shardwriter.format.manifest import Manifest
from shardwriter.format.packing import pack, unpack
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.table import ShardEntry, Table, count_sizes
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.sources.patterns import is_pattern, matching
from shardwriter.storage import File, Store
from shardwriter.storage.litter import is_hidden, is_litter
from shardwriter.storage.store import LEASE

_PROCESSES_FROM_BYTES = 200 << 20  # below this, starting them costs more than it saves


def index_folder(
    shards: Store, indexes: Store | None, update: bool = False, workers: int | None = None
) -> tuple[Store, Store, Manifest]:
    """The shards' folder, the indexes' folder, and the manifest."""
    if workers is not None and workers < 1:
        raise OptionError(f"--workers takes a whole number from 1 up, not {workers}")
    if is_pattern(shards):
        shards, files = matching(shards)
    elif single := shards.stat(""):
        shards, files = shards.parent, [single._replace(name=shards.name)]
    else:
        if indexes is None and (ours := _our_own(shards)):
            repair(ours)
            return shards, shards, ours.manifest
        files = [file for file in shards.walk(is_hidden) if file.name.endswith(".tar")]
    if not files:
        raise OptionError(f"{shards} holds no uncompressed .tar shards; `shardwriter build` takes other sources")
    indexes = indexes or shards.below(names.FOREIGN_FOLDER)
    there = {file.name for file in indexes.walk(is_litter)} - {LEASE}
    old = Manifest.read(indexes) if names.MANIFEST in there and names.MARKER in there else None
    if (there and names.MARKER not in there) or (old and not old.foreign):
        raise BuildError(f"{indexes} holds other files, such as {min(there)}: choose a new or empty folder for --index")

    with indexes.lock():
        indexes.clear_unfinished()
        indexes.write(names.MARKER, names.MARKER_TEXT)
        notes = {file: note for file, note in zip(files, map_on_threads(partial(_note, indexes), files, 16)) if note}
        if old and not update and (len(notes) < len(files) or len(files) != old.settings["files"]):
            raise BuildError(
                f"the shards in {shards} are not those indexed: pass --update, or --index for a second set"
            )
        todo = sorted(set(files) - notes.keys())
        with closing(Progress(len(todo), quiet=False, unit="shards")) as progress:
            for file, note in zip(todo, _indexed(shards, indexes, todo, workers or usable_cores())):
                notes[file] = note
                progress.advance()
        manifest, published = _edition(shards, [notes[file] for file in sorted(files)])
        write_edition(indexes, published)
        if old and old.table != manifest.table:
            indexes.delete(old.table)
    return shards, indexes, manifest


def _our_own(store: Store) -> StoredDataset | None:
    try:
        dataset = StoredDataset.at(store)
    except DatasetError:
        if store.stat(names.MARKER):
            raise
        return None
    return None if dataset.manifest.foreign else dataset


def _note_name(file: File) -> str:
    return names.LEDGER_FOLDER + file.name.removesuffix(".tar") + ".ledger"


def _note(indexes: Store, file: File) -> dict[str, Any] | None:
    """What an earlier run noted of this shard, if the shard and its index are still as they were."""
    with suppress(NotFoundError, ValueError):
        note: dict[str, Any] = unpack(unsealed(indexes.read(_note_name(file))) or b"")
        if note["stamp"] == file.stamp and checksum(indexes.read(names.index_name(file.name))) == note["entry"][3]:
            return note
    return None


def _indexed(shards: Store, indexes: Store, files: Sequence[File], workers: int) -> Iterator[dict[str, Any]]:
    work = partial(_index_shard, shards, indexes)
    if workers == 1 or len(files) < 2 or sum(file.size for file in files) < _PROCESSES_FROM_BYTES:
        yield from map_on_threads(work, files, 8 if shards.remote else 1)
        return
    # Parsing tar headers and JSON holds the GIL.
    pool = ProcessPoolExecutor(min(len(files), workers * (1 + shards.remote)), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(work, files)
    finally:
        pool.shutdown(cancel_futures=True)


def _index_shard(shards: Store, indexes: Store, file: File) -> dict[str, Any]:
    index, whole, metadata, rejects = without_imageless(scan(shards, file.name))
    packed, rows = index.to_bytes(), index.rows
    note = {
        "stamp": file.stamp,
        "entry": (file.name, file.size, whole, checksum(packed), count_sizes(rows, False) if len(rows) else []),
        "members": index.members,
        "metadata": metadata,
        "rejects": rejects,
        "unlabelled": int((rows["label"] == NO_LABEL).sum()),
        "longest_key": rows.dtype["key"].itemsize,
    }
    indexes.write(names.index_name(file.name), packed)
    indexes.write(_note_name(file), sealed(pack(note)))
    return note


def _edition(shards: Store, notes: Sequence[dict[str, Any]]) -> tuple[Manifest, dict[str, bytes]]:
    entries = [ShardEntry(*note["entry"]) for note in notes]
    table, name = Table.of(entries, False, {}), shards.name
    rejects = [Reject(name, *reject[1:]) for note in notes for reject in note["rejects"]]
    if not (samples := int(table.counts.sum())):
        example = f", such as {rejects[0].path}: {rejects[0].detail}" if rejects else ""
        raise BuildError(f"the shards in {shards} hold no usable sample{example}")
    members = sorted({member for note in notes for member in note["members"]})
    types = {pair for note in notes for pair in note["metadata"].items()}
    kinds = Counter(key for key, _ in types)
    metadata = {key: kind for key, kind in sorted(types) if kinds[key] == 1}  # a key of two types cannot be filtered by
    for note in notes:
        if "jpg" in members and note["members"] and "jpg" not in note["members"]:
            raise BuildError(f"{note['entry'][0]} has no images and other shards do: index those by a glob or a range")
    labelled = sum(note["unlabelled"] for note in notes) < samples
    return edition(
        table,
        rejects,
        {},
        pattern=_pattern([entry.name for entry in entries]),
        mean_aspect_error=None,
        fields=fields_of(members, labelled, False, metadata if "json" in members else None),
        members=members,
        metadata=metadata,
        class_ids=[],
        class_names=[],
        sources={name: "WebDataset, indexed in place"},
        notes={},
        settings={"files": len(notes)},
        encoders={},
        next_shard=0,
        foreign=True,
        longest_key=max(note["longest_key"] for note in notes),
    )


def _pattern(shards: Sequence[str]) -> str:
    parts = [re.fullmatch(r"(.*?)(\d+)(\D*)", name) for name in shards]
    if len(forms := {part and (part[1], len(part[2]), part[3]) for part in parts}) == 1 and (form := forms.pop()):
        return names.brace_pattern([int(part[2]) for part in parts if part], *form)
    return "{" + ",".join(shards) + "}" if len(shards) > 1 else shards[0]
