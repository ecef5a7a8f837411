"""Checks every byte of a dataset against the checksums that were written with it.

The checksums form a chain: the manifest has its own and the shard table's, the table has each shard's and each
index's, and an index has each member's. Opening the dataset has checked the first two. A shard is checked as a whole,
and its members only if that fails, to name the damaged samples.
"""

from collections.abc import Iterator
from functools import partial

from shardwriter.errors import DamagedError, DatasetError, NotFoundError
from shardwriter.format import names
from shardwriter.format.catalog_repair import catalog_state
from shardwriter.format.checksum import RunningChecksum, checksum, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest, read_version
from shardwriter.messages import counted
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.sources.splits import EVERY_SPLIT, canonical, split_of_file
from shardwriter.storage import Store
from shardwriter.storage.hidden import is_hidden

_NAMED_MEMBERS = 5
_READING_THREADS = 8
_REMOTE_READ_BYTES = 8 << 20
_LOCAL_READ_BYTES = 1 << 19  # This much is still in the processor's cache when it is summed.


def verify(dataset: StoredDataset) -> Iterator[str]:
    """Each fault, in words, as soon as it is found."""
    small_files = _small_files(dataset.manifest).items()
    yield from filter(None, map_on_threads(lambda file: _file_fault(dataset, *file), small_files, _READING_THREADS))
    workers = _READING_THREADS if dataset.shards.remote else usable_cores()
    for faults in map_on_threads(partial(_shard_faults, dataset), range(dataset.manifest.shards), workers):
        yield from faults
    yield from _version_faults(dataset)
    yield from _ledger_faults(dataset)
    yield from _stray_shards(dataset)


def _small_files(manifest: Manifest) -> dict[str, str]:
    """The files whose checksums the manifest has, with those."""
    files = dict(manifest.files)
    if manifest.rejects_copy and manifest.format_version > 1:
        files[manifest.rejects_copy] = files[names.REJECTS]
    return files


def _file_fault(dataset: StoredDataset, name: str, expected: str) -> str | None:
    try:
        data = dataset.indexes.read(name)
    except NotFoundError:
        return f"{name} is missing"
    if checksum(data) != int(expected, 16):
        return f"{name} is damaged or was edited"
    return None


def _shard_faults(dataset: StoredDataset, shard: int) -> list[str]:
    name = dataset.table.name(shard)
    faults = []
    index = None
    try:
        index = dataset.index(shard)
    except (DamagedError, NotFoundError) as error:
        state = "missing" if isinstance(error, NotFoundError) else "damaged"
        faults.append(f"{dataset.table.index_name(shard)} is {state}: `shardwriter index` rebuilds it")
    if catalog_state(dataset, shard) == "damaged":
        faults.append(f"{dataset.catalog_name(shard)} is damaged: `shardwriter index` rebuilds it")

    try:
        size, found_checksum = _size_and_checksum(dataset.shards, name)
    except NotFoundError:
        return [*faults, f"{name} is missing"]
    if found_checksum != dataset.table.checksum(shard):
        expected_size = dataset.table.shards["size"][shard]
        fault = f"{name} is damaged"
        if size != expected_size:
            fault = f"{name} has {counted(size, 'byte')} instead of {expected_size:,}"
        if index:
            fault += f": {_where_damaged(dataset.shards, index)}"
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


def _version_faults(dataset: StoredDataset) -> Iterator[str]:
    """A version's manifest carries its own checksum."""
    newest = dataset.manifest
    if newest.format_version == 1:
        return

    def fault(number: int) -> str | None:
        try:
            found = read_version(dataset.indexes, number)
        except DatasetError:
            return f"{names.version_name(number)} is damaged or was edited"
        return None if found else f"{names.version_name(number)} is missing"

    yield from filter(None, map_on_threads(fault, range(1, newest.dataset_version + 1), _READING_THREADS))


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
