"""Measurements that have no peer."""

import time
from pathlib import Path

import numpy as np


def _resident_mb(name="VmRSS"):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) / 1000


def simulate_billion(dataset, out):
    """A real manifest with a table of 125,000 shards in 17 buckets. The shards themselves are not there."""
    from dataclasses import asdict

    from shardwriter.format.dataset import StoredDataset
    from shardwriter.format.publishing import dataset_files
    from shardwriter.format.table import ShardEntry, ShardTable
    from shardwriter.imaging.buckets import Buckets

    sizes, chance = Buckets.around((512, 512), 64, None, None, True).sizes, np.random.default_rng(0)
    counts = chance.multinomial(8000, chance.dirichlet([0.5] * len(sizes)), 125_000).tolist()
    entries = [
        ShardEntry(f"shard-{n:06d}.tar", 256_000_000, n, n, [(*size, count) for size, count in zip(sizes, row)])
        for n, row in enumerate(counts)
    ]
    computed = ("samples", "shards", "bytes", "buckets", "rejects", "table", "files")
    about = {
        name: value for name, value in asdict(StoredDataset.open(dataset).manifest).items() if name not in computed
    }
    manifest, files = dataset_files(ShardTable.of(entries, True, {}), [], **about)
    for name, data in files.items():
        Path(out, name).write_bytes(data)
    Path(out, "manifest.json").write_text(manifest.to_text())


def billion(dataset):
    from shardwriter.loaders import Loader

    before, times, started = _resident_mb(), {}, time.perf_counter()

    def lap(name):
        nonlocal started
        times[name], started = time.perf_counter() - started, time.perf_counter()

    def first_chunk(loader):
        cursor = loader._passes.cursor.continued_on(loader.world_size, 1)
        return next(loader._batching.plan(loader._pipeline.mix, 0, cursor).chunks(loader.rank))

    loader = Loader(dataset, 32, rank=700, world_size=1024)
    assert len(loader) > 30_000
    lap("Loader() and len()")
    first_chunk(loader)
    lap("the first window's plan")
    resumed = Loader(dataset, 32, rank=700, world_size=1000)
    resumed.load_state_dict(loader.state_dict() | {"done": [{"world_size": 1024, "accumulate": 1, "steps": 9000}]})
    first_chunk(resumed)
    lap("a new Loader, resumed on 1,000 ranks, and its plan")
    return {
        "lines": [
            *(f"{name}: {seconds:.2f} s" for name, seconds in times.items()),
            f"memory after imports: {_resident_mb('VmHWM') - before:.0f} MB",
        ]
    }


def shuffle(datasets):
    from shardwriter.loaders import Loader

    lines = []
    for name, dataset in datasets.items():
        batches = [batch["label"].numpy() for batch in Loader(dataset, 64, fields=["label"], drop_last=True)]
        perfect = np.random.default_rng(0).permutation(np.concatenate(batches)).reshape(-1, 64)
        ours, best = (np.mean([len(set(batch)) for batch in some]) for some in (batches, perfect))
        lines.append(f"{name}: {ours:.1f} classes in a batch of 64, and {best:.1f} in a perfect shuffle")
    return {"lines": lines}


def trainer(dataset, fields, step_s):
    from shardwriter.loaders import Loader

    loader = Loader(dataset, 64, fields=fields)

    def python_heavy():
        return sum(n * n for n in range(300_000))

    def timed(step, batches):
        started, stepping, steps = time.perf_counter(), 0.0, 0
        for _ in batches:
            began = time.perf_counter()
            step()
            stepping, steps = stepping + time.perf_counter() - began, steps + 1
        return stepping / steps, 1 - stepping / (time.perf_counter() - started)

    memory = []
    for _ in range(20):
        for _ in loader:
            pass
        memory.append(_resident_mb())
    _, waiting = timed(lambda: time.sleep(step_s), loader)
    alone, _ = timed(python_heavy, range(len(loader)))
    beside, starved = timed(python_heavy, loader)
    return {
        "lines": [
            f"waiting for data over an epoch, with a step of {step_s * 1000:.0f} ms that frees the GIL: {waiting:.2%}",
            f"a {alone * 1000:.0f} ms pure-Python step: {beside / alone:.2f}× as long, {starved:.0%} waiting",
            f"resident memory after epochs 2, 10 and 20: {memory[1]:.0f}, {memory[9]:.0f} and {memory[19]:.0f} MB",
        ]
    }


def accuracy(photos, count):
    """The default precision against float32, which the tests hold to the libraries' own results."""
    import shardwriter
    from shardwriter.loaders import Dataset

    models = {"vae": "stabilityai/sd-vae-ft-mse", "clip": "ViT-B-32:openai"}
    for precision in ("auto", "fp32"):
        shardwriter.build(photos, precision, size=256, limit=count, precision=precision, quiet=True, **models)
    pairs = list(zip(Dataset("auto"), Dataset("fp32")))
    errors = [
        float((ours["latent"].float() - exact["latent"]).norm() / exact["latent"].float().norm())
        for ours, exact in pairs
    ]
    worst = ", ".join(f"{error:.2%}" for error in sorted(errors)[:-4:-1])
    lines = [f"latents: {np.mean(errors):.2%} off on average, and at worst {worst}"]
    for name in ("clip_image", "clip_text"):
        cosines = [float(np.dot(*(one[name].float() / one[name].float().norm() for one in pair))) for pair in pairs]
        lines.append(f"{name}: cosine {min(cosines):.5f} at worst")
    return {"lines": lines}
