"""Latents as kohya's sd-scripts caches them. Each model family has its own file name, keys and scaling."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwriter.commands.export.layout import Files
from shardwriter.format.sample import Facts
from shardwriter.format.stored_samples import unnormalised

LATENT_KEYS = {"latent": "latents", "latent_flip": "latents_flipped"}  # kohya's key for each of our fields
STRIDE = 8  # pixels for each value of a latent, along each side
_HUNYUAN_STRIDE = 32

# A VAE is recognised by these numbers. Qwen's has a pair for each channel, of which the first is enough.
_FLUX_SHIFT, _FLUX_SCALE = 0.1159, 0.3611
_SD3_SCALE = 1.5305
_HUNYUAN_SCALE = 0.75289
_QWEN_FIRST_SHIFT, _QWEN_FIRST_SCALE = -0.7571, 1 / 2.8184


class Family(NamedTuple):
    """The models that train on the latents of one VAE."""

    models: str
    suffixes: tuple[str, ...]  # Each model looks for a file with its own suffix. With none, the file is STEM.npz.
    normalised: bool  # whether kohya caches latents after the shift and the scale


_SD = Family("SD or SDXL", (), normalised=False)
_SD3 = Family("SD3", ("sd3",), normalised=False)
_FLUX = Family("FLUX.1 or Lumina", ("flux", "lumina"), normalised=True)
_ANIMA = Family("Anima", ("anima",), normalised=True)
_HUNYUAN = Family("HunyuanImage", ("hi",), normalised=False)


def family_of(identity: Mapping[str, Any], shape: tuple[int, ...], facts: Facts) -> Family | None:
    """Tells the family by a latent's shape and normalisation. None if kohya would ignore it, or train wrongly on it."""
    if "scale" not in identity or "alpha" in identity:  # Qwen-Image-Layered's VAE, which takes RGBA, is not Anima's.
        return None
    shift = _first(identity.get("shift", 0))
    scale = _first(identity["scale"])
    if shape == (64, facts.height / _HUNYUAN_STRIDE, facts.width / _HUNYUAN_STRIDE) and _near(scale, _HUNYUAN_SCALE):
        return _HUNYUAN
    channels, size = shape[0], shape[1:]
    if size != (facts.height / STRIDE, facts.width / STRIDE):
        return None
    if channels == 4:
        return None if scale == 1 else _SD  # TAESD's latents are scaled already, and kohya would scale them again.
    if channels != 16:
        return None
    if _near(scale, _SD3_SCALE):
        return _SD3
    if _near(shift, _FLUX_SHIFT) and _near(scale, _FLUX_SCALE):
        return _FLUX
    if _near(shift, _QWEN_FIRST_SHIFT) and _near(scale, _QWEN_FIRST_SCALE):
        return _ANIMA
    return None


def cache_files(
    stem: str,
    family: Family,
    latents: Mapping[str, np.ndarray],
    identity: Mapping[str, Any],
    mask: np.ndarray | None,
    facts: Facts,
) -> Files:
    """One sample's cache, once for each model of the family. `latents` are by field, as they are stored."""
    arrays: dict[str, Any] = {}
    for field, latent in latents.items():
        arrays[LATENT_KEYS[field]] = latent if family.normalised else unnormalised(latent, identity)
    arrays["original_size"] = np.array([facts.original_width, facts.original_height])
    arrays["crop_ltrb"] = np.array(crop_ltrb(facts))
    if mask is not None:
        arrays["alpha_mask"] = mask.astype(np.float32) / 255

    if family.suffixes:
        names = [f"{stem}_{facts.width:04d}x{facts.height:04d}_{suffix}.npz" for suffix in family.suffixes]
        # These files may hold several resolutions, so each key ends in the latent's size.
        _, height, width = latents["latent"].shape
        arrays = {f"{key}_{height}x{width}": array for key, array in arrays.items()}
    else:
        names = [f"{stem}.npz"]
    return dict.fromkeys(names, npz(arrays))


def npz(arrays: Mapping[str, Any]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def crop_ltrb(facts: Facts) -> tuple[float, float, float, float]:
    """This is not the true crop: kohya conditions on the whole image as it would fit inside the bucket."""
    aspect = facts.original_width / facts.original_height
    width: float = facts.width
    height: float = facts.height
    if width / height > aspect:
        width = height * aspect
    else:
        height = width / aspect
    left = (facts.width - width) // 2
    top = (facts.height - height) // 2
    return left, top, left + width, top + height


def _first(numbers: float | list[float]) -> float:
    return float(np.ravel(numbers)[0])


def _near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-3)
