"""`remove`: which samples go, that they never come back, and that `clean` leaves nothing of them."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from helpers import Counting, build, jpeg, members, photo_folder, rejects, spoiled, stored, tarred, tree, write
from kills import attempt, kill, killed_command

import shardwriter
from shardwriter.errors import BuildError, NotFoundError, OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders import Dataset, Loader

ALL = {f"{n:03d}.jpg" for n in range(12)}


def remove(dataset, *sources, **options):
    return shardwriter.remove(dataset, sources, **{"on": "source", "quiet": True} | options)


def sources(dataset):
    return sorted(sample["source"] for sample in Dataset(dataset, fields=["source"]))


def all_but(*gone):
    return sorted(ALL - set(gone))


@pytest.fixture
def dataset(photos, out):
    build(photos, out, buckets=64, bucket_step=16, shard_samples=4)
    return out


def test_only_the_shards_concerned_are_written_and_the_rest_of_them_is_kept(dataset, photos, cli):
    before, tars = members(dataset), set(dataset.glob("*.tar"))
    removal = remove(dataset, "003.jpg")
    assert members(dataset) == {key: sample for key, sample in before.items() if key not in removal.keys}
    assert len(tars - set(dataset.glob("*.tar"))) == 1
    assert (removal.manifest.samples, removal.manifest.change.removed) == (11, 1)
    assert shardwriter.verify(dataset)

    after = tree(dataset)
    for flags in ((), ("--update",)):
        result = cli("build", photos, dataset, "--buckets", 64, "--bucket-step", 16, "--shard-samples", 4, *flags)
        assert "up to date" in result.err and "removed for good" in result.out
    assert tree(dataset) == after


@pytest.mark.parametrize(
    "content",
    [
        "001.jpg\n002.jpg",
        '\ufeff.\\001.jpg\r\n\r\n"002.jpg" \r\n001.jpg\r\n',
        "source\n001.jpg\n002.jpg\n",
        ",source\n0,001.jpg\n1,002.jpg\n",
        "why;file name\nasked;001.jpg\nasked;002.jpg\n",
        '["001.jpg", "002.jpg"]',
        '{"source": "001.jpg"}\n{"source": "002.jpg"}\n',
    ],
)
def test_a_list_or_a_table(dataset, tmp_path, cli, content):
    write(tmp_path, {"list": content})
    assert cli("remove", dataset, tmp_path / "list", "--on", "source").out.startswith("Removed 2 samples")
    assert sources(dataset) == all_but("001.jpg", "002.jpg")


def test_by_key_url_and_filter_with_a_list_that_grows(out):
    build([{"image": jpeg(n), "url": f"site/{n % 5}", "n": n} for n in range(10)], out, size=16, shard_samples=3)
    assert len(shardwriter.remove(out, where="n == 0 or n == 5").keys) == 2
    assert shardwriter.remove(out, where="n == 0").manifest.dataset_version == 2
    removal = shardwriter.remove(out, ["site/0", "site/1"], on="url")
    assert (len(removal.keys), removal.removed_before) == (2, 1)
    assert shardwriter.remove(out, np.array([1, 2]), on="n").removed_before == 1
    last = Dataset(out, where="n == 9")[0]["key"]
    assert shardwriter.remove(out, [*removal.keys, last]).keys == [last]
    assert sorted(int(sample["n"]) for sample in Dataset(out, fields=["n"])) == [3, 4, 7, 8]


def test_what_is_refused_or_tried_changes_nothing(dataset):
    before = tree(dataset)
    with pytest.raises(OptionError, match=r"1 entry of the list matched no sample \('01.jpg'\).*--allow-unmatched"):
        remove(dataset, "002.jpg", "01.jpg")
    with pytest.raises(OptionError, match="every sample"):
        shardwriter.remove(dataset, where="width > 0")
    with pytest.raises(OptionError, match="either a file of their ids or --where"):
        shardwriter.remove(dataset)
    assert str(remove(dataset, "002.jpg", dry_run=True)).startswith("Would remove 1 sample of 12")
    assert tree(dataset) == before
    assert remove(dataset, "002.jpg", "01.jpg", allow_unmatched=True).unmatched == 1
    assert sources(dataset) == all_but("002.jpg")


def test_a_whole_shard_may_go(dataset):
    keys = StoredDataset.open(dataset).index(1).keys()
    assert shardwriter.remove(dataset, keys).manifest.pattern == "shard-{000000,000002}.tar"
    assert len(sources(dataset)) == 8 and shardwriter.verify(dataset)


@pytest.mark.parametrize("options", [{"size": 32}, {"size": 32, "image_format": "none", "encoders": [Counting()]}])
def test_a_renamed_file_stays_out_and_a_kept_duplicate_stays_in(photos, out, tmp_path, caplog, options):
    encoders = options.get("encoders", ())
    shutil.copy(photos / "001.jpg", photos / "twin.jpg")
    build(photos, out, shard_samples=4, **options)
    remove(out, "001.jpg")
    assert "1 other sample has the same image" in caplog.text
    remove(out, "002.jpg")
    expected = [*all_but("001.jpg", "002.jpg"), "twin.jpg"]

    (photos / "001.jpg").rename(photos / "renamed.jpg")
    write(photos, {"002.jpg": jpeg(99), "twin.txt": "made again"})
    assert build(photos, out, update=True, size=16, encoders=encoders).changes.removed == 0
    assert sources(out) == expected
    assert rejects(out)["renamed.jpg"]["reason"] == "removed"

    more = photo_folder(tmp_path / "more", 3, start=20)
    for name in ("020.jpg", "021.jpg"):
        shutil.copy(photos / "renamed.jpg", more / name)
    build(more, out, append=True, encoders=encoders)
    assert sources(out) == sorted([*expected, "022.jpg"])


def test_a_removal_pulls_no_other_sample_under_a_limit(photos, out):
    build(photos, out, size=16, limit=4)
    first, *others = sources(out)
    remove(out, first)
    build(photos, out, update=True, size=24)
    assert sources(out) == others


def test_no_copy_or_merge_brings_one_back(photos, dataset, tmp_path):
    shutil.copy(photos / "001.jpg", photos / "twin.jpg")
    build(photos, dataset, update=True)
    old, copy, second, merged = (tmp_path / name for name in ("old", "copy", "second", "merged"))
    build(dataset, old)
    remove(dataset, "001.jpg", "002.jpg")
    expected = [*all_but("001.jpg", "002.jpg"), "twin.jpg"]

    build([old, dataset], merged)
    build(dataset, copy, source_name="with new keys")
    build(copy, second)
    build(old, dataset, append=True)
    assert [sources(one) for one in (merged, copy, second, dataset)] == [expected] * 4

    shutil.copy(photos / "002.jpg", photo_folder(tmp_path / "more", 1, start=20) / "again.jpg")
    build(tmp_path / "more", merged, append=True)
    assert sources(merged) == sorted([*expected, "020.jpg"])
    build(dataset, old, update=True, prune=True)
    assert sources(old) == expected


def test_columns_are_carried_over_and_clean_leaves_nothing(photos, out, tmp_path):
    write(photos, {"003.txt": "the first secret"})
    build(photos, out, size=32, shard_samples=4)
    shardwriter.add(out, encoders=[Counting()], quiet=True)
    rows = [f"{n:03d}.jpg,{n},{'the second secret' if n == 3 else ''}" for n in range(12)]
    write(tmp_path, {"t.csv": "\n".join(["source,n,caption", *rows])})
    shardwriter.add(out, table=tmp_path / "t.csv", on="source")
    means = {sample["source"]: sample["mean"].numpy() for sample in Dataset(out, fields=["source", "mean"])}
    image = stored(out)["003.jpg"]["raw"]["jpg"]
    parts = {name for name, data in tree(out).items() if name.startswith("columns/") and b"secret" in data}
    traces = [image[-200:], b"secret", means["003.jpg"].tobytes()]
    assert parts and all(any(trace in data for data in tree(out).values()) for trace in traces)

    shardwriter.remove(out, where="n == 3")
    for sample in Dataset(out, fields=["source", "n", "mean"]):
        assert int(sample["n"]) == int(sample["source"][:3]) != 3
        assert np.array_equal(sample["mean"], means[sample["source"]])
    shardwriter.clean(out, keep=10)
    assert [name for name, data in tree(out).items() if name in parts or any(one in data for one in traces)] == []
    assert shardwriter.verify(out)


def test_indexed_shards_hide_samples(tmp_path, out, cli):
    def shard(numbers):
        files = [((f"{n}.jpg", jpeg(n)), (f"{n}.json", json.dumps({"url": f"site/{n}"}))) for n in numbers]
        return tarred([member for pair in files for member in pair])

    def urls(dataset):
        return sorted(int(sample["url"][5:]) for sample in Dataset(dataset, fields=["url"]))

    shards = write(tmp_path / "shards", {"a.tar": shard([0, 1, 2]), "b.tar": shard([3]), "c.tar": shard([4, 5])})
    shardwriter.index(shards)
    build(shards, tmp_path / "earlier", size=16)
    tars = {tar: tar.read_bytes() for tar in shards.glob("*.tar")}
    write(tmp_path, {"list.txt": "site/1\nsite/3\nsite/5\n"})
    said = cli("remove", shards, tmp_path / "list.txt", "--on", "url").out
    assert "Hid 3 samples" in said and "still hold the images" in said
    assert all(tar.read_bytes() == data for tar, data in tars.items())
    assert urls(shards) == [0, 2, 4] and shardwriter.verify(shards)
    assert shardwriter.index(shards).dataset_version == 2
    build(shards, tmp_path / "earlier", update=True, prune=True)
    assert urls(tmp_path / "earlier") == [0, 2, 4]

    shardwriter.clean(shards)
    assert shardwriter.index(shards, update=True).dataset_version == 2
    write(shards, {"a.tar": shard([0, 1, 2, 6])})
    (shards / "c.tar").rename(shards / "d.tar")
    shardwriter.index(shards, update=True)
    build(shards, out, size=16)
    build(shards / "a.tar", tmp_path / "one", size=16)
    assert (urls(shards), urls(out), urls(tmp_path / "one")) == ([0, 2, 4, 6], [0, 2, 4, 6], [0, 2, 6])


def test_a_dataset_of_format_1(tmp_path):
    dataset = shutil.copytree(Path(__file__).parent / "data" / "format-1", tmp_path / "dataset")
    first, *others = (sample["key"] for sample in Dataset(dataset))
    assert shardwriter.remove(dataset, [first]).manifest.dataset_version == 2
    assert sorted(sample["key"] for sample in Dataset(dataset)) == sorted(others)
    assert shardwriter.verify(dataset)


def test_a_kill_at_any_step_leaves_a_whole_version_and_the_same_command_continues(dataset, tmp_path):
    opened = StoredDataset.open(dataset)
    keys = [opened.index(shard).keys()[0] for shard in (0, 2)]
    unbroken = shutil.copytree(dataset, tmp_path / "unbroken")
    shardwriter.remove(unbroken, keys)
    for moment in count(1, 2):
        copy = shutil.copytree(dataset, tmp_path / str(moment))
        if attempt("remove", copy, moment, {}, [keys], {}, target=killed_command) != -signal.SIGKILL:
            break
        assert len(sources(copy)) in (10, 12)
        shardwriter.remove(copy, keys)
        assert members(copy) == members(unbroken) and shardwriter.verify(copy)
        assert len(list(copy.glob("*.tar"))) == 3
    assert moment > 20


def test_a_build_from_shards_that_are_not_read_again(tmp_path, out):
    def shard(numbers):
        return tarred({f"{n}.jpg": jpeg(n) for n in numbers})

    shards = write(tmp_path / "shards", {"0.tar": shard([0, 1]), "1.tar": shard([2, 3])})
    build(shards, out, size=16, shard_samples=2)
    remove(out, "0.tar/1.jpg")
    assert build(shards, out, size=16, shard_samples=2).dataset_version == 2
    for last in (4, 5):
        write(shards, {"1.tar": shard(range(2, last + 1))})
        build(shards, out, update=True)
        assert sources(out) == ["0.tar/0.jpg", *(f"1.tar/{n}.jpg" for n in range(2, last + 1))]


def test_interrupted_changes_keep_no_trace_of_a_removed_sample(photos, out, tmp_path, caplog):
    write(photos, {"003.txt": "a secret"})
    build(photos, out, size=16, shard_samples=4, encoders=[Counting()])
    kill(photos, out, "000002.json", update=True, size=24)
    table = write(tmp_path, {"t.csv": "source,note\n003.jpg,a secret"}) / "t.csv"
    killed = attempt("add", out, "000002.json", {}, [], {"table": table, "on": "source"}, target=killed_command)
    assert killed == -signal.SIGKILL

    remove(out, "003.jpg")
    assert "Dropping 3 shards of another change" in caplog.text
    shardwriter.clean(out)
    assert [name for name, data in tree(out).items() if b"secret" in data] == []
    build(photos, out, update=True, size=24, encoders=[Counting()])
    assert sources(out) == all_but("003.jpg")


def test_in_a_bucket_under_a_running_loader(photos, s3):
    dataset = f"{s3.url}/dataset"
    build(photos, dataset, size=16, shard_samples=4)
    running = Dataset(dataset, fields=["source"])
    s3.fs.pipe(f"{s3.url}/list.txt", b"001.jpg\n002.jpg\n")
    shardwriter.remove(dataset, f"{s3.url}/list.txt", on="source")
    assert {sample["source"] for sample in running} == ALL
    assert sources(dataset) == all_but("001.jpg", "002.jpg")
    older = Loader(dataset, version=1, batch_size=4, fields=["source"])
    assert sorted({source for batch in older for source in batch["source"]}) == sources(dataset)
    shardwriter.clean(dataset)
    assert not any(b"photo 2" in s3.fs.cat(name) for name in s3.fs.find(dataset))


def test_a_list_that_is_run_again_takes_no_namesake(dataset, tmp_path):
    remove(dataset, "001.jpg")
    build(write(tmp_path / "more", {"001.jpg": jpeg(99)}), dataset, append=True)
    with pytest.raises(OptionError, match="'001.jpg' in the list .* removed before.*--on key"):
        remove(dataset, "001.jpg", "002.jpg")
    assert sources(dataset) == all_but()

    shards = write(tmp_path / "shards", {"0.tar": tarred({"a.jpg": jpeg(0), "b.jpg": jpeg(1)})})
    shardwriter.index(shards)
    remove(shards, "a", on="key")
    shardwriter.index(write(shards, {"1.tar": tarred({"a.jpg": jpeg(2)})}), update=True)
    with pytest.raises(OptionError, match="removed before"):
        remove(shards, "a", on="key")
    assert remove(shards, "0/a", "1/a", on="key").keys == ["1/a"]


@pytest.mark.parametrize("sizes", [(32, 16), (16, 16)])
def test_no_older_version_delivers_one_that_was_since_renamed_and_resized(photos, out, sizes):
    build(photos, out, size=32, shard_samples=4)
    build(photos, out, update=True, size=sizes[0])
    (photos / "001.jpg").rename(photos / "renamed.jpg")
    build(photos, out, update=True, size=sizes[0])
    build(photos, out, update=True, size=sizes[1])
    remove(out, "renamed.jpg")
    assert {sample["source"] for sample in Dataset(out, fields=["source"], version=1)} == set(all_but("001.jpg"))
    assert shardwriter.clean(out, keep=9).kept == [4]


def delivered(dataset, version):
    batches = Loader(dataset, version=version, batch_size=1, fields=["source"])
    return sorted({source for batch in batches for source in batch["source"]})


def test_no_older_version_delivers_one_that_a_single_update_renamed_and_resized(photos, out):
    build(photos, out, size=16, shard_samples=4)
    (photos / "001.jpg").rename(photos / "renamed.jpg")
    build(photos, out, update=True, prune=True, size=24)
    write(photos, {"001.jpg": jpeg(99)})
    remove(out, "renamed.jpg")
    assert delivered(out, 1) == all_but("001.jpg")
    assert shardwriter.clean(out, keep=5).kept == [3]
    assert len(list(out.glob("ledger/shard-*"))) == len(list(out.glob("*.tar")))
    build(photos, out, update=True)
    assert sources(out) == all_but()


@pytest.mark.parametrize("options", [{}, {"image_format": "none", "encoders": [Counting()]}])
def test_a_sample_that_was_pruned_goes_from_the_older_versions_and_stays_out(photos, out, options):
    build(photos, out, size=16, shard_samples=4, **options)
    (photos / "001.jpg").rename(photos.parent / "away.jpg")
    build(photos, out, update=True, prune=True, **options)
    assert remove(out, "001.jpg", dry_run=True).pruned == 1
    assert "1 sample was only in older versions" in str(remove(out, "001.jpg"))
    assert delivered(out, 1) == all_but("001.jpg")
    assert remove(out, "001.jpg").removed_before == 1

    (photos.parent / "away.jpg").rename(photos / "back.jpg")
    build(photos, out, update=True, **options)
    assert sources(out) == all_but("001.jpg")
    assert shardwriter.clean(out, keep=5).with_removed == [1] and shardwriter.verify(out)


@pytest.mark.parametrize("ids", [3, np.array(3), np.zeros((2, 2), int)])
def test_ids_that_are_no_flat_list(dataset, ids):
    with pytest.raises(OptionError, match="list"):
        shardwriter.remove(dataset, ids)


def test_the_advice_for_a_lost_ledger_works(dataset, tmp_path):
    remove(dataset, "001.jpg")
    max(dataset.glob("ledger/shard-*")).unlink()
    with pytest.raises(BuildError, match="no sound ledger.*`shardwriter build .* NEW_FOLDER`"):
        remove(dataset, "002.jpg")
    build(dataset, tmp_path / "copy")
    remove(tmp_path / "copy", "001.jpg", "002.jpg")
    assert sources(tmp_path / "copy") == all_but("001.jpg", "002.jpg")


def test_a_loader_gives_its_advice_for_a_lost_index_once(dataset):
    (dataset / "shard-000001.index").unlink()
    with pytest.raises(NotFoundError) as raised:
        delivered(dataset, 1)
    assert str(raised.value).count("rebuilds it") == 1


def test_a_pruned_row_whose_position_another_has_taken(out):
    rows = [{"image": jpeg(n), "url": f"site/{n}"} for n in range(5)]
    build(rows[:4], out, size=16)
    build([rows[0], *rows[2:4]], out, update=True, prune=True)
    assert shardwriter.remove(out, ["site/1"], on="url").pruned == 1
    assert shardwriter.remove(out, ["site/1"], on="url").removed_before == 1
    build(rows, out, update=True, prune=True)
    for version, expected in ((1, "023"), (2, "023"), (4, "0234")):
        urls = {sample["url"] for sample in Dataset(out, fields=["url"], version=version)}
        assert urls == {f"site/{n}" for n in expected}


def test_no_older_version_delivers_a_renamed_one_without_a_stored_image(photos, out):
    options = {"image_format": "none", "encoders": [Counting()]}
    build(photos, out, size=16, shard_samples=4, **options)
    (photos / "001.jpg").rename(photos / "renamed.jpg")
    build(photos, out, update=True, prune=True, **options)
    remove(out, "renamed.jpg")
    assert delivered(out, 1) == all_but("001.jpg")
    build(write(photos, {"001.jpg": jpeg(99)}), out, update=True, **options)
    assert sources(out) == all_but()
    assert shardwriter.clean(out, keep=5).with_removed == [1, 2]


def test_a_removal_by_key_reads_no_other_tar(dataset):
    remove(dataset, "003.jpg")
    opened = StoredDataset.open(dataset)
    with spoiled(*(dataset / name for name in opened.table.names()[1:])):
        assert shardwriter.remove(dataset, opened.index(0).keys()[:1]).manifest.samples == 10
    assert shardwriter.verify(dataset)
