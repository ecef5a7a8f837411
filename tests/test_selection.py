"""Filters, subsets, splits, mixing, sizes at load time, and other people's shards indexed in place."""

import io
import json
import os
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from helpers import Counting, build, damage, distance, encoded, jpeg, keys_of, picture, plain, tarred, tree, write
from PIL import Image
from servers import Server

from shardwriter.errors import DamagedError, DatasetError, OptionError
from shardwriter.loaders import Dataset, Loader, RandomCrop
from shardwriter.loaders.plan import selection


def items(count, name="a"):
    for n in range(count):
        more = {"score": n / 10, "lang": ("en", "de")[n % 2], "safe": n % 3 == 0} if n % 10 else {}
        yield {
            "id": n,
            "image": jpeg(n, (32 + 16 * (n % 3), 32)),
            "caption": f"{name}{n}",
            "label": "xyz"[n % 3],
            **more,
        }


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    build(items(60), folder := tmp_path_factory.mktemp("scored") / "a", shard_samples=13)
    return folder


def captions(batches):
    return [text for batch in batches for text, padding in zip(batch["caption"], batch["padding"]) if not padding]


@pytest.mark.parametrize(
    ("where", "holds"),
    [
        ("score > 4.5", lambda n: n > 45 and n % 10),
        ("1 <= score < 2 or label == 2", lambda n: 10 < n < 20 or n % 3 == 2),
        ("lang == 'de' and not safe", lambda n: n % 2 and n % 3),
        ("lang != 'de'", lambda n: n % 2 == 0),
        ("score == None", lambda n: n % 10 == 0),
        ("label_name in ['x', 'y'] and width > height", lambda n: n % 3 == 1),
        ("aspect >= 2 and metadata['score'] not in (0.2,)", lambda n: n % 3 == 2 and n != 2),
    ],
)
def test_a_filter_comes_before_the_ranks_are_split(scored, where, holds):
    loaders = [Loader(scored, 4, fields=["caption"], where=where, rank=rank, world_size=3) for rank in range(3)]
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {len(loaders[0])}
    assert sorted(captions(b for epoch in epochs for b in epoch)) == sorted(f"a{n}" for n in range(60) if holds(n))


@pytest.mark.parametrize(
    ("where", "told"),
    [
        ("scor > 1", "did you mean 'score'"),
        ("lang == de", "text needs quotes"),
        ("score == 'high'", "holds numbers"),
        ("lang > 'a'", "cannot be ordered"),
        ("label_name == 'w'", "no class 'w'"),
        ("__import__('os').getcwd()", "compare fields"),
        ("score > 100", "leaves no sample"),
        (lambda sample: True, "takes text"),
    ],
)
def test_a_bad_filter_says_why(scored, where, told):
    with pytest.raises(OptionError, match=told):
        Loader(scored, where=where)


def test_the_filter_is_part_of_the_state(scored):
    with pytest.raises(OptionError, match="where was 'score > 1' and is now None"):
        Loader(scored).load_state_dict(Loader(scored, where="score > 1").state_dict())


def test_a_subset_by_keys(scored):
    keys = keys_of(Loader(scored))[:7]
    assert (
        sorted(keys_of(Loader(scored, keys=keys)))
        == sorted(one["key"] for one in Dataset(scored, keys=keys))
        == sorted(keys)
    )
    with pytest.raises(OptionError, match="such as 'nobody'"):
        Loader(scored, keys=[*keys, "nobody"])


def test_the_validation_split_is_stable_as_the_dataset_grows(scored, out):
    build(items(300), out)
    train, val = (
        set(keys_of(Loader(out, 50, fields=[], split=split, val_share=0.2, seed=len(split))))
        for split in ("train", "val")
    )
    assert (len(train | val), train & val) == (300, set())
    assert 40 < len(val) < 80
    assert set(keys_of(Loader(scored, split="val", val_share=0.2))) == val & set(keys_of(Loader(scored)))


