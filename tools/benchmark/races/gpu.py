"""Encoding on a CUDA device, and loading onto it. These races need no network."""

import shutil
from pathlib import Path

import data
from harness import CORES, Bench, Contender


def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        print("\nThe races on a GPU are left out, since this machine has no nvidia-smi.")
        return False
    return True


def _models(bench: Bench) -> Path:
    return bench.once("models", lambda folder: bench.run(Contender("models", "on_gpu:make_models", {"out": folder})))


def gpu_vae(bench: Bench) -> None:
    if not _has_gpu():
        return
    shared = {"photos": data.photos(bench), "count": bench.scaled(3000), "vae": _models(bench) / "vae"}
    contenders = [
        Contender("shardwriter", "on_gpu:ours", shared | {"size": 512}),
        Contender("shardwriter, in buckets", "on_gpu:ours", shared | {"buckets": 512}),
        Contender("diffusers, bf16", "on_gpu:diffusers", shared | {"size": 512, "count": bench.scaled(1000)}),
    ]
    bench.race("From JPEGs to the SD VAE's latents at 512×512, on a GPU", contenders)


def gpu_clip(bench: Bench) -> None:
    if not _has_gpu():
        return
    shared = {"photos": data.some_photos(bench, 24_000), "count": bench.scaled(24_000), "clip": _models(bench) / "clip"}
    contenders = [
        Contender("shardwriter", "on_gpu:ours", shared | {"image_format": "none"}),
        Contender("open_clip, bf16", "on_gpu:open_clip", shared),
    ]
    bench.race("From JPEGs and captions to CLIP ViT-B/32's features, on a GPU", contenders)


def gpu_text(bench: Bench) -> None:
    if not _has_gpu():
        return
    shared = {"photos": data.photos(bench), "count": bench.scaled(data.PHOTOS)}
    shared |= {"text_encoder": _models(bench) / "t5", "text_length": 256}
    contenders = [
        Contender("shardwriter", "on_gpu:ours", shared),
        Contender("transformers, bf16", "on_gpu:transformers", shared),
    ]
    bench.race("From captions to T5-base's hidden states of 256 tokens, on a GPU", contenders)


def gpu_loads(bench: Bench) -> None:
    if not _has_gpu():
        return
    kinds = {
        "256×256 JPEGs": (data.images(bench), ["image"], ["jpg"]),
        "latents and CLIP features": (data.latents(bench), ["latent", "clip_text"], ["latent.npy", "clip_text.npy"]),
    }
    for title, (dataset, fields, members) in kinds.items():
        dataset = data.tripled(bench, dataset)  # so that each of the peer's workers has a shard
        theirs = {"dataset": dataset, "members": members, "workers": len(CORES)}
        contenders = [
            Contender("shardwriter Loader", "on_gpu:loader", {"dataset": dataset, "fields": [*fields, "caption"]}),
            Contender(f"webdataset, {len(CORES)} workers, pinned", "on_gpu:webdataset", theirs),
        ]
        bench.race(f"Load {title} onto a GPU, shuffled, batch 64", contenders)
