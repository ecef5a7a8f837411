"""Inputs and settings far from the main job's, each against the obvious script or its floor."""

from dataclasses import replace
from pathlib import Path

import data
from harness import CORES, Bench, Contender
from PIL import Image

import shardwriter
from races.core import command, ours_building
from races.sources import tiny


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
    some, huge, photos = bench.scaled(300), (5472, 3648), data.some_photos(bench, 1000)
    cases = {
        "10 photos": (data.some_photos(bench, 10), {"size": 256}),
        "100,000 tiny JPEGs": (tiny(bench, bench.scaled(100_000)) / "folder", {"size": None}),
        "the same, resized": (tiny(bench, bench.scaled(100_000)) / "folder", {"size": 8}),
        "6,000 PNGs of 32 pixels": (_made(bench, "tiny-pngs", 20 * some, (32, 32), ".png"), {"format": "png"}),
        "300 PNG photos, kept": (_made(bench, "pngs", some, None, ".png"), {"format": "png"}),
        "the same, to 256": (_made(bench, "pngs", some, None, ".png"), {"size": 256, "format": "png"}),
        "300 WebP photos to 256": (_made(bench, "webps", some, None, ".webp"), {"size": 256}),
        "24 JPEGs of 20 megapixels to 512": (_made(bench, "wide-20mp", 24, huge, ".jpg", quality=90), {"size": 512}),
        "8 progressive ones to 1,024": (
            _made(bench, "wide-prog", 8, huge, ".jpg", quality=90, progressive=True),
            {"size": 1024},
        ),
        "1,000 photos, kept": (photos, {}),
        "to 256, from a cold cache": (photos, {"size": 256}),
        **{f"to 512, --fit {fit}": (photos, {"size": 512, "fit": fit}) for fit in ("pad", "stretch", "short-side")},
        **{f"to 256, --filter {one}": (photos, {"size": 256, "filter": one}) for one in ("bicubic", "box", "area")},
        **{f"to 256, as {format}": (photos, {"size": 256, "format": format}) for format in ("png", "webp")},
    }
    pairs = {}
    for title, (folder, settings) in cases.items():
        options = {name.replace("format", "image_format"): value for name, value in settings.items() if value}
        script = Contender("Pillow", "scripts:pillow", {"folder": folder, "size": None, **settings})
        pairs |= _both_ways(title, folder, options, script, cold=folder if "cold" in title else None)
    pairs["the floor: importing the libraries"] = Contender("", "floors:imports"), None
    for flags in (["--size", "256x128", "--fit", "wide"], ["--buckets", 512]):
        pairs[" ".join(map(str, flags))] = ours_building("", photos, "out", *flags), None
    bench.seconds("Builds, against a Pillow script on every core", pairs)


def wide_models(bench: Bench) -> None:
    pairs = {}
    for name, model, counts in (
        ("clip", "ViT-B-32:openai", (10, 300)),
        ("vae", "stabilityai/sd-vae-ft-mse", (10,)),
        ("text_encoder", "google-t5/t5-small", (10, 100)),
    ):
        for count in counts:
            folder, options = data.some_photos(bench, count), {"size": 256, name: model}
            script = Contender("float32", "scripts:with_model", {"folder": folder, **options})
            pairs |= _both_ways(f"{count} photos, {name}", folder, options, script)
    bench.seconds("Builds with a model, against its library's own example", pairs)


def _both_ways(title: str, folder: Path, options: dict, script: Contender, cold: Path | None = None) -> dict:
    flags = [one for name, value in options.items() for one in ("--" + name.replace("_", "-"), value)]
    from_python = Contender("", "building:python_call", {"source": folder, **options}, cold=cold)
    return {
        title: (ours_building("", folder, "out", *flags, cold=cold), replace(script, cold=cold)),
        f"{title}, from Python": (from_python, None),
    }


def wide_loads(bench: Bench) -> None:
    dataset, files = data.both_ways(bench, 256)
    ours = {"dataset": dataset, "kind": "images"}
    for batch_size in (1, 64, 1024):
        size = {"batch_size": batch_size}
        contenders = [
            Contender("shardwriter Loader", "loading:ours", ours | size),
            Contender("the same, with worker processes", "loading:ours", ours | size | {"processes": len(CORES)}),
            Contender("our Dataset under a DataLoader", "recipes:our_dataset", {"dataset": dataset} | size),
            Contender("files under a DataLoader", "recipes:plain_files", {"folder": files} | size),
        ]
        bench.race(f"Load 256×256 JPEGs at batch size {batch_size:,}", contenders)

    many = bench.once("eighty-buckets", lambda out: _eighty_buckets(bench, out))
    contenders = [
        Contender("1 bucket", "loading:ours", ours),
        Contender("80", "loading:ours", ours | {"dataset": many}),
    ]
    bench.race("Load images of about 256×256, batch 64", contenders)

    for kind, one in (("images", data.images(bench)), ("latents", data.latents(bench))):
        cold, tars = {"kind": kind, "cold": True}, {"urls": sorted(one.glob("*.tar")), "workers": len(CORES)}
        contenders = [
            Contender("shardwriter Loader", "loading:ours", {"dataset": one} | cold, cold=one),
            Contender("webdataset", "loading:webdataset", tars | cold, cold=one),
        ]
        bench.race(f"One epoch of {kind} from a cold page cache", contenders)


def _eighty_buckets(bench: Bench, out: Path) -> None:
    def samples():
        for n in range(bench.scaled(2048)):
            size = 216 + 8 * (n % 10), 228 + 8 * (n // 10 % 8)
            yield {"image": Image.open(bench.photos[n % len(bench.photos)]).convert("RGB").resize(size), "caption": "a"}

    shardwriter.build(samples(), out, buckets=512, bucket_step=4, no_upscale=True, image_format="jpg", quiet=True)


def commands(bench: Bench) -> None:
    dataset = data.images(bench)
    rerun = ["build", data.photos(bench), dataset, "--size", 256, "--shard-samples", bench.scaled(1000)]
    lines = {
        "--help": (["build", "--help"], None),
        "info": (["info", dataset], None),
        "a finished build again": (rerun, None),
        "preview": (["preview", dataset, "page.html"], None),
        "verify": (["verify", dataset], "sha256"),
        "index": (["index", dataset / "*.tar", "--index", "index"], "list_sizes"),
        "reshard": (["build", dataset, "out"], "reshard"),
        "export --to kohya": (["export", dataset, "out", "--to", "kohya"], "unpack"),
        "export --to stylegan": (["export", dataset, "out.zip", "--to", "stylegan"], "png_zip"),
    }
    pairs = {
        name: (command("", *line), script and Contender(script, f"scripts:{script}", {"folder": dataset}))
        for name, (line, script) in lines.items()
    }
    pairs["the floor: reading the shards"] = Contender("", "floors:read_through", {"folder": dataset}), None
    bench.seconds(f"Commands on {bench.scaled(data.PHOTOS):,} samples of 256×256", pairs)
