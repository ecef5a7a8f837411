"""The benchmark's inputs, made from a folder of real photos."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
from harness import Bench, Contender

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


def for_litdata(bench: Bench, dataset: Path, fields: list[str]) -> Path:
    def make(folder: Path) -> None:
        arguments = {"dataset": dataset, "fields": fields, "out": folder}
        bench.run(Contender("litdata's writer", "loading:write_litdata", arguments, "loaders"))

    return bench.once(f"litdata-{dataset.name}", make)
