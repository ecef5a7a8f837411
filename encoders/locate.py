"""What the name of a model refers to, as far as that can be told without loading it."""

import json
import os
import re
from pathlib import Path

from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint

PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")
TEXT_PRESETS = ("sd", "sdxl", "flux", "clip", "t5")
# Raise this when the same files of a model come to give other outputs. Every dataset that it may concern then has
# its models loaded, so that their identities can be compared.
_REVISION = 2
# Such as model.fp16.safetensors or, of weights in several files, model.safetensors.index.fp16.json.
_WEIGHTS = re.compile(r"\w*model(?:\.(\w+))?\.(?:safetensors|bin)(?:\.index(?:\.(\w+))?\.json)?")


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


def pipeline_above(folder: str | Path) -> Path | None:
    """The folder of the pipeline that a local model is a part of."""
    for parent in (Path(os.path.abspath(folder)).parent, Path(folder).resolve().parent):
        if any((parent / name).is_file() for name in PIPELINE_INDEXES):
            return parent
    return None


def tokenizer_beside(folder: str | Path) -> Path | None:
    """In a pipeline, `text_encoder_2/` goes with `tokenizer_2/`."""
    path = Path(os.path.abspath(folder))
    if not path.name.startswith("text_encoder"):
        return None
    sibling = path.with_name(path.name.replace("text_encoder", "tokenizer", 1))
    return sibling if sibling.is_dir() else None


def only_variant(folder: Path) -> str | None:
    """Such as "fp16", where a local folder has no plain weights. The libraries load a variant only by its name."""
    matches = (_WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))
    variants = {match[1] or match[2] for match in matches if match}
    if not variants or None in variants:
        return None
    if len(variants) > 1:
        raise OptionError(
            f"{folder} has weights only in the variants {', '.join(sorted(variants))}: move all but one elsewhere"
        )
    return variants.pop()


def weights_stamp(model: str) -> str:
    """Changes when the outputs may: with the size and time of local files, the commit in the hub's cache, and the
    way in which we read such a model."""
    architecture, weights = split_architecture(model)
    if is_local(weights):
        root = Path(weights).expanduser()
        files = sorted(path for path in (root, *root.glob("*"), *root.glob("*/*")) if path.is_file())
        if tokenizer := tokenizer_beside(root):
            files += sorted(path for path in tokenizer.iterdir() if path.is_file())
        if pipeline := pipeline_above(root if root.is_dir() else root.parent):
            files += [pipeline / name for name in PIPELINE_INDEXES if (pipeline / name).is_file()]
        stamp = fingerprint([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
    elif architecture and "/" not in weights and architecture not in TEXT_PRESETS:
        return ""  # open_clip's tags name fixed weights
    else:
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "models--" + weights.replace("/", "--"))
        commit = repository / "refs" / "main"
        stamp = commit.read_text() if commit.is_file() else ""
        root = repository / "snapshots" / stamp
    return stamp if _has_one_reading(root) else f"{stamp} revision {_REVISION}"


def _has_one_reading(folder: Path) -> bool:
    """Whether its config leaves nothing to interpret: an open_clip model's, or a plain AutoencoderKL's."""
    if (folder / "open_clip_config.json").is_file():
        return True
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and config.get("_class_name") == "AutoencoderKL" and not config.get("latents_std")
