"""One of our own datasets, to reshard, merge, filter or slim. Samples keep their keys.

Its columns are folded in: a sample comes with its added arrays as members, its added values as metadata, and its
replaced captions.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardwriter.errors import DatasetError, OptionError, Rejected
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.described import Described, describe_ours, with_added
from shardwriter.format.fields import field_of
from shardwriter.format.index import Index, member_columns
from shardwriter.format.manifest import Manifest
from shardwriter.format.metadata_keys import indexable_types, known_types
from shardwriter.format.names import MANIFEST, MARKER
from shardwriter.format.needs import has_references
from shardwriter.format.references import REFERENCES_MEMBER, unpack_files
from shardwriter.format.resolutions import ordinary, resolutions_in, sample_at
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL, Sample, string_code
from shardwriter.format.shard_writer import shuffle_rank
from shardwriter.format.stored_samples import Row, StoredShard, read_members
from shardwriter.format.where import Filter
from shardwriter.options import BuildOptions, SourceOptions
from shardwriter.sources.source import Content, Finished, Record, Source, digest_of
from shardwriter.storage import Store

_DATASETS_NAMED = 3  # in a message


class OwnSource(Source):
    kind = "shardwriter dataset"
    paths_may_repeat = False
    follows = frozenset(["where"])

    def __init__(self, name: str, dataset: StoredDataset, options: SourceOptions) -> None:
        super().__init__(name)
        manifest = dataset.manifest
        self.dataset = dataset.for_scanning()
        self.remote = dataset.shards.remote
        self.classes = dict(zip(manifest.class_ids, manifest.class_names))
        self.metadata_types = indexable_types(known_types(dataset))
        self.members = list(dict.fromkeys([*manifest.members, *dataset.added_members]))
        self.has_references = has_references(manifest)
        self.total = None if options.where else manifest.samples
        self._where = Filter.parse(options.where, dataset) if options.where else None

        # A few other options of a build bear on this source. Opened alone, it has their defaults.
        build = options if isinstance(options, BuildOptions) else BuildOptions()
        self._seed = build.seed
        # A record's path is its key, unless a filter needs the path in the first source, which costs a read.
        self.needs_paths = bool(build.include or build.exclude or build.repeats)
        if build.class_captions:
            raise OptionError(f"{name} is one of our datasets, whose captions stay as they are: drop --class-captions")

    def records(self, members: Collection[str] | None = None) -> Iterator[Record]:
        """Their content has only these members, or all of them."""
        if members is None:
            members = self.members
        for shard in range(len(self.dataset.table.shards)):
            yield from self._records_of(shard, members)

    def _records_of(self, number: int, members: Collection[str]) -> Iterator[Record]:
        store, index = self.dataset.shards, self.dataset.index(number)
        rows, keys, resolutions = index.rows, index.keys(), self.dataset.manifest.resolutions
        positions = list(range(len(rows)))
        if self._where:
            positions = np.flatnonzero(self._where.mask(self.dataset.shard_values(number, index))).tolist()
        if not positions:
            return
        shard = StoredShard.read(self.dataset, number, index)
        mean_size = int(self.dataset.table.shards["size"][number]) // len(rows)
        checksums = rows[[member_columns(member).checksum for member in index.members]].tolist()
        # Undoing the grouping by bucket keeps a smaller shard from holding one bucket alone.
        for at in sorted(positions, key=lambda at: shuffle_rank(keys[at], self._seed)):
            row = Row(shard, at).alone()
            yield Record(
                path=_first_path(store, row.shard.index) if self.needs_paths else keys[at],
                stamp=str(checksum((repr(checksums[at]) + row.added_stamp()).encode())),
                load=partial(_load, store, self.dataset.indexes, row, members, resolutions, self.has_references),
                size=mean_size,
                label=self._class_of(int(rows["label"][at])),
                repeats=int(rows["repeats"][at]),
                key=keys[at],
            )

    def _class_of(self, label: int) -> int | str | None:
        """The class's id, where the dataset has one for this number."""
        if label == NO_LABEL:
            return None
        class_ids = self.dataset.manifest.class_ids
        return class_ids[label] if label < len(class_ids) else label


def refuse_datasets_inside(store: Store, files: Iterable[str], advice: str) -> None:
    """Read as other people's shards, their samples would lose their keys, and their splits would be merged."""
    folders = sorted(name.removesuffix(f"/{MANIFEST}") for name in files if name.endswith(f"/{MANIFEST}"))
    ours = [store.describe(folder) for folder in folders if is_ours(store.below(folder))]
    if not ours:
        return
    shown = ", ".join(ours[:_DATASETS_NAMED])
    if len(ours) > _DATASETS_NAMED:
        shown += " and more"
    raise OptionError(f"{store} holds datasets that shardwriter built ({shown}): {advice}")


def is_ours(store: Store) -> bool:
    if store.stat(MARKER):
        return True
    try:
        return store.stat(MANIFEST) is not None and not StoredDataset.at(store).manifest.foreign
    except DatasetError:
        return False


def has_original(manifest: Manifest, source_codes: np.ndarray) -> np.ndarray:
    """For rows of a dataset's ledgers, whether the digest is the original image's, and not another dataset's copy's."""
    others = [string_code(name) for name, kind in manifest.sources.items() if kind != OwnSource.kind]
    return np.isin(source_codes, np.array(others, np.uint64))


def digest_of_stored(checksums: Sequence[int]) -> bytes:
    """What a build from one of our datasets takes for the digest of a sample's image."""
    return digest_of(np.array(checksums, "<u8").tobytes())


def digest_of_row(index: Index, row: int) -> bytes:
    """The stored checksum stands for the image, which need not be read. Without an image, all members stand for it."""
    telling = [member for member in index.members if member in IMAGE_MEMBERS] or index.members
    return digest_of_stored([index.checksums(member)[row] for member in telling])


def _first_path(store: Store, index: Index) -> str:
    """The path that the index's only sample had in the source that it was first built from."""
    return str(json.loads(index.read_sample(store, 0, ["json"]).members["json"])["source"])


def _load(
    shards: Store, parts: Store, row: Row, wanted: Collection[str], resolutions: Sequence[int], has_references: bool
) -> Content:
    """`row` is alone. The caption and the label are not read, since the JSON and the index have them too."""
    index = row.shard.index
    sample = read_members(shards, parts, row, [member for member in wanted if member not in ("txt", "cls")])
    members = sample.members
    for member in ordinary(wanted, resolutions):
        if member not in index.members and member not in members:
            field = field_of(member)
            raise Rejected(f"no {field}", f"`add` could not encode its {field}; --drop {field} keeps the sample")
    described = with_added(describe_ours(json.loads(members.pop("json"))), row.added_values())
    digest = digest_of_row(index, 0)
    if not resolutions:
        return _content(sample, described, digest, has_references)
    by_resolution = {
        resolution: _content(sample_at(sample, resolution, resolutions), described, digest, has_references)
        for resolution in resolutions_in(sample.more_facts)
    }
    largest = by_resolution[max(by_resolution)]
    assert largest.finished
    return replace(largest, finished=largest.finished._replace(by_resolution=by_resolution))


def _content(sample: Sample, described: Described, digest: bytes, has_references: bool) -> Content:
    members = sample.members
    image = next((members.pop(member) for member in IMAGE_MEMBERS if member in members), b"")
    finished = Finished(sample.facts, digest, described.source, more_facts=sample.more_facts)
    packed = members.pop(REFERENCES_MEMBER, None) if has_references else None
    references = None if packed is None else list(unpack_files(packed).values())
    return Content(image, described.captions, members, described.metadata, finished=finished, references=references)
