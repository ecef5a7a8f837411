"""Gathers what a preview shows, from a bounded sample of a dataset of any size."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwriter.commands.samples import Opened, unnormalised
from shardwriter.errors import NotFoundError, OptionError, Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.index import Index
from shardwriter.format.names import REJECTS
from shardwriter.format.rejects import parse_rejects
from shardwriter.format.sample import IMAGE_MEMBERS, Facts
from shardwriter.imaging import codec
from shardwriter.imaging.geometry import Geometry
from shardwriter.messages import human_bytes
from shardwriter.parallel import map_on_threads, usable_cores

MOST_INDEXES = 16
MOST_READ = {False: 4000, True: 400}  # samples whose captions and features are read: locally, and remotely
LEAST_AGREEING = 12
DECODED_LATENTS = 4
_THUMBNAIL = Geometry((192, 192), "short-side", upscale=False)
_SMALL = ("json", "txt", "clip_image.npy", "clip_text.npy")

Place = tuple[Index, int]


def survey(dataset: StoredDataset, shown: int, vae: str | None) -> dict[str, Any]:
    manifest, chance = dataset.manifest, np.random.default_rng(0)
    workers = 32 if dataset.shards.remote else usable_cores()
    chosen = np.sort(chance.permutation(manifest.shards)[:MOST_INDEXES]).tolist()
    indexes = [index for index in map_on_threads(dataset.index, chosen, workers) if len(index.rows)]
    facts = {name: np.concatenate([index.rows[name] for index in indexes]) for name in Facts._fields}
    starts = np.cumsum([0, *(len(index.rows) for index in indexes)])
    numbers = chance.permutation(starts[-1])[: max(shown, MOST_READ[dataset.shards.remote])]
    places = [
        (indexes[at], int(n - starts[at])) for n, at in zip(numbers, np.searchsorted(starts, numbers, "right") - 1)
    ]
    read = list(
        map_on_threads(
            lambda place: Opened.read(dataset, *place, _SMALL), places, workers if dataset.shards.remote else 1
        )
    )

    scores = [_agreement(one) for one in read]
    worst = sorted((at for at, score in enumerate(scores) if score), key=lambda at: scores[at] or ())[:LEAST_AGREEING]
    wanted = list(dict.fromkeys([*range(min(shown, len(read))), *worst]))
    cards = dict(zip(wanted, map_on_threads(lambda at: _card(dataset, places[at], read[at]), wanted, workers)))
    kept = np.minimum(1, facts["width"] / facts["resized_width"].clip(1)) * np.minimum(
        1, facts["height"] / facts["resized_height"].clip(1)
    )
    words = [len(" ".join(one.captions[:1]).split()) for one in read]
    return {
        "name": dataset.shards.name,
        "samples": manifest.samples,
        "shards": manifest.shards,
        "size": human_bytes(manifest.bytes),
        "sources": manifest.sources,
        "fields": manifest.fields,
        "buckets": manifest.buckets,
        "notes": manifest.notes,
        "rejects": _rejects(dataset),
        "measured": int(starts[-1]),
        "read": len(read),
        "sourceSize": _histogram(
            np.minimum(facts["original_width"], facts["original_height"]), (0, 128, 256, 384, 512, 768, 1024, 2048)
        ),
        "cropLoss": _histogram(np.round(100 * (1 - kept), 6), (0, 1, 2, 5, 10, 20, 30, 50)),
        "captionLength": _histogram(words, (0, 1, 5, 10, 15, 25, 50, 75)),
        "cards": [cards[at] for at in range(min(shown, len(read)))],
        "leastAgreeing": [cards[at] | dict(zip(("score", "captions"), scores[at] or ())) for at in worst],
        "latents": [] if vae is None else _decoded(dataset, vae, places[:DECODED_LATENTS]),
    }


def _agreement(sample: Opened) -> tuple[float, list[str]] | None:
    """The cosine of the image and the caption that fits it worst, and that caption."""
    image, texts = sample.array("clip_image"), sample.array("clip_text")
    if image is None or texts is None or len(texts) != len(sample.captions):
        return None
    cosines = texts @ image / np.maximum(np.linalg.norm(texts, axis=1) * np.linalg.norm(image), 1e-12)
    return round(float(cosines.min()), 4), [sample.captions[int(cosines.argmin())]]


def _card(dataset: StoredDataset, place: Place, sample: Opened) -> dict[str, Any]:
    facts, names = sample.sample.facts, dataset.manifest.class_names
    return {
        "image": _thumbnail(Opened.read(dataset, *place, IMAGE_MEMBERS)),
        "source": sample.source,
        "captions": sample.captions,
        "bucket": f"{facts.width}x{facts.height}",
        "label": names[facts.label] if 0 <= facts.label < len(names) else str(facts.label) * (facts.label >= 0),
    }


def _thumbnail(sample: Opened) -> str | None:
    try:
        return _data_url(sample.pixels(_THUMBNAIL)) if sample.image else None
    except Rejected:  # in other people's shards
        return None


def _data_url(pixels: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(codec.encode(pixels, "jpg", 82)).decode()


def _histogram(values: Sequence[int] | np.ndarray, edges: Sequence[int]) -> list[tuple[int, int]]:
    """Each bin's lower edge and count. The last is open above."""
    return list(zip(edges, np.histogram(values, [*edges, np.inf])[0].tolist()))


def _rejects(dataset: StoredDataset) -> list[dict[str, Any]]:
    try:
        first = parse_rejects(dataset.indexes.read_range(REJECTS, 0, 1 << 20)) if dataset.manifest.rejects else []
    except NotFoundError:
        first = []
    return [
        {
            "reason": reason,
            "count": count,
            "examples": [(one.path, one.detail) for one in first if one.reason == reason][:10],
        }
        for reason, count in dataset.manifest.rejects.items()
    ]


def _decoded(dataset: StoredDataset, model: str, places: Sequence[Place]) -> list[dict[str, Any]]:
    if not (identity := dataset.manifest.encoders.get("latent")):
        raise OptionError(f"--latents: {dataset.shards} was built without --vae")
    import torch

    from shardwriter.encoders.runtime import weights_hash
    from shardwriter.encoders.vae import autoencoders
    from shardwriter.encoders.vae.files import read_vae

    if not model and "/" not in identity["model"]:
        raise OptionError(f"the dataset's VAE, {identity['model']}, was a local one: pass its path after --latents")
    vae = read_vae(model or identity["model"], dataset.manifest.settings.get("vae_family"), decoder=True)
    encoding = [pair for pair in vae.state_dict().items() if not pair[0].startswith(("decoder.", "post_quant_conv."))]
    if weights_hash(encoding) != identity["weights"]:
        raise OptionError(f"--latents {model}: this is not the VAE that the dataset was built with")
    pairs = []
    for place in places:
        sample = Opened.read(dataset, *place, (*IMAGE_MEMBERS, "json", "latent.npy"))
        latent = sample.array("latent")
        assert latent is not None
        with torch.inference_mode():
            latents = torch.from_numpy(unnormalised(latent, identity))[None]
            pixels = autoencoders.decode(vae, latents, identity.get("packing"))[0]
        decoded = ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).contiguous().numpy()
        pairs.append(
            {
                "source": sample.source,
                "image": sample.image and _data_url(sample.pixels()),
                "decoded": _data_url(decoded),
            }
        )
    return pairs
