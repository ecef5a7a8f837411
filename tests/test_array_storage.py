"""Fields that are stored as bfloat16 or without their padding, from toy encoders."""

import numpy as np
import pytest
import torch
from helpers import jpeg

import shardwriter
from shardwriter.encoders import Encoder, encode
from shardwriter.format.array_storage import from_bfloat16_bits, to_bfloat16_bits
from shardwriter.loaders import DropCaption, Loader, RandomCaption

LENGTH = 40
FIELDS = ["caption", "states", "attended"]


def states_of(caption: str) -> np.ndarray:
    """A row for each letter and three more, with values beyond float16's range."""
    return np.array([[ord(letter) * 1e4, at - 1.5] for at, letter in enumerate(f"<{caption}/>")], np.float32)


class Letters(Encoder):
    name = "states"
    fields = ("states", "attended")
    reads = "captions"

    def __init__(self, length=LENGTH):
        padded = {name: {"axis": 0, "length": length} for name in self.fields}
        self.identity = {"dtypes": {"states": "bfloat16"}, "padded": padded}

    def encode(self, prepared):
        rows = [list(map(states_of, captions)) for captions in prepared]
        return [{"states": some, "attended": [np.ones(len(row), bool) for row in some]} for some in rows]


def check_batch(batch, length=LENGTH):
    """None stands for the length of the batch's longest caption."""
    rows = [torch.from_numpy(states_of(caption)).bfloat16() for caption in batch["caption"]]
    length = length or max(map(len, rows))
    expected = torch.stack([torch.nn.functional.pad(row, (0, 0, 0, length - len(row))) for row in rows])
    torch.testing.assert_close(batch["states"], expected, rtol=0, atol=0)
    torch.testing.assert_close(batch["attended"], expected[..., 0] != 0)


@pytest.fixture
def captioned(tmp_path):
    folder = tmp_path / "captioned"
    folder.mkdir()
    for number in range(12):
        (folder / f"{number}.jpg").write_bytes(jpeg(number))
        (folder / f"{number}.txt").write_text("\n".join(["x" * (number + 1), "ab" * (12 - number)][: number % 2 + 1]))
    return folder


def build(captioned, encoder=None, **options):
    out = captioned.parent / "out"
    shardwriter.build(captioned, out, size=16, encoders=[encoder or Letters()], **options)
    return out


def test_bfloat16_is_rounded_as_torch_rounds_it():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    bits[:1000] = bits[:1000] & 0xFFFF0000 | 0x8000  # ties
    values = bits.view(np.float32)
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(from_bfloat16_bits(to_bfloat16_bits(values)), expected)


@pytest.mark.parametrize("length", [LENGTH, None])
def test_the_loader_puts_the_padding_back(captioned, length):
    out = build(captioned, Letters(length))
    assert shardwriter.info(out).needs == ["bfloat16", "varying-length"]
    for transforms in [], [RandomCaption()], [RandomCaption(), DropCaption(0.5)], [DropCaption(1)]:
        batches = list(Loader(out, batch_size=3, fields=FIELDS, transforms=transforms))
        assert len(batches) == 4
        for batch in batches:
            check_batch(batch, length)


def test_needs_follow_what_a_version_holds(captioned, tmp_path):
    out = tmp_path / "out"
    assert shardwriter.build(captioned, out, size=16).needs == []
    shardwriter.add(out, encoders=[Letters()])
    assert shardwriter.info(out).needs == ["bfloat16", "varying-length"]
    check_batch(next(iter(Loader(out, batch_size=12, fields=FIELDS, transforms=[DropCaption(0.5)]))))

    assert shardwriter.build(out, tmp_path / "copy").needs == ["bfloat16", "varying-length"]
    check_batch(next(iter(Loader(tmp_path / "copy", batch_size=12, fields=FIELDS, transforms=[DropCaption(0.5)]))))

    shardwriter.add(out, drop=["states", "attended"])
    assert shardwriter.info(out).needs == []


def test_encode_gives_floats():
    [fields] = encode(Letters(), [["a", "abc"]])
    assert fields["states"].dtype == np.float32
    assert fields["attended"].sum(axis=1).tolist() == [4, 6]
    np.testing.assert_allclose(fields["states"][1], states_of("abc"), rtol=2**-8)
