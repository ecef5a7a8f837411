"""The main job: building, loading from a local disk, and encoding."""

from pathlib import Path

import data
from harness import CORES, Bench, Contender


def command(name: str, *arguments, **settings) -> Contender:
    return Contender(name, "building:command_line", {"arguments": arguments}, **settings)


def ours_building(name: str, *arguments, **settings) -> Contender:
    return command(name, "build", *arguments, **settings)


def build(bench: Bench) -> None:
    photos, count = data.photos(bench), bench.scaled(data.PHOTOS)
    contenders = [
        ours_building("shardwriter build", photos, "out", "--size", 256),
        Contender("img2dataset", "building:img2dataset", {"photos": photos, "size": 256}, "img2dataset"),
        Contender("the floor: a bare loop", "floors:build", {"photos": photos, "size": 256}),
    ]
    bench.race(f"Build {count:,} JPEGs to 256×256 at quality 95, whole process", contenders, items=count)


def _loaders(dataset: Path, theirs: Path, kind: str) -> list[Contender]:
    contenders = [Contender("shardwriter Loader", "loading:ours", {"dataset": dataset, "kind": kind})]
    contenders.append(Contender("the floor: a bare loop", "floors:load", {"dataset": dataset, "kind": kind}))
    for workers in (0, len(CORES)):
        shared = {"kind": kind, "workers": workers}
        tars = {"urls": sorted(dataset.glob("*.tar"))}
        contenders += [
            Contender(f"webdataset, {workers} workers", "loading:webdataset", tars | shared),
            Contender(f"litdata, {workers} workers", "loading:litdata", {"dataset": theirs} | shared, "loaders"),
        ]
    return contenders


def images(bench: Bench) -> None:
    dataset = data.images(bench)
    contenders = _loaders(dataset, data.for_litdata(bench, dataset, ["jpg"]), "images")
    arguments = {"dataset": dataset, "samples": bench.scaled(data.PHOTOS)}
    contenders.append(Contender("DALI on the CPU", "loading:dali", arguments, "loaders"))
    contenders.append(Contender("SPDL with simplejpeg", "loading:spdl", {"dataset": dataset}, "loaders"))
    contenders.append(Contender("webshart, not shuffled", "loading:webshart", {"dataset": dataset}, "loaders"))
    bench.race("Load 256×256 JPEG and caption, shuffled, batch 64", contenders)


def latents(bench: Bench) -> None:
    dataset = data.latents(bench)
    contenders = _loaders(dataset, data.for_litdata(bench, dataset, ["latent", "clip_text"]), "latents")
    bench.race("Load 4×64×64 float16 latent, CLIP feature and caption, shuffled, batch 64", contenders)


def vae(bench: Bench) -> None:
    shared = {"photos": data.photos(bench), "count": 4 if bench.quick else 12}
    contenders = [Contender("shardwriter", "encoding:ours", shared | {"vae": "stabilityai/sd-vae-ft-mse"})]
    for precision, batch_size in (("fp32", 1), ("fp32", 4), ("bf16", 1)):
        arguments = shared | {"precision": precision, "batch_size": batch_size}
        contenders.append(Contender(f"diffusers, {precision}, batch {batch_size}", "encoding:diffusers", arguments))
    contenders.append(Contender("the floor: the matrix-product peak", "floors:matrix_peak", {"gflop": 271}))
    bench.race("Encode with the SD VAE at 256×256", contenders)


def clip(bench: Bench) -> None:
    shared = {"photos": data.photos(bench), "count": 32 if bench.quick else 128}
    contenders = [Contender("shardwriter", "encoding:ours", shared | {"clip": "ViT-B-32:openai"})]
    for precision in ("fp32", "bf16"):
        contenders.append(
            Contender(f"open_clip, {precision}, batch 32", "encoding:open_clip", shared | {"precision": precision})
        )
    bench.race("Encode an image and a short caption with CLIP ViT-B/32", contenders)


def text(bench: Bench) -> None:
    def make(folder):
        bench.run(Contender("pipelines", "text:make_pipelines", {"out": folder}))

    captions = [data.caption(number) for number in range(bench.scaled(128))]
    for name, title in (("Wan", "Wan's UMT5"), ("ZImage", "Z-Image's Qwen3")):
        shared = {"folder": bench.once("text-pipelines", make) / name, "captions": captions}
        contenders = [Contender("shardwriter", "text:ours", shared)]
        for size in (1, 8):
            fewer = shared | {"captions": captions[:24], "batch_size": size}
            contenders.append(Contender(f"encode_prompt, batch {size}", "text:pipeline", fewer))
        bench.race(f"Encode short captions with {title}, at a width of 512 and 6 layers", contenders)


def scaling(bench: Bench) -> None:
    counts = sorted({len(CORES), *(1 << power for power in range(len(CORES).bit_length()))})
    photos, images = data.photos(bench), {"dataset": data.images(bench), "kind": "images"}
    builds = [ours_building(f"on {n}", photos, "out", "--size", 256, cores=n) for n in counts]
    loads = [Contender(f"on {n}", "loading:ours", images, cores=n) for n in counts]
    for title, contenders, items in (("Building", builds, bench.scaled(data.PHOTOS)), ("Loading", loads, None)):
        rates = list(bench.race(f"{title}, by cores", contenders, items).values())
        print("  efficiency: " + ", ".join(f"{rate / rates[0] / n:.0%} on {n}" for n, rate in zip(counts, rates)))
