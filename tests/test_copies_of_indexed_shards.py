"""A build from other people's shards follows what `add` and `remove` have done to their index."""

import json
import shutil

import numpy as np
import pytest
from added import add
from helpers import build, jpeg, tarred, write

import shardwriter
from shardwriter.errors import BuildError, DatasetError, OptionError
from shardwriter.loaders import Dataset


def shard(numbers, caption="old", first_image=None):
    members = {}
    for number in numbers:
        members[f"{number}.jpg"] = jpeg(first_image if first_image and not members else number)
        members[f"{number}.txt"] = f"{caption} {number}"
        members[f"{number}.json"] = json.dumps({"number": number})
    return tarred(members)


def join(dataset, folder, rows):
    (folder / "table.json").write_text(json.dumps(rows))
    add(dataset, table=folder / "table.json", on="number", replace_captions=True)


def held(dataset):
    samples = shardwriter.ls(dataset, fields="number,caption,metadata")
    return {one["number"]: (one["caption"], one["metadata"].get("score")) for one in samples}


@pytest.fixture
def theirs(tmp_path):
    folder = write(tmp_path / "all/theirs", {"a/0.tar": shard([0, 1]), "a/1.tar": shard([2, 3])})
    shardwriter.index(folder)
    join(folder, tmp_path, [{"number": 1, "caption": "new", "score": 0.5}, {"number": 2, "score": 2.5}])
    return folder


@pytest.mark.parametrize("source", ["all", "all/theirs", "all/theirs/a", "all/*/a/*.tar"])
def test_a_copy_has_the_added_values_and_no_removed_sample(theirs, tmp_path, source):
    shardwriter.remove(theirs, where="number == 3")
    build(tmp_path / source, tmp_path / "copy", size=32)
    assert held(tmp_path / "copy") == {0: ("old 0", None), 1: ("new", 0.5), 2: ("old 2", 2.5)}


@pytest.mark.parametrize("source", ["all", "all/theirs", "all/theirs/a", "all/*/a/*.tar"])
def test_an_update_sees_a_removal_wherever_the_index_lies(theirs, tmp_path, source):
    build(tmp_path / source, tmp_path / "copy", size=32)
    shardwriter.remove(theirs, where="number == 3")
    build(None, tmp_path / "copy", update=True, prune=True)
    assert held(tmp_path / "copy").keys() == {0, 1, 2}


def test_an_update_of_the_copy_follows_the_columns(theirs, tmp_path):
    build(theirs, tmp_path / "copy", size=32)
    join(theirs, tmp_path, [{"number": 3, "caption": "newer", "score": 3.5}])
    build(theirs, tmp_path / "copy", update=True)
    assert held(tmp_path / "copy") == {0: ("old 0", None), 1: ("new", 0.5), 2: ("old 2", 2.5), 3: ("newer", 3.5)}

    add(theirs, drop="score")
    build(theirs, tmp_path / "copy", update=True)
    assert held(tmp_path / "copy") == {0: ("old 0", None), 1: ("new", None), 2: ("old 2", None), 3: ("newer", None)}


def test_another_caption_column_holds_over_added_captions(theirs, tmp_path):
    build(theirs, tmp_path / "copy", size=32, caption_column="none")
    assert held(tmp_path / "copy")[1] == (None, 0.5)


@pytest.mark.parametrize("change", [{"caption": "edited"}, {"first_image": 9}])
def test_columns_are_not_laid_over_a_shard_that_has_changed(theirs, tmp_path, change):
    write(theirs, {"a/1.tar": shard([2, 3], **change)})
    with pytest.raises(DatasetError, match="has changed since it was indexed.*--update"):
        build(theirs, tmp_path / "copy", size=32)
    shardwriter.index(theirs, update=True)
    build(theirs, tmp_path / "copy", size=32)
    assert held(tmp_path / "copy") == held(theirs)


def test_shards_with_added_values_are_not_read_as_plain_tars(theirs, tmp_path):
    with pytest.raises(OptionError, match="would be lost.*--source-type webdataset"):
        build(theirs, tmp_path / "copy", size=32, source_type="tar")


def test_an_update_follows_an_index_inside_the_source(theirs, tmp_path):
    build(tmp_path / "all", tmp_path / "copy", size=32)
    shardwriter.remove(theirs, where="number == 3")
    build(tmp_path / "all", tmp_path / "copy", update=True, prune=True)
    assert sorted(held(tmp_path / "copy")) == [0, 1, 2]


class Lengths:
    name, reads, chunk_size, fields, identity = "lengths", "captions", 4, ("length",), {"version": 1}

    def prepare(self, captions, notes):
        return captions

    def encode(self, prepared):
        return [{"length": np.array([[len(one)] for one in captions], np.float32)} for captions in prepared]


