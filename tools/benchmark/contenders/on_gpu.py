"""Contenders that run on a CUDA device. The encoders are timed from files to files, less the loading of the model."""

import io
import os
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from contend import epochs
from PIL import Image, ImageOps

WARM_UP = 64  # images
SAMPLE_EVERY_MS = 50


def _timed_with_load(job) -> tuple[float, float]:
    """The seconds that a job takes, and the seconds in which the GPU ran a kernel, as the driver counts them."""
    query = "nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"
    with subprocess.Popen([*query, f"--loop-ms={SAMPLE_EVERY_MS}"], stdout=subprocess.PIPE, text=True) as monitor:
        time.sleep(0.5)  # The driver averages over the last moments, which must not be another job's.
        monitor.stdout.readline()
        started = time.perf_counter()
        job()
        seconds = time.perf_counter() - started
        time.sleep(0.5)
        monitor.terminate()
        percentages = [int(line) for line in monitor.stdout]
    return seconds, sum(percentages) / 100 * (seconds + 1) / len(percentages)


def _less_start_up(job, count: int) -> dict:
    """`job(out, limit)` loads its model and encodes so many images. A short run is taken off a long one."""
    job("warm", WARM_UP)
    short, short_busy = _timed_with_load(partial(job, "short", WARM_UP))
    long, long_busy = _timed_with_load(partial(job, "long", count))
    return {"rate": (count - WARM_UP) / (long - short), "busy": (long_busy - short_busy) / (long - short)}


def ours(photos, count, **options):
    import shardwriter

    return _less_start_up(lambda out, limit: shardwriter.build(photos, out, limit=limit, quiet=True, **options), count)


class _Photos(torch.utils.data.Dataset):
    def __init__(self, folder, limit, prepare):
        self.paths, self.prepare = sorted(Path(folder).glob("*.jpg"))[:limit], prepare

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        return self.prepare(self.paths[at])


def _script(photos, count, load, batch_size):
    """The usual script: a DataLoader on every core feeds the model, and each batch's results are saved as one file."""

    def job(out, limit):
        prepare, encode = load()
        os.mkdir(out)
        batches = torch.utils.data.DataLoader(
            _Photos(photos, limit, prepare), batch_size, num_workers=len(os.sched_getaffinity(0)), pin_memory=True
        )
        with torch.inference_mode():
            for number, batch in enumerate(batches):
                np.savez(f"{out}/{number}", *(one.half().cpu().numpy() for one in encode(batch)))

    return _less_start_up(job, count)


def _caption(path):
    return path.with_suffix(".txt").read_text()


def diffusers(photos, count, vae, size):
    from diffusers import AutoencoderKL

    def prepare(path):
        image = ImageOps.fit(Image.open(path).convert("RGB"), (size, size), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()

    def load():
        model = AutoencoderKL.from_pretrained(vae, torch_dtype=torch.bfloat16).cuda()

        def encode(pixels):
            pixels = (pixels.cuda(non_blocking=True) / 127.5 - 1).bfloat16()
            return [model.encode(pixels).latent_dist.mean * model.config.scaling_factor]

        return prepare, encode

    return _script(photos, count, load, 16)


def open_clip(photos, count, clip):
    import open_clip as library

    def load():
        model, preprocess = library.create_model_from_pretrained(f"local-dir:{clip}")
        model, tokenizer = model.eval().to("cuda", torch.bfloat16), library.get_tokenizer(f"local-dir:{clip}")

        def prepare(path):
            return preprocess(Image.open(path)), tokenizer([_caption(path)])[0]

        def encode(batch):
            pixels, tokens = (one.cuda(non_blocking=True) for one in batch)
            return model.encode_image(pixels.bfloat16()), model.encode_text(tokens)

        return prepare, encode

    return _script(photos, count, load, 128)


def transformers(photos, count, text_encoder, text_length):
    from transformers import AutoTokenizer, T5EncoderModel

    def load():
        model = T5EncoderModel.from_pretrained(text_encoder).to("cuda", torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(text_encoder)

        def prepare(path):
            tokens = tokenizer(_caption(path), padding="max_length", max_length=text_length, truncation=True)
            return torch.tensor(tokens["input_ids"]), torch.tensor(tokens["attention_mask"])

        return prepare, lambda batch: [model(*(one.cuda(non_blocking=True) for one in batch)).last_hidden_state]

    return _script(photos, count, load, 32)


def loader(dataset, fields, **keywords):
    from shardwriter.loaders import Loader

    return epochs(Loader(dataset, 64, fields=fields, device="cuda", **keywords), lambda batch: len(batch["key"]))


def _decoded(members, sample):
    from torchvision.io import decode_jpeg

    if members == ["jpg"]:
        return decode_jpeg(torch.frombuffer(sample["jpg"], dtype=torch.uint8), mode="RGB"), sample["txt"].decode()
    return *(np.load(io.BytesIO(sample[member])) for member in members), sample["txt"].decode()


def webdataset(dataset, members, workers):
    import webdataset as wds

    samples = wds.WebDataset(sorted(map(str, Path(dataset).glob("*.tar"))), shardshuffle=100).shuffle(1000)
    batches = samples.map(partial(_decoded, members)).batched(64)
    made = torch.utils.data.DataLoader(batches, None, num_workers=workers, persistent_workers=True, pin_memory=True)

    def moved(batch):
        *tensors, captions = batch
        for tensor in tensors:
            tensor.cuda(non_blocking=True)
        return len(captions)

    return epochs(made, moved)


def make_models(out):
    """The real architectures. Their speed does not depend on their weights, so those are random and need no hub."""
    import json

    import open_clip as library
    from diffusers import AutoencoderKL
    from safetensors.torch import save_file
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    out = Path(out)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2).save_pretrained(out / "vae")

    (out / "clip").mkdir()
    (out / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": library.get_model_config("ViT-B-32")}))
    save_file(library.create_model("ViT-B-32").state_dict(), out / "clip/open_clip_model.safetensors")

    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz")]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(out / "t5")
    base = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
    T5EncoderModel(T5Config(vocab_size=len(pieces), **base)).save_pretrained(out / "t5")
