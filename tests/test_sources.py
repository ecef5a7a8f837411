"""WebDataset shards, LMDB, CIFAR, MNIST, Parquet, Hugging Face datasets and a user's own source."""

import gzip
import os
import pickle
import struct

import datasets
import lmdb
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from helpers import build, column, distance, encoded, jpeg, picture, rejects, stored, tarred, write, zipped
from PIL import PngImagePlugin

from shardwriter.errors import BuildError, OptionError
from shardwriter.loaders import Dataset
from shardwriter.sources import Content, Record, Source


@pytest.fixture
def shards(tmp_path):
    """As img2dataset writes them, with keys that repeat from shard to shard."""
    folder = write(tmp_path / "laion", {"00000.parquet": b"PAR1", "00000_stats.json": "{}"})
    for shard in range(3):
        with webdataset.TarWriter(f"{folder}/{shard:05d}.tar") as tar:
            for n in range(4):
                about = {"key": str(n), "status": "success", "url": "u", "exif": '{"GPS": 1}', "score": n / 2}
                about |= {"caption": f"text {shard} {n}", "original_width": 640, "original_height": 480}
                sample = {"jpg": jpeg(n), "txt": about["caption"], "json": about, "cls": n, "depth.npy": np.full(2, n)}
                tar.write({"__key__": str(n), **sample})
    return folder


@pytest.mark.parametrize(("pattern", "count"), [("", 3), ("*.tar", 3), ("{00001..00002}.tar", 2), ("00001.tar", 1)])
def test_webdataset_shards(shards, out, pattern, count):
    manifest = build(f"{shards}/{pattern}", out)
    assert manifest.samples == 4 * count
    assert manifest.sources["laion"].startswith(f"WebDataset of {count} shard")
    sample = stored(out)["00001.tar/3.jpg"]
    assert (sample["caption"], sample["label"], sample["depth"].tolist()) == ("text 1 3", 3, [3, 3])
    assert (sample["original_width"], sample["width"], sample["metadata"]) == (640, 64, {"score": 1.5, "url": "u"})
    assert b"GPS" not in sample["raw"]["json"]


def test_a_damaged_or_missing_shard_is_never_passed_over(shards, out):
    with pytest.raises(OptionError, match=r"00003\.tar does not exist"):
        build(f"{shards}/{{00000..00003}}.tar", out)
    os.truncate(shards / "00001.tar", 14_000)
    assert 8 <= build(shards, out).samples < 12
    assert rejects(out)["00001.tar"]["reason"] == "damaged shard"


def test_shards_on_s3_with_other_credentials_than_the_destination(s3, shards, out):
    s3.fs.put(str(shards), f"{s3.url}/laion", recursive=True)
    build(shards, out)
    # The destination's options would fail for the source.
    build(
        f"{s3.url}/laion/*.tar",
        f"memory://{s3.url[5:]}",
        storage_options={"nonsense": 1},
        source_storage_options={"key": "the-key", "secret": "the-secret"},
    )
    assert [sample["key"] for sample in Dataset(f"memory://{s3.url[5:]}")] == [sample["key"] for sample in Dataset(out)]


def test_real_shards(corpus, tmp_path, out):
    assert build(corpus / "wds/clip_retrieval", out).samples == 11
    assert build(corpus / "wds/webdataset/sample.tgz", tmp_path / "mnist").sources == {
        "webdataset": "WebDataset of 1 shard"
    }
    assert min(column(tmp_path / "mnist", "label").values()) >= 0
    with pytest.raises(BuildError, match="no images"):
        build(corpus / "wds/webdataset/mpdata.tar", tmp_path / "none")


def test_lmdb(tmp_path, out):
    with lmdb.open(str(tmp_path / "church_lmdb")) as database, database.begin(write=True) as writing:
        writing.put(b"abc", encoded(picture(0), "WEBP", lossless=True))
        writing.put(b"\xff\0", encoded(picture(1), "PNG"))
    assert build(tmp_path / "church_lmdb", out).sources == {"church_lmdb": "LMDB"}
    assert [distance(column(out, "image")[key], picture(n)) for n, key in enumerate(["abc", "0xff00"])] == [0, 0]


def test_a_real_lmdb_and_a_remote_one(corpus, s3, out):
    assert build(corpus / "lmdb/gt.lmdb", out).samples == 2
    s3.fs.put(str(corpus / "lmdb/lq.lmdb"), f"{s3.url}/lq.lmdb", recursive=True)
    with pytest.raises(OptionError, match="local path"):
        build(f"{s3.url}/lq.lmdb", out.with_name("other"))


