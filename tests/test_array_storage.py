"""Fields that are stored as bfloat16 or without their padding, from toy encoders."""

import io
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import jpeg, rejects

import shardwriter
from shardwriter.encoders import Encoder, encode
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.array_storage import from_bfloat16_bits, to_bfloat16_bits
from shardwriter.loaders import Dataset, DropCaption, Loader, RandomCaption, Rename
from shardwriter.loaders.runtime import prefetch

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


RANDOM = [RandomCaption(), DropCaption(0.4)]


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(("text_padding", "length"), [("max_length", LENGTH), ("longest", None)])
def test_a_mix_is_padded_as_asked(captioned, tmp_path, text_padding, length, processes):
    out, other = build(captioned), tmp_path / "other"
    shardwriter.build(captioned, other, size=24)
    shardwriter.add(other, encoders=[Letters()])
    keywords = {"fields": FIELDS, "transforms": RANDOM, "text_padding": text_padding, "processes": processes}
    batches = list(Loader([out, other], 3, device="cpu", **keywords))
    assert len(batches) == 8
    for batch in batches:
        check_batch(batch, length)


@pytest.mark.parametrize("transforms", [[], [*RANDOM, Rename(states="renamed")]])
@pytest.mark.parametrize(("text_padding", "length"), [("max_length", LENGTH), ("longest", None)])
def test_torch_collates_the_samples_of_a_dataset(captioned, text_padding, length, transforms):
    dataset = Dataset(build(captioned), fields=FIELDS, transforms=transforms, text_padding=text_padding)
    for batch in torch.utils.data.DataLoader(dataset, batch_size=4):
        check_batch({"states": batch.get("renamed"), **batch}, length)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("text_padding", "length"), [("max_length", LENGTH), ("longest", None)])
def test_a_function_gets_bfloat16_and_captions_can_be_dropped_after_it(captioned, text_padding, length, dtype):
    def cast(sample):
        assert sample["states"].dtype == torch.bfloat16
        return {**sample, "states": sample["states"].to(dtype)}

    transforms = [cast, DropCaption(0.5)]
    for batch in Loader(build(captioned), 4, fields=FIELDS, transforms=transforms, text_padding=text_padding):
        assert batch["states"].dtype == dtype
        check_batch({**batch, "states": batch["states"].bfloat16()}, length)


class Giving(Encoder):
    name, fields, reads = "value", ("value",), "captions"

    def __init__(self, function, **identity):
        self.function, self.identity = function, identity

    def encode(self, prepared):
        return [{"value": self.function(item)} for item in prepared]


def padded(axis=0, length=LENGTH):
    return {"value": {"axis": axis, "length": length}}


BFLOAT16 = {"value": "bfloat16"}


def test_a_later_axis_is_padded_and_the_empty_caption_may_have_no_length(captioned):
    encoder = Giving(lambda captions: [np.ones((3, len(one), 2)) for one in captions], padded=padded(axis=1))
    out = build(captioned, encoder)
    assert shardwriter.info(out).needs == ["varying-length"]
    for transforms in RANDOM, [DropCaption(1)]:
        for text_padding in "max_length", "longest":
            [batch] = Loader(out, 12, fields=["caption", "value"], transforms=transforms, text_padding=text_padding)
            lengths = list(map(len, batch["caption"]))
            assert batch["value"].shape == (12, 3, max(lengths) if text_padding == "longest" else LENGTH, 2)
            assert batch["value"].sum(dim=(1, 2, 3)).tolist() == [6 * length for length in lengths]


@pytest.mark.parametrize("identity", [{}, {"padded": padded()}])
def test_an_encoder_of_pixels_may_declare_the_same(captioned, identity):
    encoder = Giving(lambda pixels: np.full(5, 2.0**20), dtypes=BFLOAT16, **identity)
    encoder.reads = "pixels"
    [batch] = Loader(build(captioned, encoder), 12)
    assert batch["value"].dtype == torch.bfloat16
    assert batch["value"][3].tolist() == [2**20] * 5 + [0] * (LENGTH - 5 if identity else 0)


@pytest.mark.parametrize(
    ("row", "identity", "problem"),
    [
        (np.ones(LENGTH + 1), {"padded": padded()}, "the length 41, and declares that it is padded to 40"),
        (np.ones(3), {"padded": padded(axis=1)}, "arrays that have that axis"),
        (np.ones(3), {"padded": padded(axis=-1)}, "counted from 0"),
        (np.ones(3, int), {"padded": padded(), "dtypes": BFLOAT16}, "must give floats, not int64"),
    ],
)
def test_an_encoder_is_held_to_what_it_declares(row, identity, problem):
    with pytest.raises(BuildError, match=problem):
        encode(Giving(lambda captions: [row], **identity), [["a"]])


