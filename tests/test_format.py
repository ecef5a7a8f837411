"""What is stored, as the standard library and the stock webdataset package see it."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from braceexpand import braceexpand
from helpers import members, stored

from shardwriter.errors import DamagedError, DatasetError, Rejected
from shardwriter.format import tar
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.names import brace_pattern, sample_key, shard_name
from shardwriter.format.npy import from_npy, to_npy
from shardwriter.loaders import Dataset, DropCaption, Loader, RandomFlip

ARRAYS = ("latent", "latent_flip", "clip_image", "clip_text")


def test_webdataset_decodes_every_member(full):
    pattern = json.loads((full / "manifest.json").read_text())["pattern"]
    samples = list(webdataset.WebDataset(f"{full}/{pattern}", shardshuffle=False).decode("rgb8"))
    expected = {sample["key"]: sample for sample in stored(full).values()}
    assert len(samples) == len(expected) == 45
    for sample in samples:
        ours = expected[sample["__key__"]]
        assert {name for name in sample if not name.startswith("__")} == {"png", "txt", "cls", "json"} | {
            f"{name}.npy" for name in ARRAYS
        }
        assert np.array_equal(sample["png"], ours["image"])
        assert (sample["txt"], sample["cls"]) == (sample["json"]["captions"][0], -1)
        assert all(sample[f"{name}.npy"].dtype == np.float16 for name in ARRAYS)
        assert sample["clip_text.npy"].shape == (len(ours["captions"]), 16)


def test_headers_are_those_that_tarfile_writes():
    for name, size in (("a.jpg", 0), ("f" * 24 + ".latent_flip.npy", 123_456), ("z" * 99, 8**11 - 1)):
        info = tarfile.TarInfo(name)
        info.size = size
        theirs = tarfile.TarInfo.frombuf(info.tobuf(tarfile.USTAR_FORMAT), "utf-8", "strict").get_info()
        ours = tarfile.TarInfo.frombuf(tar.header(name, size), "utf-8", "strict").get_info()
        assert ours | {"chksum": 0} == theirs | {"chksum": 0}


def test_indexes_table_and_sizes_agree_with_the_tars(full):
    dataset, everything = StoredDataset.open(full), members(full)
    sizes = json.loads((full / "sizes.json").read_text())
    assert list(sizes) == [path.name for path in sorted(full.glob("*.tar"))]
    for shard, (name, count) in enumerate(sizes.items()):
        index = dataset.index(shard)
        assert len(index.rows) == count
        assert dataset.table.shards["size"][shard] == (full / name).stat().st_size
        by_bucket = np.repeat(dataset.table.buckets, dataset.table.counts[shard], axis=0)
        assert index.rows[["width", "height"]].tolist() == [tuple(size) for size in by_bucket]
        for row in range(count):
            sample = index.read_sample(dataset.shards, row)
            assert sample.members == everything[sample.key]


def test_keys_are_pinned():
    assert (
        sample_key("photos", "a/cafe\u0301.jpg")
        == sample_key("photos", "a/caf\u00e9.jpg")
        == "aed42cfa538c0e0244f9a9ee"
    )


@pytest.mark.parametrize("numbers", [[0], [0, 1, 2], [0, 2], [1, 2, 5, 7, 8, 9]])
def test_the_pattern_names_exactly_the_shards(numbers):
    assert list(braceexpand(brace_pattern(numbers))) == [shard_name(number) for number in numbers]


@pytest.mark.parametrize("array", [np.zeros(()), np.zeros((0, 4), "f2"), np.arange(6).reshape(2, 3).T, np.array(["é"])])
def test_arrays_are_what_numpy_reads(array):
    assert np.array_equal(np.load(io.BytesIO(to_npy(array))), array)
    assert np.array_equal(from_npy(to_npy(array)), array)


def npy_file(descr="'<f4'", shape="(2,)", values=bytes(8)):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + values


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b"", "not an npy file"),
        (b"<html>404</html>", "not an npy file"),
        (npy_file(values=bytes(7)), "too few"),
        (npy_file(shape="(-1,)"), "not an npy file"),
        (npy_file(shape="(2,"), "not an npy file"),
        (npy_file(descr="'|O'", values=bytes(16)), "pickled"),
        (npy_file(descr="'2i2'"), "no array has"),
        (npy_file(descr="'V0'"), "no array has"),
    ],
)
def test_a_bad_array_is_rejected_with_the_cause(data, told):
    assert from_npy(npy_file()).tolist() == [0, 0]
    with pytest.raises(Rejected, match=told):
        from_npy(data)


@pytest.mark.parametrize("pattern", ["manifest.json", "table-*", "shard-000001.index"])
def test_damage_outside_the_tars_is_noticed(full, out, pattern):
    path = next(shutil.copytree(full, out).glob(pattern))
    path.write_bytes(
        path.read_bytes().replace(b"a", b"b", 3)[:-1]
        if "manifest" not in pattern
        else path.read_bytes().replace(b"45", b"44")
    )
    with pytest.raises(DamagedError, match=path.name):
        list(Loader(out, 4))


def test_a_newer_version_is_refused(full, out):
    path = shutil.copytree(full, out) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(DatasetError, match=r"version 99.*upgrade"):
        Loader(out)


def test_a_dataset_of_version_1_opens_whole(cli):
    """The fixture was written by the first release. Never regenerate it."""
    fixture = Path(__file__).with_name("data") / "format-1"
    assert cli("verify", fixture).status == 0
    fields = ["image", "caption", "captions", "label_name", "depth", "score", "latent", "clip_text", "source"]
    samples = sorted(Dataset(fixture, fields=fields), key=lambda sample: sample["source"])
    assert [tuple(sample["image"].shape) for sample in samples] == [(3, 16, 16), (3, 8, 32), (3, 16, 16)]
    assert [sample["image"][:, 0, 0].tolist() for sample in samples] == [[50 * n, 100, 200] for n in range(3)]
    assert [sample["captions"] for sample in samples] == [[f"colour {n}", "second"] for n in range(3)]
    assert [(one["label_name"], one["score"], one["depth"].tolist()) for one in samples] == [
        ("ab"[n % 2], n / 2, [n, n]) for n in range(3)
    ]
    assert [(*sample["latent"].shape, *sample["clip_text"].shape) for sample in samples[:2]] == [
        (4, 2, 2, 16),
        (4, 1, 4, 16),
    ]
    loader = Loader(fixture, 2, where="score > 0", transforms=[RandomFlip(), DropCaption()])
    assert sorted(source for batch in loader for source in batch["source"]) == ["1", "2"]
