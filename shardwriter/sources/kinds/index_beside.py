"""The indexes that other people's shards may have beside them. A build reads their tars, and an index knows more."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath

from shardwriter.errors import AccessError, DatasetError, OptionError, Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.columns import CAPTIONS
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import field_of
from shardwriter.format.foreign import DESCRIBING_MEMBERS, Reading
from shardwriter.format.manifest import Manifest
from shardwriter.format.names import FOREIGN_FOLDER, MANIFEST, indexed_key
from shardwriter.format.sample import IMAGE_MEMBERS
from shardwriter.format.stored_samples import Row, StoredShard, read_members
from shardwriter.sources.kinds.shard_samples import Member, ShardSample
from shardwriter.sources.splits import word_of
from shardwriter.storage import File, Store


@dataclass(frozen=True)
class IndexBeside:
    """The folder that was indexed is the source's own, one above it or one inside it."""

    folder: Store
    manifest: Manifest
    above: str = ""  # the way from the indexed folder down to the source's
    inside: str = ""  # the way from the source's folder down to the indexed one

    @property
    def store(self) -> Store:
        return self.folder.below(FOREIGN_FOLDER)

    @cached_property
    def dataset(self) -> StoredDataset:
        return StoredDataset.of(self.folder, self.store, self.manifest)

    @property
    def reading(self) -> Reading:
        return Reading(**self.manifest.settings.get("reading", {}))

    def name_of(self, shard: str) -> str | None:
        """What the index would call one of the source's shards. None if that lies outside its folder."""
        return self.above + shard.removeprefix(self.inside) if shard.startswith(self.inside) else None

    def number_of(self, shard: str) -> int | None:
        """None if it has not been indexed."""
        return self._numbers.get(self.name_of(shard) or "")

    def changed_error(self, name: str) -> str:
        """For a shard under the name that the index has for it."""
        return (
            f"{self.folder.describe(name)} has changed since it was indexed, so what the index says of its samples "
            f"may not hold: run `shardwriter index {self.folder} --update` first"
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.dataset.table.names())}


def indexes_beside(shards: Store, tars: Sequence[File]) -> list[IndexBeside]:
    """Those that have removals or columns, from the nearest on."""
    return [index for index in _every_index(shards, tars) if index.manifest.removed or index.manifest.columns]


def index_of_all(shards: Store, tars: Sequence[File]) -> IndexBeside | None:
    """The nearest that has indexed every one of these tars."""
    indexes = _every_index(shards, tars)
    return next((index for index in indexes if all(index.number_of(tar.name) is not None for tar in tars)), None)


def _every_index(shards: Store, tars: Sequence[File]) -> list[IndexBeside]:
    """Folders inside are looked at if they lead to `tars`."""
    inner = sorted({str(folder) for tar in tars for folder in PurePosixPath(tar.name).parents} - {"."}, reverse=True)
    places = [(shards.below(name), "", f"{name}/") for name in inner]
    places += [(folder, above, "") for folder, above in _folders_from(shards)]
    return [
        IndexBeside(folder, Manifest.read(folder.below(FOREIGN_FOLDER)), above, inside)
        for folder, above, inside in places
        if _has_manifest(folder.below(FOREIGN_FOLDER))
    ]


def mark_of(indexes: Sequence[IndexBeside]) -> str:
    """It changes with the removals and the columns, whose files are named by their content."""
    manifests = [index.manifest for index in indexes]
    removals = [manifest.removed for manifest in manifests if manifest.removed]
    return " ".join(removals + [column["part_table"] for manifest in manifests for column in manifest.columns.values()])


def _folders_from(folder: Store) -> Iterator[tuple[Store, str]]:
    """This folder and those above it, each with the way down from there."""
    way = ""
    yield folder, way
    while _may_go_up(folder):
        folder, way = folder.parent, f"{folder.name}/{way}"
        yield folder, way


def _may_go_up(folder: Store) -> bool:
    if not folder.remote:
        return folder.parent.root != folder.root
    is_bucket_or_host = "/" not in folder.url.rpartition("://")[2].strip("/")
    # A web server may answer any path with a page, so only the folder of a split is left.
    is_on_web = folder.url.startswith(("http://", "https://"))
    return not is_bucket_or_host and (not is_on_web or bool(word_of(folder.name)))


def _has_manifest(indexes: Store) -> bool:
    try:
        return indexes.stat(MANIFEST) is not None
    except AccessError:  # The user may have been given the shards alone.
        return False


