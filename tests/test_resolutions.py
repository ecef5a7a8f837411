"""Datasets with several resolutions: building, changing and loading them."""

from collections import Counter

import datasets
import numpy as np
import pytest
import torch
import webdataset
from helpers import Counting, build, damage, distance, is_whole, keys_of, members, picture, plain, stored, tree, write
from kills import kill

import shardwriter
from shardwriter.errors import BuildError, OptionError
from shardwriter.imaging import jpeg
from shardwriter.loaders import Dataset, Loader, RandomFlip

RESOLUTIONS = [32, 48, 64]
OPTIONS = {"resolutions": RESOLUTIONS, "bucket_step": 8, "shard_samples": 4}
SIZES = [(100, 80), (70, 120), (64, 64), (50, 52), (40, 36), (20, 24), (130, 66), (90, 90)]
WITHOUT_UPSCALING = [RESOLUTIONS] * 3 + [[32, 48], [32], [32], RESOLUTIONS, RESOLUTIONS]
FACTS = ("width", "height", "resized_width", "resized_height", "crop_left", "crop_top")
SPATIAL = ["image", "mask", "small", "original_size", "crop_top_left", "target_size"]


class Shrinking(Counting):
    """Its field is laid out like the image, as a latent is."""

    spatial = True

    def __init__(self, name="small", version=1):
        super().__init__(name, version=version)

    def prepare(self, pixels, notes):
        return (pixels[:, ::-1] if self.name.endswith("_flip") else pixels)[::8, ::8].copy()


def encoders():
    return [Shrinking(), Shrinking("small_flip"), Counting(), Counting("length", "captions")]


@pytest.fixture
def source(tmp_path):
    for n, size in enumerate(SIZES):
        image = picture(n, size).convert("RGBA")
        image.putalpha(picture(n + 50, size).convert("L"))
        write(tmp_path / "photos", {f"{n}.png": image, f"{n}.txt": f"photo {n}"})
    return tmp_path / "photos"


def made(source, dest, **options):
    build(source, dest, **{"mask": "alpha", "encoders": encoders(), **OPTIONS, **options})
    return dest


def alone(source, resolution, **options):
    return made(source, source.parent / f"alone-{resolution}", resolutions=None, buckets=resolution, **options)


def occurrences(batches, fields=SPATIAL):
    """The values of these fields, by key and resolution. None comes twice."""
    found = {}
    for batch in batches:
        resolutions = batch["resolution"].tolist() if "resolution" in batch else [0] * len(batch["key"])
        assert len(set(resolutions)) == 1
        for at, occurrence in enumerate(zip(batch["key"], resolutions)):
            if not batch["padding"][at]:
                assert occurrence not in found
                found[occurrence] = [batch[name][at].tolist() for name in fields]
    return found


@pytest.mark.parametrize("no_upscale", [False, True])
def test_each_resolution_is_what_buckets_alone_store_and_deliver(source, out, no_upscale):
    samples = stored(made(source, out, no_upscale=no_upscale))
    delivered = occurrences(Loader(out, batch_size=2))
    has = WITHOUT_UPSCALING if no_upscale else [RESOLUTIONS] * len(SIZES)
    assert len(delivered) == sum(map(len, has))
    for resolution in RESOLUTIONS:
        separate = alone(source, resolution, no_upscale=no_upscale)
        expected = occurrences(Loader(separate, batch_size=2))
        for name, wanted in stored(separate).items():
            sample, its_own = samples[name], has[int(name[0])]
            if resolution not in its_own:
                assert (sample["key"], resolution) not in delivered
                continue
            assert delivered[sample["key"], resolution] == expected[sample["key"], 0]
            prefix = "" if resolution == its_own[-1] else f"{resolution}."
            for member in ("png", "mask.png", "small.npy", "small_flip.npy"):
                assert sample["raw"][prefix + member] == wanted["raw"][member]
            assert [(sample | sample["more_facts"])[prefix + fact] for fact in FACTS] == [wanted[f] for f in FACTS]
            assert prefix or sample["raw"]["mean.npy"] == wanted["raw"]["mean.npy"]

    manifest = shardwriter.info(out)
    assert (manifest.resolutions, manifest.needs, manifest.samples) == (RESOLUTIONS, ["resolutions"], len(SIZES))
    assert manifest.fields == shardwriter.info(separate).fields
    assert [one for one in manifest.members if one.startswith("32.")] == [
        f"32.{member}" for member in ("mask.png", "png", "small.npy", "small_flip.npy")
    ]


