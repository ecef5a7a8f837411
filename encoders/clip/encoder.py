"""Image and text features from an open_clip model, as the model returns them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import Compose

from shardwriter.encoders.clip import towers
from shardwriter.encoders.clip.files import read_clip
from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder
from shardwriter.encoders.runtime import Runtime, weights_hash
from shardwriter.format.checksum import checksum, fingerprint
from shardwriter.imaging.colour import as_image
from shardwriter.options import ClipOptions
from shardwriter.tokenizer_lock import tokenizer_lock

TEXT_BATCHES_PER_CHUNK = 4  # so that captions of like length can share a batch


def load(model: str, options: ClipOptions) -> list[Encoder]:
    runtime = Runtime.choose(options)
    clip, preprocess, tokenizer = read_clip(model)
    activations = sorted({type(module).__name__ for module in clip.modules() if "GELU" in type(module).__name__})
    identity = {
        "model": public_name(model),
        "weights": weights_hash(clip.state_dict().items()),
        "activation": " ".join(activations),
        "precision": runtime.precision_of(clip),
    }
    image_identity: dict[str, Any] = identity | {"preprocessing": fingerprint(clip.visual.preprocess_cfg)}
    if options.clip_crops:
        image_identity["crops"] = options.clip_crops
    side = getattr(clip.visual, "image_size", 224)
    crops = Crops(options.clip_crops, side if isinstance(side, int) else side[0])
    network = Model(clip, lambda: read_clip(model)[0], partial(towers.place, runtime.device), runtime)
    batch_size = options.batch_size or (32 if runtime.on_cpu else 256)
    return [
        ImageEncoder(network, preprocess, crops, image_identity, batch_size),
        TextEncoder(network, tokenizer, towers.ignores_padding(clip), identity, batch_size),
    ]


class Crops(NamedTuple):
    """Lafite's augmentation: squares of about 99% of the short side, or a small image placed on white."""

    number: int
    side: int  # of the model's input

    def of(self, pixels: np.ndarray) -> list[Image.Image]:
        image = as_image(pixels)
        if not self.number:
            return [image]
        generator = np.random.default_rng(checksum(pixels.tobytes()))  # so that every build draws the same
        views = []
        for _ in range(self.number):
            if max(image.size) < self.side:
                views.append(Image.new("RGB", (self.side, self.side), "white"))
                left, top = generator.integers(0, self.side - np.array(image.size), endpoint=True).tolist()
                views[-1].paste(image, (left, top))
            else:
                side = max(1, round(min(image.size) * generator.uniform(0.98, 1)))
                left, top = generator.integers(0, np.array(image.size) - side, endpoint=True).tolist()
                views.append(image.crop((left, top, left + side, top + side)))
        return views


class ImageEncoder(QueueingEncoder):
    """open_clip's preprocessing, in two parts: Pillow's steps for each image, and the arithmetic for a whole batch.

    So an image waits and travels to the device as bytes, which take a quarter of the room of floats.
    """

    name = "clip_image"
    fields: Sequence[str] = (name,)
    reads = "pixels"

    def __init__(self, model: Model, preprocess: Any, crops: Crops, identity: dict[str, Any], batch_size: int) -> None:
        self.identity = identity
        self.queues = model.runtime.on_cuda
        self.chunk_size = max(1, batch_size // max(1, crops.number))
        self._model, self._crops, self._batch_size = model, crops, batch_size
        *pillow_steps, _to_tensor, normalise = preprocess.transforms
        self._fit = Compose(pillow_steps)
        self._mean = torch.tensor(normalise.mean, dtype=torch.float32, device=model.runtime.device).reshape(-1, 1, 1)
        self._std = torch.tensor(normalise.std, dtype=torch.float32, device=model.runtime.device).reshape(-1, 1, 1)

    def prepare(self, pixels: np.ndarray, notes: Counter[str]) -> list[np.ndarray]:
        return [np.asarray(self._fit(view)) for view in self._crops.of(pixels)]

    def start(self, samples: Sequence[list[np.ndarray]]) -> Callable[[], Sequence[Fields]]:
        images = torch.from_numpy(np.stack([view for views in samples for view in views]))
        outputs = self._model.start(self._forward, images.split(self._batch_size))

        def finish() -> Sequence[Fields]:
            features = torch.cat([batch for (batch,) in outputs()])
            means = features.unflatten(0, (len(samples), -1)).mean(dim=1)
            return [{self.name: row} for row in means.half().numpy()]

        return finish

    def _forward(self, clip: Any, pixels: torch.Tensor) -> tuple[torch.Tensor]:
        images = pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)
        return towers.encode_image(clip, images.sub_(self._mean).div_(self._std))


class TextEncoder(QueueingEncoder):
    """A row per caption. A caption past the context length is the mean of its parts."""

    name = "clip_text"
    fields: Sequence[str] = (name,)
    reads = "captions"

    def __init__(
        self, model: Model, tokenizer: Any, ignores_padding: bool, identity: dict[str, Any], batch_size: int
    ) -> None:
        self.identity = identity
        self.queues = model.runtime.on_cuda
        self.chunk_size = TEXT_BATCHES_PER_CHUNK * batch_size
        self._model, self._tokenizer, self._batch_size = model, tokenizer, batch_size
        self._ignores_padding = ignores_padding
        self._padding = int(tokenizer([""])[0, -1])

    def prepare(self, captions: Sequence[str], notes: Counter[str]) -> list[np.ndarray]:
        """For each caption, the tokens of its parts."""
        with tokenizer_lock:
            parts = [[caption] if self._fits(caption) else self._split(caption) for caption in captions]
            tokens = [self._tokenizer(texts).numpy() for texts in parts]
        notes["long captions split and averaged"] += sum(texts != [whole] for texts, whole in zip(parts, captions))
        return tokens

    def start(self, samples: Sequence[list[np.ndarray]]) -> Callable[[], Sequence[Fields]]:
        captions = [parts for sample in samples for parts in sample]
        distinct, copies = torch.from_numpy(np.concatenate(captions)).unique(dim=0, return_inverse=True)
        # Captions of like length share a batch, so that little of it is padding.
        by_length = distinct.count_nonzero(dim=1).argsort(stable=True)
        batches = distinct[by_length].split(self._batch_size)
        if self._ignores_padding:
            batches = tuple(map(towers.without_padding, batches))
        outputs = self._model.start(towers.encode_text, batches)

        def finish() -> Sequence[Fields]:
            features = torch.cat([batch for (batch,) in outputs()])[by_length.argsort()][copies]
            if len(features) > len(captions):
                parts_of_each = features.split([len(parts) for parts in captions])
                features = torch.stack([parts.mean(dim=0) for parts in parts_of_each])
            ends = np.cumsum([len(sample) for sample in samples])
            return [{self.name: rows} for rows in np.split(features.half().numpy(), ends[:-1])]

        return finish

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
        space = text.rfind(" ", middle // 2, middle + 1)
        cut = space if space > 0 else middle
        return self._halve(text[:cut].strip()) + self._halve(text[cut:].strip())
