"""`clean` deletes what only older versions need, and nothing else."""

import shutil
import signal
from itertools import count

import numpy as np
import pyarrow.parquet
import pytest
from helpers import Counting, build, is_whole, jpeg, keys_of, tarred, tree, write
from kills import attempt_command, kill

import shardwriter
from shardwriter.errors import DatasetError, OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders import Loader


@pytest.fixture
def thrice_built(photos, out):
    """Version 2 replaced shard 0 or so, and version 3 another."""
    write(photos, {"bad.jpg": b"junk"})
    build(photos, out, size=16, shard_samples=4, encoders=[Counting()])
    build(write(photos, {"001.txt": "second", "worse.jpg": b"junk"}), out, update=True, encoders=[Counting()])
    build(write(photos, {"009.txt": "third"}), out, update=True, encoders=[Counting()])
    return out


def captions_of(dataset, version):
    opened = StoredDataset.open(dataset, version=version)
    shards = range(opened.manifest.shards)
    return sorted(caption for shard in shards for caption in opened.values(shard, ["caption"])["caption"])


def test_only_the_newest_version_is_left(cli, thrice_built):
    out, before = thrice_built, tree(thrice_built)
    result = shardwriter.clean(out)
    after = tree(out)
    assert (result.versions, result.kept) == ([1, 2], [3])
    assert sorted(before.keys() - after.keys()) == result.files
    assert sum(len(before[name]) for name in result.files) == result.bytes
    assert not [name for name in after if name.startswith("history/")]
    assert len([name for name in after if name.endswith(".index")]) == 1 + shardwriter.info(out).shards
    assert len([name for name in after if name.endswith(".rejects")]) == 1
    assert is_whole(out)
    assert cli("clean", out).out == "Nothing to delete; version 3 stays\n"
    assert tree(out) == after


def test_the_kept_versions_still_read(thrice_built):
    expected = [captions_of(thrice_built, version) for version in (2, 3)]
    assert shardwriter.clean(thrice_built, keep=2).versions == [1]
    assert [captions_of(thrice_built, version) for version in (2, 3)] == expected
    assert shardwriter.clean(thrice_built, keep=5).files == []
    with pytest.raises(OptionError, match="--keep"):
        shardwriter.clean(thrice_built, keep=0)


def test_a_dry_run_names_what_the_command_then_deletes(cli, thrice_built):
    before = tree(thrice_built)
    shown = cli("clean", thrice_built, "--dry-run").out
    assert tree(thrice_built) == before
    assert shown.startswith("Would delete versions 1 and 2, with ")
    assert [line.strip() for line in shown.splitlines()[1:]] == shardwriter.clean(thrice_built).files


def test_a_reader_of_a_cleaned_version_is_told(cli, photos, out):
    build(photos, out, size=16)
    loader = Loader(out, 4)
    build(write(photos, {"001.txt": "edited"}), out, update=True)
    shardwriter.clean(out)
    with pytest.raises(DatasetError, match=r"version 1 of .* was deleted by `shardwriter clean`"):
        list(loader)
    with pytest.raises(DatasetError, match=r"version 1 of .* was deleted by `shardwriter clean`"):
        StoredDataset.open(out, version=1)
    assert "1  build: 12 samples added (cleaned)\n        2  update: 1 sample changed\n" in cli("info", out).out


def test_what_is_not_ours_stays(thrice_built):
    theirs = ["notes.txt", "faiss.index", "history/notes.txt", "columns/mine.values", "versions/v1.json"]
    theirs += ["shard-000099.tar", "shard-000000.tar", "more/shard-000000.index"]
    write(thrice_built, {name: "mine" for name in theirs if not (thrice_built / name).exists()})
    shardwriter.clean(thrice_built)
    assert [name for name in theirs if not (thrice_built / name).exists()] == []


def test_an_unfinished_update_goes_on_where_it_was(photos, thrice_built):
    kill(write(photos, {"new.jpg": jpeg(99)}), thrice_built, "versions/000004.json", update=True)
    result = shardwriter.clean(thrice_built)
    assert "unfinished command's work stay" in str(result)
    assert build(photos, thrice_built, update=True, encoders=[encoder := Counting()]).changes == (1, 0, 0)
    assert encoder.seen == 0
    assert is_whole(thrice_built)


def test_killed_at_any_moment_the_same_command_finishes(thrice_built, tmp_path):
    unbroken = shutil.copytree(thrice_built, tmp_path / "unbroken")
    shardwriter.clean(unbroken)
    for moment in count(0, 3):
        copy = shutil.copytree(thrice_built, tmp_path / str(moment))
        status = attempt_command("clean", copy, moment)
        for version in (1, 2, 3):  # Each is whole, or says that it is gone.
            try:
                assert len(captions_of(copy, version)) == 12
            except DatasetError as error:
                assert "was deleted by" in str(error)
        shardwriter.clean(copy)
        assert tree(copy) == tree(unbroken), moment
        if status != -signal.SIGKILL:
            break
    assert (status, moment > 20) == (0, True)


def test_indexed_shards_keep_their_older_indexes_until_then_and_are_never_touched(tmp_path):
    samples = {f"{n}.{suffix}": data for n in range(4) for suffix, data in (("jpg", jpeg(n)), ("txt", f"a {n}\nb {n}"))}
    shards = write(tmp_path / "shards", {"shard-000000.tar": tarred(samples), "mine.index": "mine"})
    theirs = tree(shards)
    shardwriter.index(shards, caption_per="line")
    loader, first = Loader(shards, 2, fields=["caption"]), tree(shards / ".shardwriter")
    write(shards, {"shard-000001.tar": tarred({"9.jpg": jpeg(9)})})
    assert shardwriter.index(shards, update=True, caption_per="file").dataset_version == 2
    assert tree(shards / ".shardwriter")["shard-000000.index"] == first["shard-000000.index"]
    assert sorted(keys_of(loader)) == [f"shard-000000/{n}" for n in range(4)]

    assert "shard-000000.index" in shardwriter.clean(shards).files
    assert theirs.items() <= tree(shards).items()
    assert is_whole(shards)
    assert shardwriter.index(shards).dataset_version == 2


