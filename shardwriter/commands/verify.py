"""Checks every byte of a dataset against the checksums that were written with it.

The checksums form a chain: a manifest has its own and the shard table's, the table has each shard's and each index's,
and an index has each member's. A column's part table has those of its parts. Opening the dataset has checked the first
two. A shard is checked as a whole, and its members only if that fails, to name the damaged samples.

The newest version comes first. Of each older one, only the files that no later version has are read.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shardwriter.errors import DamagedError, DatasetError, NotFoundError
from shardwriter.format import names
from shardwriter.format.catalog_repair import catalog_state
from shardwriter.format.checksum import RunningChecksum, checksum, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.key_hashes import key_files
from shardwriter.format.manifest import Cleaned, Manifest, read_version
from shardwriter.format.parts import files_of_part
from shardwriter.format.removals import checksum_in_name
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.sources.splits import EVERY_SPLIT, canonical, split_of_file
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_hidden

_NAMED_MEMBERS = 5
_REBUILD = ": `shardwriter index` rebuilds it"
_READING_THREADS = 8
_REMOTE_READ_BYTES = 8 << 20
_LOCAL_READ_BYTES = 1 << 19  # This much is still in the processor's cache when it is summed.


class Fault(NamedTuple):
    words: str
    in_history: bool = False  # Only an older version suffers from it.


def verify(dataset: StoredDataset) -> Iterator[Fault]:
    """Each fault as soon as it is found."""
    checked: set[str] = set()
    yield from map(Fault, _faults_of_newest(dataset, checked))
    for number in range(dataset.manifest.dataset_version - 1, 0, -1):
        for words in _faults_of_older(dataset, number, checked):
            # The remedy for an index holds for the newest version only.
            said = f"in version {number}, which `shardwriter clean` deletes, {words.removesuffix(_REBUILD)}"
            yield Fault(said, in_history=True)


def _faults_of_newest(dataset: StoredDataset, checked: set[str]) -> Iterator[str]:
    if Manifest.read_published(dataset.indexes) != dataset.manifest:
        yield (
            f"{names.MANIFEST} lags behind version {dataset.manifest.dataset_version}: the command that committed it "
            "was interrupted, so run it again"
        )
    if dataset.manifest.format_version > 1:
        found = _manifest_or_fault(dataset.indexes, dataset.manifest.dataset_version)
        if isinstance(found, str):
            yield found
    yield from _faults_of_version(dataset, checked)
    yield from _key_file_faults(dataset)
    yield from _ledger_faults(dataset)
    yield from _stray_shards(dataset)


def _faults_of_version(dataset: StoredDataset, checked: set[str], is_newest: bool = True) -> Iterator[str]:
    """It passes over the files in `checked`, and adds its own."""
    files = _small_files(dataset.manifest)
    for name, column in dataset.columns.items():
        try:
            for part in dataset.parts(name).values():
                files.update(zip(files_of_part(part), (part.checksum, part.index_checksum)))
        except (DamagedError, NotFoundError) as error:
            yield f"{column.part_table}, the part table of {name}, is {_state(error)}"
    unchecked = [name for name in files if name not in checked]
    checked.update(unchecked)
    found = map_on_threads(lambda name: _file_fault(dataset.indexes, name, files[name]), unchecked, _READING_THREADS)
    yield from filter(None, found)

    shards = [shard for shard in range(dataset.manifest.shards) if dataset.table.index_name(shard) not in checked]
    checked.update(map(dataset.table.index_name, shards))
    # Another tool's shard is not kept for older versions, so it may well have changed since.
    check = _index_faults if dataset.manifest.foreign and not is_newest else _shard_faults
    workers = _READING_THREADS if dataset.shards.remote else usable_cores()
    for faults in map_on_threads(partial(check, dataset), shards, workers):
        yield from faults


def _manifest_or_fault(store: Store, number: int) -> Manifest | Cleaned | str:
    """A version's manifest carries its own checksum."""
    try:
        return read_version(store, number) or f"{names.version_name(number)} is missing"
    except DatasetError:
        return f"{names.version_name(number)} is damaged or was edited"


def _faults_of_older(newest: StoredDataset, number: int, checked: set[str]) -> Iterator[str]:
    manifest = _manifest_or_fault(newest.indexes, number)
    if isinstance(manifest, str):
        yield manifest
    if not isinstance(manifest, Manifest):
        return
    try:
        older = StoredDataset.of(newest.shards, newest.indexes, manifest)
    except (DamagedError, NotFoundError) as error:
        yield f"{manifest.table} is {_state(error)}"
    else:
        yield from _faults_of_version(older, checked, is_newest=False)


def _state(error: Exception) -> str:
    return "missing" if isinstance(error, NotFoundError) else "damaged"


def _small_files(manifest: Manifest) -> dict[str, int]:
    """The files whose checksums the manifest has, with those."""
    files = {name: int(expected, 16) for name, expected in manifest.files.items()}
    if manifest.rejects_copy and manifest.format_version > 1:
        files[manifest.rejects_copy] = files[names.REJECTS]
    if manifest.removed:
        files[manifest.removed] = checksum_in_name(manifest.removed)
    return files


