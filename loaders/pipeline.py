"""What a Loader and a Dataset share: the opened data, the selection, and how a batch is made."""

import inspect
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError, did_you_mean
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders.decode.assemble import Assembler
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.io.disk_cache import Cache
from shardwriter.loaders.io.downloader import Link
from shardwriter.loaders.io.index_cache import Rows, read_index
from shardwriter.loaders.io.outages import waiting_out
from shardwriter.loaders.plan.mix import View
from shardwriter.loaders.plan.selection import Selection
from shardwriter.loaders.transforms.adapters import as_transform
from shardwriter.storage import Location

Data = Location | Sequence[Location] | Mapping[Any, float]
"""One dataset, a list of them to be read as one, or a dict of datasets and their weights."""


class Feed:
    def __init__(
        self,
        data: Data,
        *,
        fields: Sequence[str] | None = None,
        transforms: Sequence[Any] = (),
        seed: int = 0,
        index: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str = "50GB",
        read_through: int | str | None = None,
        retry_seconds: float = 600,
        **choosing: Any,
    ) -> None:
        known = [*inspect.signature(Feed).parameters, *inspect.signature(Selection.parse).parameters]
        for name in choosing.keys() - known:
            hint = " (threads are workers=, and worker processes are processes=)" if name == "num_workers" else ""
            raise OptionError(f"there is no keyword {name!r}{hint or did_you_mean(name, known)}")
        self.selection = Selection.parse(**choosing)
        self.seed = values.checked("seed", seed, values.whole(-(2**63)))
        self.retry_seconds = values.checked("retry_seconds", retry_seconds, values.positive)
        locations, self.weights = _locations(data)
        if index is not None and len(locations) > 1:
            raise OptionError("index= goes with one dataset; to mix several, index each in its own folder")
        # These first reads wait out no outage, so that a wrong address fails soon.
        self.datasets = [StoredDataset.open(location, storage_options, index) for location in locations]
        for dataset in self.datasets:
            if self.selection.geometry and "image" not in dataset.manifest.fields:
                raise OptionError(
                    f"size= and buckets= fit the field 'image', which {dataset.shards} does not have: leave them out, "
                    f"or index the shards with --image-column. It has {', '.join(dataset.manifest.fields)}"
                )
        self.remote = any(dataset.shards.remote or dataset.indexes.remote for dataset in self.datasets)
        self.link = Link(
            None if read_through is None else values.checked("read_through", read_through, values.byte_count)
        )
        self.cache = None
        if cache_dir is not None:
            tables = [dataset.table.shards for dataset in self.datasets]
            in_use = {
                value for table in tables for name in ("checksum", "index_checksum") for value in table[name].tolist()
            }
            self.cache = Cache(cache_dir, values.checked("cache_size", cache_size, values.byte_count), in_use)
        with waiting_out(self.datasets, self.retry_seconds) as patient:
            self.view = View(patient, self.weights, self.selection, partial(read_index, cache=self.cache))

        self.schema = Schema(self.datasets, fields, self.view.any_size)
        if self.selection.geometry:
            self.schema.refuse(self.schema.latents, "size= or buckets=", "which has the stored size")
        steps = [as_transform(one) for one in (transforms if isinstance(transforms, Sequence) else [transforms])]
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


def _locations(data: Data) -> tuple[list[Location], list[float] | None]:
    locations: list[Any] = list(data) if isinstance(data, Mapping | list | tuple) else [data]
    if not locations or not all(isinstance(one, str | os.PathLike) for one in locations):
        raise OptionError(f"expected a dataset's path or URL, a list of them, or a dict with weights, not {data!r}")
    if not isinstance(data, Mapping):
        return locations, None
    if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in data.values()):
        raise OptionError(f"weights are numbers above 0, not {list(data.values())}")
    return locations, [float(weight) for weight in data.values()]
