"""Readies and runs CLIP's two towers, leaving out work that cannot change the result."""

from contextlib import suppress
from typing import Any

import torch

from shardwriter.encoders.runtime import cast


def place(device: torch.device, clip: Any, dtype: torch.dtype) -> Any:
    """The layer that reads the pixels stays in float32. It is cheap, and most of the error comes from it."""
    stem = _stem(clip)
    exact = {} if stem is None else {name: weights.to(device) for name, weights in stem.state_dict().items()}
    cast(clip, device, dtype)
    if stem is not None:
        stem.float().load_state_dict(exact)
        stem.register_forward_hook(lambda module, inputs, output: output.to(dtype))
    return clip


def _stem(clip: Any) -> torch.nn.Module | None:
    """Of open_clip's own towers and timm's ViTs. In others, several layers may read the pixels."""
    for name in ("conv1", "trunk.patch_embed.proj"):
        with suppress(AttributeError):
            layer: torch.nn.Module = clip.visual.get_submodule(name)
            return layer if isinstance(layer, torch.nn.Conv2d) else None
    return None


def encode_image(clip: Any, images: torch.Tensor) -> tuple[torch.Tensor]:
    dtype = next((_stem(clip) or clip.visual).parameters()).dtype
    features: torch.Tensor = clip.encode_image(images.to(dtype), normalize=False)
    return (features,)


def ignores_padding(clip: Any) -> bool:
    """Whether no token sees a later one, and the feature is taken at the end of the text, as in OpenAI's CLIP."""
    return getattr(clip, "attn_mask", None) is not None and getattr(clip, "text_pool_type", None) == "argmax"


def without_padding(tokens: torch.Tensor) -> torch.Tensor:
    """Cut after the longest caption. The token that ends a text has the highest id."""
    return tokens[:, : int(tokens.argmax(dim=1).max()) + 1].contiguous()


def encode_text(clip: Any, tokens: torch.Tensor) -> tuple[torch.Tensor]:
    """Where the tower `ignores_padding`, the tokens may be fewer than its context length."""
    if not ignores_padding(clip):
        return (clip.encode_text(tokens, normalize=False),)
    length = tokens.shape[1]
    shortened = {
        "clip.positional_embedding": clip.positional_embedding[:length],
        "clip.attn_mask": clip.attn_mask[:length, :length],
    }
    features: torch.Tensor = torch.func.functional_call(_TextTower(clip), shortened, tokens)
    return (features,)


class _TextTower(torch.nn.Module):
    """`functional_call` can only call a module's `forward`."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.clip.encode_text(tokens, normalize=False)
