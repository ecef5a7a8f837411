"""Makes inputs, and reads shards with the standard library alone."""

import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

import shardwriter
from shardwriter.format.checksum import unsealed

REAL_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png")
SIZES = ((96, 64), (64, 96), (80, 80), (128, 64), (90, 70))


def real_photo(name):
    return Image.open(str(files("skimage") / "data" / name))


def picture(seed, size=(64, 48)):
    """Smooth, so that JPEG keeps it, and different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **settings):
    file = io.BytesIO()
    image.save(file, format, **({"quality": 95} if format == "JPEG" else {}) | settings)
    return file.getvalue()


def write(folder, contents):
    """`contents` maps names to bytes, text or images."""
    for name, content in contents.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content = encoded(content, Image.registered_extensions()[path.suffix.lower()])
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def photo_folder(folder, count, start=0):
    for n in range(start, start + count):
        write(folder, {f"{n:03d}.jpg": picture(n, SIZES[n % len(SIZES)]), f"{n:03d}.txt": f"photo {n}"})
    return Path(folder)


def build(source, dest, **options):
    return shardwriter.build(source, dest, **{"quiet": True} | options)


def is_whole(dataset):
    """Whether `verify` finds no fault in any version."""
    result = shardwriter.verify(dataset)
    return not result.faults and not result.faults_in_history


def members(dataset):
    """Every sample's members by suffix, by key, in stored order."""
    samples = {}
    for shard in sorted(Path(dataset).glob("*.tar")):
        with tarfile.open(shard) as tar:
            for info in tar:
                key, _, suffix = info.name.partition(".")
                samples.setdefault(key, {})[suffix] = tar.extractfile(info).read()
    return samples


def stored(dataset):
    """Every sample, decoded, by its source path."""
    samples = {}
    for key, raw in members(dataset).items():
        sample = json.loads(raw["json"]) | {"key": key, "caption": raw["txt"].decode(), "raw": raw}
        for suffix, data in raw.items():
            if suffix.endswith(".npy"):
                sample[suffix[:-4]] = np.load(io.BytesIO(data), allow_pickle=False)
            elif suffix.endswith(("jpg", "png", "webp")):
                sample[suffix.rpartition(".")[0] or "image"] = np.asarray(Image.open(io.BytesIO(data)))
        assert sample["source"] not in samples
        samples[sample["source"]] = sample
    return samples


def rejects(dataset):
    lines = Path(dataset, "rejects.jsonl").read_text().splitlines()
    return {reject["path"]: reject for reject in map(json.loads, lines)}


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def without_locations(contents):
    """A `tree` less the ways from a dataset to its sources, which depend on where the dataset lies."""
    plain = dict(contents)
    for name in contents:
        if name.startswith("ledger/inputs-"):
            plain[name] = json.loads(unsealed(contents[name]))
            for record in plain[name]["records"]:
                del record["locations"]
    return plain


def distance(a, b):
    """The mean difference of two images, in levels."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return np.abs(a - b).mean()


def keys_of(batches):
    return [key for batch in batches for key in batch["key"]]


def plain(batches):
    """Batches in a form that == compares."""
    return [
        {
            name: (value.shape, value.numpy().tobytes()) if hasattr(value, "numpy") else value
            for name, value in b.items()
        }
        for b in batches
    ]


def damage(dataset, key, suffix):
    """Flip a bit in one member, and return its shard."""
    for shard in Path(dataset).glob("*.tar"):
        with tarfile.open(shard) as tar:
            info = next((info for info in tar if info.name == f"{key}.{suffix}"), None)
        if info:
            data = bytearray(shard.read_bytes())
            data[info.offset_data + info.size // 2] ^= 1
            shard.write_bytes(data)
            return shard
    raise KeyError(key)


def tarred(contents, compression=""):
    """A tar of names and bytes, from a dict or from pairs."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}") as tar:
        for name, data in contents.items() if isinstance(contents, dict) else contents:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def zipped(contents):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return file.getvalue()


def jpeg(seed, size=(64, 48)):
    return encoded(picture(seed, size))


def column(dataset, name):
    """One value of every sample, by its source path."""
    return {path: sample[name] for path, sample in stored(dataset).items()}


class Counting:
    """A deterministic encoder that counts what it sees."""

    chunk_size = 3

    def __init__(self, name="mean", reads="pixels", version=1):
        self.name, self.fields, self.reads, self.identity = name, (name,), reads, {"version": version}
        self.seen = 0

    def prepare(self, item, notes):
        return item.mean(axis=(0, 1)) if self.reads == "pixels" else np.array([[len(one)] for one in item], float)

    def encode(self, prepared):
        self.seen += len(prepared)
        return [{self.name: one} for one in prepared]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(port):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(port)


def torchrun(count, *arguments):
    """Its output, once every rank has ended well. They run on the CPU, since a machine may have fewer GPUs."""
    launcher = f"-m torch.distributed.run --nproc-per-node {count} --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [sys.executable, *launcher.split(), *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@contextmanager
def spoiled(*files, keep=0):
    """Their bytes after the first `keep` are junk for a while, under the same size and modification time."""
    before = {file: (file.read_bytes(), file.stat()) for file in files}

    def put(file, data):
        file.write_bytes(data)
        os.utime(file, ns=(before[file][1].st_atime_ns, before[file][1].st_mtime_ns))

    for file, (data, _) in before.items():
        put(file, data[:keep].ljust(len(data), b"?"))
    yield
    for file, (data, _) in before.items():
        put(file, data)
