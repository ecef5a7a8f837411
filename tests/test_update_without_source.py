"""`build DATASET --update` finds the sources that the dataset remembers, or says why it cannot."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
from helpers import build, column, jpeg, photo_folder, stored, tarred, tree, write, zipped
from servers import Server

import shardwriter
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.checksum import sealed, unsealed


def update(dataset, **options):
    return shardwriter.build(dataset, update=True, quiet=True, **options)


def refused(dataset, message, error=OptionError):
    before = tree(dataset)
    with pytest.raises(error, match=message):
        update(dataset, prune=True)
    assert tree(dataset) == before


def shard(*numbers):
    return tarred({f"{n}.{suffix}": data for n in numbers for suffix, data in (("jpg", jpeg(n)), ("txt", "text"))})


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Paths outside it, as most are here, are stored in another way than those inside."""
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    return tmp_path / "alice"


@pytest.fixture
def bucket(tmp_path):
    url = f"memory://{tmp_path.name}"
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_it_gives_what_naming_the_source_gives(cli, tmp_path, out, monkeypatch):
    source, named = photo_folder(tmp_path / "in", 6), tmp_path / "named"
    monkeypatch.chdir(tmp_path)
    for dest in (out, named):
        build("in", dest, size=32, shard_samples=2)
    monkeypatch.chdir("/")
    assert "is up to date" in cli("build", out, "--update").err

    write(source, {"001.txt": "edited", "new.jpg": jpeg(50)})
    assert "add 1, redo 1" in cli("build", out, "--update", "--dry-run").out
    result = cli("build", out, "--update")
    assert (result.status, f"Reading in from {source}" in result.err) == (0, True)
    build(source, named, update=True)
    assert tree(out) == tree(named)


def test_several_sources_keep_their_names_and_options(tmp_path, out):
    first, second = (write(tmp_path / year / "photos", {f"{year}.jpg": jpeg(int(year))}) for year in ("2023", "2024"))
    splits = write(tmp_path / "splits", {"train/a.jpg": jpeg(1), "val/b.jpg": jpeg(2)})
    write(tmp_path, {"more.zip": zipped({"z.jpg": jpeg(3)}), "more.csv": "file,caption\nz.jpg,from the table"})
    build([first, second], out)
    build(splits, out, append=True, split="train")
    build(splits, out, append=True, split="val", source_name="held-out")
    names = list(build(tmp_path / "more.zip", out, append=True, captions=tmp_path / "more.csv").sources)
    assert update(out).changes == (0, 0, 0)

    write(second, {"new.jpg": jpeg(4)})
    write(splits, {"val/c.jpg": jpeg(5)})
    write(tmp_path, {"more.csv": "file,caption\nz.jpg,edited in the table"})
    assert update(out, append=True, source_name="held-out").changes == (1, 0, 0)
    manifest = update(out)
    assert (manifest.changes, list(manifest.sources)) == ((1, 1, 0), names)
    assert column(out, "caption")["z.jpg"] == "edited in the table"
    with pytest.raises(OptionError, match="no source 'held_out'.*held-out"):
        update(out, append=True, source_name="held_out")
    with pytest.raises(OptionError, match="pass --append as well"):
        update(out, source_name="held-out", prune=True)


def test_a_pattern_is_matched_again_and_a_list_of_files_is_not(tmp_path, out):
    shards = write(tmp_path / "shards", {"00000.tar": shard(0), "00001.tar": shard(1)})
    build(shards / "*.tar", out)
    build(sorted(shards.glob("*.tar")), tmp_path / "listed")
    write(shards, {"00002.tar": shard(2)})
    assert (update(out).samples, update(tmp_path / "listed").samples) == (3, 2)


def test_a_lone_tar_keeps_its_keys_as_its_folder_grows(tmp_path, out):
    shards = write(tmp_path / "shards", {"00000.tar": shard(0)})
    build(shards, out)
    write(shards, {"00001.tar": shard(1), "00002.tar": shard(2)})
    assert update(out).changes == (2, 0, 0)
    # Now the first tar is remembered on its own, and as one of its folder's too.
    build(shards / "00000.tar", out, update=True, append=True)
    write(shards, {"00003.tar": shard(3)})
    manifest = update(out)
    assert (manifest.changes, manifest.samples) == ((1, 0, 0), 4)


def test_locations_that_overlap_give_no_image_twice(tmp_path, out):
    zips = write(tmp_path / "zips", {f"{name}.zip": zipped({f"{name}.jpg": jpeg(n)}) for n, name in enumerate("ab")})
    build(zips / "*.zip", out)
    build(zips / "a.zip", out, update=True, append=True)
    write(zips, {"c.zip": zipped({"c.jpg": jpeg(2)})})
    assert sorted(update(out).sources) == ["a", "b", "c"]
    assert sorted(stored(out)) == ["a.jpg", "b.jpg", "c.jpg"]


