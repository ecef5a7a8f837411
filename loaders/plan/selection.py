"""Which samples of a shard are delivered, how often, and in which bucket."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from shardwriter import values
from shardwriter.errors import DatasetError, OptionError
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.format.manifest import Manifest
from shardwriter.format.where import Test, compile_where
from shardwriter.imaging.buckets import Buckets, Size
from shardwriter.imaging.geometry import Geometry
from shardwriter.loaders.plan.order import spread

MOST_REPEATS = 1 << 24  # occurrences beyond the first, in one shard. Each takes a row in memory.


@dataclass(frozen=True)
class Selection:
    where: str | None
    keys: np.ndarray | None  # sorted
    split: str | None
    val_share: float
    geometry: Geometry | None  # applied as images are loaded
    _filters: dict[int, Test] = field(default_factory=dict)  # `where` compiled, by the id of each dataset's manifest

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_filters": {}}  # functions cannot be pickled

    @classmethod
    def parse(
        cls,
        *,
        where: str | None = None,
        keys: Iterable[str] | None = None,
        split: str | None = None,
        val_share: float | None = None,
        size: Any = None,
        fit: str | None = None,
        buckets: Any = None,
        bucket_step: int | None = None,
    ) -> "Selection":
        if size is not None and buckets is not None:
            raise OptionError("pass size= or buckets=, not both")
        if isinstance(keys, str):
            raise OptionError("keys= takes a list of keys, not one string")
        for name, given, needs, needed in (
            ("fit", fit, "size", size),
            ("bucket_step", bucket_step, "buckets", buckets),
            ("val_share", val_share, "split", split),
        ):
            if given is not None and needed is None:
                raise OptionError(f"{name}= needs {needs}=")
        geometry = None
        if size is not None:
            geometry = Geometry(
                values.checked("size", size, values.size),
                values.checked("fit", fit or "crop", values.one_of("crop", "pad", "stretch")),
            )
        elif buckets is not None:
            target, step = (
                values.checked("buckets", buckets, values.area),
                values.checked("bucket_step", 64 if bucket_step is None else bucket_step, values.whole(1)),
            )
            if target[0] * target[1] < step**2:
                raise OptionError(f"buckets={buckets} is smaller than bucket_step={step}: lower the step")
            geometry = Geometry(buckets=Buckets.around(target, step, None, None, upscale=True))
        return cls(
            where,
            None if keys is None else np.unique(np.array([str(key).encode() for key in keys], "S")),
            split and values.checked("split", split, values.one_of("train", "val")),
            values.checked("val_share", 0.05 if val_share is None else val_share, values.share),
            geometry,
        )

    def needs_indexes(self, manifest: Manifest) -> bool:
        """Whether the shard table's counts do not hold under this selection."""
        choosing = self.where is not None or self.keys is not None or self.split is not None
        return choosing or manifest.repeats or bool(self.geometry and self.geometry.buckets)

    def settings(self) -> dict[str, Any]:
        """What a saved state depends on."""
        buckets = self.geometry and self.geometry.buckets
        return {
            "where": self.where,
            "keys": self._keys_fingerprint,
            "split": self.split and f"{self.split}, with val_share {self.val_share}",
            "buckets": self.geometry and (repr(buckets) if buckets else "one size"),
        }

    @cached_property
    def _keys_fingerprint(self) -> str | None:
        return None if self.keys is None else fingerprint([key.decode() for key in self.keys.tolist()])

    def filter_for(self, manifest: Manifest) -> Test:
        """It is compiled once, since it may list thousands of values."""
        assert self.where is not None
        if id(manifest) not in self._filters:
            self._filters[id(manifest)] = compile_where(self.where, manifest)
        return self._filters[id(manifest)]

    def among_keys(self, stored: np.ndarray) -> np.ndarray:
        """Which of these are in `keys`. np.isin would go through all of `keys` for every shard."""
        assert self.keys is not None
        if not len(self.keys):
            return np.zeros(len(stored), bool)
        # With another width, numpy would convert `keys` instead. The comparison then sees the whole key.
        places = np.searchsorted(self.keys, stored.astype(self.keys.dtype))
        return np.asarray(self.keys[places.clip(max=len(self.keys) - 1)] == stored)

    def apply(self, rows: np.ndarray, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
        """The row of each occurrence, grouped by bucket, and its bucket as width << 32 | height."""
        keep = np.ones(len(rows), bool) if self.where is None else self.filter_for(manifest)(rows)
        if self.keys is not None:
            keep &= self.among_keys(rows["key"])
        if self.split:  # by the key alone, so that a sample keeps its side as the dataset grows
            held_out = np.fromiter(map(checksum, rows["key"].tolist()), np.uint64, len(rows)) < self.val_share * 2.0**64
            keep &= held_out == (self.split == "val")
        sizes = rows["width"].astype(np.int64) << 32 | rows["height"]
        if self.geometry:
            distinct, which = np.unique(sizes, return_inverse=True)
            sizes = np.array([_bucket(self.geometry, size) for size in distinct.tolist()], np.int64)[which]
        elif "any" in manifest.buckets:
            sizes[:] = 0
        repeats = np.where(keep, rows["repeats"], 0).astype(np.int64)
        if repeats.sum() - keep.sum() > MOST_REPEATS:
            raise DatasetError(
                f"sample {rows['key'][repeats.argmax()].decode()} is to come {repeats.max():,} times an epoch, and a "
                f"shard's repeats may add up to {MOST_REPEATS:,}: build with fewer, or pass "
                f"where='repeats < {repeats.max()}'"
            )
        taken = np.repeat(np.arange(len(rows)), repeats)
        # A sample's occurrences lie far apart, so that they fall into different blocks.
        taken = taken[np.lexsort((spread(np.zeros_like(repeats), repeats), sizes[taken]))]
        return taken, sizes[taken]


def size_code(size: Size) -> int:
    return size[0] << 32 | size[1]


def size_of_code(code: int) -> Size:
    return code >> 32, code & 0xFFFFFFFF


@lru_cache(maxsize=1 << 16)
def _bucket(geometry: Geometry, code: int) -> int:
    return size_code(geometry.place(size_of_code(code)).size)
