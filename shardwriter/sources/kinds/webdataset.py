"""Other people's WebDataset shards, such as img2dataset's."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice

from shardwriter.errors import DamagedError, Rejected
from shardwriter.format.foreign import LABEL_MEMBERS, Description, Reading, json_without_places
from shardwriter.format.tar_reader import TarMember, TarReader
from shardwriter.options import SourceOptions
from shardwriter.parallel import map_on_threads
from shardwriter.sources.kinds.shard_samples import BadSample, Member, ShardSample, ShardSamples, is_picture, split_name
from shardwriter.sources.source import Content, MapFiles, Record, Source, in_order
from shardwriter.sources.splits import files_of_split
from shardwriter.sources.trees.tar import read_now, read_span
from shardwriter.sources.trees.tree import Read
from shardwriter.storage import File, Store
from shardwriter.storage.hidden import is_hidden_path

_SNIFFED_MEMBERS = 60
_CAMERA_RECORDS = frozenset(["exif", "xmp", "exif.json"])
_SMALL_PICTURE, _SMALL_MEMBER = 4 << 10, 64 << 10  # up to these sizes, reading at once beats coming back for it


class WebDatasetSource(Source):
    def __init__(self, name: str, store: Store, shards: Sequence[File], options: SourceOptions) -> None:
        super().__init__(name)
        self._store, self._options = store, options
        by_name = {shard.name: shard for shard in shards}
        names, self.split = files_of_split(sorted(by_name), options.split, name)
        self._every_shard = shards
        self._other_splits = sorted(by_name.keys() - set(names))
        self._shards = [by_name[one] for one in names]
        self.kind = f"WebDataset of {len(names):,} shard{'s' * (len(names) > 1)}"
        self.notes[f"shards outside the split {self.split}"] = len(shards) - len(names)
        self.paths_may_repeat = False

    def other_paths(self) -> list[str]:
        return self._other_splits

    def records(self) -> Iterator[Record]:
        if self._options.labels != "none" and self._has_named_labels():
            labels = labels_in(self._store, self._every_shard, self._options)
            self.classes = {name: name for name in in_order(labels)}
        return self._stream()

    def _has_named_labels(self) -> bool:
        named = self._options.label_column
        if named == "none":
            return False
        if not named and all(
            suffixes.isdisjoint(LABEL_MEMBERS) for suffixes in sniff(self._store, self._shards).values()
        ):
            return False
        with closing(_scan(self._store, self._options, True, self._shards[0])) as found:
            return any(
                isinstance(one, Record) and isinstance(one.label, str) for one in islice(found, _SNIFFED_MEMBERS)
            )

    def spread(self, stream: Iterator[Record], map_files: MapFiles) -> Iterator[Record]:
        return self._stream(map_files)

    def _stream(self, map_files: MapFiles | None = None) -> Iterator[Record]:
        # On a cluster the images are left where they are, for its workers to read.
        scan = partial(_scan, self._store, self._options, map_files is not None or not self._store.remote)
        for found in chain.from_iterable((map_files or map)(scan, self._shards)):
            if isinstance(found, Record):
                yield found
            else:
                self.notes.update(found)


def labels_in(store: Store, shards: Sequence[File], options: SourceOptions) -> set[str]:
    """Names are numbered in sorted order over every split, so that all splits number their classes alike."""

    def of_shard(shard: File) -> set[str]:
        found = _scan(store, options, True, shard)
        return {str(one.label) for one in found if isinstance(one, Record) and one.label is not None}

    return set().union(*map_on_threads(of_shard, shards, 8 if store.remote else 1))


def sniff(store: Store, shards: Sequence[File]) -> dict[str, set[str]]:
    """The suffixes of each of the first samples, by key."""
    names: list[str] = []
    for shard in shards:
        with store.open(shard.name) as file, suppress(DamagedError):  # that is reported when it is read
            for member in islice(TarReader(file, shard.name), _SNIFFED_MEMBERS):
                names.append(member.name)
        if len(names) > 2:
            break
    named = [split_name(name) for name in names if not is_hidden_path(name.removeprefix("./"))]
    groups = [
        (key, {suffix.removesuffix(".gz") for _, suffix in members})
        for key, members in groupby((pair for pair in named if pair[1]), lambda pair: pair[0])
    ]
    return dict(groups[:-1] if len(names) >= _SNIFFED_MEMBERS and len(groups) > 1 else groups)


def _scan(store: Store, options: SourceOptions, by_range: bool, shard: File) -> Generator[Record | Counter[str]]:
    """The shard's records, and then its notes."""
    store, where, count = store.pinned(shard), store.describe(shard.name), 0
    reading = Reading.of(options)
    if options.labels == "none":
        reading = replace(reading, label_column="none")

    companions = [name for name in (options.conditioning, options.mask) if name]

    def reader(tar: TarReader, member: TarMember) -> Read:
        small = _SMALL_PICTURE if is_picture(member.name.lower()) else _SMALL_MEMBER
        if by_range and not tar.compressed and member.size > small:
            return partial(read_span, store, shard.name, member.offset, member.size)
        return read_now(tar, member, shard.size)

    notes: Counter[str] = Counter()
    try:
        with store.open(shard.name) as file:
            tar = TarReader(file, where, options.name_encoding)
            samples = ShardSamples(tar, partial(reader, tar), where, reading, companions)
            notes = samples.notes
            for sample in samples:
                count += 1
                if isinstance(sample, ShardSample):
                    for suffix in _CAMERA_RECORDS.intersection(sample.others):
                        del sample.others[suffix]
                        notes[f"{suffix} members dropped, which may say where a photo was taken"] += 1
                yield _record(shard, sample)
    except DamagedError as error:
        cause = str(error).removeprefix(where)
        yield Record.rejected(shard.name, Rejected("damaged shard", f"after {count:,} samples, it{cause}"))
    yield notes


def _record(shard: File, sample: ShardSample | BadSample) -> Record:
    if isinstance(sample, ShardSample) and sample.image:
        load = partial(_load, sample.image, sample.others, sample.described._replace(record={}))
        size = sample.image.size + sum(member.size for member in sample.others.values())
        return Record(f"{shard.name}/{sample.path}", shard.stamp, load, size, sample.described.label)
    bad = sample if isinstance(sample, BadSample) else sample.no_image()
    return Record.rejected(f"{shard.name}/{bad.path}", bad.rejected)


def _load(image: Member, others: Mapping[str, Member], described: Description) -> Content:
    members = {suffix: member.content() for suffix, member in others.items()}
    members |= {suffix: json_without_places(data) for suffix, data in members.items() if suffix.endswith(".json")}
    return Content(image.content(), described.captions, members, described.metadata, described.original_size)