@pytest.mark.parametrize(
    ("bad", "identity", "cause"),
    [
        (np.float32("nan"), {"dtypes": BFLOAT16}, "holds NaN"),
        (np.float32("-inf"), {"dtypes": BFLOAT16}, "too large"),
        (np.float16("inf"), {}, "float16, which ends at 65,504"),
    ],
)
def test_what_is_not_finite_is_never_stored_or_given_in_silence(captioned, caplog, bad, identity, cause):
    encoder = Giving(lambda captions: np.array([bad if one in ("x", "") else 1 for one in captions], bad.dtype))
    encoder.identity = identity
    out = build(captioned, encoder)
    assert list(rejects(out)) == ["0.jpg"]
    assert cause in rejects(out)["0.jpg"]["detail"]
    with pytest.raises(OptionError, match="NaN or infinity for the empty prompt"):
        Loader(out, 2, transforms=[DropCaption()])
    caplog.clear()
    encode(encoder, [["x"]])
    assert cause in caplog.text


def test_the_padding_counts_towards_the_loaders_memory(captioned, monkeypatch):
    length = 4 << 20
    monkeypatch.setattr(prefetch, "AHEAD_BYTES", length)
    monkeypatch.setattr(prefetch, "TASK_BYTES", length)
    out = build(captioned, Giving(lambda captions: np.ones((len(captions), 1), "u1"), padded=padded(length=length)))
    loader = Loader(out, 1, fields=["value"])
    tracemalloc.start()
    try:
        assert sum(batch["value"].numel() for batch in loader) == 12 * length
        assert tracemalloc.get_traced_memory()[1] < 6 * length
    finally:
        tracemalloc.stop()


def test_other_readers_get_floats(captioned, tmp_path):
    out, added = build(captioned), tmp_path / "added"
    shardwriter.build(captioned, added, size=16)
    shardwriter.add(added, encoders=[Letters()])
    for dataset in out, added:
        shardwriter.export(dataset, dataset.with_suffix(".parquet"), to="parquet")
        table = pq.read_table(dataset.with_suffix(".parquet"))
        assert table.schema.field("states").type.value_type == "float"
        members = {sample["__key__"]: sample["states.npy"] for sample in shardwriter.webdataset(dataset)}
        assert len(table) == len(members) == 12
        for row in table.to_pylist():
            expected = encode(Letters(), [row["captions"]])[0]["states"]
            np.testing.assert_array_equal(np.reshape(row["states"], row["states_shape"]), expected)
            np.testing.assert_array_equal(np.load(io.BytesIO(members[row["key"]])), expected, strict=True)
    with pytest.raises(OptionError, match="in place of rename_files"):
        shardwriter.webdataset(out, rename_files=str)


def test_a_column_is_kept_fresh_and_a_new_empty_caption_leaves_a_state_alone(captioned, tmp_path):
    out = tmp_path / "out"
    shardwriter.build(captioned, out, size=16, shard_samples=5)
    shardwriter.add(out, encoders=[Letters()])
    keywords = {"batch_size": 2, "fields": FIELDS, "transforms": RANDOM}
    order = [batch["key"] for batch in Loader(out, **keywords)]
    loader = Loader(out, **keywords)
    list(islice(loader, 2))
    state = loader.state_dict()

    class WithOtherEmpty(Letters):
        def encode(self, prepared):
            return super().encode([[caption or "nothing" for caption in captions] for captions in prepared])

    table = shardwriter.info(out).table
    shardwriter.add(out, encoders=[WithOtherEmpty(length=50)])
    assert shardwriter.info(out).table != table
    shardwriter.clean(out)
    resumed = Loader(out, text_padding="longest", **keywords)
    resumed.load_state_dict(state)
    assert [batch["key"] for batch in resumed] == order[2:]

    (captioned / "3.txt").write_text("edited")
    assert shardwriter.build(captioned, out, update=True, encoders=[WithOtherEmpty(length=50)]).needs
    [batch] = Loader(out, 12, fields=FIELDS)
    assert "edited" in batch["caption"]
    check_batch(batch, 50)
