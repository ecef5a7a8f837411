"""Opens the datasets and sets up the stages that a `Loader` and a `Dataset` share.

    plan/     the mix says how many samples are selected from each shard and bucket
    io/       the reader turns planned samples into checked bytes
    decode/   the schema says which fields a batch has, and the assembler makes them from those bytes

A `Loader` adds an order, ranks and prefetching to these. A `Dataset` asks them for single samples.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.imaging.geometry import Geometry
from shardwriter.loaders.config import DataConfig
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.io.disk_cache import DiskCache
from shardwriter.loaders.io.downloader import Downloader
from shardwriter.loaders.io.index_cache import IndexCache, read_index
from shardwriter.loaders.io.locate import Locator
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.io.reader import Reader
from shardwriter.loaders.plan.mix import Mix
from shardwriter.loaders.plan.selection import Selection
from shardwriter.loaders.transforms.adapters import as_transform


class Pipeline:
    """Making one checks the keywords against the data, so that a mistake shows before the first batch."""

    def __init__(self, config: DataConfig) -> None:
        self.seed = config.seed
        self.weights = config.weights
        self._selection = selection = Selection.of(config)
        # These first reads wait out no outage, so that a wrong address fails soon.
        self._datasets = [StoredDataset.open(one, config.storage_options, config.index) for one in config.locations]
        if selection.geometry:
            _check_images_are_stored(self._datasets)
        disk_cache = _disk_cache(config, self._datasets)
        with waiting_out(self._datasets, config.retry_seconds) as datasets:
            self.mix = Mix(datasets, config.weights, selection, partial(read_index, disk_cache=disk_cache))

        self.schema, self.assembler = _decoding(config, self._datasets, self.mix.any_size, selection.geometry)
        index_cache = IndexCache(self._datasets, self.mix, selection, self._members_to_read(), disk_cache)
        self.reader = Reader(
            datasets=self._datasets,
            mix=self.mix,
            locator=Locator(self.mix, index_cache, self.assembler, config.seed),
            downloader=Downloader(config.read_through),
            disk_cache=disk_cache,
            flipped_fields=self.assembler.flipped_fields,
            retry_seconds=config.retry_seconds,
        )

    @property
    def class_names(self) -> list[str]:
        """The first dataset's. The schema refuses to mix labels whose class names differ."""
        return list(self._datasets[0].manifest.class_names)

    def settings(self) -> dict[str, Any]:
        """What decides which samples an epoch has, for a saved state.

        A dataset goes by the checksum of its shard table, so a state fits a copy of it anywhere.
        """
        checksums = " ".join(dataset.manifest.files[dataset.manifest.table] for dataset in self._datasets)
        return {"dataset": checksums, "weights": self.weights, "seed": self.seed, **self._selection.settings()}

    def _members_to_read(self) -> list[dict[str, str]]:
        """For each dataset, the member behind each field that may be read. `txt` and `json` go by their own names."""
        fields = [*self.assembler.reads, *self.assembler.flipped_fields.values()]
        return [{field: members.get(field, field) for field in fields} for members in self.schema.members]


def _check_images_are_stored(datasets: Sequence[StoredDataset]) -> None:
    for dataset in datasets:
        if "image" not in dataset.manifest.fields:
            raise OptionError(
                f"size= and buckets= fit the field 'image', which {dataset.shards} does not have: leave them out, "
                f"or index the shards with --image-column. It has {', '.join(dataset.manifest.fields)}"
            )


def _disk_cache(config: DataConfig, datasets: Sequence[StoredDataset]) -> DiskCache | None:
    if config.cache_dir is None:
        return None
    in_use: set[int] = set()
    for dataset in datasets:
        in_use.update(dataset.table.shards["checksum"].tolist())
        in_use.update(dataset.table.shards["index_checksum"].tolist())
    return DiskCache(config.cache_dir, config.cache_size, in_use)


def _decoding(
    config: DataConfig, datasets: Sequence[StoredDataset], any_size: bool, geometry: Geometry | None
) -> tuple[Schema, Assembler]:
    """The schema once every transform has had its say, and the assembler that follows it."""
    schema = Schema(datasets, config.fields, any_size)
    if geometry:
        schema.refuse_spatial("size= or buckets=", "which has the stored size")
    transforms = [as_transform(one) for one in config.transforms]
    for transform in transforms:
        transform.check(schema)
    schema.check()
    return schema, Assembler(schema, transforms, geometry, [dataset.manifest for dataset in datasets])
