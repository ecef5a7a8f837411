"""A change costs in proportion to what it changes. These tests see what a build reads by making the rest unreadable."""

import json
import os
import shutil

import pytest
from helpers import build, column, jpeg, photo_folder, spoiled, tarred, tree, write, zipped

import shardwriter
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.checksum import sealed, unsealed

NAMES = [f"{number}.jpg" for number in range(6)]
IMAGES = {name: jpeg(number, (16, 16)) for number, name in enumerate(NAMES)}


def table(word):
    return "file_name,text\n" + "".join(f"{name},{word} {name}\n" for name in NAMES)


@pytest.mark.parametrize(
    ("name", "pack", "given"),
    [("in/a.tar", tarred, "in/a.tar"), ("in/a.zip", zipped, "in/a.zip"), ("in/a.tar", tarred, "in")],
)
def test_the_same_build_again_lists_no_archive(tmp_path, name, pack, given):
    write(tmp_path, {name: pack(IMAGES), "a.csv": table("old"), "bad.txt": "0.jpg"})
    source, dest = tmp_path / given, tmp_path / "out"
    options = {"captions": tmp_path / "a.csv", "exclude": tmp_path / "bad.txt"}
    build(source, dest, **options)
    before = tree(dest)
    with spoiled(tmp_path / name, keep=512):
        assert build(source, dest, **options).samples == 5
        assert build(source, dest, append=True).changes == (0, 0, 0)
        assert build(None, dest, update=True).changes == (0, 0, 0)
    assert tree(dest) == before


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", table("new"), {"captions": "a.csv"}),
        ("metadata.csv", table("new"), {}),
        ("bad.txt", "1.jpg", {"exclude": "bad.txt"}),
        ("labels.txt", "0.jpg dog\n1.jpg cat\n", {"labels": "labels.txt"}),
        ("texts/0.txt", "new", {"captions": "texts"}),
    ],
)
def test_a_rerun_sees_an_edit_of_whatever_describes_an_archive(tmp_path, name, content, options):
    write(tmp_path, {"a.tar": tarred(IMAGES), "a.csv": table("old"), "bad.txt": "0.jpg", "texts/0.txt": "first"})
    write(tmp_path, {"labels.txt": "0.jpg cat\n1.jpg dog\n"})
    options = {option: tmp_path / value for option, value in options.items()}
    build(tmp_path / "a.tar", tmp_path / "out", **options)
    write(tmp_path, {name: content})
    os.utime(tmp_path / name, ns=(0, (tmp_path / "a.csv").stat().st_mtime_ns))
    with pytest.raises(BuildError, match="has changed"):
        build(tmp_path / "a.tar", tmp_path / "out", **options)


def test_a_folder_of_captions_may_be_called_like_a_value_of_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.tar": tarred(IMAGES), "auto/0.txt": "first"}))
    build("a.tar", "out", captions="auto")
    write(tmp_path, {"auto/0.txt": "the second"})
    assert build(None, "out", update=True).changes == (0, 1, 0)


def test_an_unchanged_archive_hides_no_other_difference(tmp_path):
    write(tmp_path, {"a.tar": tarred(IMAGES), "b.tar": tarred(IMAGES), "a.csv": table("old")})
    dest = tmp_path / "out"
    build(tmp_path / "a.tar", dest, captions=tmp_path / "a.csv", shard_samples=2)
    with pytest.raises(BuildError, match="--update"):
        build(tmp_path / "a.tar", dest, captions=tmp_path / "a.csv", shard_samples=2, size=8)
    with pytest.raises(OptionError, match="does not match"):
        build(None, dest, update=True, exclude="slip.jpg")
    (dest / "shard-000001.tar").unlink()
    build(None, dest, update=True)
    assert column(dest, "caption") == {name: f"old {name}" for name in NAMES}

    build(tmp_path / "b.tar", dest, append=True, captions="none")
    with pytest.raises(BuildError, match="--prune"):
        build(tmp_path / "b.tar", dest, update=True)


def ledgers(dest):
    return sorted((dest / "ledger").glob("shard-*"))


def two_folders(root):
    photo_folder(root / "a", 7)
    write(root / "a", {"junk.jpg": b"junk", "plain.jpg": jpeg(50)})
    write(root / "b", {"000.jpg": jpeg(60, (100, 40)), "001.jpg": jpeg(61), "001.txt": "one"})
    return root / "a", root / "b"


@pytest.mark.parametrize("options", [{}, {"buckets": 64, "bucket_step": 16}])
def test_an_append_reads_no_ledger_of_another_source(tmp_path, options):
    first, second = two_folders(tmp_path)
    dest, other = tmp_path / "out", tmp_path / "other"
    build(first, dest, shard_samples=2, max_rejects=1, **options)
    shutil.copytree(dest, other)
    (other / shardwriter.info(other).inputs_ledger).write_bytes(without_totals(other))

    with spoiled(*ledgers(dest)[:-1]):  # The last one tells which release read the inputs.
        planned = build(second, dest, append=True, dry_run=True)
        assert planned == build(second, other, append=True, dry_run=True)
        assert build(second, dest, append=True) == build(second, other, append=True)
        write(second, {"002.jpg": jpeg(62)})
        assert build(second, dest, append=True) == build(second, other, append=True)
        write(second, {"001.txt": "edited"})
        (second / "000.jpg").unlink()
        updates = {"append": True, "update": True, "prune": True}
        manifest = build(second, dest, **updates)
        assert manifest.changes == (0, 1, 1)
    fresh = build([first, second], tmp_path / "fresh", max_rejects=1, **options)
    for name in ("samples", "notes", "buckets", "mean_aspect_error", "rejects", "fields"):
        assert getattr(manifest, name) == getattr(fresh, name)


def without_totals(dest):
    """The inputs ledger as it was before it had any, so that an append reads every shard's ledger."""
    content = json.loads(unsealed((dest / shardwriter.info(dest).inputs_ledger).read_bytes()))
    del content["totals"]
    return sealed(json.dumps(content).encode())


@pytest.mark.parametrize("has_totals", [True, False])
def test_an_append_finds_its_keys_among_those_that_a_dataset_brought(tmp_path, has_totals):
    first, second = two_folders(tmp_path)
    dest = tmp_path / "out"
    build(second, tmp_path / "made")
    build(tmp_path / "made", dest, shard_samples=1)
    if not has_totals:
        (dest / shardwriter.info(dest).inputs_ledger).write_bytes(without_totals(dest))
    build(first, dest, append=True, max_rejects=1)
    with pytest.raises(BuildError, match="already has 2 other samples"):
        build(second, dest, append=True)


def test_an_append_still_sees_a_lost_ledger(tmp_path):
    first, second = two_folders(tmp_path)
    build(first, tmp_path / "out", shard_samples=2, max_rejects=1)
    ledgers(tmp_path / "out")[0].unlink()
    with pytest.raises(BuildError, match="no sound ledger"):
        build(second, tmp_path / "out", append=True)


def test_the_totals_of_before_a_removal_do_not_serve_an_append(tmp_path):
    first, second = two_folders(tmp_path)
    build(first, tmp_path / "out", shard_samples=2, max_rejects=1)
    shardwriter.remove(tmp_path / "out", where='source == "plain.jpg"')
    manifest = build(second, tmp_path / "out", append=True)
    assert (manifest.samples, manifest.notes["images without a caption"]) == (9, 1)
