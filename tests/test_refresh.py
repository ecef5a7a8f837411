"""No column goes stale: what updates, appends and new captions do to the fields that were added."""

import json
import random
import shutil

import numpy as np
import pytest
from added import Describing, add, fields_of, img2dataset
from helpers import SIZES, Counting, build, is_whole, jpeg, photo_folder, picture, stored, tarred, tree, write

import shardwriter
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.dataset import StoredDataset

OPTIONS = {"size": 32, "image_format": "png", "shard_samples": 4}


@pytest.fixture
def dataset(photos, out):
    build(photos, out, **OPTIONS)
    return out


def own_encoders():
    return [Counting(), Counting("length", "captions")]


def assert_true_to_the_samples(dataset):
    added = fields_of(dataset, "mean", "length", "captions")
    assert added.keys() == stored(dataset).keys()
    for path, sample in stored(dataset).items():
        np.testing.assert_allclose(added[path]["mean"], sample["image"].mean(axis=(0, 1)))
        assert added[path]["length"].tolist() == [[len(caption)] for caption in added[path]["captions"]]
    assert is_whole(dataset)


def edit_caption(photos):
    write(photos, {"003.txt": "a longer caption\nand another"})


def edit_image(photos):
    write(photos, {"003.jpg": picture(99)})


def rename(photos):
    for suffix in ("jpg", "txt"):
        (photos / f"003.{suffix}").rename(photos / f"renamed.{suffix}")


def delete(photos):
    for suffix in ("jpg", "txt"):
        (photos / f"003.{suffix}").unlink()


def add_photos(photos):
    photo_folder(photos, 2, start=50)


@pytest.mark.parametrize(
    ("change", "images", "captions"),
    [(edit_caption, 0, 1), (edit_image, 1, 0), (rename, 0, 0), (delete, 0, 0), (add_photos, 2, 2)],
)
def test_an_update_encodes_only_what_is_new(photos, dataset, change, images, captions):
    add(dataset, encoders=own_encoders())
    change(photos)
    before = tree(dataset)
    needed = [encoder for encoder, count in zip(own_encoders(), (images, captions)) if count]
    if needed:
        with pytest.raises(BuildError, match=f"own encoder {needed[0].name}, .* pass it in encoders="):
            build(photos, dataset, update=True)
        assert tree(dataset) == before
    manifest = build(photos, dataset, update=True, prune=True, encoders=needed)
    # One more caption is the empty one.
    assert [encoder.seen for encoder in needed] == [count for count in (images, captions and captions + 1) if count]
    assert (manifest.members, list(manifest.columns)) == (["json", "cls", "png", "txt"], ["mean", "length"])
    assert_true_to_the_samples(dataset)
    assert StoredDataset.open(dataset).table.empty_caption["length"].tolist() == [[0]]
    assert build(photos, dataset, update=True).dataset_version == manifest.dataset_version


def test_an_append_leaves_the_other_parts_alone(dataset, tmp_path):
    add(dataset, encoders=own_encoders())
    before, encoders = StoredDataset.open(dataset).parts("mean"), own_encoders()
    build(photo_folder(tmp_path / "more", 3, start=50), dataset, append=True, encoders=encoders)
    after = StoredDataset.open(dataset).parts("mean")
    assert (encoders[0].seen, len(after), before.items() <= after.items()) == (3, 4, True)
    assert_true_to_the_samples(dataset)


def test_the_advice_to_drop_an_absent_encoder_works(cli, photos, dataset):
    add(dataset, encoders=[Describing()])
    add_photos(photos)
    advice = cli("build", dataset, "--update").err.split("`")[1].split()
    assert (cli(*advice[1:]).status, cli("build", dataset, "--update").status) == (0, 0)
    assert (shardwriter.info(dataset).columns, len(stored(dataset))) == ({}, 14)


def test_a_changed_encoder_redoes_its_column_in_an_update_and_is_refused_in_an_append(photos, dataset, tmp_path):
    add(dataset, encoders=[Describing()])
    with pytest.raises(BuildError, match="differs from the one that made its fields"):
        build(photo_folder(tmp_path / "more", 1, start=50), dataset, append=True, encoders=[Describing(2)])
    manifest = build(photos, dataset, update=True, encoders=[Describing(2)])
    assert (manifest.encoders["describing"]["version"], manifest.members) == (2, ["json", "cls", "png", "txt"])


