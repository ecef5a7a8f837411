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


def encode_text(clip: Any, tokens: torch.Tensor) -> tuple[torch.Tensor]:
    """In a causal tower no token sees a later one, so the padding after the longest caption can go."""
    mask = getattr(clip, "attn_mask", None)
    if mask is None or getattr(clip, "text_pool_type", None) != "argmax":
        return (clip.encode_text(tokens, normalize=False),)
    length = int(tokens.argmax(dim=1).max()) + 1
    shortened = {
        "positional_embedding": clip.positional_embedding[:length],
        "attn_mask": mask[:length, :length],
    }
    features: torch.Tensor = torch.func.functional_call(
        _TextTower(clip), {f"clip.{k}": v for k, v in shortened.items()}, tokens[:, :length]
    )
    return (features,)


class _TextTower(torch.nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.clip.encode_text(tokens, normalize=False)
