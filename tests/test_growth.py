"""A change costs in proportion to what it changes. These tests see what a build reads by making the rest unreadable."""

import os

import pytest
from helpers import build, column, jpeg, spoiled, tarred, tree, write, zipped

from shardwriter.errors import BuildError, OptionError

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
