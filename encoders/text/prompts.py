"""Calls a pipeline's `encode_prompt` as its `__call__` does.

The pipeline is made without any of its parts. Each call gets a copy of it with the text encoders put in, so nothing
here holds on to their weights.
"""

import copy
import inspect
import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardwriter.encoders.text.families import HIDDEN, LLAMA, MASK
from shardwriter.encoders.text.files import TextModel, Tokenizers
from shardwriter.encoders.text.stand_ins import LonePipeline, NetworkWithoutPadding, WatchedTokenizer

_LONE_T5_LENGTH = 512
# What, besides the weights and the tokenizers, decides the outputs: arguments of a call, and a pipeline's attributes.
_ARGUMENTS = ("clean_caption", "complex_human_instruction", "text_encoder_out_layers")
_TEMPLATES = ("prompt_template_encode", "system_message", "system_prompt")


class Encoded(NamedTuple):
    fields: dict[str, torch.Tensor]  # each with a row for each caption, padded as the pipeline pads it
    truncated: list[bool]


def default_length(model: TextModel) -> int | None:
    """The length that the pipeline is called with. None where CLIP's own applies, or no caption is ever cut."""
    if model.family.reference_area:
        return None
    if model.preset == "t5":
        return _LONE_T5_LENGTH
    length: int | None = model.call_defaults().get("max_sequence_length")
    return length


class Prompts:
    def __init__(self, model: TextModel, tokenizers: Tokenizers, length: int | None) -> None:
        self._preset, self._family, self._tokenizers = model.preset, model.family, tokenizers
        self._pipeline = _bare_pipeline(model)
        if self._preset == "qwen-image":  # or it would encode 1,024 tokens, and drop those past the length afterwards
            self._pipeline.tokenizer_max_length = length
        if self._preset in ("flux", "sd3"):
            self._pipeline.tokenizer_max_length = tokenizers.each[0].model_max_length
        if self._family.skips_padding:  # The tokens that are stored are those at the start.
            tokenizers.each[0].padding_side = "right"
        if self._preset == "hidream":  # as its constructor does
            tokenizers.each[3].pad_token = tokenizers.each[3].eos_token
        wanted = model.call_defaults() | {"do_classifier_free_guidance": False, "max_sequence_length": length}
        taken = inspect.signature(self._pipeline.encode_prompt).parameters
        self._arguments = {name: value for name, value in wanted.items() if name in taken}

    def settings(self) -> list[Any]:
        """For the identity, so that an update notices when diffusers changes a template or a default."""
        arguments = [self._arguments.get(name) for name in _ARGUMENTS]
        templates = [vars(self._pipeline).get(name) for name in _TEMPLATES]
        chat = getattr(self._tokenizers.processor or self._tokenizers.each[-1], "chat_template", None)
        padding = [(tokenizer.padding_side, tokenizer.pad_token_id) for tokenizer in self._tokenizers.each]
        return [arguments, templates, chat, padding]

    def resized(self, reference: np.ndarray) -> Image.Image:
        """A reference as an edit pipeline shows it to the text encoder."""
        from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions

        image = Image.fromarray(reference)
        width, height = calculate_dimensions(self._family.reference_area, image.width / image.height)
        resized: Image.Image = self._pipeline.image_processor.resize(image, height, width)
        return resized

    def encode(
        self,
        networks: Any,
        captions: Sequence[str],
        references: Sequence[Image.Image] = (),
        unconditional: bool = False,
    ) -> Encoded:
        """With `unconditional`, gives what the pipeline takes as the negative prompt where its caller names none."""
        family = self._family
        pipeline, watched = self._assembled(networks)
        arguments = self._arguments | {"prompt": list(captions), "device": networks[0].device}
        if references:
            arguments["image"] = list(references)
        if unconditional:
            arguments["do_classifier_free_guidance"] = True
        pooled: list[torch.Tensor] = []
        with ExitStack() as undo:
            if self._preset == "sd":
                hook = networks[0].register_forward_hook(lambda _, __, output: pooled.append(output.pooler_output))
                undo.callback(hook.remove)
            if family.processor:
                undo.enter_context(_without_advice_on_keywords())
            returned = pipeline.encode_prompt(**arguments)
        returned = (*returned, *pooled)
        fields = {
            name: returned[at] for name, at in (family.unconditional if unconditional else family.outputs).items()
        }
        counted = [watched[at] for at in family.masks]
        return Encoded(_by_caption(fields, counted), counted[-1].truncated[: len(captions)])

    def _assembled(self, networks: Any) -> tuple[Any, list[WatchedTokenizer]]:
        family = self._family
        pads_to_longest = family.skips_padding
        if self._preset == "sana":
            pads_to_longest, networks = False, [NetworkWithoutPadding(networks[0])]
        watched = [WatchedTokenizer(tokenizer, pads_to_longest) for tokenizer in self._tokenizers.each]
        parts = dict(zip(family.parts("text_encoder"), networks)) | dict(zip(family.parts("tokenizer"), watched))
        if family.processor:
            processor = parts[family.processor[0]] = copy.copy(self._tokenizers.processor)
            processor.tokenizer = watched[0]
        pipeline = copy.copy(self._pipeline)
        vars(pipeline).update(parts)  # Setting an attribute would write the part's class into the pipeline's config.
        return pipeline, watched


def _bare_pipeline(model: TextModel) -> Any:
    import diffusers

    if model.family.pipeline is None:
        return LonePipeline(passes_mask=model.preset == "t5")
    kind = getattr(diffusers, model.family.pipeline)
    parameters = inspect.signature(kind).parameters
    parts = {name: None for name, one in parameters.items() if one.default is one.empty}
    settings = {
        "requires_safety_checker": False,
        "add_watermarker": False,
        "force_zeros_for_empty_prompt": model.zeros_for_empty_prompt,
    }
    return kind(**parts, **{name: value for name, value in settings.items() if name in parameters})


def _by_caption(fields: dict[str, Any], tokenizers: Sequence[WatchedTokenizer]) -> dict[str, torch.Tensor]:
    """Brings what the pipelines return into one form."""
    if isinstance(fields[HIDDEN], list):  # Z-Image's
        fields[HIDDEN] = torch.nn.utils.rnn.pad_sequence(fields[HIDDEN], batch_first=True)
    if LLAMA in fields:
        fields[LLAMA] = fields[LLAMA].transpose(0, 1)  # HiDream has the layers first.
    count = len(fields[HIDDEN])
    if MASK not in fields:
        fields[MASK] = torch.cat([torch.cat(one.masks)[:count] for one in tokenizers], dim=1)
    elif fields[MASK] is None:  # Qwen-Image's, where no caption is padded
        fields[MASK] = torch.ones(fields[HIDDEN].shape[:2])
    fields[MASK] = fields[MASK].bool()
    return fields


@contextmanager
def _without_advice_on_keywords() -> Generator[None]:
    """transformers would warn for each batch about how FLUX.2's pipeline calls it, which no user of ours can change."""

    def is_of_use(record: logging.LogRecord) -> bool:
        return "processor_kwargs" not in record.getMessage()

    logger = logging.getLogger("transformers.processing_utils")
    logger.addFilter(is_of_use)
    try:
        yield
    finally:
        logger.removeFilter(is_of_use)
