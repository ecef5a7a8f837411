"""Other people's WebDataset shards, such as img2dataset's. `shard_samples` finds the samples in each."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter

from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.foreign import LABEL_MEMBERS, Description, Reading, json_without_places
from shardwriter.format.metadata_keys import added_types, indexable_types
from shardwriter.format.names import is_sample_number
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.format.where import Filter
from shardwriter.messages import counted
from shardwriter.options import BuildOptions, SourceOptions
from shardwriter.sources.file_by_file import FileByFileSource
from shardwriter.sources.files import FilesSource
from shardwriter.sources.kinds.hidden_samples import HiddenSamples
from shardwriter.sources.kinds.index_beside import (
    IndexBeside,
    ShardColumns,
    columns_of_shard,
    covering,
    index_of_all,
    indexes_beside,
    mark_of,
)
from shardwriter.sources.kinds.index_filter import IndexFilter
from shardwriter.sources.kinds.shard_samples import BadSample, Member, ShardSample, ShardSamples, is_picture, split_name
from shardwriter.sources.references import in_numeric_order, members_named, none_found
from shardwriter.sources.source import Content, MapFiles, Record, in_order
from shardwriter.sources.splits import files_of_split
from shardwriter.sources.trees.tar import read_now, read_span
from shardwriter.sources.trees.tree import Read
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden_path

_SNIFFED_MEMBERS = 60
_CAMERA_RECORDS = frozenset(["exif", "xmp", "exif.json"])
# Up to these sizes, reading a member while the shard is listed beats coming back for it.
_SMALL_PICTURE, _SMALL_MEMBER = 4 << 10, 64 << 10


class WebDatasetSource(FileByFileSource):
    follows = frozenset(["caption_per", "image_column", "reference"])

    def __init__(self, name: str, store: Store, shards: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name)
        by_name = {shard.name: shard for shard in shards}
        names, self.split = files_of_split(sorted(by_name), options.split, name)
        self.kind = f"WebDataset of {counted(len(names), 'shard')}"
        self.notes[f"shards outside the split {self.split}"] = len(shards) - len(names)
        self.has_references = bool(options.reference)
        self._store = store
        self._options = options
        self._every_shard = shards
        self.files = [by_name[one] for one in names]
        self._other_splits = sorted(by_name.keys() - set(names))
        indexes = indexes_beside(store, self.files)
        self.indexes = covering(indexes, self.files)
        self.arrays_to_copy: Sequence[str] = ()  # members that `add` gave the first index. A build sets this.
        for index in self.indexes:
            self.metadata_types |= indexable_types(added_types(index.dataset))
        self._hidden = HiddenSamples.of(indexes)
        self.reading_mark = mark_of(indexes)
        self._where: IndexFilter | None = None
        if options.where and (whole := index_of_all(store, self.files)):
            self._where = IndexFilter(whole, Filter.parse(options.where, whole.dataset))
            self.follows |= {"where"}
            self.reading_mark += f" {whole.reading}"  # It decides what the filter takes for a caption or a label.

    def encodes_alike(self, index: IndexBeside, reads: str) -> bool:
        """Whether an encoder that reads "pixels" or "captions" would get what it got from the index."""
        own, indexed = Reading.of(self._options), index.reading
        if reads == "pixels":
            return own.image_column == indexed.image_column
        for_captions = replace(own, image_column=indexed.image_column, label_column=indexed.label_column)
        has_class_captions = isinstance(self._options, BuildOptions) and self._options.class_captions
        return for_captions == indexed and not has_class_captions

    def other_paths(self) -> list[str]:
        return self._other_splits

    def options_in_use(self) -> list[str]:
        return ["where"] if self._where else []

    def advice_on(self, option: str) -> str:
        if option == "where":
            return f"run `shardwriter index {self._store}` first, with --update if it has an index"
        return "--source-type tar reads its shards as plain tars" if option in FilesSource.follows else ""

    def records(self) -> Iterator[Record]:
        if self._options.labels != "none" and self._has_class_names():
            unknown = [shard for shard in self._every_shard if shard.name not in self.files_with_known_classes]
            labels = labels_in(self._store, unknown, self._options)
            self.classes = {name: name for name in in_order(labels)}
        return self._every_record()

    def _has_class_names(self) -> bool:
        """Whether the first samples have text for labels. All shards must then be read ahead to number the classes."""
        if self._options.label_column == "none":
            return False
        if self._options.label_column is None:
            first_samples = sniff(self._store, self.files).values()
            if all(suffixes.isdisjoint(LABEL_MEMBERS) for suffixes in first_samples):
                return False
        with closing(_scan(self._store, self._options, self.files[0], defers_reads=True)) as scanned:
            first = islice(scanned, _SNIFFED_MEMBERS)
            return any(isinstance(one, Record) and isinstance(one.label, str) for one in first)

    def read_files(self, files: Sequence[File], map_files: MapFiles | None = None) -> Iterator[Iterator[Record]]:
        # A remote shard is best read in one pass. But on a cluster its images are left for the workers to read.
        defers_reads = not self._store.remote or map_files is not None
        scan = partial(
            _scan,
            self._store,
            self._options,
            defers_reads=defers_reads,
            hidden=self._hidden,
            where=self._where,
            indexes=self.indexes,
            arrays=self.arrays_to_copy,
        )
        map_shards = map_files or map
        return map(self._records_in, files, map_shards(scan, files))

    def _records_in(self, shard: File, scanned: Iterable[Record | Counter[str]]) -> Iterator[Record]:
        for one in scanned:
            if isinstance(one, Record):
                yield one
            else:
                self.add_notes(shard.name, one)


def labels_in(store: Store, shards: Sequence[File], options: SourceOptions) -> set[str]:
    """All the labels in these shards. Pass those of every split, so that all splits number their classes alike."""

    def of_shard(shard: File) -> set[str]:
        scanned = _scan(store, options, shard, defers_reads=True)
        return {str(one.label) for one in scanned if isinstance(one, Record) and one.label is not None}

    return set().union(*store.map_requests(of_shard, shards, at_once=8))


def sniff(store: Store, shards: Sequence[File]) -> dict[str, set[str]]:
    """The suffixes of each of the first samples, by key."""
    names: list[str] = []
    for shard in shards:
        with store.open(shard.name) as file, suppress(DamagedError):  # Damage is reported when the shard is read.
            for member in islice(TarReader(file, shard.name), _SNIFFED_MEMBERS):
                names.append(member.name)
        if len(names) > 2:  # A shard with fewer members says too little.
            break

    visible = [split_name(name) for name in names if not is_hidden_path(name.removeprefix("./"))]
    with_suffix = [(key, suffix.removesuffix(".gz")) for key, suffix in visible if suffix]
    samples = [(key, {suffix for _, suffix in members}) for key, members in groupby(with_suffix, itemgetter(0))]
    if len(names) >= _SNIFFED_MEMBERS and len(samples) > 1:
        samples.pop()  # The last may have members that were not read.
    return dict(samples)


def _scan(
    store: Store,
    options: SourceOptions,
    shard: File,
    defers_reads: bool,
    hidden: HiddenSamples | None = None,
    where: IndexFilter | None = None,
    indexes: Sequence[IndexBeside] = (),
    arrays: Sequence[str] = (),
) -> Generator[Record | Counter[str]]:
    """The shard's records, and then its notes. With `defers_reads`, a large member is read when its record loads."""
    shown = store.describe(shard.name)
    store = store.pinned(shard)
    reading = Reading.of(options)
    if options.labels == "none":
        reading = replace(reading, label_column="none")
    companions = [name for name in (options.conditioning, options.mask, *(options.reference or ())) if name]

    def reader(tar: TarReader, member: TarMember) -> Read:
        small = _SMALL_PICTURE if is_picture(member.name.lower()) else _SMALL_MEMBER
        if defers_reads and not tar.compressed and member.size > small:
            return partial(read_span, store, shard.name, member.offset, member.size)
        return read_now(tar, member, shard.size)

    columns = columns_of_shard(indexes, shard.name, reading)  # Damage to these is not damage to the shard.
    take = where.for_shard(shard) if where else None
    count = 0
    notes: Counter[str] = Counter()
    try:
        with store.open(shard.name) as file:
            tar = TarReader(file, shown, options.name_encoding)
            samples = ShardSamples(tar, partial(reader, tar), shown, reading, companions)
            notes = samples.notes
            for found in samples:
                count += 1
                sample = take(found) if take else found
                if sample is None:
                    notes["samples left out by --where"] += 1
                    continue
                if isinstance(sample, ShardSample):
                    if hidden and hidden.hides(shard.name, sample):
                        notes["samples left out, which `remove` has hidden in their shards"] += 1
                        continue
                    for suffix in _CAMERA_RECORDS.intersection(sample.others):
                        del sample.others[suffix]
                        notes[f"{suffix} members dropped, which may say where a photo was taken"] += 1
                yield _record(shard, sample, columns, arrays, options)
    except DamagedError as error:
        cause = str(error).removeprefix(shown)
        yield Record.rejected(shard.name, Rejected("damaged shard", f"after {count:,} samples, it{cause}"))
    yield notes


