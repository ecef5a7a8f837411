"""One of our own datasets, to reshard, merge, filter or slim. Samples keep their keys."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from shardwriter.errors import DatasetError, OptionError
from shardwriter.format.checksum import checksum
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index, member_columns
from shardwriter.format.names import MANIFEST, MARKER
from shardwriter.format.sample import IMAGE_MEMBERS, NO_LABEL, user_metadata
from shardwriter.format.shard_writer import shuffle_rank
from shardwriter.format.where import compile_where
from shardwriter.options import BuildOptions, SourceOptions
from shardwriter.sources.source import Content, Finished, Record, Source, digest_of
from shardwriter.storage import Store


class OwnSource(Source):
    kind = "shardwriter dataset"
    paths_may_repeat = False

    def __init__(self, name: str, dataset: StoredDataset, options: SourceOptions) -> None:
        super().__init__(name)
        if not isinstance(options, BuildOptions):
            options = BuildOptions(where=options.where)
        manifest = dataset.manifest
        self.dataset, self.remote, self._options = dataset.for_scanning(), dataset.shards.remote, options
        self.classes = dict(zip(manifest.class_ids, manifest.class_names))
        self.metadata_types = manifest.metadata
        self.total = None if options.where else manifest.samples
        self._where = compile_where(options.where, manifest) if options.where else None
        self.needs_paths = bool(options.include or options.exclude)
        if options.class_captions:
            raise OptionError(f"{name} is one of our datasets, whose captions stay as they are: drop --class-captions")

    def records(self, members: Collection[str] | None = None) -> Iterator[Record]:
        """Their content has only these members, or all of them."""
        members = self.dataset.manifest.members if members is None else members
        dataset, ids = self.dataset, self.dataset.manifest.class_ids
        for shard in range(len(dataset.table.shards)):
            index = dataset.index(shard)
            rows = index.rows if self._where is None else index.rows[self._where(index.rows)]
            checksums = rows[[member_columns(member)[2] for member in index.members]].tolist()
            size = int(dataset.table.shards["size"][shard]) // len(index.rows)
            keys = [key.decode() for key in rows["key"].tolist()]
            # Undoing the grouping by bucket keeps a smaller shard from holding one bucket alone.
            for at in sorted(range(len(rows)), key=lambda at: shuffle_rank(keys[at], self._options.seed)):
                one, label = replace(index, rows=rows).only(at), int(rows["label"][at])
                path = (
                    _described(one.read_sample(dataset.shards, 0, ["json"]).members)["source"]
                    if self.needs_paths
                    else keys[at]
                )
                named = None if label == NO_LABEL else ids[label] if label < len(ids) else label
                load = partial(_load, dataset.shards, one, members)
                yield Record(
                    path,
                    f"{checksum(repr(checksums[at]).encode())}",
                    load,
                    size,
                    named,
                    int(rows["repeats"][at]),
                    keys[at],
                )


def refuse_datasets_inside(store: Store, files: Iterable[str], advice: str) -> None:
    """Read as other people's shards, their samples would lose their keys, and their splits would be merged."""
    folders = sorted(name.removesuffix(MANIFEST).rstrip("/") for name in files if name.endswith("/" + MANIFEST))
    if ours := [store.describe(folder) for folder in folders if is_ours(store.below(folder))]:
        shown = ", ".join(ours[:3]) + (" and more" if len(ours) > 3 else "")
        raise OptionError(f"{store} holds datasets that shardwriter built ({shown}): {advice}")


def is_ours(store: Store) -> bool:
    if store.stat(MARKER):
        return True
    try:
        return store.stat(MANIFEST) is not None and not StoredDataset.at(store).manifest.foreign
    except DatasetError:
        return False


def _described(members: Mapping[str, bytes]) -> dict[str, str]:
    return dict(json.loads(members["json"]))


def _load(store: Store, index: Index, wanted: Collection[str]) -> Content:
    sample = index.read_sample(store, 0, [member for member in wanted if member not in ("txt", "cls")])
    members, described = sample.members, json.loads(sample.members.pop("json"))
    image = next((members.pop(member) for member in IMAGE_MEMBERS if member in members), b"")
    pixels = [member for member in index.members if member in IMAGE_MEMBERS] or index.members
    digest = digest_of(np.array([index.rows[member_columns(member)[2]][0] for member in pixels]).tobytes())
    captions = list(filter(None, described["captions"]))
    return Content(
        image, captions, members, user_metadata(described), None, Finished(sample.facts, digest, described["source"])
    )