def cifar_batch(seeds, protocol, **labels):
    rows = [np.asarray(picture(seed, (32, 32))).transpose(2, 0, 1).ravel() for seed in seeds]
    return pickle.dumps({b"data": np.stack(rows)} | {name.encode(): value for name, value in labels.items()}, protocol)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_10(tmp_path, out, protocol):
    files = {
        "cifar-10-batches-py/data_batch_2": cifar_batch([2], protocol, labels=[0]),
        "cifar-10-batches-py/test_batch": cifar_batch([3], protocol, labels=[1]),
        "cifar-10-batches-py/batches.meta": pickle.dumps({b"label_names": [b"plane", b"car"]}, protocol),
        "cifar-10-batches-py/data_batch_1": cifar_batch([0, 1], protocol, labels=[1, 0]),
    }
    manifest = build(write(tmp_path, {"c.tar.gz": tarred(files, "gz")}) / "c.tar.gz", out)
    assert (manifest.sources, manifest.class_names) == ({"c": "CIFAR-10, split train"}, ["plane", "car"])
    assert column(out, "label") == {"data_batch_1/00000": 1, "data_batch_1/00001": 0, "data_batch_2/00000": 0}
    assert distance(column(out, "image")["data_batch_2/00000"], picture(2, (32, 32))) == 0
    build(write(tmp_path / "unpacked", files), tmp_path / "test", split="test")
    assert column(tmp_path / "test", "label") == {"test_batch/00000": 1}


def test_cifar_100_and_a_pickle_that_would_run_code(tmp_path, out):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    meta = pickle.dumps({b"fine_label_names": [b"apple", b"fish"], b"coarse_label_names": [b"food"]})
    source = write(tmp_path / "c100", {"train": cifar_batch([0], 2, fine_labels=[1], coarse_labels=[0]), "meta": meta})
    assert build(source, out).sources == {"c100": "CIFAR-100, split train"}
    assert Dataset(out)[0]["label_name"] == "fish"
    with pytest.raises(BuildError, match="refused"):
        build(write(source, {"train": pickle.dumps({b"data": Hostile()})}), tmp_path / "other")
    assert not (tmp_path / "ran").exists()


def test_mnist_is_padded_to_32(tmp_path, out):
    digits = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 0x803, 3, 28, 28) + digits.tobytes()),
        "train-labels-idx1-ubyte": struct.pack(">2I", 0x801, 3) + bytes([7, 0, 4]),
        "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 1, 28, 28) + digits[0].tobytes(),
    }
    assert build(write(tmp_path / "mnist", files), out).sources == {"mnist": "MNIST, split train"}
    assert column(out, "label") == {"train/000000": 7, "train/000001": 0, "train/000002": 4}
    assert np.array_equal(column(out, "image")["train/000002"], np.pad(digits[2], 2))


def test_real_mnist(corpus, out):
    assert build(corpus / "mnist/t10k-images-idx3-ubyte.gz", out, limit=3).sources == {"mnist": "MNIST, split test"}
    assert [label for _, label in sorted(column(out, "label").items())] == [7, 2, 1]


@pytest.fixture
def hugging_face():
    features = {"image": datasets.Image(), "text": datasets.Value("string"), "score": datasets.Value("float64")}
    features = datasets.Features(features | {"label": datasets.ClassLabel(names=["zebra", "ant"])})

    def split(seeds):
        rows = [
            {"image": {"bytes": jpeg(n), "path": None}, "text": f"row {n}", "score": n / 2, "label": n % 2}
            for n in seeds
        ]
        return datasets.Dataset.from_list(rows, features)

    return datasets.DatasetDict(train=split(range(5)), validation=split([9]))