def test_files_that_were_appended_one_by_one_all_stay(photos, out):
    build(photos / "000.jpg", out)
    build(photos / "001.jpg", out, append=True)
    write(photos, {"000.txt": "edited"})
    assert update(out, prune=True).changes == (0, 1, 0)
    assert sorted(stored(out)) == ["000.jpg", "001.jpg"]


@pytest.mark.parametrize("folder", ["project", "alice/project"])
def test_a_dataset_that_moves_with_its_sources_finds_them(tmp_path, folder):
    project = tmp_path / folder
    build([photo_folder(project / name / "photos", 2, start) for name, start in (("a", 0), ("b", 2))], project / "out")
    moved = Path(shutil.move(project, tmp_path / "elsewhere/deeper"))
    photo_folder(moved / "b/photos", 1, start=4)
    assert update(moved / "out").changes == (1, 0, 0)
    (tmp_path / "latest").symlink_to(moved / "out")
    assert update(tmp_path / "latest").changes == (0, 0, 0)


def test_a_source_in_the_home_folder_is_found_without_naming_that(home, tmp_path, out):
    source = photo_folder(home / "photos", 2)
    build(source, out)
    assert not any(b"alice" in data for data in tree(out).values())
    moved = shutil.move(out, tmp_path / "far/away/out")
    photo_folder(source, 1, start=2)
    assert update(moved).changes == (1, 0, 0)


def test_somebody_elses_home_folder_is_not_stored(tmp_path, out):
    build(photo_folder(tmp_path / "home/robert/photos", 2), out)
    assert not any(b"robert" in data for data in tree(out).values())
    refused(out, "location was not stored")


def test_a_copy_does_not_guess_between_its_own_source_and_the_originals(home):
    build(photo_folder(home / "first/photos", 2), home / "first/out")
    copy = shutil.copytree(home / "first", home / "second")
    write(copy / "photos", {"000.txt": "edited"})
    refused(copy / "out", "may be either .*second/photos or .*first/photos")
    build(copy / "photos", copy / "out", update=True)
    assert update(copy / "out").changes == (0, 0, 0)


def test_remote_sources_and_remote_datasets(bucket, photos, out):
    files = fsspec.filesystem("memory")
    files.pipe(f"{bucket}/in/a.jpg", jpeg(0))
    build(f"{bucket}/in", out)
    build(photos, f"{bucket}/out")
    files.pipe(f"{bucket}/in/b.jpg", jpeg(1))
    write(photos, {"new.jpg": jpeg(50)})
    assert update(out).changes == update(f"{bucket}/out").changes == (1, 0, 0)
    files.rm(f"{bucket}/in", recursive=True)
    refused(out, "found no images in 'in'", BuildError)


def test_a_url_is_stored_unless_it_may_hold_a_secret(tmp_path, out):
    served = write(tmp_path / "served", {"photos.zip": zipped({"a.jpg": jpeg(0)})})
    with Server(served) as server:
        server.etags = True
        build(f"{server.url}/photos.zip", out)
        build(f"{server.url}/photos.zip?token=hunter2", tmp_path / "signed")
        write(served, {"photos.zip": zipped({"a.jpg": jpeg(0), "b.jpg": jpeg(1)})})
        assert update(out).changes.added == 1
        assert not any(b"hunter2" in data for data in tree(tmp_path / "signed").values())
        refused(tmp_path / "signed", "may have held a secret")


def test_a_source_that_is_gone_changes_nothing_until_it_is_named(photos, tmp_path, out):
    other = photo_folder(tmp_path / "other", 2, start=20)
    build([photos, other], out)
    moved = shutil.move(other, tmp_path / "disk/other")
    refused(out, f"its source other, since there is nothing at {other}: give the sources")
    assert build([photos, moved], out, update=True).changes == (0, 0, 0)
    write(moved, {"new.jpg": jpeg(50)})
    assert update(out).changes == (1, 0, 0)


def test_a_location_that_now_holds_another_source_is_refused(tmp_path, out):
    folder = write(tmp_path / "in", {"a.zip": zipped({"a.jpg": jpeg(0)})})
    build(folder, out)
    (folder / "a.zip").rename(folder / "b.zip")
    refused(out, "its source a, since it is no longer found at")


def test_an_iterable_cannot_be_remembered(photos, out):
    build([photos, iter([{"image": jpeg(0)}])], out)
    refused(out, "samples of .* was an iterable")
    write(photos, {"new.jpg": jpeg(50)})
    assert update(out, append=True, source_name="photos").changes == (1, 0, 0)


def test_a_dataset_of_an_earlier_release_learns_its_sources_from_one_update(photos, out):
    build(photos, out)
    (ledger,) = out.glob("ledger/inputs-*")
    content = json.loads(unsealed(ledger.read_bytes()))
    del content["records"][0]["locations"]
    ledger.write_bytes(sealed(json.dumps(content).encode()))
    refused(out, "no record of where it is")
    assert build(photos, out, update=True).changes == update(out).changes == (0, 0, 0)


def test_a_forgotten_destination_is_not_taken_for_a_dataset(cli, photos):
    refused(photos, "no dataset at .* give SOURCE and DEST")
    assert cli("build", photos).status == 2