def _file_fault(store: Store, name: str, expected: int) -> str | None:
    try:
        _, found = _size_and_checksum(store, name)
    except NotFoundError:
        return f"{name} is missing"
    return None if found == expected else f"{name} is damaged or was edited"


def _index_faults(dataset: StoredDataset, shard: int) -> list[str]:
    faults = []
    try:
        dataset.index_bytes(shard)
    except (DamagedError, NotFoundError) as error:
        faults.append(f"{dataset.table.index_name(shard)} is {_state(error)}{_REBUILD}")
    if catalog_state(dataset, shard) == "damaged":
        faults.append(f"{dataset.catalog_name(shard)} is damaged{_REBUILD}")
    return faults


def _shard_faults(dataset: StoredDataset, shard: int) -> list[str]:
    name = dataset.table.name(shard)
    faults = _index_faults(dataset, shard)
    try:
        size, found_checksum = _size_and_checksum(dataset.shards, name)
    except NotFoundError:
        return [*faults, f"{name} is missing"]
    if found_checksum != dataset.table.checksum(shard):
        expected_size = dataset.table.shards["size"][shard]
        fault = f"{name} is damaged"
        if size != expected_size:
            fault = f"{name} has {counted(size, 'byte')} instead of {expected_size:,}"
        with suppress(DamagedError, NotFoundError):  # Without its index, no member can be named.
            fault += f": {_where_damaged(dataset.shards, dataset.index(shard))}"
        faults.append(fault)
    return faults


def _size_and_checksum(store: Store, name: str) -> tuple[int, int]:
    size = 0
    running = RunningChecksum()
    buffer = memoryview(bytearray(_REMOTE_READ_BYTES if store.remote else _LOCAL_READ_BYTES))
    with store.open(name) as file:
        while count := file.readinto(buffer):  # type: ignore[attr-defined]
            running.update(buffer[:count])
            size += count
    return size, running.intdigest()


def _where_damaged(store: Store, index: Index) -> str:
    """Names the first few damaged members of a shard."""
    spans = []
    for member in index.members:
        columns = index.offsets(member).tolist(), index.sizes(member).tolist(), index.checksums(member).tolist()
        for offset, size, expected, key in zip(*columns, index.keys()):
            spans.append((offset, size, expected, f"{member} of sample {key}"))
    damaged = []
    with store.open(index.shard) as file:
        for offset, size, expected, what in sorted(spans):
            file.seek(offset)
            if checksum(file.read(size)) != expected:
                damaged.append(what)

    if not damaged:
        return "in a tar header or padding, and in no sample"
    named = ", ".join(damaged[:_NAMED_MEMBERS])
    if len(damaged) > _NAMED_MEMBERS:
        return f"{named} and {len(damaged) - _NAMED_MEMBERS:,} more"
    return named


def _key_file_faults(dataset: StoredDataset) -> Iterator[str]:
    """These carry their own checksums, and may be absent."""
    for name in key_files(dataset.table):
        with suppress(NotFoundError):
            if unsealed(dataset.indexes.read(name)) is None:
                yield f"{name} is damaged: delete it, since it only makes lookups by key faster"


def _ledger_faults(dataset: StoredDataset) -> Iterator[str]:
    """A ledger carries its own checksum, and the marker beside the ledgers has a fixed text."""
    folder = dataset.indexes.below(names.LEDGER_FOLDER.rstrip("/"))
    marker = names.MARKER.removeprefix(names.LEDGER_FOLDER)
    present = sorted(file.name for file in folder.walk() if file.name.endswith((".ledger", marker)))
    for name, data in zip(present, map_on_threads(folder.read, present, _READING_THREADS)):
        if data != names.MARKER_TEXT and unsealed(data) is None:
            yield f"{names.LEDGER_FOLDER}{name} is damaged: the dataset loads, but may not update"


def _stray_shards(dataset: StoredDataset) -> Iterator[str]:
    manifest = dataset.manifest
    live = {dataset.table.name(shard) for shard in range(manifest.shards)}
    for name in sorted(file.name for file in dataset.shards.walk(is_hidden)):
        if name in live or not _passes_for_a_shard(name, manifest):
            continue
        fault = f"{name} is a stray shard: no part of the dataset, yet a reader of *.tar takes it"
        number = names.shard_number(name)
        if not manifest.foreign and number is not None and number >= manifest.next_shard:
            fault += " (an unfinished update may have written it)"
        yield fault


def _passes_for_a_shard(name: str, manifest: Manifest) -> bool:
    """Our shards lie at the top of their folder. Other people's lie anywhere, beside those of other splits."""
    if not name.endswith(".tar"):
        return False
    if not manifest.foreign:
        return "/" not in name
    split = manifest.settings.get("split")
    if split in (None, EVERY_SPLIT):
        return True
    return canonical(split_of_file(name) or "train") == canonical(str(split))
