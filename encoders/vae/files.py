"""Reads an autoencoder from a hub id, a pipeline, a folder or a single file."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from shardwriter.encoders.locate import is_local, pipeline_above, variant_of
from shardwriter.encoders.pipelines import Pipeline, pipeline_at
from shardwriter.encoders.runtime import loading
from shardwriter.encoders.vae.autoencoders import CLASSES
from shardwriter.errors import OptionError

# These share an architecture or nearly so, and a bare file does not say which it is.
_FAMILIES = {
    "sd": {"latent_channels": 4, "scaling_factor": 0.18215},
    "sdxl": {"latent_channels": 4, "scaling_factor": 0.13025},
    "sd3": {"latent_channels": 16, "scaling_factor": 1.5305, "shift_factor": 0.0609},
    "flux": {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159},
}
_CHECKPOINT_PREFIXES = ("first_stage_model.", "vae.")
_SUBFOLDERS = ("vae", "movq", "vqvae")  # where pipelines keep their autoencoder


def read_vae(model: str, family: str | None, decoder: bool = False) -> Any:
    """In float32 on the CPU."""
    with loading("--vae", model):
        where = os.path.expanduser(model)
        if is_local(model) and not os.path.exists(where):
            raise OptionError(f"--vae {model} does not exist")
        if os.path.isfile(where):
            vae = _from_file(where, family)
        elif family:
            raise OptionError(f"--vae-family is for a single file, and --vae {model} has a config of its own")
        else:
            kind, _, subfolder = _config(where)
            variant = variant_of(where, subfolder or "")
            vae = kind.from_pretrained(where, subfolder=subfolder, variant=variant, torch_dtype=torch.float32)
    if not decoder:
        # An empty layer, since the Qwen-Image VAE looks through its decoder's layers even to encode.
        vae.decoder, vae.post_quant_conv = torch.nn.Identity(), None
    if missing := [name for name, tensor in vae.state_dict().items() if tensor.is_meta]:
        raise OptionError(f"--vae {model} lacks some of its weights, such as {missing[0]}")
    return vae.eval()


def pipeline_of(model: str, family: str | None) -> Pipeline | None:
    """The pipeline that the autoencoder is a part of, as far as its place shows."""
    if family in _FAMILIES:
        return None
    with loading("--vae", model):
        where = os.path.expanduser(family or model)
        if os.path.isfile(where):
            where = os.path.dirname(os.path.abspath(where))
        in_subfolder = _config(where)[2] is not None
        if not is_local(where):
            # Without the hub, a pipeline's index may be missing from the cache. Its VAE must not pass for a lone one.
            return (pipeline_at(where) or Pipeline("pipeline of unknown class")) if in_subfolder else None
        if in_subfolder:
            return pipeline_at(where)
        above = pipeline_above(where)
        return pipeline_at(str(above)) if above else None


def _config(where: str) -> tuple[Any, dict[str, Any], str | None]:
    """The class, its config, and the subfolder in which a pipeline keeps them."""
    import diffusers

    errors = []
    for subfolder in (None, *_SUBFOLDERS):
        try:
            config = diffusers.AutoencoderKL.load_config(where, subfolder=subfolder)
        except OSError as error:
            errors.append(error)
            continue
        if (name := config.get("_class_name")) not in CLASSES:
            raise OptionError(f"{where} holds {name or 'no diffusers model'}, and --vae takes {', '.join(CLASSES)}")
        return getattr(diffusers, name), config, subfolder
    raise errors[0]


def _from_file(path: str, family: str | None) -> Any:
    import diffusers
    from safetensors.torch import load_file

    beside = Path(path).with_name("config.json")
    if family is None and not (beside.exists() and Path(path).name.startswith("diffusion_pytorch_model")):
        raise OptionError(
            f"--vae {path} is a single file, which does not say how its latents are scaled: pass --vae-family with "
            f"{', '.join(_FAMILIES)}, or with a hub id or folder that has its config"
        )
    is_safetensors = path.endswith((".safetensors", ".sft"))
    weights: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    weights = weights.get("state_dict", weights)
    for prefix in _CHECKPOINT_PREFIXES:
        if any(name.startswith(prefix) for name in weights):  # a whole pipeline's checkpoint
            weights = {name.removeprefix(prefix): one for name, one in weights.items() if name.startswith(prefix)}
    if family in _FAMILIES:
        kind, config = diffusers.AutoencoderKL, _architecture(weights, family)
    else:
        kind, config, _ = _config(os.path.expanduser(family or str(beside.parent)))
    vae = kind.from_config(config)
    if weights.keys() >= {name for name in vae.state_dict() if name.startswith("encoder.")}:  # diffusers' own names
        missing = vae.load_state_dict(weights, strict=False).missing_keys
        if needed := [name for name in missing if not name.startswith(("decoder.", "post_quant_conv."))]:
            raise OptionError(f"--vae {path} lacks some of its weights, such as {needed[0]}")
        return vae
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return kind.from_single_file(weights, config=folder, torch_dtype=torch.float32)


def _architecture(weights: dict[str, torch.Tensor], family: str) -> dict[str, Any]:
    """An AutoencoderKL's config from the shapes of its weights, under the original names or diffusers'."""
    blocks: dict[int, list[int]] = {}
    for name, tensor in weights.items():
        if match := re.fullmatch(r"encoder\.down(?:_blocks)?\.(\d+)\.(?:block|resnets)\.\d+\.conv2\.weight", name):
            blocks.setdefault(int(match[1]), []).append(len(tensor))
    channels = len(weights.get("encoder.conv_out.weight", ())) // 2
    if not blocks or channels != _FAMILIES[family]["latent_channels"]:
        raise OptionError(f"the file has {channels} latent channels, so it is no VAE of --vae-family {family}")
    return {
        "down_block_types": ["DownEncoderBlock2D"] * len(blocks),
        "up_block_types": ["UpDecoderBlock2D"] * len(blocks),
        "block_out_channels": [blocks[at][0] for at in sorted(blocks)],
        "layers_per_block": len(blocks[0]),
        "use_quant_conv": "quant_conv.weight" in weights,
        "use_post_quant_conv": "post_quant_conv.weight" in weights,
        **_FAMILIES[family],
    }