class ShardColumns:
    """What the columns of one index hold for the samples of one shard."""

    def __init__(self, index: IndexBeside, number: int, reading: Reading) -> None:
        self._index = index
        self._name = index.dataset.table.name(number)
        self._shard = StoredShard.read(index.dataset, number)
        self._positions = {key: position for position, key in enumerate(self._shard.index.keys())}
        # A build that names another column wants the captions that are there.
        self._takes_captions = reading.caption_column in (None, index.reading.caption_column)

    def checked(self, sample: ShardSample) -> tuple[ShardSample, int | None]:
        """The sample, which must be as it was indexed, and its position in the index if it has one."""
        position = self._positions.get(indexed_key(self._name, sample.key))
        return sample if position is None else self._checked(sample, Row(self._shard, position)), position

    def fold(self, sample: ShardSample) -> tuple[ShardSample, str]:
        """The sample with the captions and values that `add` gave it, and a stamp of those."""
        position = self._positions.get(indexed_key(self._name, sample.key))
        if position is None:
            return sample, ""
        row = Row(self._shard, position)
        values, stamp = row.added_values(), row.added_stamp()
        if not stamp:
            return sample, ""
        captions = values.pop(CAPTIONS, None)
        if captions is None or not self._takes_captions:
            captions = sample.described.captions
        described = sample.described._replace(captions=captions, metadata=sample.described.metadata | values)
        return self._checked(sample, row)._replace(described=described), stamp

    def arrays(self, sample: ShardSample, members: Sequence[str]) -> Callable[[], dict[str, bytes]]:
        """What reads these added members of the sample, and raises Rejected if it lacks one."""
        position = self._positions.get(indexed_key(self._name, sample.key))
        row = None if position is None or not members else Row(self._shard, position).alone()
        return partial(_read_arrays, self._index.store, row, members)

    def _checked(self, sample: ShardSample, row: Row) -> ShardSample:
        """The columns were made for the sample as it was indexed. Its image is checked once that is read."""
        index = row.shard.index
        error = self._index.changed_error(self._name)
        members = filter(None, [sample.image, *sample.texts.values(), *sample.others.values()])
        by_offset = {member.offset: member for member in members}
        for name in index.members:
            if name not in (*IMAGE_MEMBERS, *DESCRIBING_MEMBERS) or not row.has(name):
                continue
            member = by_offset.get(int(index.offsets(name)[row.position]))
            if member is None:
                raise DatasetError(error)
            read = partial(_read_as_indexed, member, int(index.checksums(name)[row.position]), error)
            if member is sample.image:
                sample = sample._replace(image=member._replace(read=read))
            else:
                read()
        return sample


def _read_arrays(parts: Store, row: Row | None, members: Sequence[str]) -> dict[str, bytes]:
    for member in members:
        if row is None or not row.is_in_part(member):
            field = field_of(member)
            raise Rejected(f"no {field}", f"the index has no {field} for it; --drop {field} keeps the sample")
    return read_members(parts, parts, row, members).members if row else {}


def _read_as_indexed(member: Member, expected: int, error: str) -> bytes:
    data = member.read()
    if checksum(data) != expected:
        raise DatasetError(error)
    return data


def columns_of_shard(indexes: Sequence[IndexBeside], shard: str, reading: Reading) -> list[ShardColumns]:
    """The nearest index comes last, so that its values hold."""
    numbered = [(index, index.number_of(shard)) for index in reversed(indexes) if index.manifest.columns]
    return [ShardColumns(index, number, reading) for index, number in numbered if number is not None]


def covering(indexes: Sequence[IndexBeside], tars: Sequence[File]) -> list[IndexBeside]:
    """Those that have indexed any of these tars."""
    return [index for index in indexes if any(index.number_of(tar.name) is not None for tar in tars)]


def check_plain_tars(source: str, folder: Store, tars: Sequence[File]) -> None:
    """Indexed shards can pass for plain tars, whose files have no keys by which an index could know them."""
    indexes = covering(indexes_beside(folder, tars), tars)
    advice = "if it were read as plain tars: pass --source-type webdataset"
    if any(index.manifest.removed for index in indexes):
        raise OptionError(f"`remove` has hidden samples in {source}, which would come back {advice}")
    if fields := [field for index in indexes for column in index.dataset.columns.values() for field in column.fields]:
        raise OptionError(f"`add` has given {source} {', '.join(fields)}, which would be lost {advice}")
