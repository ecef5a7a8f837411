"""Contenders that run the models on the same photos, timed after the models are loaded and warm."""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

VAE, SIZE = "stabilityai/sd-vae-ft-mse", 256
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _inputs(photos, count):
    files = sorted(Path(photos).rglob("*.jpg"))[:count]
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (SIZE, SIZE)) for path in files]
    return [(image, path.with_suffix(".txt").read_text()) for image, path in zip(images, files)]


def _timed(encode, inputs, batch_size):
    batches = [inputs[start : start + batch_size] for start in range(0, len(inputs), batch_size)]
    with torch.inference_mode():
        encode(batches[0])
        started = time.perf_counter()
        for batch in batches:
            encode(batch)
    return {"rate": len(inputs) / (time.perf_counter() - started)}


def ours(photos, count, **models):
    from shardwriter.building.settings.request import geometry_of
    from shardwriter.encoders import load_encoders
    from shardwriter.memory import allow_tuning, reusing_memory
    from shardwriter.options import BuildOptions

    options = BuildOptions.parse({"size": SIZE, **models})
    encoders = load_encoders(options, geometry_of(options))

    def encode(batch):
        for encoder in encoders:
            items = [np.asarray(image) if encoder.reads == "pixels" else [caption] for image, caption in batch]
            for start in range(0, len(items), encoder.chunk_size):
                encoder.encode([encoder.prepare(one, Counter()) for one in items[start : start + encoder.chunk_size]])

    allow_tuning()
    with reusing_memory():
        return _timed(encode, _inputs(photos, count), max(encoder.chunk_size for encoder in encoders))


def diffusers(photos, count, precision, batch_size):
    from diffusers import AutoencoderKL

    device = "cuda" if torch.cuda.is_available() else "cpu"
    vae = AutoencoderKL.from_pretrained(VAE, torch_dtype=DTYPES[precision]).to(device)

    def encode(batch):
        pixels = torch.stack([torch.from_numpy(np.array(image)).permute(2, 0, 1) for image, _ in batch])
        pixels = (pixels.contiguous().to(device) / 127.5 - 1).to(vae.dtype)
        return (vae.encode(pixels).latent_dist.mean * vae.config.scaling_factor).half().cpu()

    return _timed(encode, _inputs(photos, count), batch_size)


def open_clip(photos, count, precision):
    import open_clip as library

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, preprocess = library.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    model, tokenizer = model.eval().to(device, DTYPES[precision]), library.get_tokenizer("ViT-B-32")

    def encode(batch):
        model.encode_image(torch.stack([preprocess(image) for image, _ in batch]).to(device, DTYPES[precision])).cpu()
        model.encode_text(tokenizer([caption for _, caption in batch]).to(device)).cpu()

    return _timed(encode, _inputs(photos, count), 32)
