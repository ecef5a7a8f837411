import functools
import json
import os
import shutil
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import build, photo_folder
from servers import S3_KEY, S3_SECRET, minio

from shardwriter.cli import main

# Nothing here may contact any host but loopback, apart from the model hub for the real weights.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # It runs kernels on the CPU, if this is set before Triton is imported.


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Result(main([str(one) for one in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def photos(tmp_path):
    return photo_folder(tmp_path / "photos", 12)


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("SHARDWRITER_CORPUS"):
        pytest.skip("SHARDWRITER_CORPUS is not set")
    return Path(os.environ["SHARDWRITER_CORPUS"])


@pytest.fixture(scope="session")
def tiny_vae(tmp_path_factory):
    import torch
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = AutoencoderKL(**blocks, block_out_channels=[8] * 4, norm_num_groups=4, scaling_factor=0.5, shift_factor=0.25)
    folder = tmp_path_factory.mktemp("models") / "tiny-vae"
    vae.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    import open_clip
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    folder = tmp_path_factory.mktemp("models") / "tiny-clip"
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return folder


@pytest.fixture(scope="session")
def full(tmp_path_factory, tiny_vae, tiny_clip):
    """45 samples in 5 shards and several buckets, with every encoded field. Tests must not change it."""
    root = tmp_path_factory.mktemp("full")
    source = photo_folder(root / "photos", 45)
    for n in range(0, 45, 3):
        (source / f"{n:03d}.txt").write_text(f"photo {n}\nsecond of {n}\nthird of {n}")
    options = {"buckets": 64, "bucket_step": 16, "image_format": "png", "shard_samples": 10, "precision": "fp32"}
    build(source, root / "dataset", vae=tiny_vae, clip=tiny_clip, flip=True, **options)
    return root / "dataset"


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("`minio` is not on the PATH")
    with minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


class Bucket(NamedTuple):
    url: str
    fs: object
    port: int


@pytest.fixture
def s3(s3_port, monkeypatch):
    """A new bucket on MinIO on loopback, which the environment points at."""
    import s3fs

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", S3_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", S3_SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3_port}")
    fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    name = uuid.uuid4().hex
    fs.mkdir(name)
    return Bucket(f"s3://{name}", fs, s3_port)


@pytest.fixture(scope="session")
def tiny_pipeline(tmp_path_factory):
    """Gives a folder with the text encoders of a tiny "sd", "sdxl" or "flux" pipeline."""
    import torch
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    clip_tokenizer = transformers.CLIPTokenizer(
        vocab={word: at for at, word in enumerate(words)}, merges=[], model_max_length=16
    )
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *letters)]
    t5_tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=512)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
        "projection_dim": 8,
    }
    clip = transformers.CLIPTextConfig(
        vocab_size=74, bos_token_id=72, eos_token_id=73, max_position_embeddings=16, **sizes
    )
    t5 = transformers.T5Config(vocab_size=40, d_model=24, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    kinds = {
        "sd": ("StableDiffusionPipeline", []),
        "sdxl": (
            "StableDiffusionXLPipeline",
            [(clip_tokenizer, lambda: transformers.CLIPTextModelWithProjection(clip))],
        ),
        "flux": ("FluxPipeline", [(t5_tokenizer, lambda: transformers.T5EncoderModel(t5))]),
    }

    def make(kind):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind)
        (folder / "model_index.json").write_text(json.dumps({"_class_name": kinds[kind][0]}))
        parts = [(clip_tokenizer, lambda: transformers.CLIPTextModel(clip)), *kinds[kind][1]]
        for suffix, (tokenizer, encoder) in zip(("", "_2"), parts):
            tokenizer.save_pretrained(folder / f"tokenizer{suffix}")
            encoder().save_pretrained(folder / f"text_encoder{suffix}")
        return folder

    return make


@pytest.fixture(scope="session")
def saved_pipeline(tmp_path_factory):
    """Gives the folder of a whole tiny pipeline, such as "FluxPipeline". Tests must not change it."""
    import tiny_pipelines

    return functools.cache(lambda name: tiny_pipelines.save(name, tmp_path_factory.mktemp("pipelines") / name))
