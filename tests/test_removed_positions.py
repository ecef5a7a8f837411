"""A key that is only a position, or that two folders of one name share, takes no other picture along when removed."""

import json

import pyarrow as pa
import pytest
from helpers import build, jpeg, tarred, write
from pyarrow import parquet

import shardwriter
from shardwriter.loaders import Dataset


def urls(dataset):
    return sorted(int(sample["url"]) for sample in Dataset(dataset, fields=["url"]))


def remove(dataset, number):
    return shardwriter.remove(dataset, [str(number)], on="url", quiet=True)


def as_parquet(folder, numbers):
    folder.mkdir(exist_ok=True)
    table = pa.table({"image": [jpeg(n) for n in numbers], "url": [str(n) for n in numbers]})
    parquet.write_table(table, folder / "rows.parquet")
    return folder


def as_items(folder, numbers):
    return [{"image": jpeg(n), "url": str(n)} for n in numbers]


def as_shard(folder, numbers):
    files = []
    for at, n in enumerate(numbers):
        files += [(f"{at:04d}.jpg", jpeg(n)), (f"{at:04d}.json", json.dumps({"url": str(n)}))]
    return write(folder, {"a.tar": tarred(files)})


@pytest.mark.parametrize("make", [as_parquet, as_items, as_shard])
def test_the_row_that_moves_up_stays_in(tmp_path, out, make):
    def update(numbers, **options):
        source = make(tmp_path / "source", numbers)
        version = build(source, out, update=True, **options).dataset_version
        assert build(source, out, size=16).dataset_version == build(source, out, update=True).dataset_version == version
        return urls(out)

    source = make(tmp_path / "source", range(5))
    build(source, out, size=16)
    remove(out, 1)
    assert build(source, out, size=16).dataset_version == build(source, out, update=True).dataset_version == 2
    assert update([0, 2, 3, 4]) == [0, 2, 3, 4]
    remove(out, 2)
    assert update([0, 2, 3, 4]) == update([0, 3, 4]) == [0, 3, 4]
    assert update([0, 1, 2, 3, 4]) == update([1, 0, 3, 4, 2]) == [0, 3, 4]
    assert shardwriter.verify(out)


def test_an_append_at_a_removed_position(out):
    build(as_items(None, range(3)), out, size=16)
    remove(out, 0)
    build(as_items(None, [7]), out, append=True)
    assert urls(out) == [1, 2, 7]


def test_a_blanked_row_is_no_reject(out):
    items = as_items(None, range(3))
    build(items, out, size=16)
    remove(out, 0)
    assert not build([{"image": None}, *items[1:]], out, update=True).rejects


def test_a_resized_copy_cannot_tell_and_keeps_the_position_empty(tmp_path, out):
    source = as_parquet(tmp_path / "source", range(3))
    build(source, tmp_path / "first", size=32)
    build(tmp_path / "first", out, size=16)
    remove(out, 1)
    build(source, out, update=True, prune=True)
    assert urls(out) == [0, 2]


def test_indexed_shards_that_were_renumbered(tmp_path, out):
    shards = as_shard(tmp_path / "shards", range(4))
    shardwriter.index(shards)
    remove(shards, 1)
    as_shard(shards, [0, 2, 3, 1])
    build(shards, out, size=16)
    manifest = shardwriter.index(shards, update=True)
    assert urls(shards) == urls(out) == [0, 2, 3] and manifest.notes["samples removed for good"] == 1
    assert shardwriter.index(shards, update=True).dataset_version == manifest.dataset_version
    as_shard(shards, range(4))
    shardwriter.index(shards, update=True)
    assert urls(shards) == [0, 2, 3] and shardwriter.verify(shards)


def from_photos(tmp_path, name, numbers, size=32):
    """A dataset from a folder called photos, where each picture's number is its caption."""
    files = {f"{at}.jpg": jpeg(n) for at, n in enumerate(numbers)}
    captions = {f"{at}.txt": str(n) for at, n in enumerate(numbers)}
    build(write(tmp_path / f"for-{name}" / "photos", files | captions), tmp_path / name, size=size)
    return tmp_path / name


def captions(dataset):
    return sorted(int(sample["caption"]) for sample in Dataset(dataset, fields=["caption"]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_merge_takes_the_namesake_of_a_removed_file(tmp_path, out, order):
    x, y = from_photos(tmp_path, "x", [0, 1]), from_photos(tmp_path, "y", [2, 3])
    both = [x, y][::order]
    build(both, tmp_path / "earlier")
    shardwriter.remove(x, ["1.jpg"], on="source", quiet=True)
    build(both, out)
    build(both, tmp_path / "earlier", update=True, prune=True)
    assert captions(out) == captions(tmp_path / "earlier") == [0, 2, 3]
    assert build(both, out).dataset_version == build(both, out, update=True).dataset_version == 1


@pytest.mark.parametrize("gone", [1, 3])
def test_a_removal_from_a_merge_spares_the_namesake(tmp_path, out, gone):
    both = [from_photos(tmp_path, "x", [0, 1]), from_photos(tmp_path, "y", [2, 3])]
    build(both, out, size=16)
    keys = [one["key"] for one in Dataset(out, fields=["key", "caption"]) if one["caption"] == str(gone)]
    shardwriter.remove(out, keys, quiet=True)
    build(both, out, update=True, size=24)
    assert captions(out) == sorted({0, 1, 2, 3} - {gone})


def test_a_resized_copy_stays_out_and_a_doubtful_one_is_named(tmp_path, caplog):
    x, resized = from_photos(tmp_path, "x", [0, 1]), from_photos(tmp_path, "resized", [0, 1], size=16)
    build(resized, tmp_path / "second-hand")
    shardwriter.remove(x, ["1.jpg"], on="source", quiet=True)
    for other, is_doubtful in (resized, False), (tmp_path / "second-hand", True):
        out = tmp_path / f"with-{other.name}"
        build(x, out)
        build(other, out, append=True, source_name="other")
        assert captions(out) == [0, 0]
        assert ("Left out 1.jpg of other" in caplog.text) == is_doubtful


def test_the_position_of_a_kept_duplicate_lets_no_other_removed_picture_in(out):
    items = as_items(None, [0, 1, 1, 2, 3])
    items[2]["url"] = "11"
    build(items, out, size=16)
    remove(out, 1)
    remove(out, 2)
    build(items, out, update=True, size=24)
    assert urls(out) == [0, 3, 11]
    build(items[:2] + items[3:], out, update=True, prune=True)
    assert urls(out) == [0, 3]
