"""What a build advises when it refuses does work."""

import os
import re
import shutil

import pytest
from helpers import Counting, build, column, damage, jpeg, members, photo_folder, tarred, write

from shardwriter.errors import BuildError, DamagedError, OptionError


@pytest.fixture
def more(tmp_path):
    return photo_folder(tmp_path / "more", 2, start=20)


@pytest.fixture
def follow(cli):
    """Runs a command that is refused, and then again with the flags that `pattern` finds in the message."""

    def follow(pattern, *command):
        refused = cli(*command)
        assert refused.status
        followed = cli(*command, *re.search(pattern, refused.err)[1].split())
        assert followed.status == 0, followed.err
        return refused.err

    return follow


def test_settings_that_were_left_out_are_unset(cli, follow, photos, tmp_path, out):
    flags = "--size 16 --no-upscale --quality 80 --background black --skip-uncaptioned --exclude 001.jpg"
    cli("build", photos, out, *flags.split())
    follow("pass (.*) to change them", "build", photos, out, "--seed", 1, "--exclude", "*.png")
    build(photos, tmp_path / "fresh")
    assert column(out, "raw") == column(tmp_path / "fresh", "raw")


def test_a_source_that_lost_files(cli, follow, photos, out):
    cli("build", photos, out)
    (photos / "000.jpg").unlink()
    follow("pass (.*) to bring", "build", photos, out)
    for number, flags in enumerate([["--update"], ["--update", "--append"]], 1):
        (photos / f"00{number}.jpg").unlink()
        assert "--append" not in follow("pass (.*) to allow", "build", photos, out, *flags)
    assert len(members(out)) == 9


@pytest.mark.parametrize(
    ("pattern", "flags", "samples"),
    [
        ("pass (.*) to keep", [], 14),
        ("or (--.*) to drop", [], 2),
        ("or (--.*) to keep", ["--update"], 14),
        ("pass (.*) to allow", ["--update"], 2),
    ],
)
def test_another_source(cli, follow, photos, more, out, pattern, flags, samples):
    cli("build", photos, out)
    follow(pattern, "build", more, out, *flags)
    assert len(members(out)) == samples


def test_an_append_with_other_settings_or_models(photos, more, out):
    build(photos, out, size=16, encoders=[Counting()])
    with pytest.raises(BuildError, match="append with the stored ones"):
        build(more, out, append=True, size=8, encoders=[Counting()])
    for encoders in ([Counting(version=2)], []):
        with pytest.raises(BuildError, match="first run --update with all of its sources, and without --append"):
            build(more, out, append=True, update=True, encoders=encoders)
    build(photos, out, update=True, encoders=[Counting(version=2)])
    assert build(more, out, append=True, encoders=[Counting(version=2)]).samples == 14


def test_a_folder_of_the_same_name_in_an_append(photos, more, tmp_path, out):
    build(photos, out)
    same_name = write(tmp_path / "elsewhere/photos", {"000.jpg": jpeg(99)})
    with pytest.raises(BuildError, match="one source at a time with --source-name"):
        build([same_name, more], out, append=True)
    with pytest.raises(BuildError, match="another --source-name"):
        build(same_name, out, append=True, source_name="photos")
    assert build(same_name, out, append=True, source_name="second").samples == 13


@pytest.mark.parametrize("harm", ["lost shard", "edited rejects"])
def test_an_append_to_a_harmed_dataset(cli, photos, more, out, harm):
    build(write(photos, {"bad.jpg": b"junk"}), out, shard_samples=4)
    if harm == "lost shard":
        os.truncate(out / "shard-000001.tar", 100)
    else:
        (copy,) = out.glob("versions/*.rejects")
        write(out, {"rejects.jsonl": "edited\n", copy.relative_to(out): "edited\n"})
    with pytest.raises(BuildError, match="run --update with all of its sources, and without --append"):
        build(more, out, append=True)
    build(photos, out, update=True)
    assert build(more, out, append=True).samples == 14
    if harm == "lost shard":
        assert "in version 1, which `shardwriter clean` deletes" in cli("verify", out).out
    assert cli("verify", out).status == 0


def test_an_append_puts_edited_rejects_back(cli, photos, more, out):
    build(write(photos, {"bad.jpg": b"junk"}), out)
    rejects = (out / "rejects.jsonl").read_text()
    write(out, {"rejects.jsonl": "edited\n"})
    assert build(more, out, append=True).samples == 14
    assert (out / "rejects.jsonl").read_text() == rejects
    assert cli("verify", out).status == 0


def test_an_update_of_a_damaged_dataset(cli, photos, out):
    build(photos, out)
    write(out, {"sizes.json": "{}"})
    build(photos, out, update=True)
    assert cli("verify", out).status == 0
    shard = damage(out, column(out, "key")["000.jpg"], "jpg")
    write(out, {"shard-000000.index": "junk"})
    with pytest.raises(DamagedError, match="`shardwriter index` rebuilds it"):
        build(write(photos, {"001.txt": "edited"}), out, update=True)
    assert "damaged too" in cli("index", out).err
    shard.unlink()
    assert build(photos, out, update=True).samples == 12


@pytest.mark.parametrize(("option", "text"), [("exclude", "001.jpg"), ("captions", "file_name,text\n001.jpg,of one")])
def test_a_list_or_table_that_has_moved(photos, more, tmp_path, out, option, text):
    given = write(tmp_path / "here", {"list.csv": text}) / "list.csv"
    build(photos, out, **{option: given})
    moved = shutil.move(tmp_path / "here", tmp_path / "there") / "list.csv"
    with pytest.raises(OptionError, match=f"pass it again, or pass --{option} none"):
        build(more, out, append=True)
    assert build(more, shutil.copytree(out, tmp_path / "copy"), append=True, **{option: ["none"]}).changes.added == 2
    build(photos, out, append=True, update=True, **{option: moved})
    build(more, out, append=True)
    assert build([photos, more], out, update=True).changes == (0, 0, 0)


def test_a_stored_setting_that_does_not_fit_the_source(cli, follow, photos, tmp_path, out):
    splits = write(tmp_path / "splits", {"train/a.jpg": jpeg(50), "val/b.jpg": jpeg(51)})
    cli("build", splits, out, "--split", "val")
    follow(r": (--split none) goes without", "build", photos, out, "--append")

    tar, mixed = write(tmp_path, {"first.tar": tarred({"a.jpg": jpeg(50)})}) / "first.tar", tmp_path / "mixed"
    build(tar, mixed, source_type="tar")
    build(photos, mixed, append=True)
    assert build([tar, write(photos, {"001.txt": "edited"})], mixed, update=True).changes == (0, 1, 0)