def test_a_jpeg_is_decoded_once_and_differs_little_from_a_separate_build(tmp_path, out, monkeypatch):
    source = write(tmp_path / "photos", {"large.jpg": picture(0, (400, 300))})
    separate = build(source, tmp_path / "alone", buckets=32, bucket_step=8, image_format="png")
    decodes, decode = [], jpeg.decode
    monkeypatch.setattr(jpeg, "decode", lambda *arguments: decodes.append(1) or decode(*arguments))
    build(source, out, image_format="png", **OPTIONS)
    assert (len(decodes), separate.samples) == (1, 1)
    assert distance(stored(out)["large.jpg"]["32"], stored(tmp_path / "alone")["large.jpg"]["image"]) < 2


def test_latents_equal_those_of_separate_builds_and_clip_is_stored_once(source, out, tiny_vae, tiny_clip):
    options = {"vae": tiny_vae, "flip": True, "encoders": [], "image_format": "none", "mask": None}
    made(source, out, clip=tiny_clip, **options)
    assert [one for one in shardwriter.info(out).members if one[:3] == "32."] == ["32.latent.npy", "32.latent_flip.npy"]
    fields = ["latent", "latent_flip"]
    delivered = occurrences(Loader(out, batch_size=2, fields=[*fields, "resolution"], resolutions=[32]), fields)
    expected = occurrences(Loader(alone(source, 32, **options), batch_size=2, fields=fields), fields)
    assert {(key, 0): value for (key, _), value in delivered.items()} == expected


def test_an_update_encodes_only_the_resolutions_that_are_new(source, out):
    def update(**options):
        small, small_flip, mean, length = own = encoders()
        build(source, out, update=True, encoders=own, **options)
        assert small.seen == small_flip.seen
        return small.seen, mean.seen, length.seen - 1  # One is the empty caption.

    made(source, out, resolutions=None, buckets=48)
    assert update(resolutions="32,48") == (8, 0, 0)
    assert update(resolutions=RESOLUTIONS) == (8, 8, 0)  # `mean` is made from the largest.
    assert members(out) == members(made(source, source.parent / "fresh"))
    write(source, {"0.txt": "edited", "8.png": picture(8, (80, 80))})
    assert update() == (3, 1, 2)
    assert update(resolutions=[32, 64]) == (0, 0, 0)
    with pytest.raises(BuildError, match="--resolutions was 32,64 and is now not set"):
        made(source, out, resolutions=None, buckets=32)
    assert update(buckets=32) == (0, 9, 0)
    assert members(out) == members(alone(source, 32))
    assert (shardwriter.info(out).needs, is_whole(out)) == ([], True)


def test_an_update_follows_an_encoder_that_turns_out_to_be_spatial(source, out):
    encoder = Shrinking()
    encoder.spatial = False
    made(source, out, encoders=[encoder])
    build(source, out, update=True, encoders=[Shrinking()])
    assert members(out) == members(made(source, source.parent / "fresh", encoders=[Shrinking()]))


def test_a_copy_in_other_buckets_is_made_from_the_largest_resolution(source, out, tmp_path):
    build(source, out, **OPTIONS)
    build(out, tmp_path / "copy", resolutions=[48, 64], bucket_step=16)
    build(out, tmp_path / "alone", buckets=48, bucket_step=16)
    assert stored(tmp_path / "copy")["0.png"]["raw"]["48.png"] == stored(tmp_path / "alone")["0.png"]["raw"]["png"]


