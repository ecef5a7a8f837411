"""Datasets that the first release wrote: rerun, appended to, continued and updated.

That release built `data/first-release/finished` from the photos beside it. Never write it again with later code.
"""

import os
import shutil
from pathlib import Path

import pytest
from helpers import Counting, build, column, encoded, jpeg, photo_folder, picture, tree, write
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from shardwriter.errors import BuildError
from shardwriter.imaging.picture import Picture

DATA = Path(__file__).with_name("data") / "first-release"


@pytest.fixture
def photos(tmp_path):
    folder = shutil.copytree(DATA / "photos", tmp_path / "photos")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    return folder


@pytest.fixture
def run(photos, out):
    """Builds into a copy of the old dataset, and gives how many pictures and captions were encoded."""
    shutil.copytree(DATA / "finished", out)

    def run(source=photos, dest=out, **options):
        encoders = [Counting(), Counting("length", "captions")]
        run.manifest = build(source, dest, encoders=encoders, shard_samples=2, **options)
        return encoders[0].seen, max(0, encoders[1].seen - 1)  # less the empty caption

    return run


@pytest.mark.parametrize("options", [{}, {"caption_per": "line"}])
def test_the_same_command_does_nothing(run, out, options):
    assert run(**options) == (0, 0)
    assert tree(out) == tree(DATA / "finished")


def test_an_option_that_it_lacked_counts_as_its_default(run):
    with pytest.raises(BuildError, match="--name-encoding was not set and is now cp932"):
        run(name_encoding="cp932")


def test_the_first_update_stores_what_a_fresh_build_would_and_the_second_does_nothing(run, tmp_path, out):
    keys, captions = column(out, "key"), column(out, "captions")
    run(dest=tmp_path / "fresh")
    changed = sum(now != captions[path] for path, now in column(tmp_path / "fresh", "captions").items())
    assert run(update=True) == (0, changed)
    assert (column(out, "raw"), column(out, "key")) == (column(tmp_path / "fresh", "raw"), keys)
    assert run.manifest.pattern == "shard-{000002..000003}.tar"
    before = tree(out)
    assert run(update=True) == run() == (0, 0)
    assert tree(out) == before


def test_a_picture_that_is_decoded_in_another_way_is_encoded_again(run, monkeypatch):
    monkeypatch.setattr(Picture, "untouched", lambda self, suffix: jpeg(99, (16, 16)))
    assert run(update=True)[0] == 4


def test_an_append_leaves_its_shards_and_a_later_update_still_reads_them_again(run, photos, tmp_path, out):
    more = photo_folder(tmp_path / "more", 2, start=20)
    assert run(more, append=True) == (2, 2)
    assert (run.manifest.samples, run.manifest.pattern) == (6, "shard-{000000..000002}.tar")
    assert run([photos, more]) == (0, 0)
    assert run([photos, more], update=True)[0] == 0
    assert run.manifest.pattern == "shard-{000003..000005}.tar"


def test_an_update_of_one_source_reads_that_source_again(run, photos, tmp_path):
    run(photo_folder(tmp_path / "more", 2, start=20), append=True)
    assert run(append=True, update=True)[0] == 0
    assert run.manifest.pattern == "shard-{000002..000004}.tar"


def test_a_build_that_it_left_unfinished_continues(cli, run, out):
    for path in (
        *out.glob("ledger/inputs-*"),
        *out.glob("ledger/*1.ledger"),
        *out.glob("*.json*"),
        *out.glob("table*"),
    ):
        path.unlink()
    assert run() == (2, 2)
    assert (run.manifest.samples, run.manifest.pattern) == (4, "shard-{000000..000001}.tar")
    assert cli("verify", out).status == 0
    run(update=True)
    assert run.manifest.pattern == "shard-{000002..000003}.tar"


def test_classes_that_the_sources_do_not_have_are_not_kept(tmp_path, out, monkeypatch):
    source = write(tmp_path / "in", {"00000/a.jpg": jpeg(0), "cat/b.jpg": jpeg(1), "dog/c.jpg": jpeg(2)})
    with monkeypatch.context() as patch:
        patch.setattr("shardwriter.building.stored.destination.PRESENT", 1)
        build(source, out)
    shutil.rmtree(source / "00000")
    assert build(source, out, update=True, prune=True).class_names == ["cat", "dog"]


def test_without_stored_images_only_files_that_may_look_different_are_encoded_again(tmp_path, out, monkeypatch):
    turned, wide = Image.Exif(), PngInfo()
    turned[ExifTags.Base.Orientation] = 3
    wide.add(b"cICP", bytes([12, 13, 0, 1]))
    with_exif, thumbnail = encoded(picture(0), exif=turned), b"JFXX\0\x10" + jpeg(1, (8, 8))
    files = {
        "plain.jpg": jpeg(2),
        "plain.png": picture(3),
        "turned.jpg": with_exif,
        "thumbnail.jpg": b"\xff\xd8\xff\xe0" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + with_exif[2:],
        "wide.png": encoded(picture(4), "PNG", pnginfo=wide),
    }
    source = write(tmp_path / "in", files)
    with monkeypatch.context() as patch:
        patch.setattr("shardwriter.building.stored.destination.PRESENT", 1)
        build(source, out, image_format="none", encoders=[Counting()])
    build(source, out, update=True, encoders=[encoder := Counting()])
    assert encoder.seen == 2
