"""What a scan found in one of other people's shards, kept beside its index so that it need not be read again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NotRequired, Self, TypedDict

from shardwriter.commands.index.scan import mixed_labels, scan
from shardwriter.errors import NotFoundError
from shardwriter.format import names
from shardwriter.format.catalog import Catalog, catalog_bytes, stamp_of
from shardwriter.format.checksum import checksum, sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.foreign import Reading
from shardwriter.format.index import Index, read_index_bytes
from shardwriter.format.packing import pack, unpack
from shardwriter.format.sample import NO_LABEL
from shardwriter.format.table import ShardEntry, count_sizes
from shardwriter.storage import File, Store


class Ledger(TypedDict):
    """These keys are those of the stored file. The first release wrote fewer, and no `reading`."""

    stamp: object  # of the shard, when it was read
    reading: NotRequired[dict[str, Any]]
    entry: Sequence[Any]  # a ShardEntry
    members: Sequence[str]
    gzipped: list[str]
    metadata: dict[str, str]  # the type of each key
    rejects: Sequence[Sequence[Any]]  # each a Reject
    notes: Counter[str]
    classes: dict[str, int]  # the number that each class has in the shard's index, if labels are names
    labelled: int  # how many samples have a label
    longest_key: int


@dataclass(frozen=True)
class TakenNames:
    """Chooses an index's name, so that no index which a version needs is overwritten by another."""

    any_committed: bool
    indexes: Mapping[str, tuple[int, str]]  # by shard, the `index_checksum` and `index_file` of the newest version

    @classmethod
    def of(cls, dataset: StoredDataset | None) -> Self:
        entries = [dataset.table.entry(shard) for shard in range(dataset.manifest.shards)] if dataset else []
        return cls(dataset is not None, {entry.name: (entry.index_checksum, entry.index_file) for entry in entries})

    def index_file(self, shard: str, index_checksum: int) -> str:
        committed_checksum, committed_file = self.indexes.get(shard, (None, ""))
        if index_checksum == committed_checksum or not self.any_committed:
            return committed_file
        return names.revised_index_name(shard, index_checksum)


def entry_of(ledger: Ledger) -> ShardEntry:
    return ShardEntry(*ledger["entry"])


def read_ledger(indexes: Store, shard: File) -> Ledger | None:
    """An earlier run's ledger, if it is sound and the shard is still as it was then."""
    try:
        ledger = parse_ledger(indexes.read(names.ledger_of(shard.name)))
    except NotFoundError:
        return None
    return ledger if ledger and ledger["stamp"] == shard.stamp else None


def parse_ledger(data: bytes) -> Ledger | None:
    """None if it is damaged, or no shard's ledger."""
    try:
        ledger: Ledger = unpack(unsealed(data) or b"")
    except ValueError:
        return None
    return ledger


def has_sound_index(indexes: Store, ledger: Ledger) -> bool:
    entry = entry_of(ledger)
    try:
        return checksum(indexes.read(entry.index_name)) == entry.index_checksum
    except NotFoundError:
        return False


def index_shard(shards: Store, indexes: Store, reading: Reading, taken: TakenNames, shard: File) -> Ledger:
    """Reads one shard, and writes its index, its catalog and its ledger."""
    scanned = scan(shards, shard, reading)
    rows = scanned.shard_index.rows
    counts = count_sizes(rows, bucketed=False) if len(rows) else []
    ledger = Ledger(
        stamp=shard.stamp,
        reading=asdict(reading),
        entry=ShardEntry(shard.name, shard.size, scanned.checksum, index_checksum=0, counts=counts),
        members=scanned.shard_index.members,
        gzipped=sorted(scanned.gzipped),
        metadata=scanned.metadata,
        rejects=scanned.rejects,
        notes=scanned.notes,
        classes={name: number for number, name in enumerate(scanned.classes)},
        labelled=int((rows["label"] != NO_LABEL).sum()),
        longest_key=rows.dtype["key"].itemsize,
    )
    _write(indexes, taken, shard, scanned.shard_index, scanned.described_blocks, ledger)
    return ledger


def renumber_classes(indexes: Store, taken: TakenNames, shard: File, ledger: Ledger, numbers: dict[str, int]) -> None:
    """Each shard is scanned alone, and numbers its classes by itself. This gives it the whole dataset's `numbers`."""
    own_numbers = ledger["classes"]
    if ledger["labelled"] and not own_numbers:
        raise mixed_labels("these shards", example=next(reversed(numbers)))
    new_labels = {own: numbers[name] for name, own in own_numbers.items()}
    if all(own == new for own, new in new_labels.items()):
        return
    entry = entry_of(ledger)
    index = Index.from_bytes(shard.name, read_index_bytes(indexes, entry.index_name, entry.index_checksum))
    rows = index.rows.copy()
    rows["label"] = [new_labels.get(label, NO_LABEL) for label in rows["label"].tolist()]
    ledger["classes"] = {name: numbers[name] for name in own_numbers}
    catalog = Catalog.open(indexes, names.catalog_name(entry.index_name), _stamp(ledger), whole=True)
    _write(indexes, taken, shard, replace(index, rows=rows), catalog.described_blocks() if catalog else None, ledger)


def _stamp(ledger: Ledger) -> int:
    return stamp_of(entry_of(ledger).index_checksum, ledger.get("reading"))


def _write(
    indexes: Store, taken: TakenNames, shard: File, index: Index, described: Mapping[str, bytes] | None, ledger: Ledger
) -> None:
    """The ledger goes last and has the index's checksum, so a run that was killed in between is noticed.

    Without the `described` blocks, the catalog is left to the end of the command.
    """
    packed = index.to_bytes()
    index_file = taken.index_file(shard.name, checksum(packed))
    ledger["entry"] = entry = entry_of(ledger)._replace(index_checksum=checksum(packed), index_file=index_file)
    indexes.write(entry.index_name, packed)
    if described is not None:
        indexes.write_in_place(names.catalog_name(entry.index_name), catalog_bytes(index, _stamp(ledger), described))
    indexes.write(names.ledger_of(shard.name), sealed(pack(ledger)))
