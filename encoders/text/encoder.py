"""The encoder of `text_hidden` and the fields that go with it: what a pipeline feeds its denoiser for each caption."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shardwriter.encoders.locate import public_name
from shardwriter.encoders.model import Model
from shardwriter.encoders.protocol import (
    DROPPED_CAPTION,
    TRUNCATED,
    CaptionsAndReferences,
    Encoder,
    Fields,
    QueueingEncoder,
)
from shardwriter.encoders.runtime import Runtime, cast, loading, to_numpy, weights_hash
from shardwriter.encoders.text.families import HIDDEN, MASK, Family, is_clip
from shardwriter.encoders.text.files import TextModel, Tokenizers
from shardwriter.encoders.text.prompts import Prompts, default_length
from shardwriter.errors import OptionError, Rejected
from shardwriter.format.checksum import fingerprint
from shardwriter.messages import counted
from shardwriter.options import TextEncoderOptions

_BATCHES_SORTED_TOGETHER = 4  # so that captions of about one length share a batch, which is padded to its longest
_MOST_ASPECT_RATIO = 200  # that Qwen's processor takes
_PLACEHOLDERS = ("<|image_pad|>", "<|video_pad|>")  # for each of which it wants an image or a video


def load(model: str, options: TextEncoderOptions) -> list[Encoder]:
    runtime = Runtime.choose(options)
    with loading("--text-encoder", model):
        files = TextModel.find(model)
        if options.text_length and files.family.reference_area:
            raise OptionError(f"--text-encoder {model} never cuts or pads a caption: leave --text-length out")
        networks = files.read_networks()
        tokenizers = files.read_tokenizers(networks)
        lengths = _lengths(files, tokenizers, networks, options.text_length)
        for name, tokenizer, length in zip(files.family.networks, tokenizers.each, lengths):
            if is_clip(name):
                tokenizer.model_max_length = length  # The pipelines take CLIP's length from here.
        prompts = Prompts(files, tokenizers, lengths[-1])
        note = files.note()
    identity: dict[str, Any] = {
        "model": public_name(model),
        "weights": weights_hash(networks.state_dict().items()),
        "vocabularies": fingerprint([tokenizer.get_vocab() for tokenizer in tokenizers.each]),
        "activations": [getattr(network.config, "hidden_act", None) for network in networks],
        "preset": files.preset,
        "lengths": lengths,
        "precision": runtime.precision_of(networks),
    }
    if files.preset == "sd" and getattr(networks[0].config, "use_attention_mask", False):
        identity["attention_mask"] = True
    if files.family.dtype != "float16":  # Datasets of the other families exist, and their identities must stay.
        identity |= {"prompts": fingerprint(prompts.settings()), **_storage(files.family, lengths[-1])}
    widest = torch.bfloat16 if files.family.dtype == "bfloat16" else torch.float32
    network = Model(networks, files.read_networks, partial(_place, runtime.device), runtime, widest)
    batch_size = options.batch_size or _batch_size(files.family, runtime)
    return [HiddenStateEncoder(network, prompts, files.family, identity, batch_size, note)]


def _lengths(files: TextModel, tokenizers: Tokenizers, networks: Any, wanted: int | None) -> list[Any]:
    """How many tokens each network gets. `wanted` is for CLIP only where there is no other network."""
    classes = files.family.networks
    lengths = []
    for name, tokenizer, network in zip(classes, tokenizers.each, networks):
        if is_clip(name):
            lengths.append(min(tokenizer.model_max_length, network.config.max_position_embeddings))
        else:
            lengths.append(wanted or default_length(files))
    if files.preset == "hidream":  # It gives all four the one length, and its CLIPs take up to 218 tokens.
        return lengths[-1:] * len(lengths)
    if not wanted or not all(map(is_clip, classes)):
        return lengths
    if wanted > min(lengths):
        raise OptionError(f"--text-length {wanted} is more than this model's {min(lengths)}")
    return [wanted] * len(lengths)


def _storage(family: Family, length: int | None) -> dict[str, Any]:
    """The keys of the identity that tell the build and the loader how the fields are stored."""
    keys: dict[str, Any] = {"dtypes": {name: family.dtype for name in family.fields if name != MASK}}
    if family.skips_padding:
        padding = {"axis": 0, "length": length if family.has_fixed_length else None}
        keys["padded"] = {HIDDEN: padding, MASK: padding}
    if family.reference_area:
        keys["sees_references"] = True
    return keys


def _place(device: torch.device, networks: Any, dtype: torch.dtype) -> Any:
    """Casts the weights alone, as transformers does. In 16 bits, rotary frequencies would blur the positions."""
    buffers = list(networks.named_buffers(remove_duplicate=False))
    cast(networks, device, dtype)
    for path, values in buffers:
        module, _, name = path.rpartition(".")
        setattr(networks.get_submodule(module), name, values.to(device))
    return networks


def _batch_size(family: Family, runtime: Runtime) -> int:
    if not runtime.on_cpu:
        return 32
    return 16 if family.skips_padding else 4


class _Sample(NamedTuple):
    captions: Sequence[str]
    references: Sequence[Image.Image]
    notes: Counter[str]  # Whether a caption is truncated shows only once the pipeline has tokenized it.


class HiddenStateEncoder(QueueingEncoder):
    name = HIDDEN
    reads = "captions"

    def __init__(
        self,
        model: Model,
        prompts: Prompts,
        family: Family,
        identity: dict[str, Any],
        batch_size: int,
        note: str | None,
    ) -> None:
        self._model, self._prompts, self._family, self._note = model, prompts, family, note
        self.fields: Sequence[str] = family.fields
        self.identity, self.queues = identity, model.runtime.on_cuda
        self._batch_size = self.chunk_size = batch_size
        if family.reference_area:
            self._batch_size = 1  # The pipelines show all the prompts of a call the same references.
        elif family.skips_padding:
            self.chunk_size *= _BATCHES_SORTED_TOGETHER

    def prepare(self, item: Sequence[str] | CaptionsAndReferences, notes: Counter[str]) -> _Sample:
        if self._note:
            notes[self._note] += 1
        if not isinstance(item, CaptionsAndReferences):
            return _Sample(item, (), notes)
        self._check(item)
        return _Sample(item.captions, list(map(self._prompts.resized, item.references)), notes)

    def _check(self, item: CaptionsAndReferences) -> None:
        count, taken = len(item.references), self._family.reference_count
        if taken is not None and count != taken:
            detail = f"it has {counted(count, 'reference')}, and {self._family.pipeline} takes exactly {taken}"
            raise Rejected("wrong number of references", detail)
        if any(max(one.shape[:2]) >= _MOST_ASPECT_RATIO * min(one.shape[:2]) for one in item.references):
            raise Rejected("reference too narrow", f"the text encoder takes aspect ratios below {_MOST_ASPECT_RATIO}")
        for token in _PLACEHOLDERS:
            if any(token in caption for caption in item.captions):
                raise Rejected("unusable caption", f"the text encoder takes its {token} for the place of a reference")

    def start(self, samples: Sequence[_Sample]) -> Callable[[], Sequence[Fields]]:
        """The captions of all the samples are numbered, and a batch is a tensor of such numbers."""
        captions = [(caption, sample) for sample in samples for caption in sample.captions]
        order = list(range(len(captions)))
        if self._family.skips_padding:
            order.sort(key=lambda number: -len(captions[number][0]))  # If memory runs out, it does so at once.
        batches = torch.tensor(order).split(self._batch_size)
        outputs = self._model.start(partial(self._forward, captions), batches, getattr(torch, self._family.dtype))

        def finish() -> Sequence[Fields]:
            rows: dict[int, Sequence[np.ndarray]] = {}
            for numbers, (truncated, *fields) in zip(batches, outputs()):
                rows.update(zip(numbers.tolist(), zip(*self._rows(fields))))
                for number in numbers[truncated].tolist():
                    captions[number][1].notes[TRUNCATED] += 1
            in_order = (rows[number] for number in range(len(captions)))
            return [self._fields([next(in_order) for _ in sample.captions]) for sample in samples]

        return finish

    def _forward(
        self, captions: Sequence[tuple[str, _Sample]], networks: Any, numbers: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Which captions were truncated, and the fields.

        Without padding they are the tokens of all the captions end to end, and each caption's number of tokens. Those
        can be joined when a batch has to be split, whatever each part was padded to.
        """
        texts, samples = zip(*(captions[number] for number in numbers.tolist()))
        unconditional = bool(self._family.unconditional) and texts[0] is DROPPED_CAPTION
        fields, truncated = self._prompts.encode(networks, texts, samples[0].references, unconditional)
        if not self._family.skips_padding:
            return torch.tensor(truncated), *(fields[name] for name in self.fields)
        lengths = fields[MASK].sum(dim=1)
        tokens = torch.cat([row[:length] for row, length in zip(fields[HIDDEN], lengths.tolist())])
        return torch.tensor(truncated), tokens, lengths

    def _rows(self, fields: Sequence[torch.Tensor]) -> list[Any]:
        """For each field that `_forward` gave, each caption's row."""
        if not self._family.skips_padding:
            return list(map(to_numpy, fields))
        tokens, lengths = fields[0], fields[1].tolist()
        return [list(map(to_numpy, tokens.split(lengths))), [np.ones(length, bool) for length in lengths]]

    def _fields(self, rows: Sequence[Sequence[np.ndarray]]) -> Fields:
        """One sample's fields, from the rows of each of its captions."""
        if self._family.skips_padding:
            return dict(zip(self.fields, zip(*rows)))
        if len(rows) == 1:  # Hidden states are too large to copy idly.
            return {name: row[None] for name, row in zip(self.fields, rows[0])}
        return dict(zip(self.fields, map(np.stack, zip(*rows))))
