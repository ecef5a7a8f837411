"""Per-token hidden states from transformers' CLIP and T5 encoders, alone or as a pipeline joins them."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import public_name, split_architecture
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime, loading, weights_hash
from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.options import BuildOptions

# The class of each encoder, in the order of a pipeline's text_encoder/ and text_encoder_2/.
_PRESETS = {
    "sd": ("CLIPTextModel",),
    "sdxl": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "flux": ("CLIPTextModel", "T5EncoderModel"),
    "clip": ("CLIPTextModel",),
    "t5": ("T5EncoderModel",),
}
_PIPELINES = {"StableDiffusionPipeline": "sd", "StableDiffusionXLPipeline": "sdxl", "FluxPipeline": "flux"}
_T5_LENGTH = 512


def load_text_encoder(model: str, options: BuildOptions) -> list["HiddenStateEncoder"]:
    runtime = Runtime.choose(options)
    preset, where = split_architecture(model)
    where = os.path.expanduser(where)
    with loading("--text-encoder", model):
        import transformers

        preset = preset or _recognise(where)
        if preset not in _PRESETS:
            raise OptionError(f"--text-encoder {model}: the preset before the colon is one of {', '.join(_PRESETS)}")
        folders = _folders("tokenizer", preset)
        tokenizers = [transformers.AutoTokenizer.from_pretrained(where, subfolder=folder) for folder in folders]
    read = partial(_read, model, where, preset)
    networks = read()
    lengths = [
        options.text_length or _T5_LENGTH
        if name == "T5EncoderModel"
        else min(tokenizer.model_max_length, network.config.max_position_embeddings)
        for name, tokenizer, network in zip(_PRESETS[preset], tokenizers, networks)
    ]
    if options.text_length and preset not in ("t5", "flux"):
        if options.text_length > min(lengths):
            raise OptionError(f"--text-length {options.text_length} is more than this model's {min(lengths)}")
        lengths = [options.text_length] * len(lengths)
    identity = {
        "model": public_name(model),
        "weights": weights_hash(networks.state_dict().items()),
        "vocabularies": fingerprint([tokenizer.get_vocab() for tokenizer in tokenizers]),
        "activations": [getattr(network.config, "hidden_act", None) for network in networks],
        "preset": preset,
        "lengths": lengths,
        "precision": runtime.precision,
    }
    network = Model(networks, read, lambda some, dtype: some.to(runtime.device, dtype), runtime)
    return [HiddenStateEncoder(network, tokenizers, identity, options.batch_size or (4 if runtime.on_cpu else 32))]


class HiddenStateEncoder:
    name = "text_hidden"
    reads = "captions"

    def __init__(self, model: Model, tokenizers: Sequence[Any], identity: dict[str, Any], batch_size: int) -> None:
        self._model, self._tokenizers, self._batch_size = model, tokenizers, batch_size
        self._preset, self._lengths = identity["preset"], identity["lengths"]
        self.fields: Sequence[str] = (self.name, "text_mask", *["text_pooled"] * (self._preset != "t5"))
        self.identity, self.chunk_size = identity, batch_size
        self._one_at_a_time = threading.Lock()  # a tokenizer stores each call's settings in itself

    def prepare(self, captions: Sequence[str], notes: Counter[str]) -> torch.Tensor:
        """For each caption, every tokenizer's ids and then the last one's mask, end to end."""
        with self._one_at_a_time:
            tokens = [
                tokenizer(list(captions), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
                for tokenizer, length in zip(self._tokenizers, self._lengths)
            ]
            roomy = self._tokenizers[-1](list(captions), max_length=self._lengths[-1] + 1, truncation=True)
        notes["captions truncated by the text encoder"] += sum(
            len(ids) > self._lengths[-1] for ids in roomy["input_ids"]
        )
        return torch.cat([*(one["input_ids"] for one in tokens), tokens[-1]["attention_mask"]], dim=1)

    def encode(self, samples: Sequence[torch.Tensor]) -> Sequence[Mapping[str, np.ndarray]]:
        outputs = zip(*self._model.run(self._forward, torch.cat(list(samples)).split(self._batch_size)))
        counts = [len(sample) for sample in samples]
        columns = [(one.half() if one.is_floating_point() else one).split(counts) for one in map(torch.cat, outputs)]
        return [{name: rows.numpy() for name, rows in zip(self.fields, own)} for own in zip(*columns)]

    def _forward(self, networks: Any, packed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The pipelines pass no attention mask, and their models were trained on what comes of that."""
        *ids, mask = packed.split([*self._lengths, self._lengths[-1]], dim=1)
        if self._preset == "t5":
            return networks[0](ids[0], attention_mask=mask).last_hidden_state, mask.bool()
        if self._preset == "sdxl":
            outputs = [network(some, output_hidden_states=True) for network, some in zip(networks, ids)]
            return torch.cat([one.hidden_states[-2] for one in outputs], dim=-1), mask.bool(), outputs[1].text_embeds
        clip = networks[0](ids[0])
        hidden = networks[1](ids[1]).last_hidden_state if self._preset == "flux" else clip.last_hidden_state
        return hidden, mask.bool(), clip.pooler_output


def _recognise(where: str) -> str:
    import diffusers
    import transformers

    try:
        kind = diffusers.DiffusionPipeline.load_config(where)["_class_name"]
    except OSError:
        kind = transformers.AutoConfig.from_pretrained(where).model_type
    preset = _PIPELINES.get(kind) or {"clip": "clip", "clip_text_model": "clip", "t5": "t5"}.get(kind)
    if preset is None:
        raise OptionError(
            f"--text-encoder {where} is a {kind}: put its preset first, as in sdxl:{where}, from {', '.join(_PRESETS)}"
        )
    return preset


def _folders(name: str, preset: str) -> list[str]:
    return [""] if preset in ("clip", "t5") else [name, f"{name}_2"][: len(_PRESETS[preset])]


def _read(model: str, where: str, preset: str) -> Any:
    networks = torch.nn.ModuleList()
    with loading("--text-encoder", model):
        import transformers

        for name, folder in zip(_PRESETS[preset], _folders("text_encoder", preset)):
            network, report = getattr(transformers, name).from_pretrained(
                where, subfolder=folder, output_loading_info=True
            )
            if report["missing_keys"]:
                raise OptionError(
                    f"--text-encoder {model} lacks weights of {name}, such as {min(report['missing_keys'])}"
                )
            networks.append(network.float())
    return networks.eval()
