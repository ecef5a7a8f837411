"""Finds and reads the text encoders and tokenizers of a pipeline, or of a lone model."""

import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwriter.encoders.locate import is_local, pipeline_above, split_architecture, tokenizer_beside, variant_of
from shardwriter.encoders.pipelines import Pipeline, pipeline_at
from shardwriter.encoders.runtime import loading
from shardwriter.encoders.text.families import FAMILIES, Family
from shardwriter.encoders.vocabulary import check_vocabulary
from shardwriter.errors import OptionError

# Other types, such as UMT5 and SigLIP, load into CLIP's and T5's classes
# without a missing weight, and then give wrong results.
_LONE_PRESETS = {"clip": "clip", "clip_text_model": "clip", "t5": "t5", "mt5": "t5"}
_SAME_TYPES = {"clip": "clip_text_model", "mt5": "t5"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "spiece.model", "vocab.json")
_VARIANT_DTYPES: dict[str | None, Any] = {"fp16": torch.float16, "bf16": torch.bfloat16}
_WRITE_YOUR_OWN = "write an encoder of your own, as docs/encoders.md shows"


class Tokenizers(NamedTuple):
    each: list[Any]  # one for each network
    processor: Any = None  # what holds the only one, in a family that has a processor


class TextModel(NamedTuple):
    given: str  # the value of --text-encoder
    where: str
    preset: str  # the name of its family
    pipeline: Pipeline | None = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.preset]

    def call_defaults(self) -> dict[str, Any]:
        """Those of the pipeline's `__call__`, where `encode_prompt` may have others. A sibling may have its own."""
        import diffusers

        name = self.pipeline.name if self.pipeline and self.pipeline.listed_text_preset else self.family.pipeline
        if name is None:
            return {}
        parameters = inspect.signature(getattr(diffusers, name).__call__).parameters.values()
        return {one.name: one.default for one in parameters if one.default is not one.empty}

    @property
    def zeros_for_empty_prompt(self) -> bool:
        return self.pipeline is None or self.pipeline.zeros_for_empty_prompt

    @classmethod
    def find(cls, model: str) -> "TextModel":
        preset, where = split_architecture(model)
        where = os.path.expanduser(where)
        if preset is not None and preset not in FAMILIES:
            raise OptionError(f"--text-encoder {model}: the preset before the colon is one of {', '.join(FAMILIES)}")
        if is_local(where) and not os.path.isdir(where):
            raise OptionError(f"--text-encoder {model} is not a folder")
        if pipeline := pipeline_at(where):
            preset = _preset_of(pipeline, preset, model)
        elif preset is None:
            kind = _config(where, "").get("model_type")
            if kind not in _LONE_PRESETS:
                raise OptionError(f"--text-encoder {model} is a {kind} model, not CLIP or T5: {_WRITE_YOUR_OWN}")
            preset = _LONE_PRESETS[kind]
        return cls(model, where, preset, pipeline)

    def note(self) -> str | None:
        """For the summary, where a part of a pipeline is read as a lone model and that may give other values."""
        above = pipeline_above(self.where) if is_local(self.where) else None
        pipeline = pipeline_at(str(above)) if above else None
        if pipeline is None or self.preset not in ("clip", "t5"):
            return None
        try:
            if _preset_of(pipeline, None, self.given) == "sd":  # its rule is the lone CLIP's
                return None
            advice = "name the pipeline's folder"
        except OptionError:
            advice = _WRITE_YOUR_OWN
        return f"images with hidden states from a lone model, which may not be {pipeline.name}'s: for those, {advice}"

    def read_networks(self) -> Any:
        """On the CPU, in the precision of the files. transformers then maps those into memory, and copies nothing."""
        with loading("--text-encoder", self.given):
            networks = map(self._read_network, self.family.networks, self._subfolders("text_encoder"))
            return torch.nn.ModuleList(networks).eval()

    def read_tokenizers(self, networks: Any) -> Tokenizers:
        import transformers

        where = self.where
        if self.family.pipeline is None and is_local(where):
            has_its_own = any(Path(where, name).exists() for name in _TOKENIZER_FILES)
            found = where if has_its_own else tokenizer_beside(where)
            if found is None:
                raise OptionError(
                    f"--text-encoder {self.given} has no tokenizer: put the files of the model's own tokenizer there"
                )
            where = str(found)
        if self.family.processor:
            folder, name = self.family.processor
            folders = [folder]
            processor = getattr(transformers, name).from_pretrained(where, subfolder=folder)
            tokenizers = Tokenizers([processor.tokenizer], processor)
        else:
            folders = self._subfolders("tokenizer")
            tokenizers = Tokenizers(
                [transformers.AutoTokenizer.from_pretrained(where, subfolder=one) for one in folders]
            )
        for folder, tokenizer, network in zip(folders, tokenizers.each, networks):
            embeddings = network.config.get_text_config().vocab_size
            check_vocabulary(tokenizer, embeddings, f"--text-encoder: {os.path.join(where, folder)}")
        return tokenizers

    def _subfolders(self, kind: str) -> list[str]:
        """Where each "text_encoder", or each "tokenizer", lies in the model's folder."""
        return self.family.parts(kind) if self.family.pipeline else [""]

    def _read_network(self, name: str, folder: str) -> Any:
        import transformers

        network_class = getattr(transformers, name)
        config = _config(self.where, folder)
        kind = config.get("model_type")
        if kind and _SAME_TYPES.get(kind, kind) != network_class.config_class.model_type:
            raise OptionError(
                f"--text-encoder {self.given} holds a {kind} model, which is no {name}: {_WRITE_YOUR_OWN}"
            )
        if config.get("quantization_config"):  # Casting such weights would part them from their scales.
            raise OptionError(f"--text-encoder {self.given} has a quantised {name}: name the unquantised pipeline")
        variant = variant_of(self.where, folder)
        # A variant shares the config of the plain weights, which would have it copied into float32.
        is_widened = (config.get("dtype") or config.get("torch_dtype")) == "float32"
        dtype = _VARIANT_DTYPES.get(variant, "auto") if is_widened else "auto"
        network, report = network_class.from_pretrained(
            self.where, subfolder=folder, variant=variant, dtype=dtype, output_loading_info=True
        )
        if hasattr(network, "lm_head"):  # No pipeline reads the next word's scores, which are larger than all else.
            network.lm_head = torch.nn.Identity()
        if layers := self.call_defaults().get("text_encoder_out_layers"):
            # FLUX.2 reads no later layer. One more stays, because the last one's output comes normalised.
            del network.get_decoder().layers[max(layers) + 1 :]
        if missing := [key for key in report["missing_keys"] if not key.startswith("lm_head.")]:
            raise OptionError(f"--text-encoder {self.given} lacks weights of {name}, such as {min(missing)}")
        # A decoder or an image tower may be left over, but no part of the encoder itself.
        if unused := [key for key in report["unexpected_keys"] if key.startswith(("encoder.", "text_model.encoder."))]:
            raise OptionError(
                f"--text-encoder {self.given} has weights that a {name} would ignore, such as {min(unused)}: "
                f"{_WRITE_YOUR_OWN}"
            )
        return network


