"""Each kind of source against a plain folder, small images, and growth with size."""

import gzip
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import data
import numpy as np
from harness import Bench, Contender, warm
from PIL import Image

import shardwriter
from races.core import ours_building

COUNT = 3000


def _pack(files: list[Path], folder: Path) -> None:
    """The same images and captions in every form."""
    import lmdb
    import pyarrow.parquet

    everything = [one for path in files for one in (path, path.with_suffix(".txt"))]
    for name in ("folder", "table", "shards"):
        (folder / name).mkdir()
    with zipfile.ZipFile(folder / "zip", "w") as archive, tarfile.open(folder / "tar", "w") as tar:
        for path in everything:
            (folder / "folder" / path.name).hardlink_to(path)
            archive.write(path, path.name)
            tar.add(path, path.name)
    with open(folder / "tar", "rb") as plain, gzip.open(folder / "tar.gz", "wb", 6) as packed:
        shutil.copyfileobj(plain, packed)
    for start in range(0, len(everything), 1000):
        with tarfile.open(folder / "shards" / f"{start:07d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in everything[start : start + 1000]:
                tar.add(path, path.name)
    captions = [path.with_suffix(".txt").read_text() for path in files]
    with lmdb.open(str(folder / "lmdb"), map_size=1 << 34) as database, database.begin(write=True) as writing:
        for path in files:
            writing.put(path.stem.encode(), path.read_bytes())
            (folder / "table" / path.name).hardlink_to(path)
    (folder / "table/metadata.csv").write_text(
        "file_name,text\n" + "".join(f"{p.name},{c}\n" for p, c in zip(files, captions))
    )
    table = pyarrow.table({"image": [path.read_bytes() for path in files], "text": captions})
    pyarrow.parquet.write_table(table, folder / "parquet", row_group_size=100)
    shardwriter.build(folder / "folder", folder / "ours", shard_samples=1000, quiet=True)


KINDS = ("folder", "table", "zip", "tar", "tar.gz", "shards", "lmdb", "parquet", "ours")


def sources(bench: Bench) -> None:
    count = bench.scaled(COUNT)
    packed = bench.once("sources", lambda folder: _pack(sorted(data.photos(bench).glob("*.jpg"))[:count], folder))
    contenders = [ours_building(kind, packed / kind, "out", "--size", 256) for kind in KINDS]
    bench.race(f"Build {count:,} JPEGs to 256×256 from each kind of source, whole process", contenders, items=count)


def small(bench: Bench) -> None:
    count = bench.scaled(50_000)

    def make(folder: Path) -> None:
        thumbnails = [np.asarray(Image.open(path).convert("RGB").resize((32, 32))) for path in bench.photos]
        images = np.stack([thumbnails[n % len(thumbnails)] for n in range(count)])
        np.save(folder / "images.npy", images)
        batch = {b"data": images.transpose(0, 3, 1, 2).reshape(count, -1), b"labels": [n % 10 for n in range(count)]}
        (folder / "data_batch_1").write_bytes(pickle.dumps(batch, 4))

    folder = bench.once("small", make)
    contenders = [
        ours_building("shardwriter build, from CIFAR's batches", folder, "out"),
        Contender("shardwriter.build, from arrays", "building:arrays", {"folder": folder}),
        Contender("a webdataset ShardWriter script", "scripts:shard_writer", {"folder": folder}),
    ]
    bench.race(f"Write {count:,} 32×32 images as PNG with labels, whole process", contenders, items=count)


def tiny(bench: Bench, count: int) -> Path:
    def make(folder: Path) -> None:
        (folder / "files").mkdir()
        image = data.tiny_jpeg()
        for n in range(count):
            (folder / "files" / f"{n:07d}.jpg").write_bytes(image)
            (folder / "files" / f"{n:07d}.txt").write_text(data.caption(n))
        _pack(sorted((folder / "files").glob("*.jpg")), folder)

    return bench.once(f"growth-{count}", make)


def growth(bench: Bench) -> None:
    counts = bench.scaled(10_000), bench.scaled(100_000)
    folders = [tiny(bench, count) for count in counts]
    print(f"\nFrom {counts[0]:,} to {counts[1]:,} tiny images, in shards of 2,000")
    for kind in KINDS:
        warm({"sources": [folder / kind for folder in folders]})
        few, many = (
            bench.run(ours_building(kind, folder / kind, "out", "--shard-samples", 2000)) for folder in folders
        )
        times = many["seconds"] / few["seconds"]
        more = 1e6 * (many["peak_mb"] - few["peak_mb"]) / (counts[1] - counts[0])
        print(
            f"  {kind:10}{times:5.1f}× the time ({many['seconds']:.1f} s), {more:4.0f} bytes more per sample",
            flush=True,
        )
