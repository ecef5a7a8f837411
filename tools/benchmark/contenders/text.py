"""Contenders that encode short captions for a pipeline, timed after the text encoder is loaded and warm."""

import json
import time
from collections import Counter
from pathlib import Path

import torch

LENGTH = 512  # with which both pipelines are called


def make_pipelines(out):
    """The text encoders of Wan and Z-Image, narrower and shallower, with random weights and T5's tokenizer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.chat_template = "user: {{ messages[0].content }} assistant:"
    torch.manual_seed(0)
    umt5 = transformers.UMT5Config(vocab_size=32128, d_model=512, d_ff=1280, num_layers=6, num_heads=8)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
    qwen = transformers.Qwen3Config(
        vocab_size=32128, hidden_size=512, intermediate_size=1920, num_hidden_layers=6, **heads
    )
    for name, network in (("Wan", transformers.UMT5EncoderModel(umt5)), ("ZImage", transformers.Qwen3Model(qwen))):
        network.bfloat16().save_pretrained(Path(out, name, "text_encoder"))
        tokenizer.save_pretrained(Path(out, name, "tokenizer"))
        Path(out, name, "model_index.json").write_text(json.dumps({"_class_name": f"{name}Pipeline"}))


def _timed(encode, captions, batch_size):
    """`encode` gives the number of bytes that would be stored."""
    batches = [captions[start : start + batch_size] for start in range(0, len(captions), batch_size)]
    with torch.inference_mode():
        encode(batches[0])
        started = time.perf_counter()
        size = sum(map(encode, batches))
    return {"rate": len(captions) / (time.perf_counter() - started), "bytes": size / len(captions)}


def ours(folder, captions):
    from shardwriter.encoders import TextEncoderOptions, load_text_encoder
    from shardwriter.encoders.protocol import checked_fields

    (encoder,) = load_text_encoder(TextEncoderOptions(text_encoder=folder))

    def encode(batch):
        results = encoder.encode([encoder.prepare([caption], Counter()) for caption in batch])
        stored = checked_fields(encoder, results, [1] * len(batch))
        return sum(array.nbytes for fields in stored for array in fields.values())

    return _timed(encode, captions, encoder.chunk_size)


def pipeline(folder, captions, batch_size):
    import diffusers
    import transformers

    from shardwriter.encoders.runtime import Runtime
    from shardwriter.options import TextEncoderOptions

    runtime, name = Runtime.choose(TextEncoderOptions()), Path(folder).name  # the device and the precision that we take
    kind = transformers.UMT5EncoderModel if name == "Wan" else transformers.Qwen3Model
    network = kind.from_pretrained(folder, subfolder="text_encoder", dtype=runtime.dtype).to(runtime.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, subfolder="tokenizer")
    absent = dict.fromkeys(("vae", "scheduler", "transformer"))
    encode_prompt = getattr(diffusers, f"{name}Pipeline")(
        text_encoder=network, tokenizer=tokenizer, **absent
    ).encode_prompt

    def encode(batch):
        options = {"do_classifier_free_guidance": False, "max_sequence_length": LENGTH, "device": runtime.device}
        rows, _ = encode_prompt(list(batch), **options)
        return sum(row.bfloat16().cpu().nbytes for row in rows)

    return _timed(encode, captions, batch_size)
