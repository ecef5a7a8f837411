"""Image and text features from an open_clip model, as the model returns them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardwriter.encoders.clip.files import read_clip
from shardwriter.encoders.clip.towers import encode_image, encode_text, place
from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import Encoder
from shardwriter.encoders.runtime import Runtime, weights_hash
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.imaging.colour import as_image
from shardwriter.options import BuildOptions
from shardwriter.tokenizer_lock import tokenizer_lock


def load_clip(model: str, options: BuildOptions) -> list[Encoder]:
    runtime = Runtime.choose(options)
    clip, preprocess, tokenizer = read_clip(model)
    activations = sorted({type(module).__name__ for module in clip.modules() if "GELU" in type(module).__name__})
    identity = {
        "model": public_name(model),
        "weights": weights_hash(clip.state_dict().items()),
        "activation": " ".join(activations),
        "precision": runtime.precision_of(clip),
    }
    network = Model(clip, lambda: read_clip(model)[0], partial(place, runtime.device), runtime)
    batch_size = options.batch_size or (32 if runtime.on_cpu else 256)
    side = getattr(clip.visual, "image_size", 224)
    crops = Crops(options.clip_crops, side if isinstance(side, int) else side[0])
    of_images = (
        identity
        | {"preprocessing": fingerprint(clip.visual.preprocess_cfg)}
        | ({"crops": crops.number} if crops.number else {})
    )
    return [
        ImageEncoder(network, preprocess, crops, of_images, batch_size),
        TextEncoder(network, tokenizer, identity, batch_size),
    ]


class Crops(NamedTuple):
    """Lafite's augmentation: squares of about 99% of the short side, or a small image placed on white."""

    number: int
    side: int  # of the model's input

    def of(self, pixels: np.ndarray) -> list[Image.Image]:
        image = as_image(pixels)
        if not self.number:
            return [image]
        chance = np.random.default_rng(checksum(pixels.tobytes()))  # so that every build draws the same
        views = []
        for _ in range(self.number):
            if max(image.size) < self.side:
                views.append(Image.new("RGB", (self.side, self.side), "white"))
                left, top = chance.integers(0, self.side - np.array(image.size), endpoint=True).tolist()
                views[-1].paste(image, (left, top))
            else:
                side = max(1, round(min(image.size) * chance.uniform(0.98, 1)))
                left, top = chance.integers(0, np.array(image.size) - side, endpoint=True).tolist()
                views.append(image.crop((left, top, left + side, top + side)))
        return views


class ImageEncoder:
    name = "clip_image"
    fields: Sequence[str] = (name,)
    reads = "pixels"

    def __init__(self, model: Model, preprocess: Any, crops: Crops, identity: dict[str, Any], batch_size: int) -> None:
        self._model, self._preprocess, self._crops, self._batch_size = model, preprocess, crops, batch_size
        self.identity, self.chunk_size = identity, max(1, batch_size // max(1, crops.number))

    def prepare(self, pixels: np.ndarray, notes: Counter[str]) -> list[torch.Tensor]:
        return list(map(self._preprocess, self._crops.of(pixels)))

    def encode(self, samples: Sequence[list[torch.Tensor]]) -> Sequence[Mapping[str, np.ndarray]]:
        batches = torch.stack([view for views in samples for view in views]).split(self._batch_size)
        features = torch.cat([one for (one,) in self._model.run(encode_image, batches)])
        return [{self.name: row} for row in features.unflatten(0, (len(samples), -1)).mean(dim=1).half().numpy()]


class TextEncoder:
    """A row per caption. A caption past the context length is the mean of its parts."""

    name = "clip_text"
    fields: Sequence[str] = (name,)
    reads = "captions"

    def __init__(self, model: Model, tokenizer: Any, identity: dict[str, Any], batch_size: int) -> None:
        self._model, self._tokenizer, self._batch_size = model, tokenizer, batch_size
        self.identity, self.chunk_size = identity, 4 * batch_size
        self._padding = int(tokenizer([""])[0, -1])

    def prepare(self, captions: Sequence[str], notes: Counter[str]) -> list[torch.Tensor]:
        with tokenizer_lock:
            parts = [[caption] if self._fits(caption) else self._split(caption) for caption in captions]
            tokens = [self._tokenizer(some) for some in parts]
        notes["long captions split and averaged"] += sum(some != [whole] for some, whole in zip(parts, captions))
        return tokens

    def encode(self, samples: Sequence[list[torch.Tensor]]) -> Sequence[Mapping[str, np.ndarray]]:
        captions = [parts for sample in samples for parts in sample]
        tokens, copies = torch.cat(captions).unique(dim=0, return_inverse=True)
        # Captions of like length share a batch, so that little of it is padding.
        order = tokens.count_nonzero(dim=1).argsort(stable=True)
        features = torch.cat([one for (one,) in self._model.run(encode_text, tokens[order].split(self._batch_size))])
        features = features[order.argsort()][copies]
        means = torch.stack([parts.mean(dim=0) for parts in features.split([len(parts) for parts in captions])])
        return [{self.name: rows.numpy()} for rows in means.half().split([len(sample) for sample in samples])]

    def _fits(self, text: str) -> bool:
        """Tokenizers cut silently, but what they cut shows as a change when they get more room."""
        room = self._tokenizer.context_length
        if len(text) < room - 4 and text.isascii():  # no token is shorter than a letter
            return True
        longer = self._tokenizer([text], context_length=room + 2)[0]
        return bool(longer[room] == longer[room + 1] == self._padding)

    def _split(self, caption: str) -> list[str]:
        """At full stops and commas. A part that is still too long is halved between words."""
        parts = [part.strip() for part in re.split("[.,。，、]", caption) if part.strip()]
        return [piece for part in parts or [caption] for piece in self._halve(part)]

    def _halve(self, text: str) -> list[str]:
        if len(text) < 2 or self._fits(text):
            return [text]
        middle = len(text) // 2
        cut = space if (space := text.rfind(" ", middle // 2, middle + 1)) > 0 else middle
        return self._halve(text[:cut].strip()) + self._halve(text[cut:].strip())
