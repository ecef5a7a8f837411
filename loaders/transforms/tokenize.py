"""Turns captions into token ids."""

from dataclasses import dataclass
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.plan.rng import Draws
from shardwriter.loaders.transforms.transform import Transform
from shardwriter.tokenizer_lock import tokenizer_lock

_NO_LIMIT = 1_000_000  # transformers reports a huge number for a model without one


@dataclass(frozen=True)
class Tokenize(Transform):
    """Adds the field `name`, padded or cut to `length`, with a Hugging Face or an open_clip tokenizer.
    The former also adds the field `mask_name`."""

    tokenizer: Any
    length: int | None = None
    name: str = "input_ids"
    mask_name: str = "attention_mask"

    def __post_init__(self) -> None:
        if self.length is not None:
            object.__setattr__(self, "length", values.checked("length", self.length, values.whole(2)))

    def __str__(self) -> str:
        return "Tokenize"

    @property
    def _hugging_face(self) -> bool:
        return hasattr(self.tokenizer, "model_max_length")

    def check(self, schema: Schema) -> None:
        if not self._hugging_face and not hasattr(self.tokenizer, "context_length"):
            raise OptionError(f"Tokenize takes a Hugging Face or open_clip tokenizer, not {self.tokenizer!r}")
        if self._hugging_face and self.length is None and self.tokenizer.model_max_length > _NO_LIMIT:
            raise OptionError("this tokenizer has no length of its own: pass Tokenize(tokenizer, length=...)")
        schema.need("caption", self)
        schema.tokenized = True
        for name in (self.name, self.mask_name) if self._hugging_face else (self.name,):
            schema.add(name)

    def apply(self, batch: Batch, draws: Draws) -> None:
        captions = batch.fields["caption"]
        with tokenizer_lock:
            if not self._hugging_face:
                batch.fields[self.name] = self.tokenizer(captions, context_length=self.length)
                return
            tokens = self.tokenizer(
                captions,
                max_length=self.length,
                padding="max_length",
                truncation=True,
                return_attention_mask=True,
                return_tensors="np",
            )
        batch.fields[self.name], batch.fields[self.mask_name] = tokens["input_ids"], tokens["attention_mask"]
