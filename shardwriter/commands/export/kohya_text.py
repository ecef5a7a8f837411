"""Text encoders' outputs as kohya's sd-scripts caches them, for the families whose outputs are ours.

kohya checks only that such a file has its keys. So a file is written only where the family, the shapes and the caption
are all what kohya would have, and kohya encodes every other caption itself. It has no such cache for SD 1 and 2.
That of Lumina holds token ids, which a dataset does not, and follows a system prompt of the user's.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardwriter.commands.export.kohya_cache import npz
from shardwriter.format.stored_samples import StoredSample

TEXT_FIELDS = ("text_hidden", "text_pooled", "text_mask")

_CLIP_TOKENS = 77
_CLIP_L_WIDTH, _CLIP_G_WIDTH, _T5_WIDTH = 768, 1280, 4096
_BOTH_CLIPS_WIDTH = _CLIP_L_WIDTH + _CLIP_G_WIDTH

_Arrays = dict[str, Any]


def _sdxl(hidden: np.ndarray, pooled: np.ndarray, mask: np.ndarray) -> _Arrays | None:
    if hidden.shape != (_CLIP_TOKENS, _BOTH_CLIPS_WIDTH) or len(pooled) != _CLIP_G_WIDTH:
        return None
    return {"hidden_state1": hidden[:, :_CLIP_L_WIDTH], "hidden_state2": hidden[:, _CLIP_L_WIDTH:], "pool2": pooled}


def _flux(hidden: np.ndarray, pooled: np.ndarray, mask: np.ndarray) -> _Arrays | None:
    if hidden.shape[1] != _T5_WIDTH or len(pooled) != _CLIP_L_WIDTH:
        return None
    return {
        "l_pooled": pooled,
        "t5_out": hidden,
        "txt_ids": np.zeros((len(hidden), 3), np.float32),
        "t5_attn_mask": mask.astype(np.int64),
        "apply_t5_attn_mask": False,
    }


def _sd3(hidden: np.ndarray, pooled: np.ndarray, mask: np.ndarray) -> _Arrays | None:
    if hidden.shape[1] != _T5_WIDTH or len(pooled) != _BOTH_CLIPS_WIDTH:
        return None
    clip_mask, t5_mask = np.split(mask.astype(np.int64), [_CLIP_TOKENS])
    return {
        "lg_out": hidden[:_CLIP_TOKENS, :_BOTH_CLIPS_WIDTH],
        "lg_pooled": pooled,
        "t5_out": hidden[_CLIP_TOKENS:],
        "clip_l_attn_mask": clip_mask,
        "clip_g_attn_mask": clip_mask,
        "t5_attn_mask": t5_mask,
        "apply_lg_attn_mask": False,
        "apply_t5_attn_mask": False,
    }


class TextFamily(NamedTuple):
    models: str
    suffix: str
    arrays: Callable[[np.ndarray, np.ndarray, np.ndarray], _Arrays | None]  # None if the sizes are another model's
    has_clip_g: bool


_FAMILIES = {
    "sdxl": TextFamily("SDXL", "_te_outputs.npz", _sdxl, has_clip_g=True),
    "flux": TextFamily("FLUX.1", "_flux_te.npz", _flux, has_clip_g=False),
    "sd3": TextFamily("SD3", "_sd3_te.npz", _sd3, has_clip_g=True),
}


class TextCache(NamedTuple):
    """One sample's."""

    suffix: str
    data: bytes
    advice: str  # how to make kohya read it, and encode the other captions alike


def has_text_cache(identity: Mapping[str, Any]) -> bool:
    return identity.get("preset") in _FAMILIES


def text_cache(sample: StoredSample, identity: Mapping[str, Any], caption_in_file: str) -> TextCache | None:
    """None if kohya would encode the sample's caption otherwise."""
    family = _FAMILIES[identity["preset"]]
    if sample.captions != [caption_in_file.strip()]:
        return None
    if family.has_clip_g and "!" in caption_in_file:  # diffusers' tokenizer takes it for padding, and kohya's does not.
        return None
    stored = sample.arrays(TEXT_FIELDS)
    if len(stored) < len(TEXT_FIELDS):
        return None
    dtype = np.float32 if "text_hidden" in sample.in_bfloat16 else np.float16  # as kohya does
    arrays = family.arrays(*(rows[0].astype(dtype) for rows in stored.values()))
    if arrays is None:
        return None

    advice = f"For {family.models} with the text encoders of {identity['model']}, add:"
    advice += " --cache_text_encoder_outputs_to_disk"
    if "t5_out" in arrays:
        advice += f" --t5xxl_max_token_length {len(arrays['t5_out'])}"
    else:
        advice += " (but neither --max_token_length nor --weighted_captions, which those files would not follow)"
    return TextCache(family.suffix, npz(arrays), advice)
