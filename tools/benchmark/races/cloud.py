"""Loading from a bucket, at the scale of a cluster, and how well it shuffles."""

import io
import json
import tarfile
from pathlib import Path

import data
from harness import CORES, Bench, Contender
from servers import slow_s3

import shardwriter
from races.core import command, ours_building


def s3(bench: Bench) -> None:
    jobs = [
        ("256×256 JPEG and caption", "images", data.tripled(bench, data.images(bench)), ["jpg"]),
        ("latents alone", "latents", data.tripled(bench, data.latents(bench)), ["latent", "clip_text"]),
        (
            "latents, from shards that also hold images and flips",
            "latents",
            data.latents(bench, True),
            ["jpg", "latent", "latent_flip", "clip_text"],
        ),
    ]
    with slow_s3(bench.work / "minio", 0.03) as direct:
        for title, kind, dataset, fields in jobs:
            theirs = data.for_litdata(bench, dataset, fields)
            for folder in (dataset, theirs):
                _uploaded(direct, folder)
            shared = {"kind": kind, "cold": True}
            # webdataset streams signed URLs through curl, which is faster than its `pipe:aws s3 cp`.
            urls = [_relayed().sign(f"bench/{dataset.name}/{tar.name}", 3600) for tar in sorted(dataset.glob("*.tar"))]
            contenders = [
                Contender("shardwriter Loader", "loading:ours", {"dataset": f"s3://bench/{dataset.name}"} | shared)
            ]
            contenders.append(
                Contender(
                    f"webdataset, {len(CORES)} workers",
                    "loading:webdataset",
                    {"urls": urls, "workers": len(CORES)} | shared,
                )
            )
            for workers in (0, len(CORES)):
                arguments = {"dataset": f"s3://bench/{theirs.name}", "workers": workers} | shared
                contenders.append(Contender(f"litdata, {workers} workers", "loading:litdata", arguments, "loaders"))
            arguments = {"urls": urls, "sizes": [tar.stat().st_size for tar in sorted(dataset.glob("*.tar"))]}
            arguments["samples"] = sum(json.loads((dataset / "sizes.json").read_text()).values())
            contenders.append(Contender("the floor: downloading, and nothing else", "floors:download", arguments))
            bench.race(f"One cold epoch from S3 with 30 ms per request: {title}", contenders)


def s3_commands(bench: Bench) -> None:
    photos, dataset = data.some_photos(bench, 1000), data.images(bench)
    with slow_s3(bench.work / "minio", 0.03) as direct:
        source, shards = _uploaded(direct, photos), _uploaded(direct, dataset)
        out = "s3://bench/out/{run}"
        pairs = {
            "1,000 photos from S3": (
                ours_building("", source, "out", "--size", 256),
                Contender("download, then Pillow", "scripts:from_s3", {"url": source, "then": "pillow", "size": 256}),
            ),
            "1,000 photos to S3": (
                ours_building("", photos, out, "--size", 256),
                Contender("Pillow, then upload", "scripts:to_s3", {"folder": photos, "size": 256, "url": out}),
            ),
        }
        for name, line, then in (
            ("copy a dataset from S3", ["build", shards, "out"], "reshard"),
            ("export it --to kohya", ["export", shards, "out", "--to", "kohya"], "unpack"),
            ("verify it", ["verify", shards], "sha256"),
        ):
            script = Contender(f"download, then {then}", "scripts:from_s3", {"url": shards, "then": then})
            pairs[name] = command("", *line), script
        pairs["preview it"] = command("", "preview", shards, "page.html"), None
        bench.seconds("Commands on S3 with 30 ms per request", pairs)
        direct.rm("bench/out", recursive=True)


def _uploaded(direct, folder: Path) -> str:
    direct.mkdirs("bench", exist_ok=True)
    if not direct.exists(f"bench/{folder.name}"):
        direct.put(str(folder), f"bench/{folder.name}", recursive=True)
    return f"s3://bench/{folder.name}"


def _relayed():
    import s3fs

    return s3fs.S3FileSystem()


def billion(bench: Bench) -> None:
    def make(folder: Path) -> None:
        bench.run(Contender("simulation", "probes:simulate_billion", {"dataset": data.latents(bench), "out": folder}))

    bench.report("A billion samples on 1,024 ranks", "probes:billion", dataset=bench.once("billion", make))


def shuffle(bench: Bench) -> None:
    """1,000 classes in order. Padding gives the samples the weight of photos, which decides the size of a window."""
    image, count = data.tiny_jpeg(), bench.scaled(40_000)

    def make_folder(folder: Path) -> None:
        for n in range(count):
            (folder / f"{n * 1000 // count:03d}").mkdir(exist_ok=True)
            (folder / f"{n * 1000 // count:03d}" / f"{n}.jpg").write_bytes(image)

    def make_theirs(folder: Path) -> None:
        for shard in range(40):
            with tarfile.open(folder / f"{shard:03d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for n in range(shard * count // 40, (shard + 1) * count // 40):
                    for suffix, content in (("jpg", image + bytes(30_000)), ("cls", b"%d" % (n * 1000 // count))):
                        info = tarfile.TarInfo(f"{n}.{suffix}")
                        info.size = len(content)
                        tar.addfile(info, io.BytesIO(content))
        bench.run(command("index", "index", folder))

    sorted_folder = bench.once("classes", make_folder)
    ours = bench.once(
        "classes-built", lambda out: shardwriter.build(sorted_folder, out, shard_samples=count // 40, quiet=True)
    )
    datasets = {
        "our build of a class-sorted folder": ours,
        "other people's class-sorted shards": bench.once("classes-theirs", make_theirs),
    }
    bench.report("Shuffle quality", "probes:shuffle", datasets=datasets)
