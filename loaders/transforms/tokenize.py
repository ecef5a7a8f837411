"""Turns captions into token ids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwriter import values
from shardwriter.errors import OptionError
from shardwriter.loaders.decode.batch import Batch
from shardwriter.loaders.decode.schema import Schema
from shardwriter.loaders.decode.transform import Transform
from shardwriter.loaders.rng import Draws
from shardwriter.tokenizer_lock import tokenizer_lock

_NO_LIMIT = 1_000_000  # transformers reports a huge length for a model that has no limit.


@dataclass(frozen=True, repr=False)  # A tokenizer's repr would fill an error message.
class Tokenize(Transform):
    """Adds the caption's token ids, padded or cut to one length. Put it after the transforms that change captions.

    Args:
        tokenizer: A Hugging Face tokenizer, or one of open_clip's.
        length: The number of tokens. By default it is the tokenizer's own.
        name: The field for the token ids.
        mask_name: The field for the attention mask, which only a Hugging Face tokenizer gives.
    """

    tokenizer: Callable[..., Any]
    length: int | None = None
    name: str = "input_ids"
    mask_name: str = "attention_mask"

    def __post_init__(self) -> None:
        if self.length is not None:
            object.__setattr__(self, "length", values.checked("length", self.length, values.whole(2)))

    @property
    def _is_hugging_face(self) -> bool:
        return hasattr(self.tokenizer, "model_max_length")

    def check(self, schema: Schema) -> None:
        if not self._is_hugging_face and not hasattr(self.tokenizer, "context_length"):
            raise OptionError(f"Tokenize takes a Hugging Face or open_clip tokenizer, not {self.tokenizer!r}")
        if self.length is None and getattr(self.tokenizer, "model_max_length", 0) > _NO_LIMIT:
            raise OptionError("this tokenizer has no length of its own: pass Tokenize(tokenizer, length=...)")
        schema.need("caption", self)
        schema.tokenized = True
        schema.add(self.name)
        if self._is_hugging_face:
            schema.add(self.mask_name)

    def apply(self, batch: Batch, draws: Draws) -> None:
        captions = batch.fields["caption"]
        if not self._is_hugging_face:
            with tokenizer_lock:
                batch.fields[self.name] = self.tokenizer(captions, context_length=self.length)
            return
        with tokenizer_lock:
            tokens = self.tokenizer(
                captions,
                max_length=self.length,
                padding="max_length",
                truncation=True,
                return_attention_mask=True,
                return_tensors="np",
            )
        batch.fields[self.name] = tokens["input_ids"]
        batch.fields[self.mask_name] = tokens["attention_mask"]
