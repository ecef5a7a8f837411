"""BSRGAN's degradation: blurs, two downsamples, noise and JPEG in random order, then JPEG again."""

from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from shardwriter.imaging import codec

_INTERPOLATIONS = (cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA)


class Strength(NamedTuple):
    blurs: int
    blur_width: float  # a share of the full range of widths
    anisotropic_sizes: range
    isotropic_sizes: range
    resize_chance: float
    noise: tuple[int, int]  # in 255ths
    quality: tuple[int, int]


FULL = Strength(2, 1.0, range(7, 26, 2), range(7, 26, 2), 0.75, (2, 25), (30, 95))
LIGHT = Strength(1, 0.25, range(5, 15), range(5, 8), 0.8, (1, 2), (80, 95))


def degrade(image: np.ndarray, factor: int, strength: Strength, chance: np.random.Generator) -> np.ndarray:
    """uint8 in and out. `factor` divides both sides."""
    target = image.shape[1] // factor, image.shape[0] // factor
    if factor == 4 and chance.random() < 0.25:
        half, factor = (2 * target[0], 2 * target[1]), 2
        if chance.random() < 0.5:
            image = _resize(image, half, chance)
        else:
            image = np.asarray(Image.fromarray(image).resize(half, Image.Resampling.BICUBIC))
    pixels = image * np.float32(1 / 255)

    stages = ["blur"] * strength.blurs + ["shrink", "shrink", "noise", "jpeg"]
    chance.shuffle(stages)
    shrunk = False
    for stage in stages:
        if stage == "blur":
            pixels = _blur(pixels, factor, strength, chance)
        elif stage == "shrink":
            pixels = _resize(pixels, target, chance) if shrunk else _shrink(pixels, factor, strength, chance)
            shrunk = True
        elif stage == "noise":
            pixels = pixels + _noise(pixels.shape, strength, chance)
        elif chance.random() < 0.9:
            pixels = _jpeg(pixels, strength, chance) * np.float32(1 / 255)
        np.clip(pixels, 0, 1, out=pixels)
    return _jpeg(pixels, strength, chance)


def _blur(pixels: np.ndarray, factor: int, strength: Strength, chance: np.random.Generator) -> np.ndarray:
    if chance.random() < 0.5:
        sigma = chance.random() * (2 + 0.2 * factor) * strength.blur_width
        line = _gaussian(int(chance.choice(strength.isotropic_sizes)), sigma)
        return cv2.sepFilter2D(pixels, -1, line, line, borderType=cv2.BORDER_REFLECT_101)
    size, angle = int(chance.choice(strength.anisotropic_sizes)), chance.random() * np.pi
    variances = np.maximum(chance.random(2) * (4 + factor) * strength.blur_width, 1e-6)
    y, x = np.indices((size, size)) - (size - 1) / 2
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    kernel = _trimmed(_normalised(along**2 / variances[0] + across**2 / variances[1]))
    return cv2.filter2D(pixels, -1, kernel, borderType=cv2.BORDER_REFLECT_101)


def _shrink(pixels: np.ndarray, factor: int, strength: Strength, chance: np.random.Generator) -> np.ndarray:
    if chance.random() < strength.resize_chance:
        scale = chance.uniform(1, 2 * factor)
        return _resize(pixels, (max(1, int(pixels.shape[1] / scale)), max(1, int(pixels.shape[0] / scale))), chance)
    # The shift makes each kept pixel the centre of the block that it stands for.
    line = _gaussian(25, chance.uniform(0.1, 0.6 * factor), shift=(factor - 1) / 2)
    return cv2.sepFilter2D(pixels, -1, line, line, borderType=cv2.BORDER_REFLECT_101)[::factor, ::factor].copy()


def _resize(pixels: np.ndarray, size: tuple[int, int], chance: np.random.Generator) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=_INTERPOLATIONS[chance.integers(3)])


def _noise(shape: tuple[int, ...], strength: Strength, chance: np.random.Generator) -> np.ndarray:
    kind, sigma = chance.random(), np.float32(chance.integers(*strength.noise, endpoint=True) / 255)
    if kind < 0.8:
        return chance.standard_normal(shape if kind < 0.4 else (*shape[:2], 1), np.float32) * sigma
    # A random covariance: random axes, with a variance up to the largest along each.
    axes = np.linalg.qr(chance.random((3, 3)))[0] * np.sqrt(chance.random(3)) * strength.noise[1] / 255
    return cv2.transform(chance.standard_normal(shape, np.float32), axes)


def _jpeg(pixels: np.ndarray, strength: Strength, chance: np.random.Generator) -> np.ndarray:
    quality = int(chance.integers(*strength.quality, endpoint=True))
    decoded: np.ndarray = simplejpeg.decode_jpeg(codec.encode(cv2.convertScaleAbs(pixels, alpha=255), "jpg", quality))
    return decoded


def _gaussian(size: int, sigma: float, shift: float = 0) -> np.ndarray:
    return _trimmed(_normalised(((np.arange(size) - (size - 1) / 2 - shift) / max(sigma, 1e-3)) ** 2))


def _normalised(squared_distances: np.ndarray) -> np.ndarray:
    weights = np.exp((squared_distances.min() - squared_distances) / 2)
    return np.asarray(weights / weights.sum(), np.float32)


def _trimmed(kernel: np.ndarray) -> np.ndarray:
    """Without the outer rings that weigh too little to change an 8-bit value."""
    while len(kernel) > 2 and (inner := kernel[(slice(1, -1),) * kernel.ndim]).sum() > 1 - 1e-4:
        kernel = inner
    return np.where(kernel > 1e-8, kernel / kernel.sum(), 0)  # denormal weights are very slow to multiply
