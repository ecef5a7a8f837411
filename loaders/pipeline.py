"""What a Loader and a Dataset share: the opened data, the selection, and how a batch is made."""

from functools import partial
from typing import Any

from shardwriter.errors import OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders.config import DataConfig
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.io.disk_cache import Cache
from shardwriter.loaders.io.downloader import Link
from shardwriter.loaders.io.index_cache import Rows, read_index
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.plan.mix import View
from shardwriter.loaders.plan.selection import Selection
from shardwriter.loaders.transforms.adapters import as_transform


class Feed:
    def __init__(self, config: DataConfig) -> None:
        self.selection = Selection.of(config)
        self.seed, self.retry_seconds, self.weights = config.seed, config.retry_seconds, config.weights
        # These first reads wait out no outage, so that a wrong address fails soon.
        self.datasets = [StoredDataset.open(one, config.storage_options, config.index) for one in config.locations]
        for dataset in self.datasets:
            if self.selection.geometry and "image" not in dataset.manifest.fields:
                raise OptionError(
                    f"size= and buckets= fit the field 'image', which {dataset.shards} does not have: leave them out, "
                    f"or index the shards with --image-column. It has {', '.join(dataset.manifest.fields)}"
                )
        self.remote = any(dataset.shards.remote or dataset.indexes.remote for dataset in self.datasets)
        self.link = Link(config.read_through)
        self.cache = None
        if config.cache_dir is not None:
            tables = [dataset.table.shards for dataset in self.datasets]
            in_use = {
                value for table in tables for name in ("checksum", "index_checksum") for value in table[name].tolist()
            }
            self.cache = Cache(config.cache_dir, config.cache_size, in_use)
        with waiting_out(self.datasets, self.retry_seconds) as patient:
            self.view = View(patient, self.weights, self.selection, partial(read_index, cache=self.cache))

        self.schema = Schema(self.datasets, config.fields, self.view.any_size)
        if self.selection.geometry:
            self.schema.refuse_spatial("size= or buckets=", "which has the stored size")
        steps = [as_transform(one) for one in config.transforms]
        for transform in steps:
            transform.check(self.schema)
        self.schema.check()
        self.assembler = Assembler(self.schema, steps, self.selection.geometry, [one.manifest for one in self.datasets])
        indexed = [*self.assembler.reads, *self.assembler.flipped_fields.values()]
        members = [{field: some.get(field, field) for field in indexed} for some in self.schema.members]
        self.rows = Rows(self.datasets, self.view, self.selection, members, self.cache)

    def settings(self) -> dict[str, Any]:
        """What decides which samples an epoch has, wherever they are stored."""
        tables = " ".join(dataset.manifest.files[dataset.manifest.table] for dataset in self.datasets)
        return {"dataset": tables, "weights": self.weights, "seed": self.seed, **self.selection.settings()}