def _record(
    shard: File,
    sample: ShardSample | BadSample,
    columns: Sequence[ShardColumns],
    arrays: Sequence[str],
    options: SourceOptions,
) -> Record:
    if isinstance(sample, ShardSample) and sample.image:
        stamp = shard.stamp
        for some in columns:
            sample, added_stamp = some.fold(sample)
            stamp += added_stamp
        assert sample.image
        described = sample.described._replace(record={})  # A waiting record need not hold the whole JSON.
        load = partial(_load, sample.image, sample.others, described)
        if options.reference:
            load = partial(_with_members_as_references, load, options.reference, options.optional_references)
            stamp += f" {options.reference} {options.optional_references}"
        if columns:
            load = partial(_with_arrays, load, columns[-1].arrays(sample, arrays))
        size = sample.image.size + sum(member.size for member in sample.others.values())
        path, label = f"{shard.name}/{sample.path}", sample.described.label
        return Record(path, stamp, load, size, label, is_position=is_sample_number(sample.key))
    bad = sample if isinstance(sample, BadSample) else sample.no_image()
    return Record.rejected(f"{shard.name}/{bad.path}", bad.rejected)


def _load(image: Member, others: Mapping[str, Member], described: Description) -> Content:
    members = {suffix: member.content() for suffix, member in others.items()}
    members |= {suffix: json_without_places(data) for suffix, data in members.items() if suffix.endswith(".json")}
    return Content(image.content(), described.captions, members, described.metadata, described.original_size)


def _with_members_as_references(load: Callable[[], Content], names: Sequence[str], are_optional: bool) -> Content:
    content = load()
    members, references = dict(content.members), []
    for given in names:
        named = members_named(given, filter(is_picture, members))
        if not named and not are_optional:
            raise none_found(given)
        references += [members.pop(suffix) for suffix in in_numeric_order(named, 0, given)]
    return replace(content, members=members, references=references)


def _with_arrays(load: Callable[[], Content], read_arrays: Callable[[], Mapping[str, bytes]]) -> Content:
    content, arrays = load(), read_arrays()
    return replace(content, members={**content.members, **arrays}, added=tuple(arrays))
