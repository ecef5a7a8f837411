"""Starting with a selection, and a Dataset's look-ups by key and by position, read little of the dataset."""

import os
import shutil

import numpy as np
import pytest
from helpers import build, jpeg, photo_folder, plain
from servers import Server

from shardwriter.errors import DamagedError
from shardwriter.format import key_hashes
from shardwriter.loaders import Dataset, Loader
from shardwriter.loaders.io import index_cache

SAMPLES, SHARD_SAMPLES = 1200, 100


def items(numbers):
    image = jpeg(0, (8, 8))
    return ({"image": image, "caption": str(n), "label": n % 7, "score": n} for n in numbers)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random") / "data"
    build(items(range(SAMPLES)), folder, shard_samples=SHARD_SAMPLES)
    return folder


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def http(data):
    with Server(data.parent) as server:
        yield server


@pytest.fixture
def little_room(monkeypatch):
    """The rows of one shard are all that is held."""
    monkeypatch.setattr(index_cache, "GROUPS_HELD", 0)


def every_sample(data, **keywords):
    dataset = Dataset(data, fields=["caption"], **keywords)
    return dataset.__getitems__(range(len(dataset)))


@pytest.mark.parametrize("selection", [{"where": "score >= 600.5 and label < 3"}, {"split": "val"}])
def test_a_start_with_a_selection_reads_a_few_bytes_a_sample(http, selection):
    Loader(f"{http.url}/data")
    without = http.sent.total()
    http.sent.clear()
    Loader(f"{http.url}/data", **selection)
    assert http.sent.total() - without <= 16 * SAMPLES


def test_a_look_up_by_key_reads_one_index_or_a_few(data, http):
    sample = every_sample(data)[777]
    dataset = Dataset(f"{http.url}/data", fields=["caption"])
    http.requests.clear()
    assert dataset[sample["key"]] == sample
    assert http.requests[".index"] <= 3
    assert http.sent[".keys"] <= 5 * SAMPLES


@pytest.mark.parametrize("fault", ["none", "missing", "damaged", "colliding"])
def test_every_key_is_found(data, fault, monkeypatch):
    monkeypatch.setattr(key_hashes, "SCANS_BEFORE_SORTING", 5)
    monkeypatch.setattr(key_hashes, "_PIECE_SAMPLES", 300)
    files = list(data.glob("keys/*"))
    assert files
    for file in files:
        if fault == "damaged":
            file.write_bytes(file.read_bytes()[::-1])
        elif fault != "none":
            file.unlink()
    if fault == "colliding":
        monkeypatch.setattr(key_hashes, "checksum", lambda data: sum(data[:1]))
    dataset, samples = Dataset(data, fields=["caption"]), every_sample(data)[::97]
    assert [dataset[sample["key"]] for sample in samples] == samples
    for unknown in ("", "0" * 24, "é\udc80"):
        with pytest.raises(KeyError, match="no sample has the key"):
            dataset[unknown]


def test_a_key_is_found_only_within_the_selection(data):
    dataset = Dataset(data, fields=["caption"], where="label == 3")
    for sample in every_sample(data)[::31]:
        if int(sample["caption"]) % 7 == 3:
            assert dataset[sample["key"]] == sample
        else:
            with pytest.raises(KeyError):
                dataset[sample["key"]]


def test_an_append_leaves_the_key_files_of_earlier_runs(tmp_path, out, monkeypatch):
    monkeypatch.setattr(key_hashes, "RUN_SAMPLES", 20)
    monkeypatch.setattr(key_hashes, "LEAST_SAMPLES", 1)
    build(photo_folder(tmp_path / "first", 200), out, size=8, shard_samples=10)
    before = {file: file.stat().st_mtime_ns for file in out.glob("keys/*")}
    build(photo_folder(tmp_path / "second", 5), out, append=True)
    after = {file: file.stat().st_mtime_ns for file in out.glob("keys/*")}
    assert len(before) > 3
    assert len(after.items() - before.items()) == 1
    dataset = Dataset(out, fields=["caption"])
    assert all(dataset[sample["key"]] == sample for sample in every_sample(out))


@pytest.mark.parametrize("selection", [{}, {"split": "train", "val_share": 0.3}])
def test_shuffled_reads_take_single_rows_once_the_indexes_do_not_fit(data, http, request, selection):
    keywords = {"fields": ["caption", "label"], **selection}
    held = Dataset(data, **keywords)
    request.getfixturevalue("little_room")
    dataset = Dataset(f"{http.url}/data", **keywords)
    dataset.__getitems__(range(0, len(dataset), 20))  # It has now seen every shard.
    http.sent.clear()
    numbers = [*np.random.default_rng(0).integers(len(dataset), size=30).tolist(), 0, -1]
    for some in np.array_split(numbers, 4):
        assert plain(dataset.__getitems__(some)) == plain(held.__getitems__(some))
    index_bytes = (data / "shard-000000.index").stat().st_size
    assert http.sent[".index"] < len(numbers) * index_bytes / 5


def test_damage_to_a_single_row_is_detected(data, little_room):
    dataset = Dataset(data, fields=["label"])
    key = dataset[5]["key"]
    dataset[-1]
    index = data / "shard-000000.index"
    index.write_bytes(index.read_bytes().replace(key.encode(), key[::-1].encode()))
    with pytest.raises(DamagedError, match=r"shard-000000\.index is damaged"):
        dataset[5]


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="only Linux tells whether a read would wait")
def test_a_cold_disk_is_asked_for_a_whole_batch_at_once(original, monkeypatch):
    def would_wait(*arguments):
        raise BlockingIOError

    asked = []
    monkeypatch.setattr(os, "preadv", would_wait)
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, offset, size, advice: asked.append(size))
    samples = Dataset(original, fields=["caption"]).__getitems__(range(0, SAMPLES, 50))
    assert len(asked) == len(samples) == 24
