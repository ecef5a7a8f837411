"""Indexes other people's shards where they lie. One of our own datasets goes to `repair`."""

import multiprocessing
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from shardwriter.commands.index.repair import repair
from shardwriter.commands.index.scan import WITHOUT_CAPTION, mixed_labels, scan
from shardwriter.errors import BuildError, DatasetError, NotFoundError, OptionError
from shardwriter.format import names
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import fields_of
from shardwriter.format.foreign import Reading
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest
from shardwriter.format.packing import pack, unpack
from shardwriter.format.publishing import dataset_files, write_dataset_files
from shardwriter.format.rejects import Reject
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.table import ShardEntry, Table, count_sizes
from shardwriter.options import BuildOptions, flag_of
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.progress import Progress
from shardwriter.sources.kinds.own import refuse_datasets_inside
from shardwriter.sources.kinds.webdataset import labels_in
from shardwriter.sources.patterns import is_pattern, matching
from shardwriter.sources.source import in_order
from shardwriter.sources.splits import EVERY_SPLIT, files_of_split
from shardwriter.sources.trees.tar import TAR_SUFFIX
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden, is_system_file
from shardwriter.storage.store import LEASE

_PROCESSES_FROM_BYTES = 200 << 20  # below this, starting them costs more than it saves
_INDEX_CHECKSUM = ShardEntry._fields.index("index_checksum")

Note = dict[str, Any]  # what a scan found in one shard, kept so that it need not be read again


def index_folder(
    shards: Store, indexes: Store | None, update: bool = False, workers: int | None = None, **given: Any
) -> tuple[Store, Store, Manifest]:
    """The shards' folder, the indexes' folder, and the manifest. `given` are `split` and the fields of `Reading`."""
    if workers is not None and workers < 1:
        raise OptionError(f"--workers takes a whole number from 1 up, not {workers}")
    left_out: dict[str, int] = {}
    if is_pattern(shards):
        shards, files = matching(shards)
    elif single := shards.stat(""):
        shards, files = shards.parent, [single._replace(name=shards.name)]
    elif indexes is None and (ours := _our_own(shards)):
        if given:
            raise OptionError(f"{flag_of(min(given))} goes with other people's shards, and shardwriter built {shards}")
        repair(ours)
        return shards, shards, ours.manifest
    else:
        listed = list(shards.walk(is_hidden))
        files = [file for file in listed if file.name.endswith(".tar")]
        tars = sum(1 for file in listed if TAR_SUFFIX.search(file.name))
        left_out["compressed tars skipped, which only `shardwriter build` reads"] = tars - len(files)
        refuse_datasets_inside(shards, (file.name for file in listed), "pass them to the Loader as a list")
    if not files:
        raise OptionError(f"{shards} holds no uncompressed .tar shards; `shardwriter build` takes other sources")
    indexes = indexes or shards.below(names.FOREIGN_FOLDER)
    old = _old_manifest(indexes)

    stored: dict[str, Any] = {}
    if old and (update or not given):
        stored = {"split": old.settings.get("split"), **old.settings.get("reading", {})}
    if old and not update and "reading" not in old.settings and not given:
        stored["split"] = EVERY_SPLIT if len(files) == old.shards else None  # the first release knew no splits
    options = BuildOptions.parse(given, stored)
    reading = Reading.of(options)
    chosen, split = files_of_split(sorted(file.name for file in files), options.split, shards.name)
    left_out[f"shards outside the split {split}"] = len(files) - len(chosen)
    by_name = {file.name: file for file in files}
    files, other_splits = [by_name.pop(name) for name in chosen], sorted(by_name.values())
    settings: dict[str, Any] = {"split": split, "reading": asdict(reading)}

    with indexes.lock():
        indexes.clear_unfinished()
        indexes.write(names.MARKER, names.MARKER_TEXT)
        found = map_on_threads(partial(_note, indexes), files, 16)
        noted = {file: note for file, note in zip(files, found) if note}
        has_index = map_on_threads(lambda file: _has_index(indexes, file, noted[file]), noted, 16)
        notes = {file: noted[file] for file, sound in zip(noted, has_index) if sound}
        if old and not update:
            _refuse_changes(shards, old, reading, len(noted) == len(files) and _pattern(chosen) == old.pattern)
            # Reading the first release's shards anew could change their samples, and void a loader's state.
            if "reading" not in old.settings and len(notes) == len(files):
                return shards, indexes, old
        todo = [file for file in files if notes.get(file, {}).get("reading") != settings["reading"]]
        work = partial(_index_shard, shards, indexes, reading)
        with closing(Progress(len(todo), quiet=False, unit="shard")) as progress:
            for file, note in zip(todo, _indexed(work, todo, workers or usable_cores(), shards.remote)):
                notes[file] = note
                progress.advance()
        same_labels = old and old.settings.get("reading", {}).get("label_column") == reading.label_column
        classes: list[str] = []
        if named := {name for file in files for name in notes[file]["classes"]}:
            named |= labels_in(shards, other_splits, options)
            classes = list(dict.fromkeys([*(old.class_ids if old and same_labels else ()), *in_order(named)]))
            _renumber(indexes, notes, classes)
        source = "WebDataset, indexed in place" + (f", split {split}" if split else "")
        manifest, published = _edition(shards, [notes[file] for file in files], settings, classes, source, left_out)
        write_dataset_files(indexes, published)
        if old and old.table != manifest.table:
            indexes.delete(old.table)
    return shards, indexes, manifest


