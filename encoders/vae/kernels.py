"""Triton kernels for the layers between a VAE's convolutions. Import this only for a CUDA device.

On a GPU the convolutions are the smaller part of a VAE's time. The rest goes to layers that do little but pass over
the activations: biases, group norms, SiLU and residual sums. torch's group norm also has no channels-last kernel, so
it transposes its input, and the next convolution transposes it back. These kernels make as few passes as they can.

`torch.compile` finds the same fusions, but takes longer to do so than most datasets take to encode. These kernels take
sizes as arguments, so one compilation serves every bucket.

All activations are channels-last. Arithmetic is in float32.
"""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl

TILE_VALUES = 4096  # that one program holds at a time
TILES_PER_SPAN = 32  # a span is the run of pixels that one program sums


def group_norm_silu(x: torch.Tensor, norm: torch.nn.GroupNorm, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`silu(norm(x + bias))`, where `bias` has a value per channel."""
    x = x.contiguous(memory_format=torch.channels_last)
    images, channels, height, width = x.shape
    pixels, tile_pixels = height * width, TILE_VALUES // channels
    spans = triton.cdiv(pixels, tile_pixels * TILES_PER_SPAN)
    sums = x.new_empty((images, spans, 2, channels), dtype=torch.float32)
    affine = x.new_empty((images, 2, channels), dtype=torch.float32)
    result = torch.empty_like(x)
    groups = norm.num_groups
    with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are.
        _sum_spans[spans, images](x, sums, pixels, channels, tile_pixels, TILES_PER_SPAN)
        _fold_statistics[(images,)](
            x, sums.sum(dim=1), bias, norm.weight, norm.bias, affine, pixels, norm.eps, groups, channels // groups
        )
        _affine_silu[triton.cdiv(pixels, tile_pixels), images](x, affine, result, pixels, channels, tile_pixels)
    return result


def add_with_bias(x: torch.Tensor, residual: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """`x + residual + bias`, written over `x`."""
    x, residual = (one.contiguous(memory_format=torch.channels_last) for one in (x, residual))
    images, channels, height, width = x.shape
    pixels, tile_pixels = height * width, TILE_VALUES // channels
    with torch.cuda.device_of(x):
        _add[triton.cdiv(pixels, tile_pixels), images](x, residual, bias, pixels, channels, tile_pixels)
    return x


@triton.jit
def _tile(
    number: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr, TILE_PIXELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile of this program's image, and which of them lie within the image."""
    pixel = number * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    image_start = tl.program_id(1).to(tl.int64) * pixels
    return (image_start + pixel) * CHANNELS + tl.arange(0, CHANNELS)[None, :], pixel < pixels


@triton.jit(do_not_specialize=["pixels"])
def _sum_spans(
    x: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Each channel's sum and sum of squares, taken from its value at the first pixel so that they do not cancel."""
    span, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, CHANNELS)
    origin = tl.load(x + image * pixels * CHANNELS + channel).to(tl.float32)
    total = tl.zeros((TILE_PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((TILE_PIXELS, CHANNELS), tl.float32)
    for step in range(TILES):
        offsets, inside = _tile(span * TILES + step, pixels, CHANNELS, TILE_PIXELS)
        values = tl.where(inside, tl.load(x + offsets, inside).to(tl.float32) - origin[None, :], 0.0)
        total += values
        squares += values * values
    row = sums + (image * tl.num_programs(0) + span) * 2 * CHANNELS
    tl.store(row + channel, tl.sum(total, axis=0))
    tl.store(row + CHANNELS + channel, tl.sum(squares, axis=0))


@triton.jit(do_not_specialize=["pixels"])
def _fold_statistics(
    x: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    affine: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The bias and the norm of one image, as one scale and one shift for each channel."""
    image, channels = tl.program_id(0).to(tl.int64), GROUPS * WIDTH
    channel = tl.arange(0, GROUPS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    first, second = image * 2 * channels + channel, (image * 2 + 1) * channels + channel
    origin = tl.load(x + image * pixels * channels + channel).to(tl.float32)
    added = tl.zeros((GROUPS, WIDTH), tl.float32)
    if bias is not None:
        added = tl.load(bias + channel).to(tl.float32)

    from_origin = tl.load(sums + first) / pixels
    channel_variance = tl.load(sums + second) / pixels - from_origin * from_origin
    channel_mean = origin + from_origin + added
    mean = tl.sum(channel_mean, axis=1)[:, None] / WIDTH
    variance = tl.sum(channel_variance + (channel_mean - mean) * (channel_mean - mean), axis=1)[:, None] / WIDTH

    scale = tl.load(gamma + channel).to(tl.float32) / tl.sqrt(variance + eps)
    tl.store(affine + first, scale)
    tl.store(affine + second, tl.load(beta + channel).to(tl.float32) + (added - mean) * scale)


@triton.jit(do_not_specialize=["pixels"])
def _affine_silu(
    x: tl.tensor,
    affine: tl.tensor,
    result: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    offsets, inside = _tile(tl.program_id(0), pixels, CHANNELS, TILE_PIXELS)
    row = affine + tl.program_id(1) * 2 * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    values = tl.load(x + offsets, inside).to(tl.float32) * tl.load(row) + tl.load(row + CHANNELS)
    tl.store(result + offsets, values * tl.sigmoid(values), inside)


@triton.jit(do_not_specialize=["pixels"])
def _add(
    x: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    offsets, inside = _tile(tl.program_id(0), pixels, CHANNELS, TILE_PIXELS)
    added = tl.load(bias + tl.arange(0, CHANNELS)[None, :]).to(tl.float32)
    total = tl.load(x + offsets, inside).to(tl.float32) + tl.load(residual + offsets, inside).to(tl.float32) + added
    tl.store(x + offsets, total, inside)
