"""The check that a Hugging Face tokenizer belongs to its model."""

from typing import Any

from shardwriter.errors import OptionError

_MOST_PADDING = 128  # embeddings are often padded to a multiple of this


def check_vocabulary(tokenizer: Any, embeddings: int, described: str) -> None:
    """From a folder without a vocabulary, transformers 5 makes a tokenizer to which every word is unknown."""
    words = len(tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()})
    remedy = "put the files of the model's own tokenizer there"
    if words <= 1:
        raise OptionError(f"{described} has no tokenizer's vocabulary, such as tokenizer.json: {remedy}")
    if words > embeddings or embeddings - len(tokenizer) > max(_MOST_PADDING, embeddings // 10):
        raise OptionError(
            f"{described} has a tokenizer of {len(tokenizer):,} tokens for a model of {embeddings:,}: {remedy}"
        )