def test_models_are_found_again_and_loaded_only_when_needed(cli, photos, dataset, tmp_path, tiny_clip, tiny_vae):
    model = shutil.copytree(tiny_clip, tmp_path / "models/clip")
    add(dataset, clip=model, vae=tiny_vae, flip=True, precision="fp32")
    moved = model.rename(tmp_path / "moved")
    rename(photos)
    assert "Loading" not in cli("build", dataset, "--update").err

    add_photos(photos)
    assert f"`shardwriter add {dataset} --clip PATH`" in cli("build", dataset, "--update").err
    version = shardwriter.info(dataset).dataset_version
    assert add(dataset, clip=moved).manifest.dataset_version == version
    assert cli("build", dataset, "--update", "--size", 48).status == 0

    names = ["latent", "latent_flip", "clip_image", "clip_text"]
    build(photos, tmp_path / "built", clip=moved, vae=tiny_vae, flip=True, precision="fp32", **OPTIONS | {"size": 48})
    added = fields_of(dataset, *names)
    for path, sample in stored(tmp_path / "built").items():
        for name in names:
            np.testing.assert_allclose(added[path][name], sample[name], atol=5e-3)


def test_a_dataset_in_a_bucket_finds_its_model_again(photos, s3, tiny_vae):
    dataset = f"{s3.url}/dataset"
    build(photos, dataset, **OPTIONS)
    add(dataset, vae=tiny_vae)
    before = fields_of(dataset, "latent")
    edit_image(photos)
    build(photos, dataset, update=True)
    after = fields_of(dataset, "latent")
    assert [path for path in before if not np.array_equal(before[path]["latent"], after[path]["latent"])] == ["003.jpg"]


def test_a_model_that_has_changed_in_its_place_is_refused(photos, dataset, tmp_path, tiny_vae):
    model = shutil.copytree(tiny_vae, tmp_path / "vae")
    add(dataset, vae=model)
    config = model / "config.json"
    config.write_text(config.read_text().replace('"scaling_factor": 0.5', '"scaling_factor": 2.0'))
    add_photos(photos)
    with pytest.raises(BuildError, match="no longer the one that made the latent"):
        build(photos, dataset, update=True)
    assert add(dataset, vae=model).replaced == ["latent"]
    assert build(photos, dataset, update=True).samples == 14


def test_an_update_that_names_a_model_ends_with_one_field(photos, dataset, tiny_vae):
    add(dataset, vae=tiny_vae, flip=True, vae_scale=2)
    manifest = build(photos, dataset, update=True, vae=tiny_vae)
    assert (manifest.columns, list(manifest.encoders), manifest.encoders["latent"]["scale"]) == ({}, ["latent"], 0.5)
    assert "latent_flip" not in manifest.fields

    # Flipped latents from the shards' own model stay. Another model goes, although no file has changed.
    add(dataset, vae=tiny_vae, flip=True)
    assert list(build(photos, dataset, update=True, vae=tiny_vae).columns) == ["latent_flip"]
    add(dataset, vae=tiny_vae, vae_scale=2)
    add_photos(photos)
    assert build(photos, dataset, update=True).encoders["latent"]["scale"] == 2
    assert build(photos, dataset, update=True, vae=tiny_vae).encoders == manifest.encoders


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_format": "none"}, "made from the stored images"),
        ({"size": None}, "needs images that batch"),
        ({"drop": "latent"}, "is a column, which `shardwriter add"),
    ],
)
def test_an_update_that_a_column_could_not_follow_is_refused(photos, dataset, tiny_vae, options, message):
    add(dataset, vae=tiny_vae)
    before = tree(dataset)
    with pytest.raises(OptionError, match=message):
        build(photos, dataset, update=True, **options)
    assert tree(dataset) == before


def test_an_update_of_an_index_refreshes_too(tmp_path):
    shards = img2dataset(tmp_path / "shards")
    shardwriter.index(shards)
    add(shards, encoders=own_encoders())
    img2dataset(shards, shards=3)
    with pytest.raises(BuildError, match="own encoder mean"):
        shardwriter.index(shards, update=True)
    encoders = own_encoders()
    shardwriter.index(shards, update=True, encoders=encoders)
    assert (encoders[0].seen, fields_of(shards, "length")["00002/012"]["length"].tolist()) == (5, [[8]])

    shardwriter.index(shards, update=True, caption_column="title", encoders=own_encoders()[1:])
    assert fields_of(shards, "length")["00002/012"]["length"].tolist() == [[len("the title of 12")]]
    assert is_whole(shards)


def join(dataset, rows, **options):
    """Adds a table that has these rows, by the samples' sources."""
    lines = [json.dumps({"source": source, **row}) for source, row in rows.items()]
    table = write(dataset.parent, {"table.jsonl": "\n".join(lines)}) / "table.jsonl"
    return add(dataset, table=table, on="source", **options)


def scores_of(dataset):
    return {path: sample["score"] for path, sample in fields_of(dataset, "score").items()}


@pytest.mark.parametrize("change", [edit_caption, edit_image, rename, delete, add_photos])
def test_the_values_of_a_table_follow_their_samples(photos, dataset, change):
    scores = {f"{n:03d}.jpg": n for n in range(12)}
    join(dataset, {path: {"score": score} for path, score in scores.items()})
    change(photos)
    build(photos, dataset, update=True, prune=True)
    scores["renamed.jpg"] = 3
    assert scores_of(dataset) == {path: scores.get(path) for path in stored(dataset)}


