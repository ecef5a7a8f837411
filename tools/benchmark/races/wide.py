"""Inputs and settings far from the main job's, each against the obvious script or its floor."""

from pathlib import Path

import data
from harness import Bench, Contender
from PIL import Image

import shardwriter
from races.core import ours_building


def _made(bench: Bench, name: str, count: int, size: tuple[int, int] | None, suffix: str, **saving) -> Path:
    def make(folder: Path) -> None:
        for n in range(count):
            if n >= (distinct := min(len(bench.photos), 4 if size and size[0] > 1000 else 200)):
                (folder / f"{n:06d}{suffix}").hardlink_to(folder / f"{n % distinct:06d}{suffix}")
                continue
            image = Image.open(bench.photos[n]).convert("RGB")
            if size and size[0] > 1000:  # tiled, so that it has as much detail as a real photo of that size
                tile, image = image, Image.new("RGB", size)
                for corner in ((x, y) for x in range(0, size[0], tile.width) for y in range(0, size[1], tile.height)):
                    image.paste(tile, corner)
            (image.resize(size) if size else image).save(folder / f"{n:06d}{suffix}", **saving)

    return bench.once(name, make)


def wide_builds(bench: Bench) -> None:
    some, huge = bench.scaled(300), (5472, 3648)
    photos = _made(bench, "wide-photos", some, None, ".jpg", quality=90)
    cases = {
        "10 photos": (_made(bench, "wide-ten", 10, None, ".jpg"), {"size": 256}),
        "32-pixel PNGs": (_made(bench, "wide-png", 20 * some, (32, 32), ".png"), {"size": None, "format": "png"}),
        "20-megapixel JPEGs": (_made(bench, "wide-20mp", 24, huge, ".jpg", quality=90), {"size": 512}),
        "20-megapixel progressive JPEGs": (
            _made(bench, "wide-prog", 8, huge, ".jpg", quality=90, progressive=True),
            {"size": 1024},
        ),
        "photos as they are": (photos, {"size": None}),
        **{f"photos, --fit {fit}": (photos, {"size": 512, "fit": fit}) for fit in ("pad", "stretch", "short-side")},
        **{f"photos to {format}": (photos, {"size": 256, "format": format}) for format in ("png", "webp")},
    }
    for title, (folder, settings) in cases.items():
        options = {name.replace("format", "image_format"): value for name, value in settings.items() if value}
        flags = [one for name, value in options.items() for one in ("--" + name.replace("_", "-"), value)]
        contenders = [
            ours_building("shardwriter build", folder, "out", *flags),
            Contender("shardwriter.build", "building:python_call", {"source": folder, **options}),
            Contender("a Pillow script on every core", "building:pillow_script", {"folder": folder, **settings}),
        ]
        bench.race(f"Build, whole process: {title}", contenders, items=len(list(folder.iterdir())))


def wide_loads(bench: Bench) -> None:
    dataset, files = data.both_ways(bench, 256)
    for batch_size in (1, 1024):
        contenders = [
            Contender(
                "shardwriter Loader", "loading:ours", {"dataset": dataset, "kind": "images", "batch_size": batch_size}
            ),
            Contender("files under a DataLoader", "recipes:plain_files", {"folder": files, "batch_size": batch_size}),
        ]
        bench.race(f"Load 256×256 JPEGs at batch size {batch_size:,}", contenders)
    options = {"buckets": 256, "bucket_step": 4, "limit": bench.scaled(2000), "quiet": True}
    many = bench.once("many-buckets", lambda out: shardwriter.build(data.photos(bench), out, **options))
    arguments = {"kind": "images"}
    contenders = [
        Contender(name, "loading:ours", arguments | {"dataset": one})
        for name, one in (("one bucket", dataset), ("buckets at step 4", many))
    ]
    contenders.append(
        Contender("one bucket, 2 worker processes", "loading:ours", arguments | {"dataset": dataset, "processes": 2})
    )
    bench.race("Load images of about 256×256, batch 64", contenders)
    for one, fields in ((data.images(bench), ["image"]), (data.latents(bench), ["latent"])):
        bench.report("A cold page cache", "probes:cold_disk", dataset=one, fields=fields)


def commands(bench: Bench) -> None:
    dataset, count = data.images(bench), bench.scaled(data.PHOTOS)
    rerun = ["build", data.photos(bench), dataset, "--size", 256, "--shard-samples", bench.scaled(1000)]
    lines = {
        "--help": ["build", "--help"],
        "info": ["info", dataset],
        "a finished build again": rerun,
        "verify": ["verify", dataset],
        "preview": ["preview", dataset, "page.html"],
        "index": ["index", dataset / "*.tar", "--index", "index"],
        "reshard": ["build", dataset, "out"],
        "export --to kohya": ["export", dataset, "out", "--to", "kohya"],
        "export --to stylegan": ["export", dataset, "out.zip", "--to", "stylegan"],
    }
    contenders = [Contender(name, "building:command_line", {"arguments": line}) for name, line in lines.items()]
    contenders.append(Contender("reading the shards, and nothing else", "floors:read_through", {"folder": dataset}))
    print(f"\nCommands on {count:,} samples of 256×256, whole process")
    for one in contenders:
        seconds = sorted(bench.run(one)["seconds"] for _ in range(bench.repeats))[bench.repeats // 2]
        print(f"  {one.name:46}{seconds:8.2f} s", flush=True)
