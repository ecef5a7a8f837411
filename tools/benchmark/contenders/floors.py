"""Bare loops of the work that no contender can avoid, with no format, plan or error handling."""

import os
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
    from shardwriter.memory import reusing_memory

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
