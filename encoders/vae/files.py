"""Reads an autoencoder from a hub id, a pipeline, a folder or a single file."""

import os
from pathlib import Path
from typing import Any

import torch

from shardwriter.encoders.locate import is_local, pipeline_above, variant_of
from shardwriter.encoders.pipelines import Pipeline, pipeline_at
from shardwriter.encoders.runtime import loading
from shardwriter.encoders.vae import single_file
from shardwriter.encoders.vae.autoencoders import DECODER_PARTS, FORMER_NAMES, KINDS
from shardwriter.errors import OptionError

_SUBFOLDERS = ("vae", "movq", "vqvae")  # where pipelines keep their autoencoder


def read_vae(model: str, family: str | None, decoder: bool = False) -> Any:
    """In float32 on the CPU."""
    with loading("--vae", model):
        where = os.path.expanduser(model)
        if is_local(model) and not os.path.exists(where):
            raise OptionError(f"--vae {model} does not exist")
        if os.path.isfile(where):
            vae = _from_file(where, family, decoder)
        elif family:
            raise OptionError(f"--vae-family is for a single file, and --vae {model} has a config of its own")
        else:
            kind, _, subfolder = _config(where)
            variant = variant_of(where, subfolder or "")
            vae = kind.from_pretrained(where, subfolder=subfolder, variant=variant, torch_dtype=torch.float32)
    if not decoder:
        # Empty layers, since the Qwen-Image VAE looks through its decoder's layers even to encode.
        for part in DECODER_PARTS:
            setattr(vae, part, torch.nn.Identity())
    if missing := [name for name, tensor in vae.state_dict().items() if tensor.is_meta]:
        raise OptionError(f"--vae {model} lacks some of its weights, such as {missing[0]}")
    return vae.eval()


def pipeline_of(model: str, family: str | None) -> Pipeline | None:
    """The pipeline that the autoencoder is a part of, as far as its place shows."""
    if family in single_file.FAMILIES:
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
        name = config.get("_class_name")
        name = FORMER_NAMES.get(name, name)
        if name not in KINDS:
            raise OptionError(f"{where} holds {name or 'no diffusers model'}, and --vae takes {', '.join(KINDS)}")
        return getattr(diffusers, name), config, subfolder
    raise errors[0]


def _from_file(path: str, family: str | None, decoder: bool) -> Any:
    import diffusers

    beside = Path(path).with_name("config.json")
    if family is None and not (beside.exists() and Path(path).name.startswith("diffusion_pytorch_model")):
        raise OptionError(
            f"--vae {path} is a single file, which does not say how its latents are scaled: pass --vae-family with "
            f"{', '.join(single_file.FAMILIES)}, or with a hub id or folder that has its config"
        )
    weights = single_file.read_weights(path)
    if family is not None and family in single_file.FAMILIES:
        name, config = single_file.config_of(weights, family)
        kind = getattr(diffusers, name)
    else:
        kind, config, _ = _config(os.path.expanduser(family or str(beside.parent)))
    return single_file.with_weights(kind, config, weights, decoder, path)
