"""Finds and reads the text encoders and tokenizers of a pipeline, or of a lone model."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardwriter.encoders.locate import (
    TEXT_PRESETS,
    is_local,
    only_variant,
    pipeline_above,
    split_architecture,
    tokenizer_beside,
)
from shardwriter.encoders.pipelines import Pipeline, pipeline_at
from shardwriter.encoders.runtime import loading
from shardwriter.encoders.vocabulary import check_vocabulary
from shardwriter.errors import OptionError

# The class of each encoder, in the order of a pipeline's text_encoder/ and text_encoder_2/.
CLASSES = {
    "sd": ("CLIPTextModel",),
    "sdxl": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "flux": ("CLIPTextModel", "T5EncoderModel"),
    "clip": ("CLIPTextModel",),
    "t5": ("T5EncoderModel",),
}
# Other types, such as UMT5 and SigLIP, load into these classes without a missing weight, and then give wrong results.
_LONE_PRESETS = {"clip": "clip", "clip_text_model": "clip", "t5": "t5", "mt5": "t5"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "spiece.model", "vocab.json")
_WRITE_YOUR_OWN = "write an encoder of your own, as docs/encoders.md shows"


class TextModel(NamedTuple):
    given: str  # the value of --text-encoder
    where: str
    preset: str

    @classmethod
    def find(cls, model: str) -> "TextModel":
        preset, where = split_architecture(model)
        where = os.path.expanduser(where)
        if preset is not None and preset not in TEXT_PRESETS:
            raise OptionError(f"--text-encoder {model}: the preset before the colon is one of {', '.join(CLASSES)}")
        if is_local(where) and not os.path.isdir(where):
            raise OptionError(f"--text-encoder {model} is not a folder")
        if pipeline := pipeline_at(where):
            preset = _preset_of(pipeline, preset, model)
        elif preset is None:
            kind = _model_type(where, "")
            if kind not in _LONE_PRESETS:
                raise OptionError(f"--text-encoder {model} is a {kind} model, not CLIP or T5: {_WRITE_YOUR_OWN}")
            preset = _LONE_PRESETS[kind]
        return cls(model, where, preset)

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
        """In float32 on the CPU."""
        networks = torch.nn.ModuleList()
        with loading("--text-encoder", self.given):
            for name, folder in zip(CLASSES[self.preset], _subfolders("text_encoder", self.preset)):
                networks.append(self._read_network(name, folder).float())
        return networks.eval()

    def read_tokenizers(self, networks: Any) -> list[Any]:
        import transformers

        where = self.where
        if self.preset in ("clip", "t5") and is_local(where):
            has_its_own = any(Path(where, name).exists() for name in _TOKENIZER_FILES)
            found = where if has_its_own else tokenizer_beside(where)
            if found is None:
                raise OptionError(
                    f"--text-encoder {self.given} has no tokenizer: put the files of the model's own tokenizer there"
                )
            where = str(found)
        tokenizers = []
        for folder, network in zip(_subfolders("tokenizer", self.preset), networks):
            tokenizer = transformers.AutoTokenizer.from_pretrained(where, subfolder=folder)
            check_vocabulary(tokenizer, network.config.vocab_size, f"--text-encoder: {os.path.join(where, folder)}")
            tokenizers.append(tokenizer)
        return tokenizers

    def _read_network(self, name: str, folder: str) -> Any:
        import transformers

        kind = _model_type(self.where, folder)
        if kind and _LONE_PRESETS.get(kind) != ("t5" if name == "T5EncoderModel" else "clip"):
            raise OptionError(
                f"--text-encoder {self.given} holds a {kind} model, which is no {name}: {_WRITE_YOUR_OWN}"
            )
        network, report = getattr(transformers, name).from_pretrained(
            self.where, subfolder=folder, variant=only_variant(Path(self.where, folder)), output_loading_info=True
        )
        if report["missing_keys"]:
            raise OptionError(
                f"--text-encoder {self.given} lacks weights of {name}, such as {min(report['missing_keys'])}"
            )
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
            f"{described}, which is not one of diffusers' own. If it encodes prompts exactly as the preset sd, sdxl or "
            f"flux does, put that and a colon in front; if not, {_WRITE_YOUR_OWN}"
        )
    if preset is None or (encoders and encoders != set(_subfolders("text_encoder", preset))):
        raise OptionError(f"{described}, whose prompts shardwriter cannot encode: {_WRITE_YOUR_OWN}")
    return preset


def _model_type(where: str, folder: str) -> str | None:
    import transformers

    config, _ = transformers.PretrainedConfig.get_config_dict(where, subfolder=folder)
    if not config:
        raise OptionError(f"--text-encoder: {os.path.join(where, folder)} has no config.json")
    kind: str | None = config.get("model_type")
    return kind


def _subfolders(name: str, preset: str) -> list[str]:
    """Where each of the preset's encoders, or tokenizers, lies in the model's folder."""
    if preset in ("clip", "t5"):
        return [""]
    return [name] if len(CLASSES[preset]) == 1 else [name, f"{name}_2"]