def _old_manifest(indexes: Store) -> Manifest | None:
    there = {file.name for file in indexes.walk(is_system_file)} - {LEASE}
    old = Manifest.read(indexes) if names.MANIFEST in there and names.MARKER in there else None
    if (there and names.MARKER not in there) or (old and not old.foreign):
        raise BuildError(f"{indexes} holds other files, such as {min(there)}: choose a new or empty folder for --index")
    return old


def _refuse_changes(shards: Store, old: Manifest, reading: Reading, same_shards: bool) -> None:
    advice = "pass --update, or --index for a second set"
    if not same_shards:
        raise BuildError(f"the shards in {shards} are not those indexed: {advice}")
    for name, value in old.settings.get("reading", asdict(Reading())).items():
        if getattr(reading, name) != value:
            raise BuildError(f"{shards} was indexed with another {flag_of(name)}, {value or 'the default'}: {advice}")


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


def _note(indexes: Store, file: File) -> Note | None:
    """What an earlier run noted of this shard, if the shard is still as it was."""
    with suppress(NotFoundError, ValueError):
        note: Note = unpack(unsealed(indexes.read(_note_name(file))) or b"")
        if note["stamp"] == file.stamp:
            return note
    return None


def _has_index(indexes: Store, file: File, note: Note) -> bool:
    try:
        return bool(checksum(indexes.read(names.index_name(file.name))) == note["entry"][_INDEX_CHECKSUM])
    except NotFoundError:
        return False


