"""What a trainer gets and feels."""

import data
from harness import Bench, Contender


def recipes(bench: Bench) -> None:
    for recipe, size in (("controlnet", 512), ("imagenet", None), ("super-resolution", None)):
        dataset, files = data.both_ways(bench, size)
        contenders = [
            Contender("shardwriter Loader", "recipes:ours", {"dataset": dataset, "recipe": recipe}),
            Contender("a Dataset under a DataLoader", "recipes:usual", {"folder": files, "recipe": recipe}),
        ]
        bench.race(
            f"Recipe {recipe}, from {f'{size}×{size} JPEGs' if size else 'the photos as they are'}, batch 32",
            contenders,
        )


def transforms(bench: Bench) -> None:
    dataset, files = data.both_ways(bench, 256)
    for name in "RandomFlip Resize CenterCrop RandomCrop ToFloat CannyHint captions Tokenize torchvision".split():
        contenders = [
            Contender("shardwriter Loader", "recipes:transform", {"name": name, "dataset": dataset}),
            Contender("files under a DataLoader", "recipes:transform", {"name": name, "folder": files}),
        ]
        bench.race(f"Transform {name}, on 256×256 JPEGs, batch 64", contenders)


def trainer(bench: Bench) -> None:
    for kind, make, fields in (
        ("images", data.images, ["image", "caption"]),
        ("latents", data.latents, ["latent", "clip_text"]),
    ):
        title = f"A training loop on {kind}, batch 64"
        bench.report(title, "probes:trainer", dataset=make(bench), fields=fields, step_s=0.05)


def accuracy(bench: Bench) -> None:
    count = min(len(bench.photos), bench.scaled(125))
    bench.report(
        f"The default precision against float32, on {count} photos",
        "probes:accuracy",
        photos=data.photos(bench),
        count=count,
    )