def test_a_copy_without_images_keeps_each_resolutions_fields(source, out, tmp_path):
    whole = occurrences(Loader(made(source, out, no_upscale=True), batch_size=2), SPATIAL[1:])
    build(out, tmp_path / "slim", image_format="none")
    build(tmp_path / "slim", tmp_path / "copy")
    assert occurrences(Loader(tmp_path / "copy", batch_size=2), SPATIAL[1:]) == whole


def test_a_copy_never_gives_a_field_to_a_picture_of_another_size(tmp_path, out):
    sizes = {"square.png": (70, 70), "narrow.png": (130, 34)}
    source = write(tmp_path / "photos", {name: picture(1, size) for name, size in sizes.items()})
    options = {"bucket_step": 16, "no_upscale": True, "max_rejects": 1}
    build(source, out, resolutions=[32, 64], encoders=[Shrinking()], **options)
    whole = occurrences(Loader(out), ["image", "small"])
    assert sorted(resolution for _, resolution in whole) == [32, 64, 64]

    build(out, tmp_path / "same", resolutions=[32, 64], **options)
    assert occurrences(Loader(tmp_path / "same"), ["image", "small"]) == whole
    build(out, tmp_path / "some", resolutions=[32], **options)
    expected = {at: one for at, one in whole.items() if at[1] == 32}
    assert occurrences(Loader(tmp_path / "some"), ["image", "small"]) == expected
    assert "it has one only at 64" in "".join(path.read_text() for path in (tmp_path / "some").glob("rejects*"))


def test_the_summary_counts_by_resolution_and_a_removal_leaves_nothing(source, out, cli):
    made(source, out, no_upscale=True)
    assert "Resolutions:\n        8  32\n        6  48\n        5  64\n" in cli("info", out).out
    before = Loader(out, batch_size=2)
    sample = stored(out)["0.png"]
    shardwriter.remove(out, where="source == '0.png'", quiet=True)
    assert "Resolutions:\n        7  32\n        5  48\n        4  64\n" in cli("info", out).out

    older = Loader(out, batch_size=2, version=1)
    assert len(older) == len(before)
    assert occurrences(older) == occurrences(Loader(out, batch_size=2))
    assert sample["key"] not in keys_of(older)

    shardwriter.clean(out)
    everything = b"".join(tree(out).values())
    assert not any(
        sample["raw"][prefix + name] in everything for prefix in ("", "32.", "48.") for name in ("png", "small.npy")
    )
    (index := min(out.glob("shard-*.index"))).unlink()
    shardwriter.index(out)
    assert (index.exists(), is_whole(out)) == (True, True)


def test_a_bucket_that_is_all_removed_is_filled_from_its_own_resolution(source, out):
    made(source, out)
    shardwriter.remove(out, where="aspect > 1.5", quiet=True)  # The widest bucket is the last of its resolution.
    sizes = {32: 3, 48: 2, 64: 1}
    for batch in Loader(out, batch_size=sizes, version=1):
        assert len(batch["key"]) <= sizes[int(batch["resolution"][0])]
    counts = Counter(int(one["resolution"]) for one in map(Dataset(out, version=1).__getitem__, range(24)))
    assert counts == dict.fromkeys(RESOLUTIONS, len(SIZES))


def test_in_a_bucket_with_a_cache_and_processes(source, out, s3, tmp_path):
    whole = occurrences(Loader(made(source, out, no_upscale=True), batch_size=2))
    made(source, s3.url, no_upscale=True, resolutions=[32, 64])
    build(source, s3.url, update=True, resolutions=RESOLUTIONS, encoders=encoders())
    assert occurrences(Loader(s3.url, batch_size=2, cache_dir=tmp_path / "cache", processes=1)) == whole


