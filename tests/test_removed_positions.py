"""A key that is only a position, or that two folders of one name share, takes no other picture along when removed."""

import json

import pyarrow as pa
import pytest
from helpers import build, jpeg, rejects, tarred, write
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


@pytest.mark.parametrize("name", ["photos", "again"])
def test_a_removal_from_a_resized_copy_keeps_the_original_out(tmp_path, out, name):
    build(from_photos(tmp_path, "x", [0, 1, 2]), out, size=16)
    shardwriter.remove(out, ["1.jpg"], on="source", quiet=True)
    photos = tmp_path / "for-x" / "photos"
    build(photos, out, update=True, prune=True, source_name=name)
    assert captions(out) == [0, 2]

    more = write(tmp_path / "more", {"1.jpg": jpeg(7), "1.txt": "7", "8.jpg": jpeg(8), "8.txt": "8"})
    build(more, out, append=True)
    assert "rename it" in rejects(out)["1.jpg"]["detail"]
    for suffix in ("jpg", "txt"):
        (more / f"1.{suffix}").rename(more / f"7.{suffix}")
    build(more, out, append=True)
    assert captions(out) == [0, 2, 7, 8]


def test_a_file_that_shares_only_its_path_with_one_removed_from_a_copy_stays(tmp_path, out):
    build(from_photos(tmp_path, "x", [0, 1]), out, size=16)
    more = write(tmp_path / "more", {"1.jpg": jpeg(7), "1.txt": "7"})
    build(more, out, append=True)
    shardwriter.remove(out, where="caption == '1'", quiet=True)
    build(write(more, {"1.txt": "70"}), out, append=True, update=True)
    assert captions(out) == [0, 70]


def urls_in(dataset, version):
    return sorted({int(sample["url"]) for sample in Dataset(dataset, fields=["url"], version=version)})


def test_a_pruned_row_is_removed_after_the_row_that_took_its_position(out):
    build(as_items(None, [0, 1, 2]), out, size=16)
    build(as_items(None, [0, 1, 3]), out, update=True, prune=True)
    remove(out, 3)
    assert remove(out, 2).pruned == 1
    assert remove(out, 2).removed_before == remove(out, 3).removed_before == 1
    build(as_items(None, [0, 1, 4, 2, 3]), out, update=True)
    assert urls(out) == [0, 1, 4]


@pytest.mark.parametrize("size", [16, 24])
def test_an_older_version_keeps_the_row_that_had_a_removed_position(out, size):
    build(as_items(None, [0, 1, 2, 3]), out, size=32)
    build(as_items(None, [0, 1, 2, 3]), out, update=True, size=16)
    build(as_items(None, [1, 2, 3]), out, update=True, prune=True, size=size)
    remove(out, 2)
    assert urls_in(out, 1) == urls_in(out, 2) == [0, 1, 3]
    remove(out, 1)  # The pruned row at its position may have been the same picture, compressed again.
    assert urls_in(out, 1) == urls_in(out, 2) == [3]


def test_no_older_version_delivers_a_kept_duplicate_that_was_removed_later(out):
    items = as_items(None, [0, 1, 1, 2])
    items[2]["url"] = "11"
    build(items, out, size=32)
    build(items, out, update=True, size=16)
    remove(out, 1)
    assert urls_in(out, 1) == urls_in(out, 2) == [0, 2, 11]
    remove(out, 11)
    assert urls_in(out, 1) == urls_in(out, 2) == urls_in(out, 3) == [0, 2]


def test_a_row_that_has_moved_is_removed_though_its_duplicate_has_moved_too(out):
    items = as_items(None, [1, 1, 2, 3])
    items[1]["url"] = "11"
    build(items, out, size=16)
    build(items[2:] + items[:2], out, update=True)
    remove(out, 2)
    remove(out, 1)
    assert urls(out) == [3, 11]
