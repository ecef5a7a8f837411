"""BSRGAN's degradation: blurs, two downsamples, noise and JPEG in random order, then JPEG again.

It imitates what photos suffer on their way through cameras and the web. Between the stages, pixels are float32 from 0
to 1. The order of the draws from `rng` decides the result, so changing it changes what a seed means.
"""

from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from shardwriter.imaging import codec

_INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)
_PER_LEVEL = np.float32(1 / 255)


class Strength(NamedTuple):
    blurs: int
    blur_width: float  # a share of the full range of widths
    anisotropic_sizes: range  # of a blur's kernel, in pixels
    isotropic_sizes: range
    resize_probability: float  # that the first downsample is a resize, and not a blur that keeps every nth pixel
    noise: tuple[int, int]  # the least and the greatest standard deviation, in 255ths
    quality: tuple[int, int]  # the least and the greatest of a JPEG


FULL = Strength(
    blurs=2,
    blur_width=1.0,
    anisotropic_sizes=range(7, 26, 2),
    isotropic_sizes=range(7, 26, 2),
    resize_probability=0.75,
    noise=(2, 25),
    quality=(30, 95),
)
LIGHT = Strength(
    blurs=1,
    blur_width=0.25,
    anisotropic_sizes=range(5, 15),
    isotropic_sizes=range(5, 8),
    resize_probability=0.8,
    noise=(1, 2),
    quality=(80, 95),
)


def degrade(image: np.ndarray, factor: int, strength: Strength, rng: np.random.Generator) -> np.ndarray:
    """Takes and returns uint8 pixels. `factor` must divide both sides."""
    target = image.shape[1] // factor, image.shape[0] // factor
    if factor == 4 and rng.random() < 0.25:
        # The image is halved cleanly first, and so is degraded less.
        image = _plain_resize(image, (2 * target[0], 2 * target[1]), rng)
        factor = 2
    pixels = image * _PER_LEVEL

    stages = ["blur"] * strength.blurs + ["shrink", "shrink", "noise", "jpeg"]
    rng.shuffle(stages)
    shrunk = False
    for stage in stages:
        if stage == "blur":
            pixels = _blur(pixels, factor, strength, rng)
        elif stage == "shrink" and not shrunk:
            pixels = _shrink(pixels, factor, strength, rng)
            shrunk = True
        elif stage == "shrink":
            pixels = _resize(pixels, target, rng)
        elif stage == "noise":
            pixels = pixels + _noise(pixels.shape, strength, rng)
        elif stage == "jpeg" and rng.random() < 0.9:
            pixels = _jpeg(pixels, strength, rng) * _PER_LEVEL
        np.clip(pixels, 0, 1, out=pixels)
    return _jpeg(pixels, strength, rng)


def _plain_resize(image: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.5:
        return _resize(image, size, rng)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def _blur(pixels: np.ndarray, factor: int, strength: Strength, rng: np.random.Generator) -> np.ndarray:
    """A Gaussian blur that is either round, or an ellipse at a random angle."""
    if rng.random() < 0.5:
        sigma = rng.random() * (2 + 0.2 * factor) * strength.blur_width
        return _round_blur(pixels, int(rng.choice(strength.isotropic_sizes)), sigma)
    size = int(rng.choice(strength.anisotropic_sizes))
    angle = rng.random() * np.pi
    variances = np.maximum(rng.random(2) * (4 + factor) * strength.blur_width, 1e-6)
    y, x = np.indices((size, size)) - (size - 1) / 2
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle)
    kernel = _gaussian_kernel(along**2 / variances[0] + across**2 / variances[1])
    return cv2.filter2D(pixels, -1, kernel, borderType=cv2.BORDER_REFLECT_101)


def _round_blur(pixels: np.ndarray, size: int, sigma: float, shift: float = 0) -> np.ndarray:
    distances = np.arange(size) - (size - 1) / 2 - shift
    line = _gaussian_kernel((distances / max(sigma, 1e-3)) ** 2)
    return cv2.sepFilter2D(pixels, -1, line, line, borderType=cv2.BORDER_REFLECT_101)


def _shrink(pixels: np.ndarray, factor: int, strength: Strength, rng: np.random.Generator) -> np.ndarray:
    """The first downsample, which need not reach the final size."""
    if rng.random() < strength.resize_probability:
        scale = rng.uniform(1, 2 * factor)
        height, width = pixels.shape[:2]
        return _resize(pixels, (max(1, int(width / scale)), max(1, int(height / scale))), rng)
    # The shift makes each kept pixel the centre of the block that it stands for.
    blurred = _round_blur(pixels, 25, rng.uniform(0.1, 0.6 * factor), shift=(factor - 1) / 2)
    return blurred[::factor, ::factor].copy()


def _resize(pixels: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=_INTERPOLATIONS[rng.integers(len(_INTERPOLATIONS))])


def _noise(shape: tuple[int, ...], strength: Strength, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise that is independent in each channel, or grey, or correlated between the channels."""
    kind = rng.random()
    sigma = np.float32(rng.integers(*strength.noise, endpoint=True) / 255)
    if kind < 0.4:
        return rng.standard_normal(shape, np.float32) * sigma
    if kind < 0.8:
        return rng.standard_normal((*shape[:2], 1), np.float32) * sigma
    # A random covariance has random axes, and along each a variance up to the greatest.
    axes, _ = np.linalg.qr(rng.random((3, 3)))
    mixing = axes * np.sqrt(rng.random(3)) * strength.noise[1] / 255
    return cv2.transform(rng.standard_normal(shape, np.float32), mixing)


def _jpeg(pixels: np.ndarray, strength: Strength, rng: np.random.Generator) -> np.ndarray:
    """Takes floats, and returns uint8."""
    quality = int(rng.integers(*strength.quality, endpoint=True))
    encoded = codec.encode(cv2.convertScaleAbs(pixels, alpha=255), "jpg", quality)
    decoded: np.ndarray = simplejpeg.decode_jpeg(encoded)
    return decoded


def _gaussian_kernel(squared_distances: np.ndarray) -> np.ndarray:
    """Weights that add up to 1, for distances that are measured in standard deviations."""
    weights = np.exp((squared_distances.min() - squared_distances) / 2)
    kernel = np.asarray(weights / weights.sum(), np.float32)
    # A smaller kernel is faster, so the outer rings go if they weigh too little to change an 8-bit value.
    without_outer_ring = (slice(1, -1),) * kernel.ndim
    while len(kernel) > 2 and kernel[without_outer_ring].sum() > 1 - 1e-4:
        kernel = kernel[without_outer_ring]
    # Denormal weights are very slow to multiply, so they become 0.
    return np.where(kernel > 1e-8, kernel / kernel.sum(), 0)
