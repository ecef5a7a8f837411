"""Puts an autoencoder on its device, with each layer in the precision and the form that is fastest there."""

import logging
from typing import Any

import torch
from torch.nn.functional import conv2d

from shardwriter.errors import one_line

_log = logging.getLogger(__name__)


def place(device: torch.device, vae: Any, dtype: torch.dtype) -> Any:
    move: Any = torch.nn.Module.to  # diffusers' own warns about every cast
    move(vae, device)
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            move(module, memory_format=torch.channels_last)
    encoder = vae.encoder
    if type(encoder).__name__ != "Encoder" or not hasattr(encoder, "conv_norm_out"):
        return move(vae, dtype)

    # In the usual encoder the first and last layers stay in float32. They are cheap, and it halves the error.
    # So do the weights of the norms on a CPU, whose kernel alone takes them beside 16-bit inputs.
    for module in (*encoder.down_blocks.modules(), *encoder.mid_block.modules()):
        if not (isinstance(module, torch.nn.GroupNorm) and device.type == "cpu"):
            for weights in module.parameters(recurse=False):
                weights.data = weights.data.to(dtype)
    encoder.conv_in.register_forward_hook(lambda module, inputs, output: output.to(dtype))
    encoder.conv_norm_out.register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    if device.type == "cuda":
        fuse_blocks(encoder)
    return vae


def fuse_blocks(encoder: Any) -> None:
    """Give each residual block our kernels, where they fit it and can run on this machine."""
    places = [
        (stage.resnets, position)
        for stage in (*encoder.down_blocks, encoder.mid_block)
        for position, block in enumerate(getattr(stage, "resnets", ()))
        if _can_be_fused(block)
    ]
    try:
        fused = [FusedBlock(blocks[position]) for blocks, position in places]
        for block in fused:
            block.compile_kernels()
    except Exception as error:  # Triton may be missing, find no C compiler or not know the GPU, each with its own error
        _log.warning(f"The VAE runs at about half its speed, because Triton does not work here: {one_line(error)}")
        return
    for (blocks, position), block in zip(places, fused):
        blocks[position] = block


def _can_be_fused(block: Any) -> bool:
    if type(block).__name__ != "ResnetBlock2D":
        return False
    is_plain = block.time_emb_proj is None and block.output_scale_factor == 1 and not block.up and not block.down
    sizes = block.norm1.num_channels, block.norm2.num_channels, block.norm1.num_groups, block.norm2.num_groups
    fits_a_tile = all(size.bit_count() == 1 and size <= 2048 for size in sizes)  # Triton's tiles are powers of two
    return is_plain and fits_a_tile and isinstance(block.nonlinearity, torch.nn.SiLU)


class FusedBlock(torch.nn.Module):
    """diffusers' ResnetBlock2D, with each convolution's bias added by the kernel that reads its output next."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, x: torch.Tensor, temb: None = None) -> torch.Tensor:
        from shardwriter.encoders.vae.kernels import add_with_bias, group_norm_silu

        block = self.block
        hidden = conv2d(group_norm_silu(x, block.norm1), block.conv1.weight, padding=1)
        hidden = conv2d(group_norm_silu(hidden, block.norm2, block.conv1.bias), block.conv2.weight, padding=1)
        if block.conv_shortcut is None:
            return add_with_bias(hidden, x, block.conv2.bias)
        return add_with_bias(hidden, conv2d(x, block.conv_shortcut.weight), block.conv2.bias + block.conv_shortcut.bias)

    def compile_kernels(self) -> None:
        """By running them once. Triton keeps what it has compiled on disk."""
        with torch.inference_mode():
            self(self.block.conv1.weight.new_zeros(1, self.block.norm1.num_channels, 4, 4))
