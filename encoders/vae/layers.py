"""Puts an autoencoder on its device, with each layer in the precision and the form that is fastest there."""

from typing import Any

import torch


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
    return vae
