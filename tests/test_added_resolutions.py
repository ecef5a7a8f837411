"""`add` at several resolutions: those that a dataset stores, and those that a loader fits its images to."""

import shutil

import numpy as np
import pytest
from added import Describing, add, img2dataset
from helpers import Counting, build, is_whole, members, picture, write
from test_resolutions import OPTIONS, RESOLUTIONS, SPATIAL, Shrinking, encoders, made, occurrences, source  # noqa: F401

import shardwriter
from shardwriter.errors import OptionError
from shardwriter.loaders import Dataset, Loader

# ruff: noqa: F811


def delivered(dataset, fields=SPATIAL, **keywords):
    return occurrences(Loader(dataset, batch_size=2, **keywords), fields)


@pytest.mark.parametrize("in_shards", [[], [Shrinking(version=0), Shrinking("small_flip", version=0)]])
def test_add_encodes_each_stored_resolution_and_updates_keep_it_true(source, out, tmp_path, in_shards):
    def check(**options):
        fresh = made(source, tmp_path / f"fresh-{shardwriter.info(out).dataset_version}", no_upscale=True, **options)
        fields = [*SPATIAL, "small_flip", "mean"]
        asked = [*fields, "resolution"] if shardwriter.info(out).resolutions else fields
        assert occurrences(Loader(out, batch_size=2, fields=asked), fields) == occurrences(
            Loader(fresh, batch_size=2, fields=asked), fields
        )
        return fresh

    made(source, out, no_upscale=True, encoders=in_shards)
    small, _, mean, _ = own = encoders()
    add(out, encoders=own, resolutions=RESOLUTIONS)
    assert (small.seen, mean.seen) == (1 + 19, 1 + 8)  # One of each is the trial.
    fresh = check()
    build(out, tmp_path / "folded", shard_samples=4)
    assert members(tmp_path / "folded") == members(fresh)
    if in_shards:
        return

    small, _, mean, _ = own = encoders()
    build(write(source, {"8.png": picture(8, (50, 50))}), out, update=True, encoders=own)
    assert (small.seen, mean.seen) == (2, 1)
    check()
    build(source, out, update=True, encoders=own, resolutions=[24, 64])
    check(resolutions=[24, 64])
    build(source, out, update=True, encoders=own, buckets=32)
    check(resolutions=None, buckets=32)
    assert (shardwriter.info(out).needs, is_whole(out)) == ([], True)


def test_added_resolutions_equal_built_ones(source, out, tmp_path, monkeypatch):
    build(source, out, mask="alpha", shard_samples=4)
    tars = members(out)
    result = add(out, encoders=encoders(), resolutions=RESOLUTIONS, bucket_step=8)
    assert "resolutions=" not in str(result)
    assert (members(out), shardwriter.info(out).needs) == (tars, ["resolutions"])
    expected = delivered(made(source, tmp_path / "built"))
    assert delivered(out) == expected
    assert delivered(out, resolutions=48) == {at: one for at, one in expected.items() if at[1] == 48}

    monkeypatch.setattr("shardwriter.loaders.io.index_cache.GROUPS_HELD", 0)  # so that rows are read one by one
    dataset = Dataset(out)
    for sample in map(dataset.__getitem__, np.random.default_rng(0).permutation(len(dataset))):
        assert [sample[name].tolist() for name in SPATIAL] == expected[sample["key"], int(sample["resolution"])]

    small, *_ = own = encoders()
    build(write(source, {"8.png": picture(8, (50, 70))}), out, update=True, encoders=own)
    assert small.seen == len(RESOLUTIONS)
    assert delivered(out) == delivered(made(source, tmp_path / "again"))

    assert build(out, tmp_path / "copy").members == ["json", "cls", "mask.png", "png", "txt", "length.npy"]
    with pytest.raises(OptionError, match="would not match the cached small"):
        Loader([out, tmp_path / "built"], batch_size=2)
    add(out, drop=["small", "small_flip", "mean"])
    assert shardwriter.info(out).needs == []