def _indexed(work: Callable[[File], Note], files: Sequence[File], workers: int, remote: bool) -> Iterator[Note]:
    if workers == 1 or len(files) < 2 or sum(file.size for file in files) < _PROCESSES_FROM_BYTES:
        yield from map_on_threads(work, files, 8 if remote else 1)
        return
    # Parsing tar headers and JSON holds the GIL.
    pool = ProcessPoolExecutor(min(len(files), workers * (1 + remote)), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(work, files)
    finally:
        pool.shutdown(cancel_futures=True)


def _index_shard(shards: Store, indexes: Store, reading: Reading, file: File) -> Note:
    scanned = scan(shards, file, reading)
    rows = scanned.found.rows
    note = {
        "stamp": file.stamp,
        "reading": asdict(reading),
        "entry": [file.name, file.size, scanned.checksum, 0, count_sizes(rows, False) if len(rows) else []],
        "members": scanned.found.members,
        "gzipped": sorted(scanned.gzipped),
        "metadata": scanned.metadata,
        "rejects": scanned.rejects,
        "notes": scanned.notes,
        "classes": {name: number for number, name in enumerate(scanned.classes)},
        "labelled": int((rows["label"] != NO_LABEL).sum()),
        "longest_key": rows.dtype["key"].itemsize,
    }
    _write_index(indexes, file, scanned.found, note)
    return note


def _write_index(indexes: Store, file: File, index: Index, note: Note) -> None:
    packed = index.to_bytes()
    note["entry"][_INDEX_CHECKSUM] = checksum(packed)
    indexes.write(names.index_name(file.name), packed)
    indexes.write(_note_name(file), sealed(pack(note)))


def _renumber(indexes: Store, notes: dict[File, Note], classes: Sequence[str]) -> None:
    """Each shard is scanned alone, and numbers its classes by itself. This gives all one numbering."""
    numbers = {name: number for number, name in enumerate(classes)}
    for file, note in notes.items():
        if note["labelled"] and not note["classes"]:
            raise mixed_labels("these shards", classes[-1])
        if any(numbers[name] != number for name, number in note["classes"].items()):
            index = Index.read(indexes, file.name, note["entry"][_INDEX_CHECKSUM])
            rows, renumbered = index.rows.copy(), {number: numbers[name] for name, number in note["classes"].items()}
            rows["label"] = [renumbered.get(label, NO_LABEL) for label in rows["label"].tolist()]
            note["classes"] = {name: numbers[name] for name in note["classes"]}
            _write_index(indexes, file, replace(index, rows=rows), note)


def _edition(
    shards: Store,
    notes: Sequence[Note],
    settings: dict[str, Any],
    classes: list[str],
    source: str,
    left_out: Mapping[str, int],
) -> tuple[Manifest, dict[str, bytes]]:
    entries = [ShardEntry(*note["entry"]) for note in notes]
    table, name = Table.of(entries, False, {}), shards.name
    rejects = [Reject(name, *reject[1:]) for note in notes for reject in note["rejects"]]
    if not table.counts.sum():
        example = f", such as {rejects[0].path}: {rejects[0].detail}" if rejects else ""
        raise BuildError(f"the shards in {shards} hold no usable sample{example}")
    members = sorted({member for note in notes for member in note["members"]})
    types = {pair for note in notes for pair in note["metadata"].items()}
    kinds = Counter(key for key, _ in types)
    metadata = {key: kind for key, kind in sorted(types) if kinds[key] == 1}  # a key of two types cannot be filtered by
    for note in notes:
        if "jpg" in members and note["members"] and "jpg" not in note["members"]:
            raise BuildError(f"{note['entry'][0]} has no images and other shards do: index those by a glob or a range")
    labelled = any(note["labelled"] for note in notes)
    counted = sum((Counter(note["notes"]) for note in notes), Counter(left_out))
    has = {"caption_column": counted[WITHOUT_CAPTION] < table.counts.sum(), "label_column": labelled}
    for option, found in has.items():
        if not found and settings["reading"][option] not in (None, "none"):
            raise OptionError(
                f"{flag_of(option)} {settings['reading'][option]} gives nothing for any sample; "
                f"they have {', '.join([*members, *metadata][:30])}"
            )
    gzipped = sorted({member for note in notes for member in note["gzipped"]})
    return dataset_files(
        table,
        rejects,
        {},
        pattern=_pattern([entry.name for entry in entries]),
        mean_aspect_error=None,
        fields=fields_of(members, labelled, bool(classes), metadata if "json" in members else None),
        members=members,
        metadata=metadata,
        class_ids=classes,
        class_names=classes,
        sources={name: source},
        notes=dict(sorted(counted.items())),
        settings=settings | {"gzipped": gzipped},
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
