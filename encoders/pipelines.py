"""The families of pipeline in diffusers: how each normalises its latents and encodes its prompts.

Neither follows from the classes of a pipeline's parts. Kandinsky 5 has FLUX's VAE and ignores its shift, and SD3 has
SDXL's two text encoders and joins them in another way.
"""

import json
import os
import re
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shardwriter.encoders.locate import PIPELINE_INDEXES, is_local

Value = TypeVar("Value")


class Convention(Enum):
    """What a pipeline makes of the VAE's output z, with the numbers in the VAE's config."""

    UNSCALED = auto()  # z
    SCALE = auto()  # z · scaling_factor
    UPSCALER = auto()  # z · 0.08333, whatever the config says
    SHIFT_AND_SCALE = auto()  # (z − shift_factor) · scaling_factor
    STATISTICS = auto()  # (z − latents_mean) / latents_std
    STATISTICS_AND_SCALE = auto()  # the same · scaling_factor, or SCALE where the config has no statistics
    FLUX2 = auto()  # 2×2 patches become channels, which the VAE's batch norm then normalises
    ERNIE = auto()  # FLUX2 with an epsilon of its own
    IDEOGRAM = auto()  # FLUX2 with the channels ordered by their place in the patch first
    BRIA_FIBO2 = auto()  # FLUX2, after which the channels become patches again
    UNSUPPORTED = auto()


# A family is the start of its pipelines' class names.
_CONVENTIONS = {
    Convention.UNSCALED: "Kandinsky Kandinsky3 LDMSuperResolution",
    Convention.SCALE: """AltDiffusion AnimateDiff AuraFlow BlipDiffusion CogView3 CogView4 CycleDiffusion DiT
        HunyuanDiT I2VGenXL Kandinsky5 Kolors LatentConsistencyModel Latte LDM LEditsPP Lumina Marigold OmniGen
        PaintByExample PIA PixArt Sana SemanticStableDiffusion StableDiffusion StableUnCLIP TextToVideo UniDiffuser
        VersatileDiffusion VideoToVideoSD""",
    Convention.UPSCALER: "StableDiffusionUpscale",
    Convention.SHIFT_AND_SCALE: """Bria Chroma DreamLite Flux HiDreamImage LongCatImage Lumina2 OvisImage PRX
        StableDiffusion3 VisualCloze ZImage""",
    Convention.STATISTICS: "GlmImage",
    Convention.STATISTICS_AND_SCALE: "StableDiffusionXL",
    Convention.FLUX2: "Flux2 Flux3",
    Convention.ERNIE: "ErnieImage",
    Convention.IDEOGRAM: "Ideogram4 Ideogram46",
    Convention.BRIA_FIBO2: "BriaFibo2",
    Convention.UNSUPPORTED: "Amused VQDiffusion",  # They train on codebook indices.
}
_TEXT_PRESETS: dict[str | None, str] = {
    "sd": """StableDiffusion StableUnCLIP LatentConsistencyModel AnimateDiff CycleDiffusion PIA TextToVideo
        VideoToVideoSD SemanticStableDiffusion LEditsPPPipelineStableDiffusion Marigold""",
    "sdxl": "StableDiffusionXL AnimateDiffSDXL TextToVideoZeroSDXL LEditsPPPipelineStableDiffusionXL",
    "flux": "Flux VisualCloze",
    None: "StableDiffusionLatentUpscale",  # it takes CLIP's states before the last norm
}
# These go by their whole names, without "Pipeline", because some namesakes encode in another way, such as ZImageOmni.
_LISTED_TEXT_PRESETS = {
    "sd3": """StableDiffusion3 StableDiffusion3ControlNet StableDiffusion3ControlNetInpainting StableDiffusion3Img2Img
        StableDiffusion3Inpaint StableDiffusion3PAG StableDiffusion3PAGImg2Img""",
    "flux2": "Flux2",
    "flux2-klein": "Flux2Klein Flux2KleinInpaint Flux2KleinKV",
    "chroma": "Chroma ChromaImg2Img ChromaInpaint",
    "hidream": "HiDreamImage",
    "qwen-image": "QwenImage QwenImageControlNet QwenImageControlNetInpaint QwenImageImg2Img QwenImageInpaint",
    "qwen-image-edit": "QwenImageEdit QwenImageEditInpaint",
    "qwen-image-edit-plus": "QwenImageEditPlus",
    "z-image": "ZImage ZImageControlNet ZImageControlNetInpaint ZImageImg2Img ZImageInpaint",
    "wan": "Wan WanAnimate WanImageToVideo WanVACE WanVideoToVideo",
    "sana": "Sana SanaControlNet SanaPAG SanaSprint SanaSprintImg2Img",
    "lumina2": "Lumina2",
    "pixart-alpha": "PixArtAlpha",
    "pixart-sigma": "PixArtSigma PixArtSigmaPAG",
}


class Pipeline(NamedTuple):
    name: str  # of its class
    parts: tuple[str, ...] = ()  # such as "vae" and "text_encoder_2"
    zeros_for_empty_prompt: bool = True  # whether SDXL's unconditional input is zeros

    @property
    def convention(self) -> Convention | None:
        return self._look_up(_CONVENTIONS)

    @property
    def text_preset(self) -> str | None:
        return self.listed_text_preset or self._look_up(_TEXT_PRESETS)

    @property
    def listed_text_preset(self) -> str | None:
        name = self.name.removesuffix("Pipeline")
        return next((preset for preset, names in _LISTED_TEXT_PRESETS.items() if name in names.split()), None)

    def _look_up(self, table: dict[Value, str]) -> Value | None:
        """The longest family that the name starts with. A number after a family makes it another: Flux2 is no Flux."""
        families = {family: value for value, some in table.items() for family in some.split()}
        matching = [family for family in families if re.match(rf"{family}(?!\d)", self.name)]
        return families[max(matching, key=len)] if matching else None


def pipeline_at(where: str) -> Pipeline | None:
    """The pipeline that a folder or a hub id holds, if it holds one."""
    for name in PIPELINE_INDEXES:
        index = _read_index(where, name)
        if index is not None:
            kind = index["_class_name"]  # a pipeline with code of its own gives its module first
            parts = [part for part, value in index.items() if isinstance(value, list) and any(value)]
            zeros = bool(index.get("force_zeros_for_empty_prompt", True))
            return Pipeline(kind if isinstance(kind, str) else kind[-1], tuple(parts), zeros)
    return None


def _read_index(where: str, name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = os.path.join(where, name) if is_local(where) else hf_hub_download(where, name)
        return json.loads(Path(path).read_bytes())
    except (FileNotFoundError, NotADirectoryError, EntryNotFoundError):
        return None