def test_in_a_bucket(photos, s3):
    out = f"{s3.url}/out"
    build(photos, out, size=16, shard_samples=6)
    build(write(photos, {"001.txt": "edited"}), out, update=True)
    assert len(s3.fs.find(f"{out}/history")) == 1
    assert shardwriter.clean(out).versions == [1]
    assert s3.fs.find(f"{out}/history") == []
    assert is_whole(out)


class Telling(Counting):
    """Its feature is the caption itself, so that a search can find it."""

    def __init__(self, name="spelt"):
        super().__init__(name, reads="captions")

    def prepare(self, item, notes):
        return np.array([list(caption.encode().ljust(20)) for caption in item], np.uint8)


def files_with(folder, *traces):
    """Parquet is compressed, so it is searched as its values."""
    contents = tree(folder)
    for name in contents:
        if name.endswith(".values"):
            contents[name] = repr(pyarrow.parquet.read_table(folder / name).to_pydict()).encode()
    return [name for name, data in contents.items() if any(trace in data for trace in traces)]


def test_nothing_of_a_removed_sample_is_left(photos, tmp_path, out):
    build(write(photos, {"private.jpg": b"not an image yet"}), out, shard_samples=5)
    build(write(photos, {"private.jpg": jpeg(77), "private.txt": "secret one"}), out, update=True)
    shardwriter.add(out, encoders=[Telling()], quiet=True)
    table = write(tmp_path, {"t.csv": "source,caption,note\nprivate.jpg,secret two,secret three\n001.jpg,fine,fine"})
    joined = {"table": table / "t.csv", "on": "source", "replace_captions": True}
    shardwriter.add(out, **joined, encoders=[Telling()], quiet=True)
    killed = attempt_command("add", out, "versions/000005.json", encoders=[Telling("unfinished")], quiet=True)
    assert killed == -signal.SIGKILL
    shardwriter.remove(out, ["private.jpg"], on="source", quiet=True)

    traces = b"private", b"secret", jpeg(77)[-200:]
    kinds = {name.rpartition(".")[2] for name in files_with(out, *traces)}
    assert kinds == {"replaced", "catalog", "arrays", "values", "rejects"}
    result = shardwriter.clean(out, keep=99)
    assert (result.with_removed, result.kept) == ([1, 2, 3, 4], [5])
    assert "Removed samples are in versions 1 to 4" in str(result)
    assert files_with(out, *traces) == []
    assert is_whole(out)

    # The unfinished parts of the other shards are still of use.
    shardwriter.add(out, encoders=[encoder := Telling("unfinished")], quiet=True)
    assert encoder.seen < 6


def test_a_version_from_before_a_removed_sample_came_stays(photos, tmp_path, out):
    build(photos, out, size=8)
    build(write(tmp_path / "more", {"a.jpg": jpeg(50), "b.jpg": jpeg(51)}), out, append=True)
    shardwriter.remove(out, ["a.jpg"], on="source", quiet=True)
    assert shardwriter.clean(out, keep=3).kept == [1, 3]
    assert len(keys_of(Loader(out, 4, version=1))) == 12


def test_nothing_of_a_hidden_sample_is_left_beside_indexed_shards(tmp_path):
    samples = {"a.jpg": jpeg(0), "a.txt": "fine", "b.jpg": jpeg(1), "b.txt": "secret"}
    shards = write(tmp_path / "shards", {"0.tar": tarred(samples)})
    shardwriter.index(shards)
    shardwriter.add(shards, encoders=[Telling()], quiet=True)
    shardwriter.remove(shards, where="caption == 'secret'", quiet=True)
    for _ in range(2):
        shardwriter.clean(shards, keep=99)
        assert files_with(shards, b"secret") == ["0.tar"]
        assert shardwriter.index(shards).samples == 1
        assert files_with(shards, b"secret") == ["0.tar"]
    assert is_whole(shards)


def test_an_index_in_a_folder_below_ours_is_left_alone(tmp_path):
    indexes = {"train": tmp_path / "index", "val": tmp_path / "index" / "val"}
    for name, index in indexes.items():
        write(tmp_path / name, {"0.tar": tarred({"a.jpg": jpeg(0), "b.jpg": jpeg(1)})})
        shardwriter.index(tmp_path / name, index=index)
        shardwriter.remove(tmp_path / name, ["a"], index=index, quiet=True)
    before = tree(indexes["val"])
    assert shardwriter.clean(tmp_path / "train", index=indexes["train"]).files
    assert tree(indexes["val"]) == before


def test_a_damaged_or_missing_older_version_does_not_keep_a_removed_sample(thrice_built):
    out = thrice_built
    shardwriter.remove(out, ["003.jpg"], on="source", quiet=True)
    (out / "versions/000001.json").unlink()
    before = tree(write(out, {"versions/000002.json": '{"cut'}))
    with pytest.raises(DatasetError, match=r"000002.json is damaged.*--keep 2"):
        shardwriter.clean(out, keep=3)
    assert tree(out) == before
    assert shardwriter.clean(out, keep=2).versions == [1, 2, 3]
    assert files_with(out, b"003.jpg") == []
    assert is_whole(out)
