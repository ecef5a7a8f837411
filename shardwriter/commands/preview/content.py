"""Gathers what a preview shows, as the JSON that page.js reads.

The work is bounded, however large the dataset. A few indexes are drawn at random, and all their rows give the charts
of sizes and crops. Some of those samples are read for their captions and CLIP features, and fewer still for a
thumbnail. The draws are seeded, so one dataset always gives the same page.
"""

import base64
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwriter.errors import NotFoundError, OptionError, Rejected
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.names import REJECTS
from shardwriter.format.opened_version import OpenedVersion
from shardwriter.format.references import REFERENCES
from shardwriter.format.rejects import parse_rejects
from shardwriter.format.sample import Facts
from shardwriter.format.stored_samples import Row, SampleReader, StoredSample, StoredShard
from shardwriter.imaging import codec
from shardwriter.imaging.geometry import Geometry
from shardwriter.imaging.picture import Picture
from shardwriter.messages import human_bytes
from shardwriter.parallel import map_on_threads, usable_cores
from shardwriter.summary import shown_notes

_MOST_INDEXES = 16
_MOST_READ_LOCALLY, _MOST_READ_REMOTELY = 4000, 400  # samples whose captions and features are read
_LEAST_AGREEING = 12
_DECODED_LATENTS = 4
_REJECT_EXAMPLES = 10  # for each reason
_REJECTS_BYTES = 1 << 20  # The examples come from this much of the list of rejects.
_REMOTE_THREADS = 32
_THUMBNAIL = Geometry((192, 192), "short-side", upscale=False)
_JPEG_QUALITY = 82

# The lower edge of each bar of a chart.
_SHORT_SIDE_EDGES = (0, 128, 256, 384, 512, 768, 1024, 2048)
_PERCENT_CROPPED_EDGES = (0, 1, 2, 5, 10, 20, 30, 50)
_WORD_COUNT_EDGES = (0, 1, 5, 10, 15, 25, 50, 75)

_Json = dict[str, Any]


class _Agreement(NamedTuple):
    """How well an image fits the caption that fits it worst."""

    cosine: float
    caption: str


def page_content(version: OpenedVersion, shown: int, vae: str | None) -> _Json:
    """`shown` samples get a thumbnail. Latents are decoded unless `vae` is None."""
    dataset = version.dataset
    manifest, remote = dataset.manifest, dataset.shards.remote
    workers = _REMOTE_THREADS if remote else usable_cores()
    rng = np.random.default_rng(0)

    numbers = sorted(rng.permutation(manifest.shards)[:_MOST_INDEXES].tolist())
    shards = list(map_on_threads(partial(StoredShard.read, dataset), numbers, workers))
    is_kept = np.concatenate([version.kept_rows(shard.index) for shard in shards])
    facts = {name: np.concatenate([shard.index.rows[name] for shard in shards])[is_kept] for name in Facts._fields}
    rows = _random_rows(shards, is_kept, max(shown, _MOST_READ_REMOTELY if remote else _MOST_READ_LOCALLY), rng)
    reader = SampleReader(dataset, ["clip_image", "clip_text"], described=True)
    samples = list(dataset.shards.map_requests(reader.read, rows, _REMOTE_THREADS))

    first = range(min(shown, len(samples)))
    worst = _least_agreeing(samples)
    cards = _cards(dataset, {at: (rows[at], samples[at]) for at in [*first, *worst]}, workers)
    short_sides = np.minimum(facts["original_width"], facts["original_height"])
    return {
        "name": dataset.shards.name,
        "samples": manifest.samples,
        "shards": manifest.shards,
        "size": human_bytes(manifest.bytes),
        "sources": manifest.sources,
        "fields": manifest.fields,
        "buckets": manifest.buckets,
        "notes": shown_notes(manifest),
        "rejects": _rejects(dataset),
        "measured": len(short_sides),
        "read": len(samples),
        "sourceSize": _histogram(short_sides, _SHORT_SIDE_EDGES),
        "cropLoss": _histogram(_percent_cropped(facts), _PERCENT_CROPPED_EDGES),
        "captionLength": _histogram([_word_count(sample) for sample in samples], _WORD_COUNT_EDGES),
        "cards": [cards[at] for at in first],
        "leastAgreeing": [cards[at] | {"score": one.cosine, "captions": [one.caption]} for at, one in worst.items()],
        "latents": [] if vae is None else _decoded_latents(dataset, vae, rows[:_DECODED_LATENTS]),
    }


def _random_rows(shards: Sequence[StoredShard], is_kept: np.ndarray, count: int, rng: np.random.Generator) -> list[Row]:
    """Up to `count` different rows in a random order. `is_kept` has an entry for each row of each shard."""
    starts = np.cumsum([0, *(len(shard.index.rows) for shard in shards)])
    numbers = rng.permutation(np.flatnonzero(is_kept))[:count]
    owners = np.searchsorted(starts, numbers, side="right") - 1
    return [Row(shards[owner], int(number - starts[owner])) for number, owner in zip(numbers, owners)]


