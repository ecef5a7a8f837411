"""What the name of a model refers to, as far as that can be told without loading it."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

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


def variant_of(model: str, subfolder: str) -> str | None:
    """Such as "fp16", where a folder or a hub id has no plain weights. The libraries load a variant only by name."""
    if is_local(model):
        return _variant_in(Path(model, subfolder).expanduser())
    cached = _snapshot(model)[1] / subfolder
    if None in _variants(path.name for path in cached.glob("*")):
        return None

    from huggingface_hub import HfApi

    try:
        files = [PurePosixPath(file.rfilename) for file in HfApi().model_info(model).siblings or ()]
    except Exception:  # Without the hub, the cache is all there is. If that does not do, loading reports why.
        return _variant_in(cached)
    names = [file.name for file in files if file.parent == PurePosixPath(subfolder)]
    return _the_variant(_variants(names), f"{model}/{subfolder}")


def _variant_in(folder: Path) -> str | None:
    return _the_variant(_variants(path.name for path in folder.glob("*")), str(folder))


def _variants(file_names: Iterable[str]) -> set[str | None]:
    """None stands for the plain weights."""
    matches = map(_WEIGHTS.fullmatch, file_names)
    return {match[1] or match[2] for match in matches if match}


def _the_variant(variants: set[str | None], where: str) -> str | None:
    if not variants or None in variants:
        return None
    if len(variants) > 1:
        names = ", ".join(sorted(map(str, variants)))
        raise OptionError(f"{where} has weights only in the variants {names}: name a folder that has just one of them")
    return variants.pop()


def _snapshot(hub_id: str) -> tuple[str, Path]:
    """The commit that the hub's cache has of a model, or "", and the folder of its files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + hub_id.replace("/", "--"))
    reference = repository / "refs" / "main"
    commit = reference.read_text() if reference.is_file() else ""
    return commit, repository / "snapshots" / commit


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
        stamp, root = _snapshot(weights)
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
