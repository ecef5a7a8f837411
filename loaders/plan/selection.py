"""Which samples of a shard are delivered, how often, and in which bucket.

A sample is selected if it passes `where=`, `keys=` and `split=`. It then has one *occurrence* in an epoch for each of
its repeats, at each of its resolutions. The size in an occurrence's bucket is the stored one, or the one that
`size=` or `buckets=` fits the image to as it loads.

Only the values that the selection tests are read. Where a shard has a catalog, that is a few bytes a sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from shardwriter.errors import DatasetError, OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.manifest import Manifest
from shardwriter.format.needs import has_references
from shardwriter.format.references import SIZE_FACTS
from shardwriter.format.resolutions import fact_at, has_resolution
from shardwriter.format.table import ShardTable
from shardwriter.format.value_names import KEY_HASH
from shardwriter.format.values import ShardValues
from shardwriter.format.where import Filter
from shardwriter.imaging.buckets import Buckets, Size
from shardwriter.imaging.geometry import Geometry
from shardwriter.loaders.config import DataConfig
from shardwriter.loaders.plan.arithmetic import numbered_within
from shardwriter.loaders.plan.bucket import (
    ANY_SIZE_CODE,
    NO_RESOLUTION,
    Bucket,
    bucket_codes,
    count_buckets,
    size_code,
    size_of_code,
)

DEFAULT_VAL_SHARE = 0.05
DEFAULT_BUCKET_STEP = 64
MOST_REPEATS = 1 << 24  # occurrences beyond the first, in one shard. Each takes a row in memory.


class Occurrences(NamedTuple):
    """What a selection takes from one shard, bucket after bucket."""

    rows: np.ndarray  # for each occurrence, the number of its sample's row in the index
    buckets: list[Bucket]  # ascending
    counts: np.ndarray  # of the occurrences in each of those


class _AtResolution(NamedTuple):
    """A shard's samples at one resolution. Each array has an entry per row of the index."""

    present: np.ndarray  # whether the sample has this resolution
    codes: np.ndarray  # its `bucket_codes`


@dataclass(frozen=True)
class Selection:
    where: str | None
    keys: np.ndarray | None  # sorted, as bytes
    split: str | None
    val_share: float
    geometry: Geometry | None  # how images are fitted as they load
    resolutions: Sequence[int] | None = None  # those that are wanted, or None for all
    _filters: dict[int, Filter] = field(default_factory=dict)  # `where` compiled, by the id of each dataset's manifest

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_filters": {}}  # The ids mean nothing in another process.

    @classmethod
    def of(cls, config: DataConfig) -> Self:
        val_share = DEFAULT_VAL_SHARE if config.val_share is None else config.val_share
        geometry = geometry_of(config.size, config.fit, config.buckets, config.bucket_step)
        return cls(config.where, config.keys, config.split, val_share, geometry, config.resolutions)

    def needs_counting(self, manifest: Manifest) -> bool:
        """Whether the shard table's counts do not hold under this selection, so that each shard must be counted."""
        filters = self.where is not None or self.keys is not None or self.split is not None
        changes_buckets = self.geometry is not None and self.geometry.buckets is not None
        has_more_buckets = bool(self.resolutions_of(manifest)) or has_references(manifest)
        return filters or changes_buckets or manifest.repeats or has_more_buckets

    def resolutions_of(self, manifest: Manifest) -> list[int]:
        """Those that are delivered of a dataset. There are none with `size=` or `buckets=`."""
        offered = self.geometry.resolutions if self.geometry else manifest.resolutions
        return [resolution for resolution in offered if self.resolutions is None or resolution in self.resolutions]

    def settings(self) -> dict[str, Any]:
        """What a saved state must agree with. The names and the texts are stored in states, and cannot change."""
        settings: dict[str, Any] = {"where": self.where, "keys": self._keys_fingerprint, "split": None, "buckets": None}
        if self.split:
            settings["split"] = f"{self.split}, with val_share {self.val_share}"
        if self.geometry:
            settings["buckets"] = repr(self.geometry.buckets) if self.geometry.buckets else "one size"
        if self.resolutions:
            settings["resolutions"] = list(self.resolutions)
        return settings

    @cached_property
    def _keys_fingerprint(self) -> str | None:
        if self.keys is None:
            return None
        return fingerprint([key.decode() for key in self.keys.tolist()])

    def filter_for(self, dataset: StoredDataset) -> Filter:
        """`where` is compiled once for a dataset, since it may list thousands of values."""
        assert self.where is not None
        if id(dataset.manifest) not in self._filters:
            self._filters[id(dataset.manifest)] = Filter.parse(self.where, dataset)
        return self._filters[id(dataset.manifest)]

    def among_keys(self, stored: np.ndarray) -> np.ndarray:
        """Which of a shard's keys are in `keys`. np.isin would go through all of `keys` for every shard."""
        assert self.keys is not None
        if not len(self.keys):
            return np.zeros(len(stored), bool)
        # The search needs strings of one width, and numpy would otherwise convert all of `keys`. Converting may cut a
        # stored key short, so the comparison afterwards uses the whole key.
        nearest = np.searchsorted(self.keys, stored.astype(self.keys.dtype)).clip(max=len(self.keys) - 1)
        return np.asarray(self.keys[nearest] == stored)

    def apply(self, dataset: StoredDataset, shard: int, index: Index | None = None) -> Occurrences:
        """The occurrences of a shard's samples. A caller that has its index saves a read."""
        values = dataset.shard_values(shard, index)
        selected = self._selected(dataset, values)
        repeats = selected.astype(np.int64)
        if dataset.manifest.repeats:
            repeats *= _whole_numbers(values, "repeats")
        if repeats.sum() - selected.sum() > MOST_REPEATS:
            raise DatasetError(
                f"sample {values['key'][repeats.argmax()]} is to come {repeats.max():,} times an epoch, and a "
                f"shard's repeats may add up to {MOST_REPEATS:,}: build with fewer, or pass "
                f"where='repeats < {repeats.max()}'"
            )
        parts = []
        for present, codes_of_rows in self._at_each_resolution(dataset, shard, values):
            times = repeats * present
            rows = np.repeat(np.arange(len(values)), times)
            parts.append((rows, codes_of_rows[rows], numbered_within(times)))
        rows, codes, repeat_numbers = map(np.concatenate, zip(*parts))
        # Within a bucket, all first occurrences come before all second ones, and so on. Those of one sample then lie
        # far apart, and fall into different blocks of the shuffle.
        order = np.lexsort((repeat_numbers, *codes.T[::-1]))
        return Occurrences(rows[order], *count_buckets(codes[order]))

    def _at_each_resolution(self, dataset: StoredDataset, shard: int, values: ShardValues) -> list[_AtResolution]:
        """The buckets of a shard's samples, for each resolution that is delivered."""
        manifest, parts = dataset.manifest, []
        for resolution in self.resolutions_of(manifest) or [NO_RESOLUTION]:
            if resolution == NO_RESOLUTION or self.geometry:
                present = np.ones(len(values), bool)
                sizes = _size_codes(self.geometry and self.geometry.at(resolution), dataset.table, shard, values)
                fact = values.fact
            else:
                present = has_resolution(values, resolution, manifest.resolutions)
                sizes = fact_at(values, "width", resolution) << 32 | fact_at(values, "height", resolution)
                fact = partial(fact_at, values, resolution=resolution)
            references = _reference_codes(fact) if has_references(manifest) else None
            parts.append(_AtResolution(present, bucket_codes(resolution, sizes, references)))
        return parts

    def _selected(self, dataset: StoredDataset, values: ShardValues) -> np.ndarray:
        selected = np.ones(len(values), bool)
        if self.where is not None:
            selected &= self.filter_for(dataset).mask(values)
        if self.keys is not None:
            selected &= self.among_keys(values.index.rows["key"])
        if self.split:
            # The key alone decides, so that a sample keeps its side as the dataset grows.
            in_val = np.array(values[KEY_HASH], np.uint64) < self.val_share * 2.0**64
            selected &= in_val if self.split == "val" else ~in_val
        return selected


