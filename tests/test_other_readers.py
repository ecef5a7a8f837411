"""Our shards in webdataset, Hugging Face datasets and open_clip: fresh, and with history and columns beside them."""

import json
import os
import subprocess
import sys

import datasets
import pytest
import webdataset
from helpers import Counting, build, photo_folder, write

import shardwriter


@pytest.fixture(params=["fresh", "updated and added to"])
def updated(cli, tmp_path, tiny_vae, tiny_clip, out, request):
    """The pattern that `info` prints. The first samples have no captions, labels or metadata."""
    source = write(
        photo_folder(tmp_path / "photos", 30),
        {"metadata.csv": "file_name,score,label\n029.jpg,1.5,3\n", "001.txt": "one\ntwo"},
    )
    for n in range(5, 25):
        (source / f"{n:03d}.txt").unlink()
    build(source, out, buckets=64, bucket_step=16, shard_samples=6, vae=tiny_vae, clip=tiny_clip)
    if request.param != "fresh":
        shardwriter.add(out, encoders=[Counting()], quiet=True)
        build(write(source, {"002.txt": "edited"}), out, update=True, encoders=[Counting()])
        assert list(out.glob("history/*"))
        assert list(out.glob("columns/*.arrays"))
    return next(line.split()[1] for line in cli("info", out).out.splitlines() if line.startswith("Shards:"))


def test_webdataset(updated, out):
    for shards in (updated, [str(path) for path in out.rglob("*.tar")]):
        keys = [sample["__key__"] for sample in webdataset.WebDataset(shards, shardshuffle=False)]
        assert len(keys) == len(set(keys)) == 30


@pytest.mark.parametrize("guess", [False, True])
def test_hugging_face_datasets(updated, out, tmp_path, guess):
    arguments = {"path": str(out)} if guess else {"path": "webdataset", "data_files": f"{out}/*.tar"}
    rows = list(datasets.load_dataset(**arguments, split="train", cache_dir=tmp_path / "cache"))
    assert len(rows) == len({row["__key__"] for row in rows}) == 30
    row = next(row for row in rows if row["json"]["source"] == "029.jpg")
    assert (row["txt"], row["cls"], json.loads(row["json"]["more_metadata"]), len(row["latent.npy"])) == (
        "photo 29",
        3,
        {"score": 1.5},
        4,
    )
    assert row["jpg"].size == (row["json"]["width"], row["json"]["height"])


def test_hugging_face_guesses_right_for_a_single_shard(photos, out, tmp_path):
    build(photos, out, size=16)
    assert "jpg" in datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache").features


OPEN_CLIP = """
import sys
import open_clip
from open_clip_train.data import get_wds_dataset
from open_clip_train.params import parse_args

arguments = parse_args(["--train-data", sys.argv[1], *"--dataset-type webdataset --batch-size 5 --workers 1".split()])
arguments.world_size, arguments.rank = 1, 0
traits = open_clip.get_model_traits(open_clip.create_model(sys.argv[2]))
transform, tokenizer = open_clip.image_transform(32, True), open_clip.get_tokenizer(sys.argv[2])
loader = get_wds_dataset(arguments, transform, True, tokenizer=tokenizer, model_traits=traits).dataloader
print(loader.num_samples, [(*batch["image"].shape, *batch["text"].shape) for batch in loader])
"""


def test_open_clips_training_pipeline(updated, tiny_clip, tmp_path):
    """It needs the older webdataset that it pins, and finds the number of samples in sizes.json."""
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", "webdataset==0.2.86"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    command, environment = (
        [sys.executable, "-c", OPEN_CLIP, updated, f"local-dir:{tiny_clip}"],
        {"PYTHONPATH": str(tmp_path / "site")},
    )
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.stdout.strip() == f"30 {[(5, 3, 32, 32, 5, 77)] * 6}", result.stderr[-2000:]
