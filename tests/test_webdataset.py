"""`shardwriter.webdataset` with the real library. The last test runs the others again on its oldest release."""

import gzip
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds
from added import Describing, add, fields_of
from helpers import build, jpeg, members, photo_folder, tarred, write
from servers import S3_KEY, S3_SECRET, Server
from torch.utils.data import DataLoader

import shardwriter
from shardwriter.errors import DamagedError, DatasetError, NotFoundError, OptionError


@pytest.fixture
def dataset(tmp_path):
    """12 samples in 4 shards, in a folder whose name a shell or a URL parser would take apart."""
    source, folder = photo_folder(tmp_path / "photos", 12), tmp_path / "my {1..2} sets #1" / "out"
    build(source, folder, size=16, shard_samples=3)
    return folder


def keys(samples):
    return [sample["__key__"] for sample in samples]


def test_it_is_a_stock_pipeline_over_the_live_shards(dataset, tmp_path):
    first = (dataset / "shard-000000.tar").read_bytes()
    build(write(tmp_path / "photos", {f"{n:03d}.txt": f"edited {n}" for n in range(12)}), dataset, update=True)
    expected = members(dataset)
    (dataset / "shard-000000.tar").write_bytes(first)  # as a killed update leaves it

    pipeline = shardwriter.webdataset(dataset)
    assert type(pipeline) is wds.WebDataset
    assert [(one["__key__"], one["jpg"]) for one in pipeline] == [(key, one["jpg"]) for key, one in expected.items()]
    pairs = list(pipeline.shuffle(5).decode("pil").to_tuple("jpg", "txt"))
    assert sorted((image.size, text) for image, text in pairs) == sorted(((16, 16), f"edited {n}") for n in range(12))


def test_the_librarys_keywords_are_passed_on(dataset):
    texts = shardwriter.webdataset(dataset, select_files=lambda name: name.endswith(".txt"), shardshuffle=4)
    assert sorted(keys(texts)) == sorted(members(dataset))
    assert not any("jpg" in sample for sample in texts)
    assert len(keys(shardwriter.webdataset(dataset, resampled=True).slice(40))) == 40
    with pytest.raises(TypeError, match="shardshufle"):
        shardwriter.webdataset(dataset, shardshufle=4)


def test_it_survives_an_update_and_a_cleaned_shard_goes_to_the_handler(dataset, tmp_path):
    strict, lenient = shardwriter.webdataset(dataset), shardwriter.webdataset(dataset, handler=wds.ignore_and_continue)
    before = sorted(keys(strict))
    build(write(tmp_path / "photos", {"000.txt": "edited"}), dataset, update=True)
    assert sorted(keys(strict)) == before
    shardwriter.clean(dataset)
    assert len(keys(lenient)) == 9
    with pytest.raises(DatasetError, match="was deleted by `shardwriter clean`"):
        keys(strict)


