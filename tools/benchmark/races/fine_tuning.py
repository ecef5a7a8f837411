"""What several resolutions, references and the options for a LoRA cost, against doing without them."""

import data
from harness import Bench, Contender

import shardwriter
from races.core import ours_building

PHOTOS = 1000
RESOLUTIONS = [256, 384, 512]


def fine_tuning(bench: Bench) -> None:
    photos, count = data.some_photos(bench, PHOTOS), bench.scaled(PHOTOS)

    def link_the_photos(folder):
        for photo in photos.glob("*.jpg"):
            (folder / photo.name).hardlink_to(photo)

    references = bench.once("references", link_the_photos)
    listed = ",".join(map(str, RESOLUTIONS))
    together = {"source": photos, "each": [{"resolutions": RESOLUTIONS}]}
    apart = {"source": photos, "each": [{"buckets": one} for one in RESOLUTIONS]}
    contenders = [
        ours_building("--resolutions", photos, "out", "--resolutions", listed),
        Contender("the same from Python", "building:from_python", together),
        Contender("three builds from Python", "building:from_python", apart),
    ]
    bench.race(f"Build {count:,} JPEGs at {listed}, whole process", contenders, items=count)

    plain = (photos, "out", "--buckets", 256)
    contenders = [
        ours_building("--buckets 256", *plain),
        ours_building("with a prefix and repeats", *plain, "--caption-prefix", "ohwx", "--repeats", "*0.jpg=2"),
        ours_building("with a reference for each", *plain, "--reference", references),
    ]
    bench.race(f"Build {count:,} JPEGs at one resolution, whole process", contenders, items=count)

    def loader(name, folder, options, **keywords):
        dataset = bench.once(folder, lambda out: shardwriter.build(photos, out, quiet=True, **options))
        return Contender(name, "loading:ours", {"dataset": dataset, "kind": "images", "batch_size": 8, **keywords})

    several = ("resolutions", {"resolutions": RESOLUTIONS})
    contenders = [
        loader("a dataset of that one resolution", "buckets", {"buckets": 256}),
        loader("one resolution of three", *several, resolutions=[256]),
        loader("the same with align_ranks", *several, resolutions=[256], align_ranks=True),
        loader("with a reference for each", "edits", {"buckets": 256, "reference": references}, kind="edits"),
    ]
    bench.race("Load JPEGs in buckets of 256 and captions, shuffled, batch 8", contenders)
