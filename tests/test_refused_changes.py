"""A change that is refused after its work leaves other tools the shards of the dataset, and keeps that work."""

import pytest
from helpers import Counting, build, jpeg, photo_folder, tarred, tree, write

import shardwriter
from shardwriter.errors import BuildError
from shardwriter.format.dataset import StoredDataset
from shardwriter.storage import open_store


def files_in(dataset, suffix):
    return sorted(file.name for file in open_store(dataset).walk() if file.name.endswith(suffix))


def has_only_its_shards(dataset):
    return files_in(dataset, ".tar") == StoredDataset.open(dataset).table.names()


def refused_append(tmp_path, dataset):
    """Four samples, and two shards of an append that has too many rejects. It gives the source of that."""
    build(photo_folder(tmp_path / "photos", 4), dataset, size=16, shard_samples=2, encoders=[Counting()])
    members = {}
    for number in range(6):
        members |= {f"{number}.jpg": jpeg(20 + number) if number < 4 else b"junk", f"{number}.txt": b"a photo"}
    source = write(tmp_path / "shards", {"000.tar": tarred(members)})
    with pytest.raises(BuildError, match="--max-rejects"):
        build(source, dataset, append=True, source_type="webdataset", max_rejects=0.1, encoders=[Counting()])
    return source


def finish(source, dataset, **options):
    encoder = Counting()
    done = build(source, dataset, append=True, source_type="webdataset", max_rejects=1, encoders=[encoder], **options)
    return done, encoder.seen


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_refused_append_hides_its_tars_until_the_next_run(tmp_path, out, where, request, caplog):
    dataset = f"{request.getfixturevalue('s3').url}/refused" if where == "s3" else out
    source = refused_append(tmp_path, dataset)
    assert has_only_its_shards(dataset)
    assert "keeps 2 new shards in history/" in caplog.text

    build(tmp_path / "photos", dataset, size=16, shard_samples=2, encoders=[Counting()])  # It is up to date.
    with pytest.raises(BuildError, match="--max-rejects"):
        build(source, dataset, append=True, source_type="webdataset", max_rejects=0.1, encoders=[Counting()])
    assert finish(source, dataset, dry_run=True)[0].unchanged == 8
    assert has_only_its_shards(dataset)

    manifest, encoded = finish(source, dataset)
    assert (manifest.samples, encoded) == (8, 0)
    assert has_only_its_shards(dataset)
    assert not files_in(dataset, ".replaced")
    assert not shardwriter.verify(dataset).faults


def test_a_kill_may_leave_a_tar_under_both_names(tmp_path, out):
    source = refused_append(tmp_path, out)
    write(out, {"shard-000002.tar": (out / "history/shard-000002.replaced").read_bytes()})
    assert finish(source, out)[1] == 0
    assert not files_in(out, ".replaced")
    assert not shardwriter.verify(out).faults


def test_a_tar_of_the_user_is_not_overwritten_by_one_that_comes_back(tmp_path, out):
    source = refused_append(tmp_path, out)
    write(out, {"shard-000002.tar": b"mine"})
    before = tree(out)
    with pytest.raises(BuildError, match="shard-000002.tar is not one of this dataset's files: move it away"):
        finish(source, out)
    assert tree(out) == before
    (out / "shard-000002.tar").unlink()
    assert finish(source, out)[1] == 0


@pytest.mark.parametrize("command", ["clean", "remove", "update"])
def test_other_commands_delete_the_tars_that_were_set_aside(tmp_path, out, command):
    source = refused_append(tmp_path, out)
    if command == "clean":
        shardwriter.clean(out)
    elif command == "remove":
        shardwriter.remove(out, where='caption == "photo 1"', quiet=True)
    else:
        build(None, out, update=True, encoders=[Counting()])
    assert not {"history/shard-000002.replaced", "history/shard-000003.replaced"} & set(files_in(out, ".replaced"))
    assert has_only_its_shards(out)
    assert finish(source, out)[0].changes.added == 4
    assert not shardwriter.verify(out).faults