def test_a_shard_that_is_cut_between_samples_is_an_error_and_is_not_cached(dataset, tmp_path):
    shard = dataset / "shard-000001.tar"
    with tarfile.open(shard) as tar:
        infos = tar.getmembers()
    os.truncate(shard, infos[len(infos) // 3].offset)
    with pytest.raises(DamagedError, match=r"shard-000001\.tar is cut short"):
        keys(shardwriter.webdataset(dataset))
    assert len(keys(shardwriter.webdataset(dataset, handler=wds.ignore_and_continue))) == 9

    cache = tmp_path / "cache"
    cache.mkdir()
    with Server(dataset) as server, pytest.raises(DamagedError, match="cut short"):
        keys(shardwriter.webdataset(server.url, cache_dir=cache))
    assert len(list(cache.iterdir())) == 1


def test_a_worker_may_be_without_a_shard_but_a_rank_may_not(photos, out, monkeypatch):
    assert build(photos, out, size=16, image_format="png").shards == 1
    pairs = shardwriter.webdataset(out).decode("rgb8").to_tuple("jpg;png;webp", "txt")
    assert len(list(DataLoader(pairs, batch_size=None, num_workers=2))) == 12
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(DatasetError, match="rank 1 of 2 got no samples"):
        keys(shardwriter.webdataset(out))
    with pytest.raises(DatasetError, match="rank 1 of 2 got no samples"):
        list(DataLoader(pairs, batch_size=None, num_workers=2))


def test_ranks_take_shards_of_their_own(dataset, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    by_rank = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        by_rank.append(keys(shardwriter.webdataset(dataset)))
    assert list(map(len, by_rank)) == [6, 6]
    assert sorted(by_rank[0] + by_rank[1]) == sorted(members(dataset))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_bucket_with_storage_options_in_a_dataloaders_workers(dataset, s3, monkeypatch, start):
    url = f"{s3.url}/my {{1..2}} sets"
    for file in dataset.glob("*.*"):
        s3.fs.pipe_file(f"{url}/{file.name}", file.read_bytes())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the secret")
    options = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": f"http://127.0.0.1:{s3.port}"}
    pipeline = shardwriter.webdataset(url, storage_options=options).decode("rgb8").to_tuple("__key__", "jpg")
    batches = list(DataLoader(pipeline, batch_size=3, num_workers=2, multiprocessing_context=start))
    assert sorted(key for batch_keys, _ in batches for key in batch_keys) == sorted(members(dataset))
    assert {images.shape for _, images in batches} == {(3, 16, 16, 3)}


@pytest.mark.parametrize("index_apart", [False, True])
def test_indexed_shards_of_other_people(cli, tmp_path, index_apart):
    shards = {f"{name}.tar": tarred({f"{name[-1]}.jpg": jpeg(0)}) for name in ("train/part {a,b}", "train/x", "val/y")}
    folder, index = write(tmp_path / "theirs", shards), tmp_path / "index" if index_apart else None
    assert cli("index", folder, *(["--index", index] if index else [])).status == 0
    assert keys(shardwriter.webdataset(folder, index=index)) == ["}", "x"]


@pytest.mark.parametrize("prefix", ["", "./"])
def test_a_sample_that_was_removed_from_indexed_shards_does_not_come(tmp_path, prefix):
    shards = {f"{shard}.tar": tarred({f"{prefix}{n}.jpg": jpeg(2 * shard + n) for n in range(2)}) for shard in range(2)}
    folder = write(tmp_path / "theirs", shards)
    shardwriter.index(folder)
    shardwriter.remove(folder, ["1/0"])
    assert [sample["jpg"] for sample in shardwriter.webdataset(folder)] == [jpeg(0), jpeg(1), jpeg(3)]
    with pytest.raises(OptionError, match="in place of rename_files="):
        shardwriter.webdataset(folder, rename_files=str.upper)


def change(dataset, folder, on, row):
    """Gives one sample new captions and a score, and every sample an encoder's fields."""
    table = write(folder, {"new.json": json.dumps([{on: row, "caption": ["new", "also"], "score": 0.5}])}) / "new.json"
    add(dataset, table=table, on=on, replace_captions=True, encoders=[Describing()])


def test_it_delivers_what_add_has_stored(dataset, tmp_path):
    change(dataset, tmp_path, "source", "001.jpg")
    expected = fields_of(dataset, "caption", "captions", "colour", "metadata")
    assert expected["001.jpg"]["caption"] == "new"
    with Server(dataset) as server:
        pipeline = pickle.loads(pickle.dumps(shardwriter.webdataset(server.url)))
        samples = {sample["json"]["source"]: sample for sample in pipeline.decode()}
    assert samples.keys() == expected.keys()
    for source, wanted in expected.items():
        sample = samples[source]
        assert (sample["txt"], sample["json"]["captions"]) == (wanted["caption"], wanted["captions"])
        assert sample["json"]["metadata"] == wanted["metadata"]
        assert np.array_equal(sample["colour.npy"], wanted["colour"])

    for sample in shardwriter.webdataset(dataset, select_files=lambda name: name.endswith(".jpg")):
        assert [name for name in sample if not name.startswith("__")] == ["jpg"]


def test_a_lost_part_goes_to_the_handler(dataset, tmp_path):
    change(dataset, tmp_path, "source", "001.jpg")
    next(dataset.glob("columns/*.arrays")).unlink()
    with pytest.raises(NotFoundError, match="columns/"):
        keys(shardwriter.webdataset(dataset))
    assert len(keys(shardwriter.webdataset(dataset, handler=wds.ignore_and_continue))) == 9


@pytest.mark.parametrize("packed", ["", ".gz"])
def test_indexed_shards_get_their_columns_while_they_are_as_indexed(tmp_path, packed):
    def shard(first):
        members = {}
        for n in range(3):
            record = json.dumps({"caption": f"old {n}", "n": n}).encode()
            members |= {f"{n}.jpg": jpeg(first + n), f"{n}.json{packed}": gzip.compress(record) if packed else record}
        return {"a.tar": tarred(members)}

    folder = write(tmp_path / "theirs", shard(0))
    shardwriter.index(folder)
    change(folder, tmp_path, "key", "a/1")
    shardwriter.remove(folder, ["a/2"])
    kept, changed = shardwriter.webdataset(folder).decode()
    assert (kept[f"json{packed}"]["caption"], kept["colour.npy"].shape) == ("old 0", (3,))
    wanted = {"caption": "new", "captions": ["new", "also"], "n": 1, "score": 0.5}
    assert (changed["txt"], wanted.items() <= changed[f"json{packed}"].items()) == ("new", True)

    write(folder, shard(10))
    with pytest.raises(DatasetError, match="has changed since it was indexed"):
        keys(shardwriter.webdataset(folder))


@pytest.mark.parametrize("keywords", [{}, {"select_files": bool}])
def test_a_key_that_comes_again_in_a_shard_gets_no_columns(tmp_path, keywords):
    folder = tmp_path / "theirs"
    folder.mkdir()
    with tarfile.open(folder / "a.tar", "w") as tar:
        for n, key in enumerate("xyxz"):
            tar.add(write(tmp_path / "files", {f"{n}.jpg": jpeg(n)}) / f"{n}.jpg", f"{key}.jpg")
    shardwriter.index(folder)
    change(folder, tmp_path, "key", "a/x")

    def two_passes(count):
        samples = shardwriter.webdataset(folder, resampled=True, **keywords).slice(2 * count)
        return [(sample["jpg"], sample.get("txt"), "colour.npy" in sample) for sample in samples]

    first, second = (jpeg(0), b"new", True), (jpeg(1), None, True)
    assert two_passes(4) == [first, second, (jpeg(2), None, False), (jpeg(3), None, True)] * 2
    shardwriter.remove(folder, ["a/z"])
    assert two_passes(2) == [first, second] * 2


def test_the_cache_keeps_datasets_apart_and_to_its_size(tmp_path):
    served, cache = tmp_path / "served", tmp_path / "cache"
    for start, name in enumerate("ab"):
        build(photo_folder(tmp_path / name, 4, start), served / name, size=16, shard_samples=1)
    expected = {name: list(members(served / name)) for name in "ab"}
    with Server(served) as server:
        with pytest.raises(OptionError, match="create it first"):
            shardwriter.webdataset(f"{server.url}/a", cache_dir=cache)
        write(cache, {"mine.tar": b"not ours to delete"})
        assert keys(shardwriter.webdataset(f"{server.url}/a", cache_dir=cache, cache_size=1)) == expected["a"]
        assert len(list(cache.iterdir())) == 2
        assert (cache / "mine.tar").exists()

        pipelines = {name: shardwriter.webdataset(f"{server.url}/{name}", cache_dir=cache) for name in "ab"}
        assert {name: keys(pipeline) for name, pipeline in pipelines.items()} == expected
        shutil.rmtree(served)
        assert {name: keys(pipeline) for name, pipeline in pipelines.items()} == expected


def test_on_the_oldest_release_that_we_allow(tmp_path, request):
    project = tomllib.loads(Path(__file__).parent.with_name("pyproject.toml").read_text())["project"]
    oldest = re.search(r"webdataset>=([\d.]+)", " ".join(project["dependencies"]))[1]
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", f"webdataset=={oldest}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"not {request.node.name}"]
    command += ["--basetemp", tmp_path / "inner"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()[-3000:]
