"""What the tests of `add` and of the refresh share."""

import json

import numpy as np
from helpers import SIZES, jpeg, tarred, write

import shardwriter
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.npy import from_npy


def add(dataset, **options):
    return shardwriter.add(dataset, quiet=True, **options)


class Describing:
    """An encoder with an array, numbers and a text, which counts what it sees."""

    name, reads, chunk_size = "describing", "pixels", 4
    fields = ("colour", "brightness", "wide", "shape", "side")

    def __init__(self, version=1):
        self.identity, self.seen = {"version": version}, 0

    def prepare(self, pixels, notes):
        return pixels

    def encode(self, prepared):
        self.seen += len(prepared)
        return [
            {
                "colour": pixels.mean(axis=(0, 1)),
                "brightness": np.float32(pixels.mean()),
                "wide": pixels.shape[1] > pixels.shape[0],
                "shape": f"{pixels.shape[1]}x{pixels.shape[0]}",
                "side": len(pixels),
            }
            for pixels in prepared
        ]


def img2dataset(folder, shards=2, cut=()):
    """Five samples a shard, in several sizes. The images of the numbers in `cut` are cut short."""
    for shard in range(shards):
        members = {}
        for n in range(5 * shard, 5 * shard + 5):
            image = jpeg(n, SIZES[n % len(SIZES)])
            members[f"{n:03d}.jpg"] = image[: len(image) * 3 // 4] if n in cut else image
            members[f"{n:03d}.json"] = json.dumps({"number": n, "title": f"the title of {n}"})
            members[f"{n:03d}.txt"] = f"photo {n}"
        write(folder, {f"{shard:05d}.tar": tarred(members)})
    return folder


def fields_of(location, *names, index=None, version=None):
    """These arrays or values of every sample, by its source. None stands for one that is missing."""
    dataset = StoredDataset.open(location, index=index, version=version)
    samples = {}
    for shard in range(dataset.manifest.shards):
        own, values = dataset.index(shard), dataset.shard_values(shard)
        cells = {}
        for name in names:
            member = f"{name}.npy"
            if member not in dataset.added_members and member not in own.members:
                cells[name] = values[name]
                continue
            files = own.read_members(dataset.shards, member)
            if part := dataset.part_indexes(shard, [member]).get(member):
                files = [added or held for added, held in zip(part.read_members(dataset.indexes, member), files)]
            cells[name] = [from_npy(file) if file else None for file in files]
        for row, source in enumerate(values["source"]):
            samples[source] = {name: cells[name][row] for name in names}
    return samples