@pytest.mark.parametrize("form", ["dict", "dataset", "streamed", "saved", "parquet"])
def test_hugging_face_datasets(hugging_face, tmp_path, out, form):
    source = {
        "dict": hugging_face,
        "dataset": hugging_face["train"],
        "streamed": hugging_face["train"].to_iterable_dataset(),
    }.get(form, tmp_path / "repo")
    if form == "saved":
        hugging_face.save_to_disk(source)
    if form == "parquet":
        for name, split in hugging_face.items():
            split.to_parquet(source / "data" / f"{name}-00000-of-00001.parquet", batch_size=2)
    assert build(source, out).class_names == ["zebra", "ant"]
    found = {s["caption"]: (s["raw"]["jpg"], s["label"], s["metadata"]) for s in stored(out).values()}
    assert found == {f"row {n}": (jpeg(n), n % 2, {"score": n / 2}) for n in range(5)}
    if form not in ("dataset", "streamed"):
        assert "split validation" in next(iter(build(source, tmp_path / "val", split="val").sources.values()))


def test_parquet_columns(tmp_path, out):
    table = pyarrow.table({"left": [jpeg(0), None], "right": [jpeg(1), jpeg(2)], "TEXT": ["a", "b"]})
    pyarrow.parquet.write_table(table, tmp_path / "rows")
    with pytest.raises(OptionError, match=r"several image columns.*--image-column"):
        build(tmp_path / "rows", out)
    build(tmp_path / "rows", out, image_column="left")
    assert column(out, "caption") == {"rows/0": "a"}
    assert Dataset(out)[0]["right"] == jpeg(1)
    assert list(rejects(out)) == ["rows/1"]


def test_a_png_text_chunk_is_the_caption(tmp_path, out):
    info = PngImagePlugin.PngInfo()
    info.add_text("tags", "1girl, 猫")
    info.add_text("parameters", "a prompt", zip=True)
    source = write(
        tmp_path / "in", {"a.png": encoded(picture(0), "PNG", pnginfo=info), "b.png": picture(1), "c.png": picture(2)}
    )
    build(source, out)
    assert column(out, "caption") == {"a.png": "1girl, 猫", "b.png": "", "c.png": ""}
    manifest = build(source, tmp_path / "other", png_key="parameters", skip_uncaptioned=True)
    assert (column(tmp_path / "other", "caption"), manifest.rejects) == ({"a.png": "a prompt"}, {"no caption": 2})


def test_a_source_of_ones_own_beside_others(photos, shards, out):
    class Squares(Source):
        def records(self):
            return [Record(str(n), "v1", lambda n=n: Content(jpeg(n), [f"square {n}"])) for n in range(2)]

    manifest = build([Squares("squares"), photos, shards], out, size=32, drop="depth")
    assert (manifest.samples, list(manifest.sources)) == (26, ["squares", "photos", "laion"])
    assert column(out, "caption")["1"] == "square 1"


def test_a_file_of_no_known_kind_is_named(tmp_path, out):
    with pytest.raises(OptionError, match="--captions"):
        build(write(tmp_path, {"list.csv": "a,b"}) / "list.csv", out)
    with pytest.raises(OptionError, match="nothing of --source-type lmdb"):
        build(tmp_path, out, source_type="lmdb")


def test_a_self_extracting_zip_is_told_how_to_be_read(tmp_path, out):
    archive = write(tmp_path, {"sfx.zip": b"#!/bin/sh\nexit\n" + zipped({"a.jpg": jpeg(0)})}) / "sfx.zip"
    with pytest.raises(OptionError, match="pass --source-type zip"):
        build(archive, out)
    assert build(archive, out, source_type="zip").samples == 1


def test_shards_beside_a_test_shard_are_for_training_and_a_damaged_first_one_is_a_reject(shards, out):
    (shards / "00002.tar").rename(shards / "test.tar")
    (shards / "0.tar").touch()
    manifest = build(shards, out)
    assert (manifest.samples, manifest.notes["shards outside the split train"], list(rejects(out))) == (8, 1, ["0.tar"])


def test_parquet_splits_number_their_classes_alike(tmp_path, out):
    for name, classes in (("train", ["dog", "cat"]), ("test", ["dog", "ant"])):
        pyarrow.parquet.write_table(
            pyarrow.table({"image": [jpeg(0)] * 2, "label": classes}),
            write(tmp_path / "in", {"README": ""}) / f"{name}.parquet",
        )
    for split in ("train", "test"):
        assert build(tmp_path / "in", out / split, split=split).class_names == ["ant", "cat", "dog"]
    assert "label" not in build(tmp_path / "in", out / "none", labels="none").fields


def test_a_column_that_gives_nothing_is_a_slip(shards, out):
    for option in ({"caption_column": "promt"}, {"drop": "dept"}):
        with pytest.raises(OptionError, match=next(iter(option.values()))):
            build(shards, out, **option)
