"""A dry run's sizes against those of the real run, for sources that are sorted by the length of their captions."""

import tarfile
from collections import Counter

import numpy as np
import pytest
from helpers import build, jpeg, write

import shardwriter
from shardwriter.encoders import Encoder

SAMPLES = 600
IMAGE = jpeg(0)


def captions_of(number):
    """The later samples have longer captions, and more of them."""
    return ["word " * (1 + number // 10) + "end"] * (3 if number > 500 else 1)


class Words(Encoder):
    name, fields, reads = "words", ("words",), "captions"
    identity = {"padded": {"words": {"axis": 0, "length": 512}}}

    def encode(self, prepared):
        return [{"words": [np.ones((len(one.split()), 64), "f2") for one in captions]} for captions in prepared]


class Slow(Encoder):
    name, fields, reads = "slow", ("slow",), "pixels"

    def __init__(self):
        self.identity, self.seen = {}, 0

    def encode(self, prepared):
        self.seen += len(prepared)
        return [{"slow": pixels.astype("f4")} for pixels in prepared]


def stream():
    return ({"key": f"{number:04}", "image": IMAGE, "captions": captions_of(number)} for number in range(SAMPLES))


def bytes_by_member(dataset):
    sizes = Counter()
    for shard in dataset.glob("*.tar"):
        with tarfile.open(shard) as members:
            for member in members:
                sizes[member.name.partition(".")[2]] += 512 + member.size + -member.size % 512
    return sizes


@pytest.mark.parametrize("kind", ["folder", "stream"])
def test_a_build_is_foreseen_by_field_and_a_model_of_fixed_size_runs_little(tmp_path, out, kind):
    files = {f"{number:04}.jpg": IMAGE for number in range(SAMPLES)}
    files |= {f"{number:04}.txt": "\n".join(captions_of(number)) for number in range(SAMPLES)}
    source = stream if kind == "stream" else lambda: write(tmp_path / "photos", files)

    foreseen = build(source(), out, size=16, encoders=[slow := Slow(), Words()], dry_run=True)
    assert (slow.seen, out.exists()) == (8, False)
    assert ", slow 2.5 MB, words " in str(foreseen)
    assert foreseen.bytes == pytest.approx(build(source(), out, size=16, encoders=[Slow(), Words()]).bytes, rel=0.1)
    real = bytes_by_member(out)
    assert foreseen.bytes_by_field == {
        "words": pytest.approx(real["words.npy"], rel=0.15),
        "slow": real["slow.npy"],
        "image": real["jpg"],
        "captions and metadata": pytest.approx(real["json"] + real["txt"] + real["cls"], rel=0.1),
    }


def test_an_addition_is_foreseen_from_all_shards(out):
    build(stream(), out, size=16, shard_samples=50)
    foreseen = shardwriter.add(out, encoders=[slow := Slow(), Words()], dry_run=True)
    assert slow.seen <= 9  # One more shows the types of its fields.
    assert "in all" in str(foreseen)
    assert foreseen.bytes == pytest.approx(shardwriter.add(out, encoders=[Slow(), Words()]).bytes, rel=0.15)


def test_variants_resolutions_and_references_are_counted(tmp_path, out, tiny_vae):
    numbers = range(24)
    files = {f"{number}.jpg": jpeg(number) for number in numbers}
    photos = write(tmp_path / "photos", files | {f"{number}.txt": "a, b, " * 9 + "c" for number in numbers})
    references = {f"{number}_{at}.jpg": jpeg(at) for number in numbers for at in range(1 + number % 3)}
    options = {"resolutions": [32, 64], "bucket_step": 8, "reference": write(tmp_path / "references", references)}
    options |= {"vae": tiny_vae, "caption_variants": 4, "encoders": [Words()]}
    foreseen = build(photos, out, dry_run=True, **options)
    assert {"image", "latent", "references", "reference_latents", "words"} < foreseen.bytes_by_field.keys()
    assert foreseen.bytes == pytest.approx(build(photos, out, **options).bytes, rel=0.03)