def test_copies_and_merges_keep_the_resolutions_or_take_some(source, out, tmp_path):
    made(source, out, no_upscale=True)
    whole = occurrences(Loader(out, batch_size=2))
    build(out, tmp_path / "copy", shard_samples=3)
    assert members(tmp_path / "copy") == members(out)
    assert shardwriter.info(tmp_path / "copy").resolutions == RESOLUTIONS

    write(source, {"1.txt": "edited"})
    build(source, out, update=True, encoders=encoders())
    build(out, tmp_path / "copy", update=True)
    assert members(tmp_path / "copy") == members(out)

    build(out, tmp_path / "some", resolutions=[32, 48], bucket_step=8, no_upscale=True)
    assert occurrences(Loader(tmp_path / "some", batch_size=2)) == {at: one for at, one in whole.items() if at[1] < 64}

    # Other buckets are other pixels, so the fields are left out.
    other = build(out, tmp_path / "other", resolutions=[16, 32], bucket_step=16)
    assert other.members == ["json", "cls", "mask.png", "png", "txt", "length.npy", "16.mask.png", "16.png"]
    assert build(out, tmp_path / "one", size=16).members == other.members[:-2]

    more = write(tmp_path / "more", {"a.png": picture(20, (60, 90))})
    second = made(more, tmp_path / "second", no_upscale=True)
    build([out, second], tmp_path / "merged")
    assert members(tmp_path / "merged") == members(out) | members(second)
    build(more, out, append=True, encoders=encoders())
    assert members(tmp_path / "merged") == members(out)

    without = made(write(tmp_path / "third", {"b.png": picture(21)}), tmp_path / "plain", resolutions=None, buckets=32)
    with pytest.raises(OptionError, match=r"differ in their resolutions \(out has 32,48,64; plain has none\)"):
        build([out, without], tmp_path / "mixed")
    assert build([out, without], tmp_path / "mixed", resolutions=[32, 48], bucket_step=8).samples == 10
    for appended in (without, more):
        with pytest.raises(OptionError, match="only sources with the resolutions that it has"):
            build(appended, tmp_path / "copy", append=True)


def test_other_commands_show_the_largest_resolution(source, out, tmp_path, cli):
    samples = stored(made(source, out, no_upscale=True)).values()
    listed = cli("ls", out, "--fields", "key,width").out.split()
    assert all(listed[listed.index(one["key"]) + 1] == str(one["width"]) for one in samples)
    assert "all but the largest resolution" in cli("export", out, tmp_path / "all.parquet", "--to", "parquet").out
    assert cli("preview", out, tmp_path / "preview.html").status == 0


def test_a_killed_build_goes_on(source, out, tmp_path):
    options = {**OPTIONS, "no_upscale": True, "shard_samples": 2}
    kill(source, out, 9, **options)
    assert list(out.glob("ledger/shard-*"))
    build(source, out, **options)
    build(source, tmp_path / "fresh", **options)
    assert members(out) == members(tmp_path / "fresh")


def test_other_readers_take_samples_that_skip_resolutions(source, out, tmp_path):
    made(source, out, no_upscale=True, image_format="jpg", shard_samples=8)
    decoded = list(webdataset.WebDataset([str(path) for path in out.glob("*.tar")], shardshuffle=False).decode("pil"))
    rows = list(datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache"))
    for samples in (decoded, rows):
        assert len(samples) == len(SIZES)
        for sample in samples:
            facts = sample["json"]["more_facts"]
            assert sample["48.jpg"].size == (facts["48.width"] or 1, facts["48.height"] or 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolutions": "512,big"}, "--resolutions takes one or more numbers"),
        ({"resolutions": []}, "--resolutions takes one or more numbers"),
        ({"resolutions": 512, "buckets": 512}, "pass --buckets or --resolutions, not both"),
        ({"resolutions": "32,512"}, "--resolutions 32 is smaller than --bucket-step 64"),
    ],
)
def test_bad_options_are_refused(source, out, options, message):
    with pytest.raises(OptionError, match=message):
        build(source, out, **options)
    assert not out.exists()


