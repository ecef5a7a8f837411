"""What the name of a model refers to, as far as that can be told without loading it."""

import os
from pathlib import Path

from shardwriter.format.checksum import fingerprint


def is_local(model: str) -> bool:
    return model.startswith(("/", "./", "../", "~")) or os.path.exists(model)


def split_architecture(model: str) -> tuple[str | None, str]:
    """`ViT-B-32:openai` is an architecture and its weights. A hub id or a path stands alone."""
    model = model.removeprefix("hf-hub:").removeprefix("local-dir:")
    architecture, colon, weights = model.partition(":")
    return (architecture, weights) if colon and not is_local(model) else (None, model)


def public_name(model: str) -> str:
    """The name without the folders above it, which may name a user."""
    architecture, weights = split_architecture(model)
    weights = os.path.basename(os.path.abspath(weights)) if is_local(weights) else weights
    return f"{architecture}:{weights}" if architecture else weights


def weights_stamp(model: str) -> str:
    """Changes when the files do: by size and time if they are local, and by commit in the hub's cache."""
    architecture, weights = split_architecture(model)
    if is_local(weights):
        root = Path(weights).expanduser()
        files = sorted(path for path in (root, *root.glob("*"), *root.glob("*/*")) if path.is_file())
        return fingerprint([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    if architecture and "/" not in weights:
        return ""  # open_clip's tags name fixed weights
    from huggingface_hub.constants import HF_HUB_CACHE

    commit = Path(HF_HUB_CACHE, "models--" + weights.replace("/", "--"), "refs", "main")
    return commit.read_text() if commit.is_file() else ""
