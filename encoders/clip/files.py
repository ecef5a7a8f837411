"""Reads an open_clip model, with the preprocessing and the activation that its weights were trained with."""

import json
import os
from pathlib import Path
from typing import Any

from shardwriter.encoders.locate import is_local, split_architecture
from shardwriter.encoders.runtime import loading
from shardwriter.encoders.vocabulary import check_vocabulary
from shardwriter.errors import OptionError, did_you_mean

_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
_CONFIG = "open_clip_config.json"


def read_clip(model: str) -> tuple[Any, Any, Any]:
    """The model in float32 on the CPU, its preprocessing and its tokenizer."""
    with loading("--clip", model):
        import open_clip

        architecture, weights = split_architecture(model)
        local = os.path.expanduser(weights) if is_local(weights) else None
        arguments: dict[str, Any] = {}
        if architecture is None and (local or "/" in weights):
            name = f"local-dir:{local}" if local else f"hf-hub:{weights}"
        else:
            name, _, like = (architecture or weights).partition("@")
            if name not in open_clip.list_models():
                hint = did_you_mean(name, open_clip.list_models())
                raise OptionError(f"--clip {model}: open_clip has no architecture {name!r}{hint}")
            if local and not like:
                training = _config_beside(local, name) or _common_preprocessing(name, model)
            else:
                training = _config_of_tag(name, like if local else weights, model)
            arguments = {f"image_{key}": training.get(key) for key in _PREPROCESSING}
            # open_clip only warns when weights trained with QuickGELU meet an architecture without it.
            arguments |= {"pretrained": local or weights, "force_quick_gelu": training.get("quick_gelu", False)}
        clip, preprocess = open_clip.create_model_from_pretrained(name, **arguments)
        tokenizer = open_clip.get_tokenizer(name)
        if isinstance(tokenizer, open_clip.tokenizer.HFTokenizer):
            embeddings = getattr(getattr(clip, "text", clip), "vocab_size", None) or len(tokenizer.tokenizer)
            check_vocabulary(tokenizer.tokenizer, embeddings, f"--clip {model}")
        return clip.eval(), preprocess, tokenizer


def _config_of_tag(name: str, tag: str, model: str) -> dict[str, Any]:
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(name)
    if tag not in tags:
        raise OptionError(
            f"--clip {model}: name the weights as {name}:TAG, {name}:FILE or {name}@TAG:FILE, "
            f"where TAG is one of {', '.join(tags)}"
        )
    return dict(open_clip.get_pretrained_cfg(name, tag))


def _config_beside(file: str, name: str) -> dict[str, Any] | None:
    """A file that was downloaded with its repository has its config beside it."""
    import open_clip

    path = Path(file).with_name(_CONFIG)
    if not path.is_file():
        return None
    config, architecture = json.loads(path.read_bytes()), open_clip.get_model_config(name)
    described = config.get("model_cfg", {})
    vision = architecture.get("vision_cfg", {})
    of_another = described.get("embed_dim", architecture["embed_dim"]) != architecture["embed_dim"] or any(
        vision.get(key, value) != value for key, value in described.get("vision_cfg", {}).items()
    )
    if of_another or "preprocess_cfg" not in config:
        return None
    return {**config["preprocess_cfg"], "quick_gelu": described.get("quick_gelu", False)}


def _common_preprocessing(name: str, model: str) -> dict[str, Any]:
    """open_clip keeps preprocessing with its tags, and gives any file OpenAI's. That is right only for an
    architecture without tags, which its own training script will have trained that way."""
    import open_clip

    variants: dict[tuple[Any, ...], str] = {}
    for tag in open_clip.list_pretrained_tags_by_model(name):
        config = open_clip.get_pretrained_cfg(name, tag)
        variants.setdefault(tuple(config.get(key) for key in _PREPROCESSING), tag)
    if len(variants) > 1:
        examples = " and ".join(variants.values())
        raise OptionError(
            f"--clip {model}: the published weights of {name} differ in preprocessing, as {examples} do. "
            f"Say which the file comes from, as {name}@TAG:FILE, or put its {_CONFIG} beside it"
        )
    return dict(zip(_PREPROCESSING, next(iter(variants), ())))
