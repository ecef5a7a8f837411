"""Sets up the stages that a `Loader` and a `Dataset` share, for one version of each dataset.

    plan/     the mix says how many samples are selected from each shard and bucket
    io/       the reader turns planned samples into checked bytes
    decode/   the schema says which fields a batch has, and the assembler makes them from those bytes

A `Loader` adds an order, ranks and prefetching to these. A `Dataset` asks them for single samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.fields import Field, Kind
from shardwriter.format.opened_version import OpenedVersion
from shardwriter.format.resolutions import prefix_of
from shardwriter.loaders.added_geometry import fields_made_with, geometry_of_fields, refuse_without_geometry
from shardwriter.loaders.config import DataConfig
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.io.cached_dataset import CachedDataset
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.io.downloader import Downloader
from shardwriter.loaders.io.index_cache import IndexCache
from shardwriter.loaders.io.keys import KeyFinder
from shardwriter.loaders.io.locate import Locator
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.io.reader import Reader
from shardwriter.loaders.io.removed import Substitutes
from shardwriter.loaders.io.shard_rows import RowMaker
from shardwriter.loaders.plan.bucket import NO_RESOLUTION
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.plan.selection import Selection
from shardwriter.loaders.transforms.adapters import as_transform


class Pipeline:
    """Making one checks the keywords against the data, so that a mistake shows before the first batch.

    Attributes:
        aligned: Whether it is read in the order of `align_ranks=True`.
        offered_resolutions: Those that the datasets have, whether or not any sample is selected at them.
        versions: The version of each dataset that it reads.
        has_removed: Whether any of those may have samples that were removed later.
    """

    def __init__(
        self, config: DataConfig, opened: Sequence[OpenedVersion], random_access: bool = False, aligned: bool = False
    ) -> None:
        self.config = config
        self.aligned = aligned
        self.versions = [one.dataset.manifest.dataset_version for one in opened]
        self.has_removed = any(one.removals for one in opened)
        disk_cache = _disk_cache(config, [one.dataset for one in opened])
        self.datasets = datasets = [CachedDataset.around(one.dataset, disk_cache) for one in opened]

        self._given_selection = selection = Selection.of(config)
        if selection.geometry is None:
            selection = replace(selection, geometry=geometry_of_fields(datasets, config.fields))
        self.takes_geometry_from_fields = selection.geometry != self._given_selection.geometry
        if selection.geometry:
            _check_images_are_stored(datasets)
        offered = [replace(selection, resolutions=None).resolutions_of(dataset.manifest) for dataset in datasets]
        self.offered_resolutions = {one for its_own in offered for one in its_own or [NO_RESOLUTION]}
        if config.resolutions:
            _check_resolutions(datasets, offered, config.resolutions)
        with waiting_out(datasets, config.retry_seconds) as patient:
            self.mix = mix = Mix(patient, config.weights, selection)
            self.schema, self.assembler = _decoding(config, datasets, mix.any_size, selection, random_access)
            members = self._members_to_read()
            column_bytes = [_column_bytes(dataset, fields) for dataset, fields in zip(patient, members)]
            _read_part_tables(patient, self.assembler.added.names)

        removals = [one.removals for one in opened]
        row_maker = RowMaker(datasets, removals, selection, members, self.assembler.added)
        index_cache = IndexCache(mix, row_maker, disk_cache, random_access, aligned)
        substitutes = Substitutes(mix, index_cache) if self.has_removed else None
        self.reader = Reader(
            datasets=datasets,
            mix=mix,
            locator=Locator(mix, index_cache, substitutes, row_maker.columns, self.assembler, config.seed),
            key_finder=KeyFinder(mix, index_cache),
            downloader=Downloader(config.read_through),
            disk_cache=disk_cache,
            sample_bytes=mix.sample_bytes + np.array(column_bytes),
            flipped_fields=self.assembler.flipped_fields,
            retry_seconds=config.retry_seconds,
        )

    @property
    def class_names(self) -> list[str]:
        """The first dataset's. The schema refuses to mix labels whose class names differ."""
        return list(self.datasets[0].manifest.class_names)

    def settings(self) -> dict[str, Any]:
        """What decides which samples an epoch has, for a saved state."""
        given = {"dataset": table_checksums(self.datasets), "weights": self.config.weights, "seed": self.config.seed}
        return given | self._given_selection.settings()

    def _members_to_read(self) -> list[dict[str, Field]]:
        """For each dataset, the fields whose members may be read. `txt` and `json` go by their own names."""
        names = [*self.assembler.reads, *self.assembler.flipped_fields.values()]
        return [
            {name: fields.get(name) or Field(name, Kind.BYTES, member=name) for name in names}
            for fields in self.schema.with_members
        ]


