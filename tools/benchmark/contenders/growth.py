"""What a reader pays as a dataset grows. Each is measured after its imports."""

import gc
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet  # noqa: F401  Its files would otherwise count as bytes that a loader reads.

from shardwriter.loaders import Dataset, Loader


def _figure(file, name):
    return int(Path("/proc/self", file).read_text().partition(f"{name}:")[2].split()[0])


def _cost_of(action):
    """`peak_mb` is what the action adds."""
    gc.collect()  # which importing torch makes due
    Path("/proc/self/clear_refs").write_text("5")  # The peak of memory starts again from the present size.
    read, resident, started = _figure("io", "rchar"), _figure("status", "VmRSS"), time.process_time()
    assert action()
    return {
        "cpu_s": time.process_time() - started,
        "bytes": _figure("io", "rchar") - read,
        "peak_mb": (_figure("status", "VmHWM") - resident) / 1000,
    }


def start(dataset, **selection):
    return _cost_of(lambda: len(Loader(dataset, 32, fields=["caption"], rank=0, world_size=8, **selection)))


def lookup(dataset, key):
    samples = Dataset(dataset, fields=["caption"])
    return _cost_of(lambda: samples[key]["key"] == key)


def shuffled_reads(dataset, shard_samples, seconds=5.0):
    """Batches of 64 at random positions, as a DataLoader asks for them. It has met every shard before."""
    samples, chance = Dataset(dataset, fields=["caption"]), np.random.default_rng(0)
    for first in range(0, len(samples), 64 * shard_samples):
        samples.__getitems__(range(first, len(samples), shard_samples)[:64])
    for _ in range(2):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            count += len(samples.__getitems__(chance.integers(len(samples), size=64).tolist()))
    return {"rate": count / (time.perf_counter() - started)}
