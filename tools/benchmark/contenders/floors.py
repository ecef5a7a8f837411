"""Bare loops of the work that no contender can avoid, with no format, plan or error handling."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def read_through(folder):
    """The floor of verify and index: read every byte, and do nothing with it."""
    buffer = bytearray(1 << 19)
    for path in Path(folder).glob("*.tar"):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def build(photos, size):
    """Read, decode, resize, encode and write, without colour management."""
    import simplejpeg

    from shardwriter.imaging.resize import resize
    from shardwriter.memory import allow_tuning, reusing_memory

    def work(paths):
        with open(f"{paths[0].stem}.bin", "wb") as out:
            for path in paths:
                pixels = simplejpeg.decode_jpeg(path.read_bytes())
                height, width = pixels.shape[:2]
                side = min(width, height)
                box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
                out.write(simplejpeg.encode_jpeg(resize(pixels, (size, size), "lanczos", box), 95, "RGB", "420", False))
                out.write(path.with_suffix(".txt").read_bytes())

    paths, cores = sorted(Path(photos).glob("*.jpg")), os.cpu_count()
    allow_tuning()
    with reusing_memory(), ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, [paths[start::cores] for start in range(cores)]))


def download(urls, sizes, samples):
    """In the ranges of 1 MiB that a good shuffle needs, 64 at a time, into a buffer that is used again."""
    import http.client
    from urllib.parse import urlsplit

    def work(ranges):
        connection, buffer = http.client.HTTPConnection(urlsplit(urls[0]).netloc), bytearray(1 << 18)
        for url, start in ranges:
            connection.request(
                "GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={start}-{start + 2**20 - 1}"}
            )
            response = connection.getresponse()
            assert response.status == 206
            while response.readinto(buffer):
                pass

    ranges = [(urlsplit(url), start) for url, size in zip(urls, sizes) for start in range(0, size, 2**20)]
    started = time.perf_counter()
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(work, [ranges[start::64] for start in range(64)]))
    return {"rate": samples / (time.perf_counter() - started)}


def imports():
    """What a build of any size waits for first."""
    import numpy  # noqa: F401
    import PIL.Image  # noqa: F401
    import simplejpeg  # noqa: F401


def load(dataset, kind):
    """Read and checksum the members in a random order, and decode or read them straight into a batch."""
    import numpy as np
    import simplejpeg
    from contend import epochs

    from shardwriter.format.checksum import checksum
    from shardwriter.format.dataset import StoredDataset

    stored, members = (
        StoredDataset.open(dataset),
        ["jpg", "txt"] if kind == "images" else ["latent.npy", "clip_text.npy", "txt"],
    )
    samples = []
    for index in map(stored.index, range(stored.manifest.shards)):
        file = os.open(Path(dataset, index.shard), os.O_RDONLY)
        columns = [index.rows[[f"size:{member}", f"offset:{member}"]].tolist() for member in members]
        samples += [[(file, *span) for span in spans] for spans in zip(*columns)]
    random.shuffle(samples)

    def work(batch):
        rows = np.empty((len(batch), 256 * 256 * 3 if kind == "images" else batch[0][0][1]), np.uint8)
        for (first, *others), row in zip(batch, rows):
            if kind == "images":
                checksum(data := os.pread(*first))
                simplejpeg.decode_jpeg(data, buffer=row)
            else:
                os.preadv(first[0], [row], first[2])
                checksum(row)
            for other in others:
                checksum(os.pread(*other))
        return len(batch)

    class Epoch:
        def __iter__(self):
            batches = [samples[start : start + 64] for start in range(0, len(samples), 64)]
            return pool.map(work, batches) if kind == "images" else map(work, batches)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return epochs(Epoch(), int)


def matrix_peak(gflop):
    """Samples per second, if all their arithmetic ran as fast as one large bfloat16 product."""
    import torch

    matrix, times = torch.randn(4096, 4096).bfloat16(), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return {"rate": 2 * 4096**3 / min(times) / (gflop * 1e9)}