def loaded(dataset, field):
    return {int(one["number"]): one[field].tolist() for one in Dataset(dataset, fields=["number", field])}


def test_added_arrays_are_copied_while_they_hold(theirs, tmp_path, tiny_vae, caplog):
    add(theirs, vae=tiny_vae, size=32, encoders=[Lengths()])
    same = build(theirs, tmp_path / "same", size=32)
    assert sorted(same.encoders) == ["latent", "lengths"]
    assert loaded(tmp_path / "same", "latent") == loaded(theirs, "latent")
    assert loaded(tmp_path / "same", "length") == {0: [5], 1: [3], 2: [5], 3: [5]}

    assert list(build(theirs, tmp_path / "larger", size=64).encoders) == ["lengths"]
    assert "Leaving out the latent" in caplog.text
    assert list(build(theirs, tmp_path / "mute", size=32, caption_column="none").encoders) == ["latent"]
    assert list(build(theirs, tmp_path / "slim", size=32, drop="lengths").encoders) == ["latent"]


def test_an_update_takes_arrays_that_were_added_later(theirs, tmp_path):
    build(theirs, tmp_path / "copy", size=32)
    add(theirs, encoders=[Lengths()])
    build(theirs, tmp_path / "copy", update=True)
    assert loaded(tmp_path / "copy", "length") == {0: [5], 1: [3], 2: [5], 3: [5]}


def test_where_takes_what_it_takes_of_the_index(theirs, tmp_path):
    copy = tmp_path / "copy"
    build(theirs, copy, size=32, where="score > 1 or caption == 'new'")
    assert held(copy) == {1: ("new", 0.5), 2: ("old 2", 2.5)}
    join(theirs, tmp_path, [{"number": 3, "caption": "newer", "score": 3.5}])
    build(None, copy, update=True)
    assert held(copy).keys() == {1, 2, 3}
    build(None, copy, update=True, prune=True, where="number < 2")
    assert held(copy).keys() == {0, 1}
    with pytest.raises(OptionError, match="there is no field 'scroe'"):
        build(theirs, tmp_path / "other", where="scroe > 1")
    with pytest.raises(BuildError, match="--where"):
        build(theirs, tmp_path / "other", where="score > 9")


@pytest.mark.parametrize("changed", [shard([0, 1], "new"), shard(range(9))], ids=["same size", "longer"])
def test_where_needs_an_index_that_is_up_to_date(tmp_path, out, changed):
    theirs = write(tmp_path / "theirs", {"0.tar": shard([0, 1])})
    with pytest.raises(OptionError, match="run `shardwriter index"):
        build(theirs, out, where="number == 1")
    shardwriter.index(theirs)
    with pytest.raises(DatasetError, match="has changed since it was indexed"):
        build(write(theirs, {"0.tar": changed}), out, where="number == 1")
    shardwriter.index(theirs, update=True)
    build(theirs, out, where="number == 1")
    assert held(out).keys() == {1}


@pytest.mark.parametrize("harm", ["new shard", "lost index"])
def test_an_update_never_forgets_its_filter(theirs, out, harm):
    build(theirs, out, where="number == 1")
    if harm == "new shard":
        write(theirs, {"a/2.tar": shard([4, 5])})
    else:
        shutil.rmtree(theirs / ".shardwriter")
    with pytest.raises(OptionError, match="run `shardwriter index"):
        build(None, out, update=True)
    shardwriter.index(theirs, update=True)
    build(None, out, update=True)
    assert held(out).keys() == {1}


def test_shards_without_an_index_are_appended_to_a_filtered_copy(theirs, tmp_path, out):
    build(theirs, out, where="number == 1")
    more = write(tmp_path / "more", {"0.tar": shard([4, 5])})
    build(more, out, append=True)
    build(None, out, update=True)
    assert held(out).keys() == {1, 4, 5}


def test_a_filtered_copy_follows_an_index_that_reads_other_captions(tmp_path, out):
    members = {
        "0.jpg": jpeg(0),
        "0.json": '{"a": "cat", "b": "dog"}',
        "1.jpg": jpeg(1),
        "1.json": '{"a": "dog", "b": "cat"}',
    }
    theirs = write(tmp_path / "theirs", {"0.tar": tarred(members)})
    shardwriter.index(theirs, caption_column="a")
    build(theirs, out, where="caption == 'cat'")
    shardwriter.index(theirs, caption_column="b", update=True)
    build(None, out, update=True, prune=True)
    assert [one["source"] for one in shardwriter.ls(out)] == ["0.tar/1.jpg"]
