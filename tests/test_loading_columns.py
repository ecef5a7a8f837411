"""What `add` has added, as a Loader and a Dataset deliver it."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import Counting, build, jpeg, keys_of, photo_folder, plain, tarred, write
from servers import Server

import shardwriter
from shardwriter.errors import DamagedError, DatasetError, OptionError
from shardwriter.format.dataset import StoredDataset
from shardwriter.loaders import Dataset, DropCaption, Loader, RandomCaption, RandomFlip, Rename
from shardwriter.loaders.io import index_cache

SAMPLES = 20


def add_table(dataset, rows, **options):
    table = dataset.parent / "table.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    shardwriter.add(dataset, table=table, on="source", quiet=True, **options)


def values_of(n):
    return {"score": n / 10, "rank": n, "safe": n % 2 == 0, "style": f"style {n}"}


def captions_of(n):
    return [f"new {n}", f"a second new caption of {n}"] if n % 3 == 0 else [f"photo {n}"]


def numbers_of(batch):
    return [int(source[:3]) for source in batch["source"]]


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    """Samples from 15 on have no row in the table, and every third has replaced captions."""
    root = tmp_path_factory.mktemp("added")
    lengths = Counting("length", reads="captions")
    build(photo_folder(root / "photos", SAMPLES), root / "data", size=32, shard_samples=6, encoders=[lengths])
    shardwriter.add(root / "data", encoders=[Counting("mean")], quiet=True)
    add_table(root / "data", [{"source": f"{n:03d}.jpg", **values_of(n)} for n in range(15)])
    replaced = [{"source": f"{n:03d}.jpg", "caption": captions_of(n)} for n in range(0, SAMPLES, 3)]
    add_table(root / "data", replaced, replace_captions=True, encoders=[lengths])
    return root / "data"


@pytest.fixture
def http(added):
    with Server(added.parent) as server:
        yield server


EVERYTHING = {
    "fields": ["image", "mean", "length", "caption", "captions", "rank", "style", "metadata"],
    "transforms": [RandomCaption(), DropCaption(0.2)],
}


def test_additions_leave_the_order_as_it_was(added):
    assert keys_of(Loader(added, 4)) == keys_of(Loader(added, 4, version=1))


def test_an_added_array_is_a_default_field_and_belongs_to_its_image(added):
    for batch in Loader(added, 4):
        assert "score" not in batch
        assert torch.allclose(batch["mean"].float(), batch["image"].float().mean((2, 3)), atol=2)


def test_added_numbers_are_tensors_with_a_value_for_the_missing(added):
    (batch,) = Loader(added, SAMPLES, fields=["source", "score", "rank", "safe", "style", "metadata"])
    assert [batch[name].dtype for name in ("score", "rank", "safe")] == [torch.float64, torch.int64, torch.bool]
    for at, n in enumerate(numbers_of(batch)):
        score, rank, safe = (batch[name][at].item() for name in ("score", "rank", "safe"))
        if n < 15:
            assert {"score": score, "rank": rank, "safe": safe, "style": batch["style"][at]} == values_of(n)
            assert batch["metadata"][at] == values_of(n)
        else:
            assert math.isnan(score)
            assert (rank, safe, batch["style"][at], batch["metadata"][at]) == (-1, False, None, {})


def test_a_column_overrides_the_shards_metadata_row_by_row(out):
    build(({"image": jpeg(n), "serial": n, "score": 0.5} for n in range(4)), out)
    table = write(out.parent, {"scores.csv": "serial,score\n2,9.5\n"}) / "scores.csv"
    shardwriter.add(out, table=table, on="serial", quiet=True)
    (batch,) = Loader(out, 4, fields=["serial", "score"])
    assert dict(zip(batch["serial"], batch["score"].tolist())) == {0: 0.5, 1: 0.5, 2: 9.5, 3: 0.5}


def build_with_late_keys(out):
    """Only the last two of 70 samples have `score` and `rank`, so the manifest knows neither."""
    late = {68: {"score": 0.5, "rank": 3.0}, 69: {"score": 1.5, "rank": 3.5}}
    items = ({"image": jpeg(n), "serial": n, **late.get(n, {})} for n in range(70))
    build(items, out, size=16, shard_samples=30)
    assert "score" not in StoredDataset.open(out).manifest.metadata


def test_fields_takes_a_key_that_the_first_samples_lack(out):
    build_with_late_keys(out)
    (batch,) = Loader(out, 70, fields=["serial", "score"])
    assert dict(zip(batch["serial"], batch["score"])) == dict.fromkeys(range(68)) | {68: 0.5, 69: 1.5}
    (renamed,) = Loader(out, 70, fields=["score"], transforms=[Rename(score="weight")])
    assert renamed["weight"] == batch["score"]
    with pytest.raises(OptionError, match="has no field 'scores'"):
        Loader(out, fields=["scores"])


@pytest.mark.parametrize("more", [[], ["metadata"]])
def test_a_column_does_not_hide_a_key_that_the_first_samples_lack(out, more):
    build_with_late_keys(out)
    table = write(out.parent, {"scores.csv": "serial,score,rank\n2,9.5,1\n"}) / "scores.csv"
    shardwriter.add(out, table=table, on="serial", quiet=True)
    (batch,) = Loader(out, 70, fields=["score", *more], where="score > 0")
    assert sorted(batch["score"].tolist()) == [0.5, 1.5, 9.5]
    (batch,) = Loader(out, 70, fields=["rank", *more], where="rank <= 3")
    assert sorted(batch["rank"].tolist()) == [1, 3]
    with pytest.raises(DatasetError, match="rank was added as whole numbers"):
        list(Loader(out, 70, fields=["rank", *more]))


def test_a_job_that_names_its_keys_resumes_after_one_of_them_was_removed(out):
    build(({"image": jpeg(n)} for n in range(6)), out, size=16)
    keys = [batch["key"][0] for batch in Loader(out)][:4]
    loader = Loader(out, keys=keys)
    for _ in loader:
        state = loader.state_dict()
        break
    _, gone, *rest = (batch["key"][0] for batch in Loader(out, keys=keys))
    shardwriter.remove(out, [gone])

    resumed = Loader(out, keys=keys)
    resumed.load_state_dict(state)
    assert [batch["key"][0] for batch in resumed if not batch["padding"]] == rest
    assert {batch["key"][0] for batch in resumed} == set(keys) - {gone}
    with pytest.raises(OptionError, match="1 of keys= is not in the dataset, such as 'typo'"):
        Loader(out, keys=[*keys, "typo"])


def test_a_filter_tests_added_values_and_replaced_captions(added):
    def selected(where):
        return sorted(n for batch in Loader(added, 4, fields=["source"], where=where) for n in numbers_of(batch))

    assert selected("score > 0.95 and safe") == [10, 12, 14]
    assert selected("rank == None") == [15, 16, 17, 18, 19]
    assert selected("caption == 'new 3' or style == 'style 4'") == [3, 4]


def test_replaced_captions_come_with_their_features(added):
    for batch in Loader(added, 4, fields=["source", "caption", "captions"]):
        assert batch["captions"] == [captions_of(n) for n in numbers_of(batch)]
        assert batch["caption"] == [captions[0] for captions in batch["captions"]]
    loader = Loader(added, 4, fields=["caption", "length"], transforms=EVERYTHING["transforms"])
    features_alone = Loader(added, 4, fields=["length"], transforms=EVERYTHING["transforms"])
    seen = set()
    for _ in range(12):
        for batch, alone in zip(loader, features_alone, strict=True):
            assert batch["length"].flatten().tolist() == list(map(len, batch["caption"]))
            assert torch.equal(batch["length"], alone["length"])
            seen.update(batch["caption"])
    assert seen == {"", *(caption for n in range(SAMPLES) for caption in captions_of(n))}


def test_every_way_of_reading_gives_the_same(added, http, monkeypatch):
    expected = plain(Loader(added, 4, **EVERYTHING))
    assert plain(Loader(f"{http.url}/data", 4, **EVERYTHING)) == expected
    assert plain(Loader(added, 4, processes=1, start_method="fork", **EVERYTHING)) == expected

    samples = plain(Dataset(added, **EVERYTHING))
    monkeypatch.setattr(index_cache, "GROUPS_HELD", 0)  # Rows are then read singly.
    dataset = Dataset(added, **EVERYTHING)
    assert plain(dataset) == plain(dataset) == samples


@pytest.mark.parametrize(
    ("field", "read"), [("image", {".tar"}), ("mean", {".arrays"}), ("score", {".values"}), ("source", {".tar"})]
)
def test_only_the_files_of_the_wanted_fields_are_read(http, field, read):
    list(Loader(f"{http.url}/data", 4, fields=[field]))
    assert http.requests.keys() & {".tar", ".arrays", ".values"} == read
    assert http.requests[read.pop()] <= 8  # The first step has requests of its own in each of the four shards.


def test_the_disk_cache_keeps_columns(http, tmp_path):
    expected = plain(Loader(f"{http.url}/data", 4, cache_dir=tmp_path, **EVERYTHING))
    loader = Loader(f"{http.url}/data", 4, cache_dir=tmp_path, **EVERYTHING)
    http.requests.clear()
    assert plain(loader) == expected
    assert not http.requests


def test_a_column_mixes_with_a_field_that_another_dataset_has_in_its_shards(added, out):
    items = ({"image": jpeg(n), "caption": "built in", "score": 7.5} for n in range(5))
    build(items, out, size=32, encoders=[Counting("mean")])
    for batch in Loader({added: 1, out: 1}, 4, fields=["image", "mean", "score", "caption", "source"]):
        assert torch.allclose(batch["mean"].float(), batch["image"].float().mean((2, 3)), atol=2)
        for source, caption, score in zip(batch["source"], batch["caption"], batch["score"]):
            if caption == "built in":
                assert score == 7.5
            else:
                n = int(source[:3])
                assert (caption, score) == (captions_of(n)[0], n / 10 if n < 15 else None)


def test_damage_in_a_part_is_an_error_or_is_substituted(added, out):
    dataset = StoredDataset.open(shutil.copytree(added, out))
    index = dataset.part_indexes(0, ["mean.npy"])["mean.npy"]
    key, data = index.keys()[0], bytearray((out / index.shard).read_bytes())
    data[index.offsets("mean.npy")[0] + index.sizes("mean.npy")[0] - 1] ^= 1
    (out / index.shard).write_bytes(data)
    with pytest.raises(DamagedError, match=f"mean of sample {key} in .*arrays is damaged"):
        list(Loader(out, 4))
    with pytest.warns(UserWarning, match="another sample takes its place"):
        batches = list(Loader(out, 4, on_damage="substitute"))
    assert key not in keys_of(batches)
    assert sum(batch["padding"].sum() for batch in batches) == 1

    (out / dataset.part("score", 0).name).write_bytes(b"other bytes")
    with pytest.raises(DamagedError, match=r"\.values is damaged"):
        list(Loader(out, 4, fields=["score"]))


@pytest.mark.parametrize("geometry", [{"size": 32}, {"buckets": 64, "bucket_step": 16}])
def test_latents_of_indexed_shards_bring_their_geometry(tmp_path, out, tiny_vae, geometry):
    sizes = [(96, 64), (64, 96), (80, 80), (128, 64)]
    shards = {f"{n}.tar": tarred({f"{n}{k}.jpg": jpeg(4 * n + k, sizes[k]) for k in range(4)}) for n in range(2)}
    shardwriter.index(write(out, shards))
    before = keys_of(Loader(out, fields=["image"]))
    shardwriter.add(out, vae=tiny_vae, flip=True, quiet=True, **geometry)

    fields = ["image", "crop_top_left", "target_size"]
    batches = list(Loader(out, 2, fields=[*fields, "latent"]))
    for batch in batches:
        assert [8 * side for side in batch.pop("latent").shape[2:]] == batch["target_size"][0].tolist()
    assert plain(batches) == plain(Loader(out, 2, fields=fields, **geometry))
    assert plain(Loader(out, 2)) == plain(Loader(out, 2, **geometry))
    assert keys_of(Loader(out, fields=["image"])) == before

    flipped = Dataset(out, fields=["latent"], transforms=[RandomFlip(1)])[0]["latent"]
    assert torch.equal(flipped, Dataset(out, fields=["latent_flip"])[0]["latent_flip"])
    assert not np.array_equal(flipped, Dataset(out)[0]["latent"])
    with pytest.raises(OptionError, match=r"would not match the cached latent.*pass fields= without it"):
        Loader(out, 2, size=48)


def test_added_latents_mix_with_built_ones_of_the_same_size(tmp_path, out, photos, tiny_vae):
    shardwriter.index(write(out, {"0.tar": tarred({f"{n}.jpg": jpeg(n) for n in range(3)})}))
    shardwriter.add(out, vae=tiny_vae, size=32, quiet=True)
    for size in (32, 48):
        build(photos, tmp_path / f"built{size}", size=size, vae=tiny_vae)
    (batch,) = Loader([tmp_path / "built32", out], 15, fields=["image", "latent"])
    assert (batch["image"].shape, batch["latent"].shape) == ((15, 3, 32, 32), (15, 4, 4, 4))
    with pytest.raises(OptionError, match="that a field was added with would not match the cached latent"):
        Loader([tmp_path / "built48", out], fields=["latent"])
