"""Per-token hidden states from transformers' CLIP and T5 encoders, alone or as a pipeline joins them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.runtime import Runtime, cast, loading, weights_hash
from shardwriter.encoders.text.files import CLASSES, TextModel
from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.options import BuildOptions
from shardwriter.tokenizer_lock import tokenizer_lock

_T5_LENGTH = 512


def load_text_encoder(model: str, options: BuildOptions) -> list["HiddenStateEncoder"]:
    runtime = Runtime.choose(options)
    with loading("--text-encoder", model):
        files = TextModel.find(model)
        networks = files.read_networks()
        preset, tokenizers = files.preset, files.read_tokenizers(networks)
        note = files.note()
    lengths = [
        options.text_length or _T5_LENGTH
        if name == "T5EncoderModel"
        else min(tokenizer.model_max_length, network.config.max_position_embeddings)
        for name, tokenizer, network in zip(CLASSES[preset], tokenizers, networks)
    ]
    if options.text_length and preset not in ("t5", "flux"):
        if options.text_length > min(lengths):
            raise OptionError(f"--text-length {options.text_length} is more than this model's {min(lengths)}")
        lengths = [options.text_length] * len(lengths)
    identity: dict[str, Any] = {
        "model": public_name(model),
        "weights": weights_hash(networks.state_dict().items()),
        "vocabularies": fingerprint([tokenizer.get_vocab() for tokenizer in tokenizers]),
        "activations": [getattr(network.config, "hidden_act", None) for network in networks],
        "preset": preset,
        "lengths": lengths,
        "precision": runtime.precision_of(networks),
    }
    if preset == "sd" and getattr(networks[0].config, "use_attention_mask", False):
        identity["attention_mask"] = True
    network = Model(networks, files.read_networks, lambda some, dtype: cast(some, runtime.device, dtype), runtime)
    batch_size = options.batch_size or (4 if runtime.on_cpu else 32)
    return [HiddenStateEncoder(network, tokenizers, identity, batch_size, note)]


class HiddenStateEncoder:
    name = "text_hidden"
    reads = "captions"

    def __init__(
        self, model: Model, tokenizers: Sequence[Any], identity: dict[str, Any], batch_size: int, note: str | None
    ) -> None:
        self._model, self._tokenizers, self._batch_size, self._note = model, tokenizers, batch_size, note
        self._preset, self._lengths = identity["preset"], identity["lengths"]
        self.fields: Sequence[str] = (self.name, "text_mask", *["text_pooled"] * (self._preset != "t5"))
        self.identity, self.chunk_size = identity, batch_size

    def prepare(self, captions: Sequence[str], notes: Counter[str]) -> torch.Tensor:
        """For each caption, every tokenizer's ids and then the last one's mask, end to end."""
        with tokenizer_lock:
            tokens = [
                tokenizer(list(captions), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
                for tokenizer, length in zip(self._tokenizers, self._lengths)
            ]
            roomy = self._tokenizers[-1](list(captions), max_length=self._lengths[-1] + 1, truncation=True)
        notes["captions truncated by the text encoder"] += sum(
            len(ids) > self._lengths[-1] for ids in roomy["input_ids"]
        )
        if self._note:
            notes[self._note] += 1
        return torch.cat([*(one["input_ids"] for one in tokens), tokens[-1]["attention_mask"]], dim=1)

    def encode(self, samples: Sequence[torch.Tensor]) -> Sequence[Mapping[str, np.ndarray]]:
        outputs = zip(*self._model.run(self._forward, torch.cat(list(samples)).split(self._batch_size)))
        counts = [len(sample) for sample in samples]
        columns = [(one.half() if one.is_floating_point() else one).split(counts) for one in map(torch.cat, outputs)]
        return [{name: rows.numpy() for name, rows in zip(self.fields, own)} for own in zip(*columns)]

    def _forward(self, networks: Any, packed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The pipelines pass no attention mask unless a config asks for it, and their models were trained that way."""
        *ids, mask = packed.split([*self._lengths, self._lengths[-1]], dim=1)
        if self._preset == "t5":
            return networks[0](ids[0], attention_mask=mask).last_hidden_state, mask.bool()
        if self._preset == "sdxl":
            outputs = [network(some, output_hidden_states=True) for network, some in zip(networks, ids)]
            return torch.cat([one.hidden_states[-2] for one in outputs], dim=-1), mask.bool(), outputs[1].text_embeds
        clip = networks[0](ids[0], attention_mask=mask if self.identity.get("attention_mask") else None)
        hidden = networks[1](ids[1]).last_hidden_state if self._preset == "flux" else clip.last_hidden_state
        return hidden, mask.bool(), clip.pooler_output