def _preset_of(pipeline: Pipeline, given: str | None, model: str) -> str:
    """A preset in front may vouch for a pipeline that diffusers lacks, but cannot overrule what is known."""
    import diffusers

    described = f"--text-encoder {model} is a {pipeline.name}"
    encoders = {part for part in pipeline.parts if part.startswith("text_encoder")}
    if pipeline.name in dir(diffusers):
        preset = pipeline.text_preset
        if preset and given and preset != given:
            raise OptionError(f"{described}, which does not encode prompts as {given} does: leave the preset out")
    elif given:
        preset = given
    else:
        raise OptionError(
            f"{described}, which is not one of diffusers' own. If it encodes prompts exactly as a preset such as sdxl, "
            f"flux or qwen-image does, put that and a colon in front; if not, {_WRITE_YOUR_OWN}"
        )
    refusal = f"{described}, whose prompts shardwriter cannot encode"
    if preset is None:
        raise OptionError(f"{refusal}: {_WRITE_YOUR_OWN}")
    needed = FAMILIES[preset].parts("text_encoder")
    if encoders and encoders != set(needed):
        raise OptionError(
            f"{refusal}, since it has {', '.join(sorted(encoders))} and {preset} takes {', '.join(needed)}: "
            f"name a pipeline that has those, or {_WRITE_YOUR_OWN}"
        )
    return preset


def _config(where: str, folder: str) -> dict[str, Any]:
    import transformers

    config: dict[str, Any] = transformers.PretrainedConfig.get_config_dict(where, subfolder=folder)[0]
    if not config:
        message = f"--text-encoder: {os.path.join(where, folder)} has no config.json"
        if folder == "text_encoder_4":  # HiDream is published without it.
            message += ": in a local copy, put Llama 3.1 8B Instruct there, and its tokenizer in tokenizer_4"
        raise OptionError(message)
    return config