def test_values_follow_their_keys_through_a_new_size(photos, dataset):
    join(dataset, {"003.jpg": {"score": 3}, "011.jpg": {"score": 11}})
    before = scores_of(dataset)
    build(photos, dataset, update=True, size=48, shard_samples=5)
    assert scores_of(dataset) == before


def test_values_follow_images_that_move_between_indexed_shards(tmp_path):
    shards = img2dataset(tmp_path / "shards")
    shardwriter.index(shards)
    join(shards, {"00000/001": {"score": 1}, "00001/006": {"score": 6}})
    write(
        shards, {"00000.tar": tarred({"001.jpg": jpeg(6, SIZES[1])}), "00001.tar": tarred({"a.jpg": jpeg(1, SIZES[1])})}
    )
    shardwriter.index(shards, update=True)
    assert scores_of(shards) == {"00000/001": 6, "00001/a": 1}


@pytest.mark.parametrize("length_is_built", [True, False])
def test_replaced_captions_are_encoded_again_and_the_later_change_wins(photos, out, length_is_built):
    build(photos, out, encoders=own_encoders()[1:] if length_is_built else [], **OPTIONS)
    add(out, encoders=own_encoders())
    rows = {"003.jpg": {"caption": ["new", "newer"]}, "004.jpg": {"caption": ["replaced caption"]}}
    version = shardwriter.info(out).dataset_version
    with pytest.raises(BuildError, match="own encoder length"):
        join(out, rows, replace_captions=True)
    assert shardwriter.info(out).dataset_version == version

    encoders = own_encoders()
    join(out, rows, replace_captions=True, encoders=encoders)
    assert [encoder.seen for encoder in encoders] == [0, 3]  # with the empty caption
    assert_true_to_the_samples(out)

    edit_caption(photos)
    write(photos, {"004.jpg": picture(99)})
    build(photos, out, update=True, encoders=own_encoders())
    captions = {path: sample["captions"] for path, sample in fields_of(out, "captions").items()}
    assert (captions["003.jpg"], captions["004.jpg"]) == (["a longer caption", "and another"], ["replaced caption"])
    assert_true_to_the_samples(out)

    add(out, drop="captions", encoders=own_encoders())
    assert list(shardwriter.info(out).columns) == (["mean"] if length_is_built else ["mean", "length"])
    assert_true_to_the_samples(out)


def test_the_shards_own_model_encodes_replaced_captions(photos, out, tmp_path, tiny_clip):
    options = {"clip": tiny_clip, "precision": "fp32", **OPTIONS}
    build(photos, out, **options)
    assert join(out, {"003.jpg": {"caption": "new"}}, replace_captions=True).replaced == []
    add_photos(photos)
    build(photos, out, update=True)
    build(out, tmp_path / "folded")

    build(write(photos, {"003.txt": "new"}), tmp_path / "built", **options)
    added, folded = fields_of(out, "clip_text"), stored(tmp_path / "folded")
    for path, sample in stored(tmp_path / "built").items():
        np.testing.assert_allclose(added[path]["clip_text"], sample["clip_text"], atol=5e-3)
        np.testing.assert_equal(folded[path]["clip_text"], added[path]["clip_text"])


@pytest.mark.parametrize("seed", range(3))
def test_columns_stay_true_through_any_history(photos, dataset, seed):
    chance = random.Random(seed)
    add(dataset, encoders=own_encoders())
    scores = {}
    for step in range(12):
        image = chance.choice(sorted(photos.glob("*.jpg")))
        action = chance.choice(["caption", "image", "rename", "delete", "new", "table", "size"])
        options = {"size": chance.choice([16, 24])} if action == "size" else {}
        if action == "caption":
            image.with_suffix(".txt").write_text("edited " * (step + 1))
        elif action == "image":
            write(photos, {image.name: picture(100 + step)})
        elif action == "rename":
            image.with_suffix(".txt").rename(photos / f"step-{step}.txt")
            scores[image.rename(photos / f"step-{step}.jpg").name] = scores.get(image.name)
        elif action == "delete":
            image.unlink()
        elif action == "new":
            photo_folder(photos, 1, start=200 + step)
        elif action == "table":
            row = {"score": step, "caption": "x" * (step + 1)}
            join(dataset, {image.name: row}, replace_captions=True, encoders=own_encoders())
            scores[image.name] = step
        build(photos, dataset, update=True, prune=True, encoders=own_encoders(), **options)
        shardwriter.clean(dataset)
        assert_true_to_the_samples(dataset)
        assert scores_of(dataset) == {path: scores.get(path) for path in stored(dataset)}
