"""A dataset remembers which source is which, and reads each with its own options."""

import json
import os
import shutil

import pytest
from helpers import build, column, jpeg, members, picture, tarred, write

from shardwriter.building.settings.request import read_request
from shardwriter.building.stored.source_records import place_at
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.format.dataset import StoredDataset
from shardwriter.format.names import sample_key

UNCHANGED = (0, 0, 0)


def described(dataset, name, path="1.jpg"):
    return json.loads(members(dataset)[sample_key(name, path)]["json"])


def as_the_first_release_kept_it(dataset, **top):
    """Its ledger had one set of paths and one --source-name, and no record of each source."""
    (file,) = dataset.glob("ledger/inputs-*")
    inputs = json.loads(unsealed(file.read_bytes()))
    first = inputs.pop("records")[0]
    file.write_bytes(sealed(json.dumps(inputs | {"paths": first["paths"], "source_name": None} | top).encode()))


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Two folders with the same file names, each with a table, labels and masks."""
    for number, name in enumerate(("cats", "dogs")):
        files = {
            f"{name}/1.jpg": picture(number),
            f"{name}/2.jpg": picture(number + 2),
            f"{name}.csv": f"file_name,text\n1.jpg,of {name}\n2.jpg,too",
            f"{name}.txt": f"1.jpg {name}\n2.jpg {name}",
            f"{name}-masks/1.png": picture(number + 4),
            f"{name}-masks/2.png": picture(number + 6),
        }
        write(tmp_path, files)
    monkeypatch.chdir(tmp_path)


OWN = [("captions", "{}.csv"), ("labels", "{}.txt"), ("mask", "{}-masks"), ("conditioning", "{}-masks")]


@pytest.mark.parametrize(("option", "value"), OWN)
def test_each_source_keeps_its_own(pets, tmp_path, out, option, value):
    build("cats", out, **{option: value.format("cats")})
    with pytest.raises(BuildError, match=f"both have a 1.jpg.*pass --{option} with what describes dogs"):
        build("dogs", out, append=True)
    build("dogs", out, append=True, **{option: value.format("dogs")})
    before = members(out)
    build("dogs", tmp_path / "alone", **{option: value.format("dogs")})
    for key, alone in members(tmp_path / "alone").items():
        assert all(before[key][member] == data for member, data in alone.items() if member not in ("json", "cls"))
    assert build("cats", out, append=True, update=True).changes == UNCHANGED
    build(["dogs", "cats"], out, update=True, shard_samples=1)
    assert members(out) == before


def test_a_table_that_fits_equal_file_names_in_one_command(pets, out):
    with pytest.raises(OptionError, match="--append the other with its own table"):
        build(["cats", "dogs"], out, captions="cats.csv")


def test_options_for_captions_are_each_sources_own(pets, out):
    build("cats", out)
    build(
        write(out.with_name("dogs"), {"1.txt": "one\ntwo"}), out, append=True, skip_uncaptioned=True, caption_per="file"
    )
    assert build(["cats", "dogs"], out, update=True, seed=1).samples == 3
    assert len(described(out, "dogs")["captions"]) == 1


@pytest.mark.parametrize(("table", "told"), [("file_name,text\n9.jpg,of none", "matches no image"), ("", "cats.csv")])
def test_a_stored_table_that_has_gone_bad_wipes_no_caption(pets, tmp_path, out, table, told):
    build("cats", out, captions="cats.csv")
    write(tmp_path, {"cats.csv": table})
    with pytest.raises(OptionError, match=told):
        build("cats", out, update=True, append=True)
    assert build("cats", out, update=True, append=True, captions="none").changes == (0, 2, 0)


def test_one_sources_table_does_not_wipe_the_captions_of_another(pets, tmp_path, out):
    write(tmp_path, {"owls/7.jpg": jpeg(9), "owls.csv": "file_name,text\n7.jpg,of owls"})
    build("cats", out, captions="cats.csv")
    build("owls", out, append=True, captions="owls.csv")
    with pytest.raises(OptionError, match="matches no image of owls"):
        build(["cats", "owls"], out, update=True, captions="cats.csv")


def test_an_append_does_not_drop_kohyas_repeats(tmp_path, out):
    build(write(tmp_path / "a", {"10_fox/1.jpg": jpeg(0)}), out, source_type="kohya")
    with pytest.raises(OptionError, match="20240115_shoot"):
        build(write(tmp_path / "b", {"20240115_shoot/1.jpg": jpeg(1)}), out, append=True)


@pytest.mark.parametrize("flags", [{"include": "1.jpg"}, {"exclude": "2.jpg"}, {"limit": 1}, {"positions": "0"}])
def test_what_an_append_left_out_stays_out_of_that_source_alone(pets, out, flags):
    build("cats", out)
    build("dogs", out, append=True, **flags)
    assert build("dogs", out, append=True, update=True).samples == 3
    assert build(["cats", "dogs"], out, update=True, prune=True, seed=1).samples == 3


def test_sources_of_one_command_share_its_limit(pets, out):
    build(["cats", "dogs"], out, limit=3)
    assert build(["cats", "dogs"], out, update=True, seed=1).samples == 3


@pytest.fixture
def same_named(tmp_path, out):
    folders = [write(tmp_path / "in" / side / "images", {"1.jpg": jpeg(n)}) for n, side in enumerate("ab")]
    build(folders, out)
    write(folders[1], {"1.txt": "of b"})
    return folders


def test_folders_of_one_name_are_told_apart_by_their_place(same_named, tmp_path, out):
    assert build(same_named[1], out, update=True, append=True).changes == (0, 1, 0)
    assert build(same_named[::-1], out, update=True).changes == UNCHANGED
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    assert build([moved / "b/images", moved / "a/images"], out, update=True).changes == UNCHANGED
    assert described(out, "images-2")["captions"] == ["of b"]


def test_two_of_one_name_from_the_first_release_are_not_guessed_at(same_named, out):
    as_the_first_release_kept_it(out)
    with pytest.raises(BuildError, match="--source-name images or --source-name images-2"):
        build(same_named[1], out, update=True, append=True)
    build(same_named[1], out, update=True, append=True, source_name="images-2")
    assert build(same_named[::-1], out, update=True).changes == UNCHANGED
    assert described(out, "images-2")["captions"] == ["of b"]


def test_two_of_one_name_from_the_first_release_are_not_swapped(same_named, out):
    as_the_first_release_kept_it(out)
    with pytest.raises(BuildError, match="b/images as its source images-2"):
        build(same_named[::-1], out, update=True)
    assert build(same_named, out, update=True).changes == (0, 1, 0)


def test_a_source_that_the_first_release_appended_under_a_name_is_not_added_again(pets, out):
    build("cats", out)
    build("dogs", out, append=True, source_name="second")
    as_the_first_release_kept_it(out)
    with pytest.raises(BuildError, match="--update --append --source-name second"):
        build("dogs", out, append=True, update=True)
    build("dogs", out, append=True, update=True, source_name="second")
    assert build(["cats", "dogs"], out, update=True).changes == UNCHANGED


def test_a_source_name_outlasts_an_append(pets, tmp_path, out):
    build("cats", out, source_name="v1")
    build("dogs", out, append=True)
    assert build("cats", out, append=True, update=True).changes == UNCHANGED
    assert build(["cats", "dogs"], out, update=True).changes == UNCHANGED
    as_the_first_release_kept_it(out, source_name="v1")
    with pytest.raises(BuildError, match="--source-name v1 if it is that source"):
        build("cats", out, append=True, update=True)
    assert build("cats", out, append=True, update=True, source_name="v1").changes == UNCHANGED
    assert build(["cats", "dogs"], out, update=True).changes == UNCHANGED


def test_tables_of_the_first_release_are_not_guessed_at(pets, out):
    build("cats", out, captions="cats.csv")
    build("dogs", out, append=True, captions="dogs.csv")
    as_the_first_release_kept_it(out)
    with pytest.raises(OptionError, match="give each its own with --update --append"):
        build(["cats", "dogs"], out, update=True)
    build("cats", out, update=True, append=True, captions="cats.csv")
    with pytest.raises(BuildError, match="pass --captions with what describes dogs"):
        build("dogs", out, update=True, append=True)
    build("dogs", out, update=True, append=True, captions="dogs.csv")
    assert build(["cats", "dogs"], out, update=True).changes == UNCHANGED


def test_the_ledger_gives_no_path_away(pets, tmp_path, out, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    build(tmp_path / "cats", out, captions=tmp_path / "cats.csv")
    (file,) = out.glob("ledger/inputs-*")
    assert tmp_path.name.encode() not in file.read_bytes()


@pytest.mark.parametrize("entry", ["cats/2.jpg", "../{}/cats/2.jpg", "cats/2*"])
def test_an_entry_of_a_list_holds_from_any_folder(pets, tmp_path, out, monkeypatch, entry):
    build("cats", out, exclude=write(tmp_path, {"bad.txt": entry.format(tmp_path.name)}) / "bad.txt")
    monkeypatch.chdir("cats")
    assert build(".", out, update=True).samples == 1


def test_another_list_of_the_same_name_is_not_the_stored_one(pets, tmp_path, out):
    write(tmp_path, {"jan/bad.txt": "1.jpg", "feb/bad.txt": "2.jpg", "cats/3.jpg": jpeg(9)})
    build("cats", out, exclude="jan/bad.txt")
    shutil.move("jan", "old")
    with pytest.raises(OptionError, match="pass it again"):
        build("cats", out, update=True, prune=True, exclude="feb/bad.txt")
    build("cats", out, update=True, prune=True, exclude=["feb/bad.txt", "old/bad.txt"])
    assert list(column(out, "key")) == ["3.jpg"]


@pytest.mark.parametrize("flags", [{"exclude": "bad.txt"}, {"exclude": "2.jpg"}])
def test_the_same_list_may_be_given_once_its_image_is_gone(pets, tmp_path, out, flags):
    write(tmp_path, {"bad.txt": "2.jpg"})
    build("cats", out, **flags)
    (tmp_path / "cats/2.jpg").unlink()
    assert build("cats", out, update=True, prune=True, **flags).changes == UNCHANGED


def test_named_classes_do_not_name_bare_numbers(tmp_path, out):
    numbered = write(tmp_path / "a", {"1.jpg": jpeg(0), "metadata.csv": "file_name,label\n1.jpg,0"})
    named = write(tmp_path / "b", {"cat/x.jpg": jpeg(1), "dog/x.jpg": jpeg(2)})
    build(numbered, out)
    with pytest.raises(BuildError, match="bare numbers.*--update with all of its sources and this one"):
        build(named, out, append=True)
    assert build([numbered, named], out, update=True).class_names[described(out, "a")["label"]] == "0"


def add_tar(folder, name, number):
    return write(folder, {name: tarred({f"{number}.jpg": jpeg(number), f"{number}.txt": b"a caption"})})


@pytest.mark.parametrize("flags", [{"append": True}, {"update": True}, {"append": True, "update": True}])
@pytest.mark.parametrize("first_release", [False, True])
def test_further_tars_change_no_key(tmp_path, out, flags, first_release):
    shards = add_tar(tmp_path / "shards", "00000.tar", 0)
    build(shards, out)
    if first_release:
        as_the_first_release_kept_it(out)
    for numbers in ([1], [2, 3], [4]):
        for number in numbers:
            add_tar(shards, f"0000{number}.tar", number)
        assert build(shards, out, **flags).changes == (len(numbers), 0, 0)
    before = members(out)
    build(sorted(shards.iterdir()), out, update=True)
    assert members(out) == before


def test_a_second_tar_that_may_be_a_split_or_a_class(tmp_path, out):
    tars = add_tar(tmp_path / "tars", "train.tar", 0)
    build(tars, out)
    with pytest.raises(BuildError, match="add each new tar on its own with --append"):
        build(add_tar(tars, "val.tar", 1), out, append=True)
    assert build(tars / "val.tar", out, append=True).samples == 2
    assert list(build(tars, out, update=True).sources) == ["train", "val"]


def test_the_last_tar_of_several_is_not_added_again(tmp_path, out):
    shards = add_tar(add_tar(tmp_path / "shards", "00000.tar", 0), "00001.tar", 1)
    build(shards, out)
    (shards / "00000.tar").unlink()
    with pytest.raises(BuildError, match="--source-name 00001 if it is new"):
        build(shards, out, append=True)


def test_samples_that_a_dataset_has_are_appended_once(pets, tmp_path, out):
    build("cats", out)
    build(write(tmp_path / "cats", {"3.jpg": jpeg(9)}), "later")
    (tmp_path / "cats/3.jpg").unlink()
    assert build("later", out, append=True).changes == (1, 0, 0)
    assert build("later", out, append=True, update=True).changes == UNCHANGED
    assert build(["cats", "later"], out, update=True).changes == UNCHANGED
    assert StoredDataset.open(out).manifest.samples == 3


def test_one_picture_with_two_captions_is_not_given_two_keys(pets, out):
    build("cats", "plain")
    build("cats", "captioned", captions="cats.csv")
    for first in ("plain", "cats"):
        with pytest.raises(BuildError, match="hold the same images"):
            build([first, "captioned"], out)
    build("plain", out)
    with pytest.raises(BuildError, match="different captions.*--append --source-name"):
        build("captioned", out, append=True)
    assert build("captioned", out, append=True, source_name="again").samples == 4


@pytest.mark.parametrize("given", [["cats", "hounds"], ["hounds"]])
def test_a_renamed_source_does_not_lose_its_table_or_take_anothers(pets, tmp_path, out, given):
    build("cats", out, captions="cats.csv")
    build("dogs", out, append=True, captions="dogs.csv")
    (tmp_path / "dogs").rename("hounds")
    with pytest.raises((BuildError, OptionError), match="--update --append --source-name dogs"):
        build(given, out, update=True, prune=True)
    build("hounds", out, update=True, append=True, source_name="dogs")
    assert build(["cats", "hounds"], out, update=True).changes == UNCHANGED
    assert described(out, "dogs")["captions"] == ["of dogs"]


def test_the_advice_for_a_renamed_folder_adds_nothing(pets, tmp_path, out):
    build("cats", out)
    (tmp_path / "cats").rename("kittens")
    with pytest.raises(BuildError, match="under a new name, give it alone with --update --append --source-name cats"):
        build("kittens", out)
    assert build("kittens", out, update=True, append=True, source_name="cats").changes == UNCHANGED


def test_two_of_one_name_whose_parents_were_renamed_are_not_swapped(same_named, tmp_path, out):
    moved = [folder.parent.rename(tmp_path / f"new{n}") / "images" for n, folder in enumerate(same_named)]
    with pytest.raises(BuildError, match="--source-name images-2"):
        build(moved[::-1], out, update=True)
    build(moved[1], out, update=True, append=True, source_name="images-2")
    assert build(moved[::-1], out, update=True).changes == UNCHANGED


@pytest.mark.parametrize("update", [False, True])
def test_an_iterable_without_a_name_is_not_an_earlier_one_that_has_a_name(out, update):
    build([{"image": jpeg(0)}], out, source_name="first")
    assert build([{"image": jpeg(1)}], out, append=True, update=update).changes == (1, 0, 0)


def test_an_appended_folder_of_the_same_name_is_a_source_of_its_own(tmp_path, out):
    files = {"2023/photos/a.jpg": jpeg(0), "a.csv": "file_name,text\na.jpg,old"}
    write(tmp_path, files | {"2024/photos/b.jpg": jpeg(1), "2024/photos/b.txt": "new"})
    folders = [tmp_path / "2023/photos", tmp_path / "2024/photos"]
    build(folders[0], out, captions=tmp_path / "a.csv")
    build(folders[1], out, append=True)
    assert build(folders, out, append=True).changes == build(folders, out, update=True).changes == UNCHANGED
    assert sorted(column(out, "captions").values()) == [["new"], ["old"]]


def test_a_folder_that_has_moved_and_grown_is_the_same_source(pets, tmp_path, out):
    build("cats", out)
    moved = write(shutil.move("cats", tmp_path / "elsewhere/cats"), {"3.jpg": jpeg(3)})
    assert build(moved, out, append=True).changes == (1, 0, 0)


def test_the_next_batch_in_a_folder_needs_no_row_in_the_last_ones_table(pets, tmp_path, out):
    build("cats", out, captions="cats.csv")
    shutil.rmtree("cats")
    write(tmp_path / "cats", {"3.jpg": jpeg(3), "3.txt": "beside it"})
    assert build("cats", out, append=True).changes == (1, 0, 0)


@pytest.mark.parametrize("flags", [{}, {"source_name": "cats"}])
@pytest.mark.parametrize("entry", ["cats/1.jpg", "{}/cats/1.jpg"])
def test_what_was_excluded_stays_out_when_its_folder_moves(pets, tmp_path, out, entry, flags):
    write(tmp_path, {"bad.lst": entry.format(tmp_path.resolve())})
    build("cats", out, exclude="bad.lst")
    moved = shutil.move("cats", tmp_path / "elsewhere/kittens")
    assert build(moved, out, update=True, **flags).samples == build(moved, out, update=True).samples == 1


def test_an_interrupted_append_goes_on_after_a_caption_was_mended(pets, tmp_path, out, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    build("cats", out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shardwriter.building.publish.commit", interrupt)
        build("dogs", out, append=True)
    write(tmp_path / "dogs", {"1.txt": "mended"})
    assert build("dogs", out, append=True).changes == (2, 0, 0)
    assert described(out, "dogs")["captions"] == ["mended"]


def test_a_stored_limit_is_named_where_it_would_remove_samples(pets, out):
    build(["cats", "dogs"], out, limit=3)
    build("dogs", out, update=True, append=True)
    with pytest.raises(BuildError, match="--limit none"):
        build(["cats", "dogs"], out, update=True)
    assert build(["cats", "dogs"], out, update=True, limit="none").samples == 4


def test_a_place_where_several_dropped_sources_lay_is_remembered_once(tmp_path, out):
    source = write(tmp_path / "in", {f"{split}/{n}.jpg": jpeg(n) for n, split in enumerate(["train", "val"])})
    build(write(source, {"train/bad.jpg": jpeg(9)}), out, split="train", exclude="bad.jpg")
    build(source, out, append=True, split="val", source_name="val")
    build(write(tmp_path / "other", {"x.jpg": jpeg(5)}), out, update=True, prune=True, split=None)
    (record,) = read_request(out, {"update": True}).old_inputs.records
    assert record.former_places == [place_at(str(source.resolve()))]


def test_a_folder_of_a_known_name_in_a_new_place_is_listed_once(tmp_path, out, monkeypatch):
    build(write(tmp_path / "2023/photos", {"a.jpg": jpeg(0)}), out)
    second = write(tmp_path / "2024/photos", {"b.jpg": jpeg(1)})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path).rstrip("/")) or scandir(path))
    assert list(build(second, out, append=True).sources) == ["photos", "photos-2"]
    assert listed.count(str(second)) == 1