def test_mixing_by_weight(scored, out):
    build(items(7, "b"), out)

    def make(rank, world_size):
        return Loader({scored: 0.6, out: 0.4}, 4, size=32, fields=["caption"], rank=rank, world_size=world_size)

    loaders, totals = [make(rank, 3) for rank in range(3)], Counter()
    for _ in range(7):
        epochs = [list(loader) for loader in loaders]
        seen = Counter(captions(batch for epoch in epochs for batch in epoch))
        assert {len(epoch) for epoch in epochs} == {len(loaders[0])}
        assert {seen[f"a{n}"] for n in range(60)} == {1}
        assert sorted(seen[f"b{n}"] for n in range(7)) == [5, 5, 6, 6, 6, 6, 6]
        totals += seen
    assert {totals[f"b{n}"] for n in range(7)} == {40}  # the extra turn goes round

    head = [batch for loader in loaders for _, batch in zip(range(3), loader)]
    resumed = make(0, 1)
    resumed.load_state_dict(loaders[0].state_dict())
    assert Counter(text[0] for text in captions([*head, *resumed])) == {"a": 60, "b": 40}
    assert Loader([scored, out]).samples == 67


def test_each_occurrence_gets_its_own_augmentation(scored, out):
    build([{"image": picture(0), "caption": "b"}], out)
    loader = Loader({scored: 1, out: 1}, 8, fields=["caption", "crop_top_left"], transforms=[RandomCrop(16)])
    corners = [
        tuple(at.tolist())
        for batch in loader
        for text, at in zip(batch["caption"], batch["crop_top_left"])
        if text == "b"
    ]
    assert len(corners) == 60 > 50 < len(set(corners))


def test_features_of_different_encoders_do_not_mix(photos, tmp_path):
    for version in (1, 2):
        build(photos, tmp_path / str(version), size=16, encoders=[Counting(version=version)])
    with pytest.raises(OptionError, match=r"cannot mix the mean .* differ in version"):
        Loader([tmp_path / "1", tmp_path / "2"], 4)
    assert len(Loader([tmp_path / "1", tmp_path / "2"], 4, fields=["image"])) == 6


@pytest.mark.parametrize(
    "geometry", [{"size": "48x32"}, {"size": 40, "fit": "pad"}, {"buckets": 64, "bucket_step": 16}]
)
def test_sizes_at_load_time_equal_those_of_a_build(photos, tmp_path, out, geometry):
    build(photos, out, image_format="png")
    build(photos, tmp_path / "fitted", image_format="png", **geometry)
    fitted = Dataset(tmp_path / "fitted")
    batches = list(Loader(out, 4, **geometry))
    assert len(batches) == len(Loader(tmp_path / "fitted", 4))
    for batch in batches:
        for at, key in enumerate(batch["key"]):
            assert plain([{name: batch[name][at] for name in fitted[key]}]) == plain([fitted[key]])


def test_sizes_at_load_time_are_refused_with_latents(full):
    with pytest.raises(OptionError, match="cached latent"):
        Loader(full, 2, size=32, fields=["latent"])