def _size_codes(geometry: Geometry | None, table: ShardTable, shard: int, values: ShardValues) -> np.ndarray:
    """The size in each row's bucket."""
    if geometry and geometry.size:
        return np.full(len(values), size_code(geometry.size), np.int64)
    # A shard's rows are grouped by their stored bucket, so the shard table tells it without any read.
    stored = np.repeat([size_code(size) for size in table.sizes()], table.counts[shard])
    if geometry is None:
        return stored
    if ANY_SIZE_CODE in stored:
        stored = _whole_numbers(values, "width") << 32 | _whole_numbers(values, "height")  # each row's `size_code`
    distinct, of_row = np.unique(stored, return_inverse=True)
    fitted = np.array([_fitted(geometry, code) for code in distinct.tolist()], np.int64)
    return np.asarray(fitted[of_row])


def _reference_codes(fact: Callable[[str], np.ndarray]) -> np.ndarray | None:
    """The `size_code` of each row's references, for as many as any row has."""
    columns = []
    for width, height in SIZE_FACTS:
        widths = fact(width).astype(np.int64)
        if not widths.any():
            break
        columns.append(widths << 32 | fact(height))
    return np.column_stack(columns) if columns else None


def _whole_numbers(values: ShardValues, name: str) -> np.ndarray:
    return np.array(values[name], np.int64)


def geometry_of(
    size: Size | None = None, fit: str | None = None, buckets: Size | None = None, bucket_step: int | None = None
) -> Geometry | None:
    """From the keywords of these names."""
    if size is not None:
        return Geometry(size, fit or "crop")
    if buckets is None:
        return None
    width, height = buckets
    step = bucket_step or DEFAULT_BUCKET_STEP
    if width * height < step**2:
        area = width if width == height else f"{width}x{height}"
        raise OptionError(f"buckets={area} is smaller than bucket_step={step}: lower the step")
    return Geometry(buckets=Buckets.around(buckets, step, None, None, upscale=True))


@lru_cache(maxsize=1 << 16)
def _fitted(geometry: Geometry, code: int) -> int:
    return size_code(geometry.place(size_of_code(code)).size)