def table_checksums(datasets: Sequence[StoredDataset]) -> str:
    """A state knows datasets by these, so that it fits a copy of them anywhere."""
    return " ".join(dataset.manifest.files[dataset.manifest.table] for dataset in datasets)


def _check_images_are_stored(datasets: Sequence[StoredDataset]) -> None:
    for dataset in datasets:
        if "image" not in dataset.manifest.fields:
            raise OptionError(
                f"size= and buckets= fit the field 'image', which {dataset.shards} does not have: leave them out, "
                f"or index the shards with --image-column. It has {', '.join(dataset.manifest.fields)}"
            )


def _check_resolutions(datasets: Sequence[StoredDataset], offered: list[list[int]], wanted: Sequence[int]) -> None:
    """Some dataset must have each of `resolutions=`, and none may be left without a sample."""
    if not any(offered):
        raise OptionError(
            f"resolutions= chooses among those of a dataset, and {datasets[0].shards} has none: build it with "
            "--resolutions, or name in fields= a latent that was added with them"
        )
    lacking = set(wanted).difference(*offered)
    for dataset, its_own in zip(datasets, offered):
        if its_own and (lacking or set(wanted).isdisjoint(its_own)):
            raise OptionError(
                f"resolutions= names {min(lacking or wanted)}, and {dataset.shards} has "
                f"{', '.join(map(str, its_own))}: choose among those"
            )


def _refuse_unrepeated(datasets: Sequence[StoredDataset], selection: Selection, schema: Schema) -> None:
    """A field that is laid out like the image fits only the largest resolution, unless it is stored for each."""
    for dataset, fields in zip(datasets, schema.with_members):
        manifest = dataset.manifest
        smaller = [one for one in selection.resolutions_of(manifest) if one != manifest.resolutions[-1]]
        stored = {*manifest.members, *dataset.added_members}
        for name in schema.spec().spatial_fields if smaller else ():
            if name in fields and f"{prefix_of(smaller[0])}{fields[name].member}" not in stored:
                schema.refuse([name], f"the resolution {smaller[0]}", "which is stored only once for each sample")


def _disk_cache(config: DataConfig, datasets: Sequence[StoredDataset]) -> DiskCache | None:
    if config.cache_dir is None:
        return None
    in_use: set[int] = set()
    for dataset in datasets:
        in_use.update(dataset.table.shards["checksum"].tolist())
        in_use.update(dataset.table.shards["index_checksum"].tolist())
    return DiskCache(config.cache_dir, config.cache_size, in_use)


def _column_bytes(dataset: StoredDataset, members: dict[str, Field]) -> float:
    """The mean stored size of a sample in the parts that these members are read from."""
    columns = {field.column for field in members.values() if field.column}
    return sum(part.size for column in columns for part in dataset.parts(column).values()) / dataset.manifest.samples


def _read_part_tables(datasets: Sequence[StoredDataset], added_names: Sequence[str]) -> None:
    """The datasets keep them. Otherwise every thread and worker process would read its own at the first batch."""
    for dataset in datasets:
        for name in dataset.added_fields.keys() & added_names:
            dataset.parts(dataset.added_fields[name].name)


def _decoding(
    config: DataConfig, datasets: Sequence[StoredDataset], any_size: bool, selection: Selection, by_sample: bool
) -> tuple[Schema, Assembler]:
    """The schema once every transform has had its say, and the assembler that follows it."""
    geometry = selection.geometry
    has_resolutions = any(selection.resolutions_of(dataset.manifest) for dataset in datasets)
    schema = Schema(datasets, config.fields, any_size, has_resolutions, config.text_padding == "longest")
    if geometry:
        schema.will_fit(fields_made_with(datasets, geometry), by_keyword=bool(config.size or config.buckets))
    transforms = [as_transform(one) for one in config.transforms]
    for transform in transforms:
        transform.check(schema)
    schema.check()
    if not geometry:
        refuse_without_geometry(datasets, schema.spec().loaded)
        _refuse_unrepeated(datasets, selection, schema)
    return schema, Assembler(schema, transforms, geometry, datasets, by_sample)
