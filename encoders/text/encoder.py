"""Per-token hidden states from transformers' CLIP and T5 encoders, alone or as a pipeline joins them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import Encoder, Fields, QueueingEncoder
from shardwriter.encoders.runtime import Runtime, cast, loading, weights_hash
from shardwriter.encoders.text.files import CLASSES, TextModel
from shardwriter.errors import OptionError
from shardwriter.format.checksum import fingerprint
from shardwriter.options import TextEncoderOptions
from shardwriter.tokenizer_lock import tokenizer_lock

_T5_LENGTH = 512


def load(model: str, options: TextEncoderOptions) -> list[Encoder]:
    runtime = Runtime.choose(options)
    with loading("--text-encoder", model):
        files = TextModel.find(model)
        networks = files.read_networks()
        preset, tokenizers = files.preset, files.read_tokenizers(networks)
        note = files.note()
    identity: dict[str, Any] = {
        "model": public_name(model),
        "weights": weights_hash(networks.state_dict().items()),
        "vocabularies": fingerprint([tokenizer.get_vocab() for tokenizer in tokenizers]),
        "activations": [getattr(network.config, "hidden_act", None) for network in networks],
        "preset": preset,
        "lengths": _lengths(preset, tokenizers, networks, options.text_length),
        "precision": runtime.precision_of(networks),
    }
    if preset == "sd" and getattr(networks[0].config, "use_attention_mask", False):
        identity["attention_mask"] = True
    network = Model(networks, files.read_networks, lambda some, dtype: cast(some, runtime.device, dtype), runtime)
    batch_size = options.batch_size or (4 if runtime.on_cpu else 32)
    return [HiddenStateEncoder(network, tokenizers, identity, batch_size, note)]


def _lengths(preset: str, tokenizers: Sequence[Any], networks: Any, wanted: int | None) -> list[int]:
    """How many tokens each network gets. Where there is a T5, `wanted` is for that alone."""
    lengths = []
    for name, tokenizer, network in zip(CLASSES[preset], tokenizers, networks):
        if name == "T5EncoderModel":
            lengths.append(wanted or _T5_LENGTH)
        else:
            lengths.append(min(tokenizer.model_max_length, network.config.max_position_embeddings))
    if not wanted or "T5EncoderModel" in CLASSES[preset]:
        return lengths
    if wanted > min(lengths):
        raise OptionError(f"--text-length {wanted} is more than this model's {min(lengths)}")
    return [wanted] * len(lengths)


class HiddenStateEncoder(QueueingEncoder):
    name = "text_hidden"
    reads = "captions"

    def __init__(
        self, model: Model, tokenizers: Sequence[Any], identity: dict[str, Any], batch_size: int, note: str | None
    ) -> None:
        self._model, self._tokenizers, self._batch_size, self._note = model, tokenizers, batch_size, note
        self._preset, self._lengths = identity["preset"], identity["lengths"]
        pooled = () if self._preset == "t5" else ("text_pooled",)
        self.fields: Sequence[str] = (self.name, "text_mask", *pooled)
        self.queues = model.runtime.on_cuda
        self.identity, self.chunk_size = identity, batch_size

    def prepare(self, captions: Sequence[str], notes: Counter[str]) -> torch.Tensor:
        """For each caption, every tokenizer's ids and then the last one's mask, end to end."""
        with tokenizer_lock:
            tokens = [
                tokenizer(list(captions), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
                for tokenizer, length in zip(self._tokenizers, self._lengths)
            ]
            # A caption was cut if it takes one more token when it may.
            roomy = self._tokenizers[-1](list(captions), max_length=self._lengths[-1] + 1, truncation=True)
        notes["captions truncated by the text encoder"] += sum(
            len(ids) > self._lengths[-1] for ids in roomy["input_ids"]
        )
        if self._note:
            notes[self._note] += 1
        return torch.cat([*(one["input_ids"] for one in tokens), tokens[-1]["attention_mask"]], dim=1)

    def start(self, samples: Sequence[torch.Tensor]) -> Callable[[], Sequence[Fields]]:
        batches = torch.cat(list(samples)).split(self._batch_size)
        outputs = self._model.start(self._forward, batches, floats_as=torch.float16)
        caption_counts = [len(sample) for sample in samples]

        def finish() -> Sequence[Fields]:
            results: list[dict[str, np.ndarray]] = [{} for _ in samples]
            for name, parts in zip(self.fields, zip(*outputs())):
                whole = parts[0] if len(parts) == 1 else torch.cat(parts)  # Hidden states are too large to copy idly.
                for fields, rows in zip(results, whole.split(caption_counts)):
                    fields[name] = rows.numpy()
            return results

        return finish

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