def _least_agreeing(samples: Sequence[StoredSample]) -> dict[int, _Agreement]:
    """The samples whose captions are most likely to be wrong, by their place in `samples`, the worst first."""
    agreements = {}
    for at, sample in enumerate(samples):
        if agreement := _agreement(sample):
            agreements[at] = agreement
    worst = sorted(agreements, key=agreements.__getitem__)[:_LEAST_AGREEING]
    return {at: agreements[at] for at in worst}


def _agreement(sample: StoredSample) -> _Agreement | None:
    image, texts = sample.array("clip_image"), sample.array("clip_text")
    if image is None or texts is None or len(texts) != len(sample.captions):
        return None
    lengths = np.linalg.norm(texts, axis=1) * np.linalg.norm(image)
    cosines = texts @ image / np.maximum(lengths, 1e-12)
    return _Agreement(round(float(cosines.min()), 4), sample.captions[int(cosines.argmin())])


def _cards(dataset: StoredDataset, samples: dict[int, tuple[Row, StoredSample]], workers: int) -> dict[int, _Json]:
    """A thumbnail with a few facts for each of these samples, under the same keys."""
    images = SampleReader(dataset, ["image", REFERENCES], described=False)

    def card(at: int) -> _Json:
        row, sample = samples[at]
        pictures = images.read(row)
        return {
            "image": _thumbnail(pictures),
            "references": list(map(_reference_thumbnail, pictures.references)),
            "source": sample.source,
            "captions": sample.captions,
            "bucket": f"{sample.facts.width}x{sample.facts.height}",
            "label": _label_text(sample.facts.label, dataset.manifest.class_names),
        }

    return dict(zip(samples, map_on_threads(card, samples, workers)))


def _label_text(label: int, class_names: Sequence[str]) -> str:
    if label < 0:
        return ""
    return class_names[label] if label < len(class_names) else str(label)


def _thumbnail(sample: StoredSample) -> str | None:
    if not sample.image:
        return None
    try:
        return _data_url(sample.pixels(_THUMBNAIL))
    except Rejected:  # No build has decoded the images of other people's shards.
        return None


def _reference_thumbnail(file: bytes) -> str:
    picture = Picture(file)
    return _data_url(picture.render(_THUMBNAIL.place(picture.size), _THUMBNAIL))


def _data_url(pixels: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(codec.encode(pixels, "jpg", _JPEG_QUALITY)).decode()


def _percent_cropped(facts: dict[str, np.ndarray]) -> np.ndarray:
    # A padded image is smaller than its canvas, and a sample without an image has the size 0.
    kept_width = np.minimum(1, facts["width"] / facts["resized_width"].clip(1))
    kept_height = np.minimum(1, facts["height"] / facts["resized_height"].clip(1))
    # Rounding keeps a share of exactly 10% out of the bar below.
    return np.asarray(np.round(100 * (1 - kept_width * kept_height), 6))


def _word_count(sample: StoredSample) -> int:
    captions = sample.captions
    return len(captions[0].split()) if captions else 0


def _histogram(values: Sequence[int] | np.ndarray, edges: Sequence[int]) -> list[tuple[int, int]]:
    """Each bar's lower edge and count. The last bar has no upper edge."""
    counts, _ = np.histogram(values, [*edges, np.inf])
    return list(zip(edges, counts.tolist()))


def _rejects(dataset: StoredDataset) -> list[_Json]:
    own_copy = dataset.manifest.rejects_copy
    if own_copy is None:
        return []
    listed = []
    for name in (own_copy, REJECTS):  # A dataset of format 1 has only the second until its first change.
        with suppress(NotFoundError):
            listed = parse_rejects(dataset.indexes.read_range(name, 0, _REJECTS_BYTES))
            break
    reasons = []
    for reason, count in dataset.manifest.rejects.items():
        examples = [(reject.path, reject.detail) for reject in listed if reject.reason == reason]
        reasons.append({"reason": reason, "count": count, "examples": examples[:_REJECT_EXAMPLES]})
    return reasons


def _decoded_latents(dataset: StoredDataset, vae: str, rows: Sequence[Row]) -> list[_Json]:
    """Each of these samples' stored image, beside the one that its latent decodes to."""
    if "latent" not in dataset.manifest.encoders:
        raise OptionError(f"--latents: {dataset.shards} was built without --vae")
    from shardwriter.commands.preview.latents import LatentDecoder

    decoder = LatentDecoder(dataset, vae)
    reader = SampleReader(dataset, ["image", "latent"], described=True)
    pairs = []
    for sample in map(reader.read, rows):
        latent = sample.array("latent")
        if latent is None:  # `add` could not encode this sample.
            continue
        stored = _data_url(sample.pixels()) if sample.image else None
        pairs.append({"source": sample.source, "image": stored, "decoded": _data_url(decoder.pixels(latent))})
    return pairs
