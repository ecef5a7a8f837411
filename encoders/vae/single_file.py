"""Makes an autoencoder from one file of weights, which may have diffusers' names for them or their maker's.

Such a file has no config. Under a family's name, the sizes of the layers come from the shapes of the weights, and the
rest from the family, so nothing is asked of the hub.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from shardwriter.encoders.vae.autoencoders import is_of_decoder
from shardwriter.errors import OptionError

Weights = dict[str, torch.Tensor]
Config = dict[str, Any]

# Each family's class, its latent channels, and the settings in which it differs from the class's defaults.
FAMILIES: dict[str, tuple[str, int, Config]] = {
    "sd": ("AutoencoderKL", 4, {"scaling_factor": 0.18215}),
    "sdxl": ("AutoencoderKL", 4, {"scaling_factor": 0.13025}),
    "sd3": ("AutoencoderKL", 16, {"scaling_factor": 1.5305, "shift_factor": 0.0609}),
    "flux": ("AutoencoderKL", 16, {"scaling_factor": 0.3611, "shift_factor": 0.1159}),
    "flux2": ("AutoencoderKLFlux2", 32, {}),
    "qwen-image": ("AutoencoderKLQwenImage", 16, {}),
    "wan": ("AutoencoderKLWan", 16, {}),
}
_BUILT_LIKE_WAN = ("AutoencoderKLQwenImage", "AutoencoderKLWan")
_BUILT_LIKE_SD = ("AutoencoderKL", "AutoencoderKLFlux2")
_CHECKPOINT_PREFIXES = ("first_stage_model.", "vae.")
# What diffusers called the layers of attention before 0.17. Stability's own VAEs on the hub still have these names.
_FORMER_LAYERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_weights(path: str) -> Weights:
    from safetensors.torch import load_file

    is_safetensors = path.endswith((".safetensors", ".sft"))
    stored: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    weights: Weights = stored.get("state_dict", stored)
    for prefix in _CHECKPOINT_PREFIXES:
        if any(name.startswith(prefix) for name in weights):  # a whole pipeline's checkpoint
            weights = {name.removeprefix(prefix): one for name, one in weights.items() if name.startswith(prefix)}
    return {_present_name(name): one for name, one in weights.items()}


def _present_name(name: str) -> str:
    for former, present in _FORMER_LAYERS.items():
        name = name.replace(f".attentions.0.{former}.", f".attentions.0.{present}.")
    return name


def config_of(weights: Weights, family: str) -> tuple[str, Config]:
    """The name of the class, and its config."""
    name, channels, settings = FAMILIES[family]
    config = _wan_architecture(weights) if name in _BUILT_LIKE_WAN else _ldm_architecture(weights)
    if config is None:
        raise OptionError(
            f"the file does not have the layers of --vae-family {family}: pass the family that it is of, "
            "or a hub id or folder that has its config"
        )
    found = config.get("latent_channels") or config["z_dim"]
    if found != channels:
        raise OptionError(f"the file has {found} latent channels, so it is no VAE of --vae-family {family}")
    return name, config | settings


def _ldm_architecture(weights: Weights) -> Config | None:
    """Of a VAE that is built like Stable Diffusion's."""
    blocks: dict[int, list[int]] = {}
    for name, tensor in weights.items():
        if match := re.fullmatch(r"encoder\.down(?:_blocks)?\.(\d+)\.(?:block|resnets)\.\d+\.conv2\.weight", name):
            blocks.setdefault(int(match[1]), []).append(len(tensor))
    last_layer = weights.get("encoder.conv_out.weight")
    if not blocks or last_layer is None or last_layer.ndim != 4:
        return None
    names = _with_outer_quant_convs(weights)
    return {
        "down_block_types": ["DownEncoderBlock2D"] * len(blocks),
        "up_block_types": ["UpDecoderBlock2D"] * len(blocks),
        "block_out_channels": [blocks[at][0] for at in sorted(blocks)],
        "layers_per_block": len(blocks[0]),
        "latent_channels": len(last_layer) // 2,
        "use_quant_conv": "quant_conv.weight" in names,
        "use_post_quant_conv": "post_quant_conv.weight" in names,
    }


def _wan_architecture(weights: Weights) -> Config | None:
    """Of a VAE that is built like Wan 2.1's. The class's defaults give its depth, and its latents' statistics."""
    weights = _from_wan_names(weights)
    if "encoder.down_blocks.0.norm1.gamma" not in weights:
        return None
    return {"base_dim": len(weights["encoder.conv_in.weight"]), "z_dim": len(weights["encoder.conv_out.weight"]) // 2}


def with_weights(kind: Any, config: Config, weights: Weights, decoder: bool, path: str) -> Any:
    """An autoencoder of the class `kind`. Its decoder may be left random unless `decoder` is set."""
    vae = kind.from_config(config)
    wanted = vae.state_dict().keys()
    if any(name.startswith("encoder.") and name not in weights for name in wanted):  # not diffusers' own names
        if kind.__name__ in _BUILT_LIKE_WAN:
            weights = _from_wan_names(weights)
        elif kind.__name__ in _BUILT_LIKE_SD:
            weights = _from_ldm_names(weights, vae.config)
        elif hasattr(kind, "from_single_file"):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(config))
                return kind.from_single_file(weights, config=folder, torch_dtype=torch.float32)

    needed = {name: tensor for name, tensor in weights.items() if decoder or not is_of_decoder(name)}
    missing, unexpected = vae.load_state_dict(needed, strict=False)
    remedy = "name its folder in diffusers' format instead"
    if lacking := [name for name in missing if decoder or not is_of_decoder(name)]:
        raise OptionError(f"--vae {path} lacks some of its weights, such as {lacking[0]}: {remedy}")
    if extra := [name for name in unexpected if name.startswith("encoder.")]:
        raise OptionError(f"--vae {path} has layers that its --vae-family does not, such as {extra[0]}: {remedy}")
    return vae


def _from_wan_names(weights: Weights) -> Weights:
    """Qwen-Image's makers use Wan's names too. Any other name stays as it is."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    return dict(convert_wan_vae_to_diffusers(weights))


def _from_ldm_names(weights: Weights, config: Config) -> Weights:
    """Stable Diffusion's names. FLUX.2's differ only in the place of two layers, and in its batch norm."""
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    batch_norm = {name: tensor for name, tensor in weights.items() if name.startswith("bn.")}
    return dict(convert_ldm_vae_checkpoint(_with_outer_quant_convs(weights), config)) | batch_norm


def _with_outer_quant_convs(weights: Weights) -> Weights:
    """FLUX.2's makers keep these inside the encoder and the decoder."""
    inner = r"^(?:encoder\.(?=quant_conv)|decoder\.(?=post_quant_conv))"
    return {re.sub(inner, "", name): tensor for name, tensor in weights.items()}
