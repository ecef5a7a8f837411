"""Datasets and indexes of format 1 take every change, and keep their tars.

`data/unfinished-1.zip` has an index that the first release made, and three datasets whose update of one caption was
killed: by that release just before and just after its manifest, and by a later one that kept an undo file. Never write
it again with later code.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import Counting, build, column, is_whole, jpeg, photo_folder, plain, rejects, tarred, tree, write

import shardwriter
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders import Dataset, Loader

DATA = Path(__file__).with_name("data")


@pytest.fixture
def old(tmp_path):
    folder = tmp_path / "old"
    shutil.unpack_archive(DATA / "unfinished-1.zip", folder)
    for path in (*folder.glob("photos/*"), *folder.glob("indexed/*.tar")):
        os.utime(path, (0, 0))
    return folder


def test_format_1_is_version_1_and_keeps_its_checksum(cli):
    stored = (DATA / "format-1/manifest.json").read_text()
    manifest = shardwriter.info(DATA / "format-1")
    assert (manifest.dataset_version, manifest.checksum) == (1, json.loads(stored)["checksum"])
    assert manifest.to_text() == stored
    assert json.loads(cli("info", DATA / "format-1", "--json").out)["dataset_version"] == 1


def test_add_migrates_it_and_rewrites_no_tar(cli, out):
    shutil.copytree(DATA / "format-1", out)
    before, loader = tree(out), Loader(out, 2)
    expected = plain(Loader(out, 2))
    shardwriter.add(out, encoders=[Counting()], quiet=True)

    after = tree(out)
    assert [name for name in before if after[name] != before[name]] == ["manifest.json"]
    assert after["versions/000001.json"] == before["manifest.json"]
    assert plain(loader) == plain(Loader(out, 2, version=1)) == expected
    assert sorted(sample["mean"].tolist() for sample in Dataset(out, fields=["mean"])) == [
        [50 * n, 100, 200] for n in range(3)
    ]
    assert "1  written by an earlier release\n        2  add: mean added\n" in cli("info", out).out
    assert is_whole(out)
    shardwriter.clean(out)
    assert is_whole(out)


def test_its_sources_are_still_known_after_an_add(old):
    out = old / "killed-after-manifest"
    shardwriter.add(out, encoders=[Counting()], quiet=True)
    assert build(old / "photos", out, shard_samples=3, max_rejects=1).dataset_version == 2
    assert is_whole(out)


def test_an_append_and_an_update_migrate_it(old, tmp_path):
    out, more = old / "killed-after-manifest", photo_folder(tmp_path / "more", 2, start=20)
    expected = plain(Loader(out, 2))
    assert build(more, out, append=True).dataset_version == 2
    assert sorted(rejects(out)) == ["bad.jpg", "worse.jpg"]
    write(old / "photos", {"2.txt": "edited too"})
    assert build([old / "photos", more], out, update=True, max_rejects=1).dataset_version == 3
    assert column(out, "caption")["2.jpg"] == "edited too"
    assert plain(Loader(out, 2, version=1)) == expected
    assert is_whole(out)


@pytest.mark.parametrize("name", ["before-manifest", "before-manifest-with-undo", "after-manifest"])
def test_an_update_that_format_1_left_unfinished_is_finished(old, name):
    out = old / f"killed-{name}"
    build(old / "photos", out, update=True, max_rejects=1)
    assert sorted(column(out, "caption").values()) == ["colour 0", "colour 2", "colour 3", "edited"]
    assert sorted(rejects(out)) == ["bad.jpg", "worse.jpg"]
    assert is_whole(out)
    assert not [name for name in tree(out) if "undo" in name or "changing" in name or name.endswith(".unfinished")]


def test_an_append_keeps_the_rejects_that_a_killed_update_overwrote(old, tmp_path):
    out = old / "killed-before-manifest-with-undo"
    assert build(photo_folder(tmp_path / "more", 1), out, append=True).samples == 5
    assert list(rejects(out)) == ["bad.jpg"]
    assert is_whole(out)


def test_an_index_of_the_first_release_takes_add_and_update(old):
    shards = old / "indexed"
    first = tree(shards / ".shardwriter")
    expected = plain(Loader(shards, 2))
    assert shardwriter.index(shards).dataset_version == 1
    shardwriter.add(shards, encoders=[Counting()], quiet=True)
    write(shards, {"00002.tar": tarred({"4.jpg": jpeg(4, (16, 16)), "4.txt": "new"})})
    with pytest.raises(shardwriter.ShardwriterError, match="mean"):  # The new samples need the encoder.
        shardwriter.index(shards, update=True)
    shardwriter.add(shards, drop="mean", quiet=True)
    assert shardwriter.index(shards, update=True).samples == 5

    assert [StoredDataset.open(shards, version=number).manifest.samples for number in (1, 2, 3, 4)] == [4, 4, 4, 5]
    assert all(tree(shards / ".shardwriter")[name] == data for name, data in first.items() if name.endswith(".index"))
    assert plain(Loader(shards, 2, version=1)) == expected
    assert is_whole(shards)
