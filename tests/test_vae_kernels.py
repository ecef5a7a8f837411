"""The Triton kernels against torch's own layers: on a GPU where there is one, and otherwise in Triton's interpreter."""

import copy
import importlib
import logging
import sys

import pytest
import torch
from diffusers import AutoencoderKL

from shardwriter.encoders.vae import layers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = "shardwriter.encoders.vae.kernels"


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    with torch.no_grad():
        yield importlib.import_module(KERNELS)


def error(ours, exact):
    return float((ours.double() - exact).norm() / exact.norm())


def random_vae(channels, groups):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=channels, norm_num_groups=groups).requires_grad_(False)
    for weights in vae.parameters():
        if weights.ndim == 1:  # A new norm only multiplies by one and adds nothing.
            weights.normal_()
    return vae.to(DEVICE)


def fused_blocks(vae):
    return sum(isinstance(module, layers.FusedBlock) for module in vae.modules())


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 1e-3)])
@pytest.mark.parametrize("shape, groups", [((2, 8, 1, 1), 2), ((3, 128, 7, 9), 32), ((2, 512, 23, 13), 32)])
@pytest.mark.parametrize("mean", [0, 30])  # Far from zero, a plain sum of squares would lose the variance.
def test_the_norm_equals_torchs(kernels, shape, groups, mean, dtype, tolerance):
    torch.manual_seed(0)
    x = (torch.randn(shape, device=DEVICE) + mean).to(dtype)
    norm = torch.nn.GroupNorm(groups, shape[1], device=DEVICE, dtype=dtype)
    bias = torch.randn_like(norm.bias)
    norm.weight.normal_()
    norm.bias.normal_()
    exact = torch.nn.functional.silu(copy.deepcopy(norm).double()(x.double() + bias.double()[:, None, None]))
    assert error(kernels.group_norm_silu(x, norm, bias), exact) < tolerance


@pytest.mark.parametrize("channels, groups, expected", [([8, 16], 4, 4), ([8, 24], 4, 1), ([12, 24], 3, 0)])
def test_an_encoder_gives_the_same_with_the_blocks_that_fit_fused(kernels, channels, groups, expected):
    vae = random_vae(channels, groups)
    pixels = torch.rand(2, 3, 10, 14, device=DEVICE)
    exact = copy.deepcopy(vae.encoder).double()(pixels.double())
    layers.fuse_blocks(vae.encoder)
    assert fused_blocks(vae) == expected
    assert error(vae.encoder(pixels), exact) < (1e-5 if DEVICE == "cpu" else 3e-3)  # CUDA rounds to TF32 here


def test_without_triton_the_blocks_stay_as_they_are(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, KERNELS, raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    vae = random_vae([8, 16], 4)
    with caplog.at_level(logging.WARNING):
        layers.fuse_blocks(vae.encoder)
    assert fused_blocks(vae) == 0
    assert "Triton does not work here" in caplog.text