def test_selections_and_mixes(source, out):
    whole = occurrences(Loader(made(source, out, no_upscale=True), batch_size=2))
    samples = {sample["key"]: sample for sample in stored(out).values()}

    def delivered(data=out, **keywords):
        return occurrences(Loader(data, batch_size=2, **keywords))

    assert delivered(resolutions=[48, 64]) == {at: one for at, one in whole.items() if at[1] > 32}
    assert delivered(where="width >= 64") == {at: one for at, one in whole.items() if samples[at[0]]["width"] >= 64}
    train, val = (delivered(split=side, val_share=0.4) for side in ("train", "val"))
    assert train | val == whole
    assert {key for key, _ in train}.isdisjoint(key for key, _ in val)

    separate = alone(source, 32)
    assert delivered([out, separate], resolutions=64) == delivered(resolutions=64) | delivered(separate)
    fitted = list(Loader(out, batch_size=8, size=16, fields=["image"]))
    assert sorted(keys_of(fitted)) == sorted(samples)

    for data, keywords, message in [
        (out, {"resolutions": [32, 40]}, "names 40, and .* has 32, 48, 64"),
        (separate, {"resolutions": 32}, "has none: build it with --resolutions"),
        (out, {"resolutions": 32, "size": 16}, "leave out resolutions="),
        (out, {"where": "resolution == 32"}, "resolutions="),
    ]:
        with pytest.raises(OptionError, match=message):
            Loader(data, batch_size=2, **keywords)


def test_flips_states_and_random_access(source, out, monkeypatch):
    whole = occurrences(Loader(made(source, out, no_upscale=True), batch_size=2))
    for batch in Loader(out, batch_size=2, transforms=RandomFlip(0.5)):
        assert batch["resolution"].dtype == torch.int64
        assert torch.equal(batch["small"], batch["image"].permute(0, 2, 3, 1)[:, ::8, ::8])

    loader = Loader(out, batch_size=2, resolutions=[32, 64])
    batches = iter(loader)
    next(batches), next(batches)
    resumed = Loader(out, batch_size=2, resolutions=[32, 64])
    resumed.load_state_dict(state := loader.state_dict())
    assert plain(resumed) == plain(batches)
    with pytest.raises(OptionError, match=r"resolutions was \[32, 64\] and is now None"):
        Loader(out, batch_size=2).load_state_dict(state)

    monkeypatch.setattr("shardwriter.loaders.io.index_cache.GROUPS_HELD", 0)  # so that rows are read one by one
    dataset = Dataset(out)
    samples = [dataset[number] for number in np.random.default_rng(0).permutation(len(dataset))]
    assert {(one["key"], int(one["resolution"])): [one[name].tolist() for name in SPATIAL] for one in samples} == whole


@pytest.mark.parametrize("alike", [1, 2])
def test_a_bucket_of_only_damaged_samples_is_filled_from_another(tmp_path, out, alike):
    sizes = [(130, 66)] * alike + [(64, 64)]
    build(write(tmp_path / "photos", {f"{n}.png": picture(n, size) for n, size in enumerate(sizes)}), out, **OPTIONS)
    whole = occurrences(Loader(out, batch_size=2), ["image"])
    keys = [stored(out)[f"{n}.png"]["key"] for n in range(alike)]
    for key in keys:
        damage(out, key, "48.png")
        del whole[key, 48]

    loader = Loader(out, batch_size=2, on_damage="substitute")
    with pytest.warns(UserWarning, match="another sample takes its place"):
        batches = list(loader)
    assert occurrences(batches, ["image"]) == whole
    assert sorted(loader.substituted) == sorted(keys)
    assert [batch["resolution"].tolist() for batch in batches if batch["padding"].any()] == [[48] * alike]


def test_a_batch_reads_only_its_own_resolution(source, out):
    whole = occurrences(Loader(made(source, out), batch_size=2))
    key = stored(out)["2.png"]["key"]
    damage(out, key, "48.png")
    assert len(occurrences(Loader(out, batch_size=2, resolutions=[32, 64]))) == 2 * len(SIZES)
    del whole[key, 48]
    assert occurrences(Loader(out, batch_size=2, on_damage="substitute")) == whole
