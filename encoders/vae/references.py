"""The latents of a sample's references. They are made by the encoder of the image's own, and so normalised alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder
from shardwriter.format.references import REFERENCES, join_latents


class ReferenceEncoder(QueueingEncoder):
    """Gives `reference_latents` for the encoder of `latent`, and `reference_latents_flip` for that of `latent_flip`."""

    reads = REFERENCES

    def __init__(self, of_images: Encoder) -> None:
        assert isinstance(of_images, QueueingEncoder)
        self._of_images = of_images
        self.name = of_images.name.replace("latent", "reference_latents")
        self.fields: Sequence[str] = (self.name,)
        self.identity, self.queues, self.chunk_size = of_images.identity, of_images.queues, of_images.chunk_size

    def prepare(self, references: Sequence[np.ndarray], notes: Counter[str]) -> list[np.ndarray]:
        return [self._of_images.prepare(pixels, notes) for pixels in references]

    def start(self, samples: Sequence[Sequence[np.ndarray]]) -> Callable[[], Sequence[Fields]]:
        results = self._of_images.start([pixels for references in samples for pixels in references])

        def finish() -> list[Fields]:
            latents = (fields[self._of_images.name] for fields in results())
            return [{self.name: join_latents(list(islice(latents, len(references))))} for references in samples]

        return finish