def test_a_class_sorted_folder_shuffles_as_well_as_any(tmp_path, out):
    build(
        write(tmp_path / "in", {f"{n // 10:03d}/{n}.jpg": jpeg(0, (8, 8)) for n in range(2000)}), out, shard_samples=100
    )
    distinct = np.mean(
        [len(set(batch["label"].tolist())) for batch in Loader(out, 64, fields=["label"], drop_last=True)]
    )
    chance = np.random.default_rng(0)
    assert distinct > 0.95 * np.mean([len(set(chance.permutation(2000)[:64] // 10)) for _ in range(200)])


@pytest.fixture
def theirs(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    shards = {}
    for shard in range(3):
        members = []
        for n in range(5):
            members += [(f"./{n}.jpg", jpeg(n)), (f"./{n}.txt", f"{shard}-{n}"), (f"./{n}.cls", str(shard))]
            members += [(f"./{n}.json", json.dumps({"score": n}))] * (shard > 0)
        shards[f"part-{shard:03d}.tar"] = members
    shards["part-001.tar"] += [("p.png", encoded(picture(7), "PNG")), ("t.jpeg", encoded(picture(8), exif=turned))]
    shards["part-002.tar"] += [("junk.jpg", b"junk"), ("lonely.txt", "no image")]
    return write(
        tmp_path / "theirs", {name: tarred(members) for name, members in shards.items()} | {"sizes.json": "theirs"}
    )


def test_other_peoples_shards_load_in_place_and_untouched(cli, theirs):
    before = tree(theirs)
    result = cli("index", theirs)
    assert (result.status, "17 samples in 3 shards" in result.out, "part-{000..002}.tar" in result.out) == (
        0,
        True,
        True,
    )
    assert {name: data for name, data in tree(theirs).items() if not name.startswith(".shardwriter/")} == before
    assert json.loads(cli("info", theirs, "--json").out)["rejects"] == {"no image": 1, "not an image": 1}
    assert cli("verify", theirs).status == 0

    dataset = Dataset(theirs)
    assert (dataset["part-002/3"]["caption"], int(dataset["part-002/3"]["label"])) == ("2-3", 2)
    assert distance(dataset["part-001/p"]["image"].permute(1, 2, 0), picture(7)) == 0
    assert distance(dataset["part-001/t"]["image"].permute(1, 2, 0), picture(8).rotate(-90, expand=True)) < 3
    loaders = [
        Loader(theirs, 2, size=32, where="score >= 3", fields=["image", "caption", "score"], rank=r, world_size=2)
        for r in (0, 1)
    ]
    assert sorted(captions(batch for loader in loaders for batch in loader)) == ["1-3", "1-4", "2-3", "2-4"]
    assert sum(len(batch["image"]) for batch in Loader(theirs, 4, buckets=64, bucket_step=16)) == 17
    damage(theirs, "p", "png")
    with pytest.raises(DamagedError, match="part-001/p"):
        list(Loader(theirs))


def test_indexing_resumes_and_notices_changes(cli, theirs):
    cli("index", theirs)
    kept = theirs / ".shardwriter/part-000.index"
    written = kept.stat().st_mtime_ns
    for name in ("manifest.json", "versions/000001.json", "part-002.index"):
        (theirs / ".shardwriter" / name).unlink()
    assert "not finished" in cli("info", theirs).err
    assert "1/1 shard," in cli("index", theirs).err
    write(theirs, {"part-003.tar": tarred({"0.jpg": jpeg(0)})})
    assert "--update" in cli("index", theirs).err
    assert "18 samples" in cli("index", theirs, "--update").out
    assert kept.stat().st_mtime_ns == written


def test_the_index_of_read_only_shards_can_be_elsewhere(cli, theirs, out, monkeypatch):
    monkeypatch.setattr("shardwriter.commands.index.foreign._PROCESSES_FROM_BYTES", 0)
    before = tree(theirs)
    with Server(theirs.parent) as server:
        result = cli("index", f"{server.url}/theirs/part-{{000..002}}.tar", "--index", out, "--workers", 2)
        assert f'index="{out}"' in result.out
        assert plain(Loader(f"{server.url}/theirs", 4, size=32, index=out)) == plain(
            Loader(theirs, 4, size=32, index=out)
        )
    assert tree(theirs) == before


def test_compressed_or_cut_shards_are_refused(cli, theirs, tmp_path):
    os.truncate(theirs / "part-001.tar", 5120)
    assert "part-001.tar is cut short" in cli("index", theirs).err
    assert "compressed" in cli("index", write(tmp_path / "gz", {"a.tar": tarred({"0.jpg": jpeg(0)}, "gz")})).err


def test_other_peoples_quirks(cli, tmp_path):
    members = {
        "a.jpg": jpeg(0),
        "a.json": '\ufeff{"caption": "in json", "label": 3}',
        "b.jpg": jpeg(1)[:900],
        "b.json": "{}",
    }
    cli("index", folder := write(tmp_path / "json", {"0.tar": tarred(members)}))
    with pytest.warns(UserWarning, match="0/b is unusable"):
        (batch,) = Loader(folder, 2, on_damage="substitute")
    assert (batch["caption"], batch["label"].tolist(), batch["padding"].sum()) == (["in json"] * 2, [3, 3], 1)
    apart = tarred({"a.jpg": jpeg(0), "b.jpg": jpeg(1), "a.txt": "a", "b.txt": "b"})
    assert "not side by side" in cli("index", write(tmp_path / "apart", {"0.tar": apart})).err


def test_a_mask_does_not_stand_in_for_a_missing_image(cli, tmp_path, out):
    contents = {
        f"{n}.{suffix}": jpeg(n) for n in range(4) for suffix in ("jpg", "mask.png") if (n, suffix) != (2, "jpg")
    }
    theirs = write(tmp_path / "theirs", {"0.tar": tarred(contents)})
    assert "1  no image" in cli("index", theirs).out
    assert sorted(keys_of(Loader(theirs))) == ["0/0", "0/1", "0/3"]
    assert build(theirs, out).rejects == {"no image": 1}


def test_the_cost_of_keys_does_not_grow_with_shards_times_keys(scored):
    """Going through the keys for a shard would take a copy of them."""
    wanted = [f"{n:08d}" for n in range(200_000)]
    chosen = selection.Selection(None, np.array(wanted, "S"), None, 0.0, None)
    stored = np.array([b"00000007", b"00000007-longer", b"0000000", b"99999999", b""])
    tracemalloc.start()
    assert chosen.among_keys(stored).tolist() == [True, False, False, False, False]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < chosen.keys.nbytes / 4
    with pytest.raises(OptionError, match="leaves no sample"):
        Loader(scored, keys=[])


def test_a_filter_is_compiled_once_and_the_loader_can_still_be_pickled(scored, monkeypatch):
    compiled, parse = [], selection.Filter.parse
    monkeypatch.setattr(selection.Filter, "parse", lambda *given: compiled.append(given) or parse(*given))
    loader = Loader(scored, 4, fields=[], where="score > 2")
    twin = pickle.loads(pickle.dumps(loader))
    keys = keys_of(loader)
    assert len(compiled) == 1
    assert keys_of(twin) == keys


def test_an_epoch_too_long_to_plan_is_refused(scored, tmp_path, monkeypatch):
    write(tmp_path / "kohya", {"900_fox/a.jpg": jpeg(0), "2_cat/b.jpg": jpeg(1)})
    build(tmp_path / "kohya", tmp_path / "repeated", source_type="kohya")
    with pytest.raises(OptionError, match="weights closer"):
        Loader({scored: 1e-12, tmp_path / "repeated": 1}, fields=[])
    monkeypatch.setattr(selection, "MOST_REPEATS", 500)
    with pytest.raises(DatasetError, match="900 times an epoch.*where='repeats < 900'"):
        Loader(tmp_path / "repeated")
    assert Loader(tmp_path / "repeated", where="repeats < 900").samples == 2


@pytest.mark.parametrize("fitting", [{"size": 32}, {"buckets": 64}])
def test_fitting_a_dataset_without_images_is_refused(tmp_path, cli, fitting):
    array = io.BytesIO()
    np.save(array, np.zeros(3))
    write(
        tmp_path,
        {
            "0.tar": tarred(
                {f"{n}.{kind}": data for n in range(3) for kind, data in [("code.npy", array.getvalue()), ("txt", "a")]}
            )
        },
    )
    assert cli("index", tmp_path).status == 0
    with pytest.raises(OptionError, match="'image', which .* does not have"):
        Loader(tmp_path, 2, **fitting)
    assert len(keys_of(Loader(tmp_path, 2))) == 3


@pytest.mark.parametrize("flags", [[0, 1, True, False], [True, False, 0, 1]])
def test_a_flag_may_be_a_number_in_some_samples_and_a_boolean_in_others(out, flags):
    build([{"image": jpeg(n), "nsfw": flag} for n, flag in enumerate(flags)], out)
    assert [one["nsfw"] for one in Dataset(out, fields=["nsfw"], where="not nsfw")] == [0, 0]
