"""Latents as sd-scripts caches them. Each model family has its own file name, keys and scaling."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwriter.commands.export.layout import Files
from shardwriter.commands.samples import unnormalised
from shardwriter.format.sample import Facts

LATENT_KEYS = {"latent": "latents", "latent_flip": "latents_flipped"}

_STRIDE = 8
_FLUX_SHIFT, _FLUX_SCALE = 0.1159, 0.3611
_SD3_SCALE = 1.5305
_QWEN_FIRST_SHIFT, _QWEN_FIRST_SCALE = -0.7571, 1 / 2.8184


class Family(NamedTuple):
    """The models that train on the latents of one VAE."""

    models: str
    suffixes: tuple[str, ...]  # of the file for each model. Without any, it is STEM.npz.
    normalised: bool  # whether kohya caches latents after the shift and the scale


_SD = Family("SD or SDXL", (), normalised=False)
_SD3 = Family("SD3", ("sd3",), normalised=False)
_FLUX = Family("FLUX.1 or Lumina", ("flux", "lumina"), normalised=True)
_ANIMA = Family("Anima", ("anima",), normalised=True)


def family_of(identity: Mapping[str, Any], shape: tuple[int, ...], facts: Facts) -> Family | None:
    """Told by the shape and the normalisation. None where kohya would train on wrong values, or not look."""
    if "scale" not in identity or shape[1:] != (facts.height / _STRIDE, facts.width / _STRIDE):
        return None
    shift, scale = (float(np.ravel(identity.get(name, 0))[0]) for name in ("shift", "scale"))
    if shape[0] == 4:
        return None if scale == 1 else _SD  # TAESD's latents are scaled already, and kohya would scale them again
    if shape[0] != 16:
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
    identity: dict[str, Any],
    mask: np.ndarray | None,
    facts: Facts,
) -> Files:
    """`latents` are by field, as they are stored."""
    arrays: dict[str, Any] = {
        LATENT_KEYS[field]: latent if family.normalised else unnormalised(latent, identity)
        for field, latent in latents.items()
    }
    arrays["original_size"] = np.array([facts.original_width, facts.original_height])
    arrays["crop_ltrb"] = np.array(crop_ltrb(facts))
    if mask is not None:
        arrays["alpha_mask"] = mask.astype(np.float32) / 255
    names = [f"{stem}.npz"]
    if family.suffixes:  # their files may hold several resolutions
        names = [f"{stem}_{facts.width:04d}x{facts.height:04d}_{suffix}.npz" for suffix in family.suffixes]
        size = f"{facts.height // _STRIDE}x{facts.width // _STRIDE}"
        arrays = {f"{key}_{size}": array for key, array in arrays.items()}
    np.savez(file := io.BytesIO(), **arrays)
    return dict.fromkeys(names, file.getvalue())


def crop_ltrb(facts: Facts) -> tuple[float, float, float, float]:
    """Not the true crop: kohya conditions on the whole image as it would fit inside the bucket."""
    aspect = facts.original_width / facts.original_height
    wider = facts.width / facts.height > aspect
    width, height = (facts.height * aspect, facts.height) if wider else (facts.width, facts.width / aspect)
    left, top = (facts.width - width) // 2, (facts.height - height) // 2
    return left, top, left + width, top + height


def _near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-3)