def test_latents_of_indexed_shards(tmp_path, tiny_vae, out):
    shards = img2dataset(tmp_path / "theirs", shards=1)
    shardwriter.index(shards)
    options = {"vae": tiny_vae, "resolutions": "32,64", "bucket_step": 16}
    estimate = add(shards, dry_run=True, **options).bytes["latent"]
    add(shards, **options)
    assert 0.5 < estimate / sum(part.stat().st_size for part in shards.rglob("*.arrays")) < 2
    build(shards, out, image_format="png", **options)
    added, built = (
        sorted((at[1], one[0]) for at, one in delivered(data, ["latent"]).items() if at[1] == 64)
        for data in (shards, out)
    )
    assert added == built
    for batch in Loader(shards, batch_size=2):
        assert batch["image"].shape[2:] == tuple(8 * side for side in batch["latent"].shape[2:])
        assert batch["image"][0, 0].numel() <= batch["resolution"][0] ** 2


def test_add_refuses_resolutions_that_the_stored_images_cannot_give(source, out, tmp_path):
    options = {"encoders": [Shrinking()], "bucket_step": 8}
    build(source, out, buckets=48, bucket_step=8)
    with pytest.raises(OptionError, match="would be enlarged for the resolution 64: leave that one out"):
        add(out, resolutions=RESOLUTIONS, **options)
    add(out, resolutions=[32, 48], **options)
    assert len(delivered(out, ["small"])) == 16

    build(source, tmp_path / "several", **OPTIONS)
    with pytest.raises(OptionError, match="stores its images at the resolutions 32,48,64"):
        add(tmp_path / "several", resolutions=[32, 48], **options)
    with pytest.raises(OptionError, match="needs --vae"):
        add(out, resolutions=32, encoders=[Counting("length", "captions")])


@pytest.mark.parametrize("sizes", [{"resolutions": [24, 64]}, {"buckets": 32}])
def test_added_resolutions_give_way_to_an_update_of_the_sizes(source, out, tmp_path, sizes):
    build(source, out, mask="alpha")
    add(out, encoders=encoders(), resolutions=[32, 48], bucket_step=8)
    build(source, out, update=True, encoders=encoders(), bucket_step=8, **sizes)
    assert delivered(out) == delivered(made(source, tmp_path / "fresh", **{"resolutions": None, **sizes}))
    assert is_whole(out)


def test_added_resolutions_outlast_an_update_to_large_buckets_and_refuse_references(source, out):
    build(source, out)
    add(out, encoders=[Shrinking()], resolutions=[32, 48], bucket_step=8)
    build(source, out, update=True, encoders=[Shrinking()], buckets=64, bucket_step=8)
    assert {resolution for _, resolution in delivered(out, ["small"])} == {32, 48}

    references = shutil.copytree(source, source.parent / "references")
    with pytest.raises(OptionError, match="references cannot be fitted as they load: pass --resolutions"):
        build(source, out, update=True, encoders=[Shrinking()], reference=references)
    build(source, out, update=True, encoders=[Shrinking()], reference=references, resolutions=[32, 48])
    assert len(delivered(out, ["small"])) == 16


def test_numbers_of_a_spatial_encoder_come_from_the_largest_resolution(source, out):
    describing = Describing()
    describing.spatial = ["colour"]
    add(made(source, out, encoders=[]), encoders=[describing])
    largest = {key: one[0][0] for (key, at), one in delivered(out, ["target_size"]).items() if at == 64}
    for batch in Loader(out, batch_size=2, fields=["side", "colour"], resolutions=32):
        assert batch["side"].tolist() == [largest[key] for key in batch["key"]]


def test_a_copy_leaves_out_a_field_that_proved_spatial_only_after_it_was_stored_once(source, out, tmp_path):
    add(made(source, out, encoders=[Counting()]), encoders=[Counting("mean_flip")])
    assert "mean" not in build(out, tmp_path / "copy").fields


def test_a_spatial_field_that_is_stored_once_is_refused_at_smaller_resolutions(out):
    build([{"image": picture(0), "latent": np.zeros((1, 6, 8))}], out, **OPTIONS)
    with pytest.raises(OptionError, match="the resolution 32 would not match the cached latent"):
        Loader(out, batch_size=1)
    assert len(Loader(out, batch_size=1, resolutions=64)) == 1
