"""After a move or a copy, an update finds the dataset's own sources, tables and lists, or asks for them."""

import json
import shutil

import pytest
from helpers import build, column, jpeg, tarred, tree, write

import shardwriter
from shardwriter.building.settings.local_paths import found_again, ways_back
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.checksum import sealed, unsealed
from shardwriter.options import BuildOptions
from shardwriter.storage import LocalStore

UNCHANGED = (0, 0, 0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    return tmp_path / "alice"


def update(dataset, **options):
    return shardwriter.build(dataset, update=True, quiet=True, **options)


def images(folder, start=0):
    return write(folder, {f"{n}.jpg": jpeg(start + n) for n in range(3)})


def table(folder, caption):
    return write(folder, {"c.csv": "file_name,text\n" + "".join(f"{n}.jpg,{caption}\n" for n in range(3))}) / "c.csv"


def project(folder, **options):
    build(images(folder / "img"), folder / "ds", captions=table(folder, "old"), **options)
    return folder


def captions(dataset):
    return set(column(dataset, "caption").values())


def test_a_table_moves_along_within_the_home_folder(home):
    moved = project(home / "p").rename(home / "q")
    table(moved, "edited")
    assert update(moved / "ds").changes == (0, 3, 0)
    table(home / "p", "of another project")
    assert update(moved / "ds").changes == UNCHANGED


def test_a_new_table_in_the_old_place_is_not_taken(home):
    moved = project(home / "p").rename(home / "q")
    table(home / "p", "of another project")
    with pytest.raises(OptionError, match="either .*q/c.csv or .*p/c.csv: pass the right one with --captions"):
        update(moved / "ds")
    assert update(moved / "ds", captions=moved / "c.csv").changes == update(moved / "ds").changes == UNCHANGED


def test_a_copy_asks_which_table_and_list_are_meant(home):
    project(home / "n", exclude=write(home / "n", {"bad.txt": "0.jpg"}) / "bad.txt")
    copy = shutil.copytree(home / "n", home / "n2")
    edited = table(copy, "edited")
    write(copy, {"bad.txt": "1.jpg"})
    with pytest.raises(OptionError, match="either .*n2/c.csv or .*n/c.csv"):
        build(copy / "img", copy / "ds", update=True)
    with pytest.raises(OptionError, match="either .*n2/bad.txt or .*n/bad.txt"):
        update(copy / "ds", captions=edited)
    update(copy / "ds", captions=edited, exclude=copy / "bad.txt", prune=True)
    assert column(copy / "ds", "caption") == {"0.jpg": "edited", "2.jpg": "edited"}
    assert update(copy / "ds").changes == UNCHANGED


def test_a_copy_with_the_same_content_goes_on_with_its_own_files(home):
    masks = write(home / "n/masks", {f"{n}_mask.jpg": jpeg(n) for n in range(3)})
    copy = shutil.copytree(project(home / "n", mask=masks / "*_mask.jpg"), home / "n2", copy_function=shutil.copy)
    update(copy / "ds")
    table(copy, "edited")
    update(copy / "ds")
    assert captions(copy / "ds") == {"edited"}


def test_a_copy_asks_which_model_is_meant_if_they_differ(home):
    model = write(home / "n/vae", {"weights.safetensors": "old"})
    ways = ways_back(BuildOptions.parse({"vae": model, "size": 32}), LocalStore(str(home / "n/ds")), ["vae"])
    copy = shutil.copytree(home / "n", home / "n2")
    assert found_again({"vae": "vae"}, ways, LocalStore(str(copy / "ds"))) == {"vae": str(copy / "vae")}
    write(copy / "vae", {"weights.safetensors": "trained further"})
    with pytest.raises(OptionError, match="either .*n2/vae or .*n/vae: pass the right one with --vae"):
        found_again({"vae": "vae"}, ways, LocalStore(str(copy / "ds")))


def test_a_table_is_found_through_a_link_to_the_dataset(tmp_path):
    real = project(tmp_path / "F") / "ds"
    (tmp_path / "G").mkdir()
    (tmp_path / "G/latest").symlink_to(real)
    assert update(tmp_path / "G/latest").changes == UNCHANGED
    table(tmp_path / "G", "of another project")
    assert update(tmp_path / "G/latest").changes == update(real).changes == UNCHANGED


def test_a_dataset_that_was_built_through_a_link_updates_from_within(tmp_path, monkeypatch):
    for folder in ("scratch/ds", "E"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "E/ds").symlink_to(tmp_path / "scratch/ds")
    moved = project(tmp_path / "E").rename(tmp_path / "E2")
    assert update(moved / "ds").changes == UNCHANGED
    monkeypatch.chdir(moved / "ds")
    assert update(".").changes == UNCHANGED


def test_a_dataset_that_moved_alone_takes_neither_images_nor_table_of_its_new_neighbours(tmp_path):
    old, new = project(tmp_path / "A"), tmp_path / "B"
    images(new / "img", start=10)
    table(new, "of another project")
    dataset = (old / "ds").rename(new / "ds")
    before = tree(dataset)
    with pytest.raises(OptionError, match="B/img has other images: give the sources"):
        update(dataset)
    with pytest.raises(OptionError, match="either .*B/c.csv or .*A/c.csv"):
        build(old / "img", dataset, update=True)
    assert tree(dataset) == before
    assert build(old / "img", dataset, update=True, captions=old / "c.csv").changes == UNCHANGED
    assert update(dataset).changes == UNCHANGED


@pytest.mark.parametrize("name", ["in.tar", "ours"])
def test_shards_in_a_new_place_are_known_by_their_images(tmp_path, name):
    for folder, start in ((tmp_path / "A", 0), (tmp_path / "B", 10)):
        members = {f"{n}.{end}": data for n in range(3) for end, data in (("jpg", jpeg(start + n)), ("txt", "text"))}
        build(write(folder, {"in.tar": tarred(members)}) / "in.tar", folder / "ours")
    build(tmp_path / "A" / name, tmp_path / "A/ds", size=16)
    moved = (tmp_path / "A").rename(tmp_path / "C")
    assert update(moved / "ds").changes == UNCHANGED
    with pytest.raises(OptionError, match="has other images"):
        update((moved / "ds").rename(tmp_path / "B/ds"), prune=True)


def test_a_moved_source_is_known_though_most_of_it_is_new(tmp_path):
    build(images(tmp_path / "A/img"), tmp_path / "A/ds")
    moved = (tmp_path / "A").rename(tmp_path / "B")
    write(moved / "img", {"0.jpg": jpeg(9)} | {f"new{n}.jpg": jpeg(20 + n) for n in range(20)})
    assert update(moved / "ds").changes == (20, 1, 0)


def test_a_table_in_somebody_elses_home_folder_is_not_stored(tmp_path, out):
    secret = table(tmp_path / "home/robert/secret", "old")
    build(images(tmp_path / "img"), out, captions=secret)
    assert not any(b"robert" in data for data in tree(out).values())
    with pytest.raises(OptionError, match="pass it again"):
        update(out)
    assert update(out, captions=secret).changes == UNCHANGED


def test_a_home_folder_that_is_a_link_is_not_stored(home, tmp_path, out, monkeypatch):
    table(images(tmp_path / "nfs/carol/img").parent, "old")
    home.symlink_to(tmp_path / "nfs/carol")
    monkeypatch.chdir(home)
    build("img", out, captions="c.csv")
    build(home / "img", "ds", captions=home / "c.csv")
    for dataset in (out, home / "ds"):
        assert not any(b"carol" in data or b"alice" in data for data in tree(dataset).values())
        assert update(dataset).changes == UNCHANGED


def test_a_file_that_is_gone_from_a_list_of_files_counts_as_removed(tmp_path, out):
    files = sorted(images(tmp_path / "img/a").iterdir()) + sorted(images(tmp_path / "img/b", start=3).iterdir())
    build(files, out)
    files[0].unlink()
    with pytest.raises(BuildError, match="--prune"):
        update(out)
    assert update(out, prune=True).changes == (0, 0, 1)
    shutil.rmtree(tmp_path / "img/b")
    with pytest.raises(OptionError, match="there is nothing at .*b/0.jpg"):
        update(out, prune=True)


def test_a_copied_list_of_files_is_not_filled_up_from_the_original(home):
    build(sorted(images(home / "n/img").iterdir()), home / "n/ds")
    copy = shutil.copytree(home / "n", home / "n2")
    (copy / "img/0.jpg").unlink()
    with pytest.raises(OptionError, match="either .*n2/img or .*n/img"):
        update(copy / "ds", prune=True)


@pytest.mark.parametrize("way", ["~/p/c.csv", "../c.csv"])
def test_a_dataset_with_a_single_way_to_its_table_still_updates(home, way):
    dataset = project(home / "p") / "ds"
    (ledger,) = dataset.glob("ledger/inputs-*")
    content = json.loads(unsealed(ledger.read_bytes()))
    content["records"][0]["paths"]["captions"] = [way]
    ledger.write_bytes(sealed(json.dumps(content).encode()))
    table(home / "p", "edited")
    assert update(dataset).changes == (0, 3, 0)
