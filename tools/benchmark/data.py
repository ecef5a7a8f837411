"""The benchmark's inputs, made from a folder of real photos."""

import io
import itertools
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
from harness import Bench, Contender
from PIL import Image

import shardwriter

PHOTOS = 8000
_WORDS = (
    "a the small large old red green quiet bright dog bird boat street table field river on under near with".split()
)


def caption(number: int) -> str:
    chance = random.Random(number)
    return " ".join(chance.choices(_WORDS, k=chance.randint(6, 14)))


def photos(bench: Bench) -> Path:
    """Copies of the photos, each with a short caption."""

    def make(folder: Path) -> None:
        for number, photo in zip(range(bench.scaled(PHOTOS)), itertools.cycle(bench.photos)):
            shutil.copyfile(photo, folder / f"{number:06d}.jpg")
            (folder / f"{number:06d}.txt").write_text(caption(number))

    return bench.once("photos", make)


def some_photos(bench: Bench, count: int) -> Path:
    """Links to the photos, which repeat where more are wanted than there are."""

    def make(folder: Path) -> None:
        for number, path in zip(range(bench.scaled(count)), itertools.cycle(sorted(photos(bench).glob("*.jpg")))):
            (folder / f"{number:06d}.jpg").hardlink_to(path)
            (folder / f"{number:06d}.txt").write_text(caption(number))

    return bench.once(f"photos-{count}", make)


def images(bench: Bench) -> Path:
    options = {"size": 256, "shard_samples": bench.scaled(1000), "quiet": True}
    return bench.once("images", lambda folder: shardwriter.build(photos(bench), folder, **options))


def latents(bench: Bench, with_images: bool = False) -> Path:
    """Arrays of SD's shapes at 512 pixels. Their values are random, which a loader cannot tell."""

    def samples():
        chance = np.random.default_rng(0)
        for number, path in enumerate(sorted(photos(bench).glob("*.jpg"))):
            shapes = {"latent": (4, 64, 64), "clip_text": (1, 512)} | (
                {"latent_flip": (4, 64, 64)} if with_images else {}
            )
            arrays = {name: chance.standard_normal(shape, "f4").astype("f2") for name, shape in shapes.items()}
            yield {"image": path, "caption": caption(number), **arrays}

    options = {"size": 512, "image_format": "jpg" if with_images else "none", "shard_samples": bench.scaled(1000)}
    name = "everything" if with_images else "latents"
    return bench.once(name, lambda folder: shardwriter.build(samples(), folder, quiet=True, **options))


def tripled(bench: Bench, dataset: Path) -> Path:
    """Long enough that a cold epoch is more than its start."""

    def make(folder: Path) -> None:
        for copy in "abc":
            shardwriter.build(
                dataset, folder, append=True, source_name=copy, shard_samples=bench.scaled(1000), quiet=True
            )

    return bench.once(f"{dataset.name}-tripled", make)


def for_litdata(bench: Bench, dataset: Path, fields: list[str]) -> Path:
    def make(folder: Path) -> None:
        arguments = {"dataset": dataset, "fields": fields, "out": folder}
        bench.run(Contender("litdata's writer", "loading:write_litdata", arguments, "loaders"))

    return bench.once(f"litdata-{dataset.name}", make)


def tiny_jpeg() -> bytes:
    Image.new("RGB", (16, 16), "teal").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def both_ways(bench: Bench, size: int | None) -> tuple[Path, Path]:
    """The same JPEGs and captions as a dataset and as a folder."""
    options = {"size": size, "limit": bench.scaled(2048), "quiet": True}
    dataset = bench.once(f"both-{size}", lambda folder: shardwriter.build(photos(bench), folder, **options))

    def unpack(folder: Path) -> None:
        for shard in dataset.glob("*.tar"):
            with tarfile.open(shard) as tar:
                for member in tar:
                    (folder / member.name).write_bytes(tar.extractfile(member).read())

    return dataset, bench.once(f"both-{size}-files", unpack)
