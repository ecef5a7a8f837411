"""The families of pipeline whose prompts we encode. Their logic stays in diffusers, and this only says how to call it.

To add a family, give it a row here, and list its pipelines in `encoders/pipelines.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

HIDDEN, MASK, POOLED, LLAMA = "text_hidden", "text_mask", "text_pooled", "text_llama"

_CLIP, _PROJECTED_CLIP, _T5 = "CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel"
_QWEN_VL = "Qwen2_5_VLForConditionalGeneration"


@dataclass(frozen=True)
class Family:
    """Pipelines that encode a prompt alike.

    Attributes:
        pipeline: The class in diffusers whose `encode_prompt` is called, or None for a lone model.
        networks: The classes in transformers of text_encoder/, text_encoder_2/ and so on.
        outputs: Where each field is among what `encode_prompt` returns.
        unconditional: The same for the negative prompt, where that is not encoded like an empty prompt.
        masks: Whose tokens `text_hidden` has, as positions in `networks`. Unless `encode_prompt` returns a mask,
            theirs are joined into `text_mask`. The last one's limit decides whether a caption counts as truncated.
        processor: The folder and the class of a processor, where the pipeline tokenizes through one.
        skips_padding: Whether the denoiser never sees what the text encoder makes of the padding.
        has_fixed_length: Whether the denoiser gets as many tokens for each caption.
        reference_area: The area at which the text encoder sees each reference, if it does.
        reference_count: How many references the pipeline takes, if that is fixed.
        dtype: How the floats are stored. A language model's can be too large for float16.
    """

    pipeline: str | None
    networks: tuple[str, ...]
    outputs: Mapping[str, int]
    unconditional: Mapping[str, int] = field(default_factory=dict)
    masks: tuple[int, ...] = (-1,)
    processor: tuple[str, str] | None = None
    skips_padding: bool = False
    has_fixed_length: bool = True
    reference_area: int | None = None
    reference_count: int | None = None
    dtype: str = "bfloat16"

    @property
    def fields(self) -> tuple[str, ...]:
        return HIDDEN, MASK, *(name for name in self.outputs if name not in (HIDDEN, MASK))

    def parts(self, kind: str) -> list[str]:
        """The names that the pipeline has for each "text_encoder", or each "tokenizer"."""
        return [kind, *(f"{kind}_{number}" for number in range(2, len(self.networks) + 1))]


def _qwen_edit(pipeline: str, area: int, count: int | None) -> Family:
    return Family(
        pipeline,
        (_QWEN_VL,),
        {HIDDEN: 0, MASK: 1},
        processor=("processor", "Qwen2VLProcessor"),
        skips_padding=True,
        has_fixed_length=False,
        reference_area=area,
        reference_count=count,
    )


def _gemma(pipeline: str) -> Family:
    """The negative prompt goes without the instruction that stands before every other."""
    return Family(pipeline, ("Gemma2Model",), {HIDDEN: 0, MASK: 1}, {HIDDEN: 2, MASK: 3}, skips_padding=True)


FAMILIES = {
    # Stable Diffusion has no use for a pooled output, so `prompts` takes it from the network and puts it last.
    "sd": Family("StableDiffusionPipeline", (_CLIP,), {HIDDEN: 0, POOLED: -1}, dtype="float16"),
    "sdxl": Family(
        "StableDiffusionXLPipeline",
        (_CLIP, _PROJECTED_CLIP),
        {HIDDEN: 0, POOLED: 2},
        unconditional={HIDDEN: 1, POOLED: 3},
        dtype="float16",
    ),
    "sd3": Family(
        "StableDiffusion3Pipeline", (_PROJECTED_CLIP, _PROJECTED_CLIP, _T5), {HIDDEN: 0, POOLED: 2}, masks=(0, 2)
    ),
    "flux": Family("FluxPipeline", (_CLIP, _T5), {HIDDEN: 0, POOLED: 1}, dtype="float16"),
    "flux2": Family(
        "Flux2Pipeline", ("Mistral3ForConditionalGeneration",), {HIDDEN: 0}, processor=("tokenizer", "PixtralProcessor")
    ),
    "flux2-klein": Family("Flux2KleinPipeline", ("Qwen3ForCausalLM",), {HIDDEN: 0}),
    # Its mask has floats, which attention adds to the scores. So the padding is weakened, and not hidden.
    "chroma": Family("ChromaPipeline", (_T5,), {HIDDEN: 0, MASK: 2}),
    "hidream": Family(
        "HiDreamImagePipeline",
        (_PROJECTED_CLIP, _PROJECTED_CLIP, _T5, "LlamaForCausalLM"),
        {HIDDEN: 0, POOLED: 4, LLAMA: 2},
        masks=(2,),
    ),
    "qwen-image": Family(
        "QwenImagePipeline", (_QWEN_VL,), {HIDDEN: 0, MASK: 1}, skips_padding=True, has_fixed_length=False
    ),
    "qwen-image-edit": _qwen_edit("QwenImageEditPipeline", area=1024 * 1024, count=1),
    "qwen-image-edit-plus": _qwen_edit("QwenImageEditPlusPipeline", area=384 * 384, count=None),
    "z-image": Family("ZImagePipeline", ("Qwen3Model",), {HIDDEN: 0}, skips_padding=True, has_fixed_length=False),
    "wan": Family("WanPipeline", ("UMT5EncoderModel",), {HIDDEN: 0}, skips_padding=True),
    "sana": _gemma("SanaPipeline"),
    "lumina2": _gemma("Lumina2Pipeline"),
    "pixart-alpha": Family("PixArtAlphaPipeline", (_T5,), {HIDDEN: 0, MASK: 1}, skips_padding=True),
    "pixart-sigma": Family("PixArtSigmaPipeline", (_T5,), {HIDDEN: 0, MASK: 1}, skips_padding=True),
    "clip": Family(None, (_CLIP,), {HIDDEN: 0, POOLED: 1}, dtype="float16"),
    "t5": Family(None, (_T5,), {HIDDEN: 0}, dtype="float16"),
}


def is_clip(network_class: str) -> bool:
    return network_class in (_CLIP, _PROJECTED_CLIP)
