"""`add` with encoders: what it stores, what it refuses, and what it costs."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from added import Describing, add, fields_of, img2dataset
from helpers import Counting, build, keys_of, photo_folder, plain, stored, tree
from kills import attempt_command

import shardwriter
from shardwriter.errors import BuildError, DamagedError, OptionError
from shardwriter.loaders import Loader, RandomFlip
from shardwriter.storage import open_store

BUCKETS = {"buckets": 64, "bucket_step": 16, "image_format": "png", "shard_samples": 5}


@pytest.fixture
def dataset(photos, out):
    build(photos, out, **BUCKETS)
    return out


def tars(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).glob("*.tar")}


def loader_of(addition):
    """The one that the summary suggests."""
    namespace = {}
    exec("\n".join(line.strip() for line in str(addition).splitlines() if line.startswith("  ")), namespace)
    return namespace["loader"]


def test_added_fields_equal_those_of_a_build(cli, photos, dataset, tmp_path, tiny_vae, tiny_clip, tiny_pipeline):
    models = {"vae": tiny_vae, "clip": tiny_clip, "text_encoder": tiny_pipeline("sd"), "precision": "fp32"}
    built = build(photos, tmp_path / "built", flip=True, latent_std=True, **models, **BUCKETS)
    before = tars(dataset)
    flags = [word for name, value in models.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = cli("add", dataset, *flags, "--flip", "--latent-std")

    manifest = shardwriter.info(dataset)
    assert (result.status, manifest.dataset_version, tars(dataset)) == (0, 2, before)
    assert (manifest.encoders, set(manifest.fields)) == (built.encoders, set(built.fields))
    assert "Added:    clip_image from tiny-clip (precision fp32), " in result.out
    assert f"Other tools' readers see only the shards. `shardwriter build {dataset} OUT` folds" in result.out
    names = [field for identity in built.encoders.values() for field in identity["fields"]]
    added = fields_of(dataset, *names)
    for path, sample in stored(tmp_path / "built").items():
        for name in names:
            np.testing.assert_allclose(added[path][name].astype(float), sample[name].astype(float), atol=5e-3)
    assert not any(str(tiny_vae.parent).encode() in data for data in tree(dataset).values())

    files = tree(dataset)
    again = cli("add", dataset, *flags, "--flip", "--latent-std")
    assert ("nothing was changed" in again.out, tree(dataset)) == (True, files)


def test_numbers_and_text_become_values(dataset):
    addition = add(dataset, encoders=[Describing()])
    assert addition.added == {
        "describing": ["colour"],
        **{name: [name] for name in ("brightness", "wide", "shape", "side")},
    }
    wide = Loader(dataset, batch_size=1, fields=["source"], where="wide and brightness > 0")
    assert {batch["source"][0] for batch in wide} == {
        path for path, sample in stored(dataset).items() if sample["width"] > sample["height"]
    }
    added = fields_of(dataset, *Describing.fields)
    for path, sample in stored(dataset).items():
        (expected,) = Describing().encode([sample["image"]])
        np.testing.assert_equal(added[path], expected)
        assert [type(added[path][name]) for name in ("brightness", "wide", "shape", "side")] == [float, bool, str, int]


def test_another_model_replaces_a_field_and_says_so(dataset):
    add(dataset, encoders=[Counting()])
    same = Counting()
    assert (add(dataset, encoders=[same]).manifest.dataset_version, same.seen) == (2, 0)
    addition = add(dataset, encoders=[Counting(reads="captions", version=2)])
    assert (addition.replaced, addition.manifest.dataset_version) == (["mean"], 3)
    assert "Replaced: mean" in str(addition)
    assert fields_of(dataset, "mean")["000.jpg"]["mean"].tolist() == [[7]]
    assert fields_of(dataset, "mean", version=2)["000.jpg"]["mean"].shape == (3,)


def test_a_column_hides_the_shards_field_until_their_model_is_asked_for_again(photos, out):
    built = build(photos, out, size=32, encoders=[Counting()])
    assert add(out, encoders=[Counting()]).manifest.dataset_version == 1
    assert add(out, encoders=[Counting(version=2)]).manifest.encoders["mean"]["version"] == 2
    back = Counting()
    manifest = add(out, encoders=[back]).manifest
    assert (manifest.encoders, manifest.columns, back.seen) == (built.encoders, {}, 0)


def test_another_vae_makes_every_latent_again(photos, out, tiny_vae):
    build(photos, out, size=32, vae=tiny_vae, flip=True, latent_std=True)
    addition = add(out, vae=tiny_vae, vae_scale=2)
    assert addition.replaced == ["latent", "latent_std", "latent_flip", "latent_flip_std"]


@pytest.mark.parametrize("where", ["beside", "apart", "bucket"])
def test_indexed_shards_get_latents_of_one_size(where, request, tmp_path, tiny_vae):
    shards, index = img2dataset(tmp_path / "shards"), {"index": tmp_path / "index"} if where == "apart" else {}
    before = tree(shards)
    location = shards
    if where == "bucket":
        s3 = request.getfixturevalue("s3")
        location = f"{s3.url}/shards"
        s3.fs.put(str(shards), location, recursive=True)
    shardwriter.index(location, **index)
    with pytest.raises(OptionError, match="pass --size or --buckets"):
        add(location, vae=tiny_vae, **index)
    addition = add(location, vae=tiny_vae, size=32, **index)
    assert torch.cat([batch["latent"] for batch in loader_of(addition)]).shape == (10, 4, 4, 4)
    assert {sample["latent"].shape for sample in fields_of(location, "latent", **index).values()} == {(4, 4, 4)}
    assert {name: data for name, data in tree(shards).items() if ".shardwriter" not in name} == before


def test_an_encoder_sees_indexed_images_as_the_loader_delivers_them(tmp_path):
    class Pixels(Counting):
        spatial = True

        def prepare(self, item, notes):
            return item

    shards = img2dataset(tmp_path / "shards")
    shardwriter.index(shards)
    add(shards, encoders=[Pixels("pixels")], buckets=48, bucket_step=16)
    batches = list(Loader(shards, batch_size=2, fields=["image", "pixels"]))
    assert len({batch["image"].shape[2:] for batch in batches}) > 1
    assert all(torch.equal(batch["image"], batch["pixels"].permute(0, 3, 1, 2)) for batch in batches)


def test_a_dataset_of_format_1_gets_columns(out):
    shutil.copytree(Path(__file__).parent / "data/format-1", out)
    before = tars(out)
    manifest = add(out, encoders=[Describing()]).manifest
    assert (manifest.dataset_version, tars(out), bool(shardwriter.verify(out))) == (2, before, True)
    assert all(sample["brightness"] > 0 for sample in fields_of(out, "brightness").values())


class NotFinite(Counting):
    """Gives NaN for square images."""

    def prepare(self, item, notes):
        return super().prepare(item, notes) * (np.nan if item.shape[0] == item.shape[1] else 1)


def test_samples_that_cannot_be_encoded_are_named_and_have_no_value(tmp_path, caplog):
    shards = img2dataset(tmp_path / "shards", cut=[1])
    shardwriter.index(shards)
    addition = add(shards, encoders=[NotFinite(), Counting("length", "captions")])
    reasons = {reject.key: reject.reason for reject in addition.rejects}
    assert reasons == {"00000/001": "truncated or damaged", "00000/002": "not finite", "00001/007": "not finite"}
    assert "3 samples have no mean: 00000/001 (truncated" in caplog.text
    added = fields_of(shards, "mean", "length")
    assert {key for key, sample in added.items() if sample["mean"] is None} == set(reasons)
    assert all(sample["length"] is not None for sample in added.values())


@pytest.mark.parametrize("reads", ["pixels", "captions"])
def test_a_sample_without_a_value_is_never_delivered_with_one(dataset, reads):
    class Failing(Counting):
        def encode(self, prepared):
            outputs = super().encode(prepared)
            return [{"mean": outputs[0]["mean"] * np.inf}, *outputs[1:]] if self.seen == 4 else outputs

    addition = add(dataset, encoders=[Failing(reads=reads)])
    (reject,) = addition.rejects
    with pytest.raises(DamagedError, match=f"{reject.key} is not there"):
        list(Loader(dataset, batch_size=4, fields=["mean"]))
    assert set(keys_of(loader_of(addition))) == {sample["key"] for sample in stored(dataset).values()} - {reject.key}


def test_a_failure_never_uncovers_another_models_value(photos, out):
    build(photos, out, encoders=[Counting()])
    with pytest.raises(BuildError, match=r"cannot be encoded \(not finite.*shardwriter remove"):
        add(out, encoders=[NotFinite(version=2)])
    assert shardwriter.info(out).dataset_version == 1


class Fickle(Counting):
    def encode(self, prepared):
        self.seen += len(prepared)
        return [{self.name: 0 if self.seen == 1 else 0.5} for _ in prepared]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs something to do"),
        ({"flip": True}, "--flip needs --vae"),
        ({"clip": "any", "size": 32}, "--size says how a VAE"),
        ({"vae": "any", "size": 32}, "goes with indexed shards"),
        ({"vae": "any", "size": 32, "buckets": 64}, "not both"),
        ({"encoders": [Counting("caption")]}, "'caption' clashes with another: rename it$"),
        ({"encoders": [Counting(), Counting()]}, "two encoders have the name"),
        ({"encoders": [Fickle()]}, "type integer at first, and number"),
        ({"drop": "nothing"}, "has no such field"),
        ({"drop": "caption"}, "every sample has it"),
    ],
)
def test_a_refusal_changes_nothing(dataset, options, message):
    before = tree(dataset)
    with pytest.raises((OptionError, BuildError), match=message):
        add(dataset, **options)
    assert tree(dataset) == before


def test_drop_takes_columns_and_single_fields_away(dataset, tiny_vae):
    add(dataset, vae=tiny_vae, latent_std=True, encoders=[Describing()])
    latents = fields_of(dataset, "latent")
    addition = add(dataset, drop=["latent_std", "wide"])
    assert (addition.dropped, addition.added) == (["latent_std", "wide"], {})
    assert addition.manifest.encoders["latent"]["fields"] == ["latent"]
    np.testing.assert_equal(fields_of(dataset, "latent"), latents)
    assert add(dataset, drop=["latent_std", "wide"]).manifest == addition.manifest
    manifest = add(dataset, drop=["latent", "describing"]).manifest
    assert (manifest.columns, manifest.encoders, manifest.fields) == ({}, {}, shardwriter.info(dataset).fields)


def test_a_damaged_column_is_made_again_after_a_drop_and_a_clean(dataset):
    add(dataset, encoders=[Counting()])
    part = next(dataset.glob("columns/*.arrays"))
    part.write_bytes(part.read_bytes().replace(b"NUMPY", b"numpy"))
    assert not shardwriter.verify(dataset)
    add(dataset, drop="mean")
    shardwriter.clean(dataset)
    assert list(dataset.glob("columns/*")) == []
    add(dataset, encoders=[Counting()])
    assert shardwriter.verify(dataset)


def test_drop_of_what_the_shards_hold_is_refused_with_advice(cli, photos, out, tmp_path):
    build(photos, out, size=32, encoders=[Counting()])
    refusal = cli("add", out, "--drop", "mean")
    advice = refusal.err.split("`")[1].replace("OUT", str(tmp_path / "copy")).split()
    assert (refusal.status, cli(*advice[1:]).status) == (2, 0)
    assert "mean" not in shardwriter.info(tmp_path / "copy").fields
    assert cli(*refusal.err.split("`")[3].split()[1:]).status == 0
    assert "mean" not in shardwriter.info(out).fields


def test_a_dry_run_writes_nothing_and_foresees_the_size(dataset):
    before = tree(dataset)
    foreseen = add(dataset, encoders=[Counting()], dry_run=True)
    assert (tree(dataset), "It would add mean: about" in str(foreseen)) == (before, True)
    assert foreseen.bytes["mean"] == pytest.approx(add(dataset, encoders=[Counting()]).bytes["mean"], rel=0.25)


def test_only_the_images_are_read_and_in_few_requests(tmp_path, out, monkeypatch):
    class Large(Counting):
        def prepare(self, item, notes):
            return np.zeros(10_000)

    source = photo_folder(tmp_path / "photos", 40)
    build(source, out, size=32, shard_samples=20)
    build(source, tmp_path / "with-arrays", size=32, encoders=[Large("large")])
    kind, reads = type(open_store(out)), []
    read_range = kind.read_range
    monkeypatch.setattr(kind, "read_range", lambda *arguments: reads.append(arguments[3]) or read_range(*arguments))
    add(out, encoders=[Counting()])
    assert len(reads) == 3  # the first sample as a trial, and each of the two shards
    reads.clear()
    add(tmp_path / "with-arrays", encoders=[Counting()])
    assert sum(reads) < 1.1 * sum(len(sample["raw"]["jpg"]) for sample in stored(out).values())


# An encoder with five columns writes six files for each of the three shards, and each write has two moments.
@pytest.mark.parametrize(("moment", "encoded_again"), [(2, 12), (6, 12), (12, 7), (24, 2), (40, 0)])
def test_a_killed_add_continues(dataset, tmp_path, moment, encoded_again):
    whole = shutil.copytree(dataset, tmp_path / "whole")
    add(whole, encoders=[Describing()])
    assert attempt_command("add", dataset, moment, encoders=[Describing()]) == -signal.SIGKILL
    assert shardwriter.info(dataset).columns == {}
    encoder = Describing()
    add(dataset, encoders=[encoder])
    assert (encoder.seen - 1, tree(dataset)) == (encoded_again, tree(whole))  # One sample is the trial.


def test_the_latents_of_a_killed_add_are_those_of_an_unbroken_one(dataset, tmp_path, tiny_vae):
    whole = shutil.copytree(dataset, tmp_path / "whole")
    add(whole, vae=tiny_vae, flip=True)
    assert attempt_command("add", dataset, 10, vae=tiny_vae, flip=True) == -signal.SIGKILL
    left = {path: path.stat().st_mtime_ns for path in dataset.glob("columns/*.arrays")}
    assert 0 < len(left) < len(list(whole.glob("columns/*.arrays")))
    add(dataset, vae=tiny_vae, flip=True)
    assert tree(dataset) == tree(whole)
    assert any(path.stat().st_mtime_ns == written for path, written in left.items())


@pytest.mark.parametrize("second", [{"encoders": [Counting()]}, {"vae_scale": 2}], ids=["a field", "other latents"])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_state_with_added_latents_resumes_after_another_add(dataset, tmp_path, tiny_vae, indexed, second):
    def loader(**keywords):
        return Loader(dataset, 2, fields=["latent", "caption"], transforms=[RandomFlip()], **keywords)

    latents = {"vae": tiny_vae, "flip": True}
    if indexed:
        dataset = img2dataset(tmp_path / "theirs")
        shardwriter.index(dataset)
        latents |= {"buckets": 64, "bucket_step": 16}
    add(dataset, **latents)
    first = loader()
    batches = iter(first)
    next(batches)
    state, rest = json.loads(json.dumps(first.state_dict())), plain(batches)
    add(dataset, **latents, **second)

    newest, pinned = loader(), loader(version=2)
    newest.load_state_dict(state)
    pinned.load_state_dict(state)
    resumed = plain(newest)
    assert (plain(pinned), keys_of(resumed)) == (rest, keys_of(rest))
    assert resumed == plain(loader())[1:]
    assert (resumed == rest) == ("encoders" in second)
