"""Reruns, updates, appends and copies: nothing is encoded twice, and nothing stale is served."""

import os
import shutil

import numpy as np
import pytest
from helpers import Counting, build, column, jpeg, keys_of, photo_folder, picture, rejects, stored, tarred, tree, write

import shardwriter
from shardwriter.errors import BuildError, OptionError
from shardwriter.loaders import Dataset, DropCaption, Loader


@pytest.fixture
def run(photos, out):
    """Builds with an encoder of pixels and one of captions, and gives how many inputs each saw."""

    def run(source=photos, **options):
        encoders = [Counting(), Counting("length", "captions")]
        run.manifest = build(
            source, out, encoders=encoders, **({} if out.exists() else {"size": 32, "shard_samples": 4}) | options
        )
        return encoders[0].seen, max(0, encoders[1].seen - 1)  # less the empty caption

    return run


def same_as_fresh(source, dataset, **options):
    fresh = dataset.with_name("fresh")
    shutil.rmtree(fresh, ignore_errors=True)
    build(source, fresh, encoders=[Counting(), Counting("length", "captions")], **{"size": 32} | options)
    return column(dataset, "raw") == column(fresh, "raw")


def test_a_finished_build_is_left_alone(run, out):
    assert run() == (12, 12)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert run(size=32, shard_samples=4) == run(update=True) == (0, 0)
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda photos: write(photos, {"001.txt": "edited"}), "1 changed"),
        (lambda photos: os.utime(photos / "001.jpg", (0, 0)), "1 changed"),
        (lambda photos: write(photos, {"new.jpg": jpeg(50)}), "1 new"),
        (lambda photos: (photos / "001.jpg").unlink(), "1 removed"),
    ],
)
def test_a_changed_source_is_named(photos, out, change, told):
    build(photos, out)
    before = tree(out)
    change(photos)
    with pytest.raises(BuildError, match=rf"\({told}\).*--update"):
        build(photos, out)
    assert tree(out) == before


def test_changed_settings_and_models_are_named(photos, out, tiny_vae, tmp_path):
    from diffusers import AutoencoderKL

    model = shutil.copytree(tiny_vae, tmp_path / "model")
    build(photos, out, size=32, vae=model)
    with pytest.raises(BuildError, match=r"--size was 32x32 and is now 64x64.*--update"):
        build(photos, out, size=64, vae=model)
    before, vae = column(out, "latent"), AutoencoderKL.from_pretrained(tiny_vae)
    vae.quant_conv.bias.data += 1
    vae.save_pretrained(model)
    with pytest.raises(BuildError, match=r"differs in weights.*--update"):
        build(photos, out, size=32, vae=model)
    build(photos, out, update=True)  # the stored settings find the local model again
    assert all(np.allclose(latent, before[path] + 0.5, atol=0.01) for path, latent in column(out, "latent").items())


def test_after_a_percent_was_added_and_every_caption_edited(run, tmp_path, out):
    source = photo_folder(tmp_path / "many", 200)
    run(source, shard_samples=50)
    photo_folder(source, 2, start=200)
    write(source, {f"{n:03d}.txt": f"a new caption for {n}" for n in range(200)})
    assert run(source, update=True) == (2, 202)
    assert same_as_fresh(source, out)


def test_only_the_edited_shard_is_rewritten_and_under_a_new_name(run, photos, out):
    run()
    before = tree(out)
    write(photos, {"003.jpg": jpeg(77)})
    assert run(update=True) == (1, 1)
    after = tree(out)
    shards = {name for name in after if name.endswith(".tar")}
    assert shards - before.keys() == {"shard-000003.tar"}
    assert len(shards) == 3
    assert all(after[name] == before[name] for name in shards & before.keys())
    assert same_as_fresh(photos, out)


def test_renaming_encodes_nothing_and_needs_no_prune(run, photos, out):
    run()
    for n in reversed(range(12)):
        for suffix in ("jpg", "txt"):
            (photos / f"{n:03d}.{suffix}").rename(photos / f"{n + 5:03d}.{suffix}")
    assert run(update=True) == (0, 0)
    assert same_as_fresh(photos, out)


def test_settings_redo_only_what_depends_on_them(run, photos, out):
    run()
    assert run(update=True, shard_samples=5, seed=3) == run(update=True, image_format="png") == (0, 0)
    assert run(update=True, buckets=64, bucket_step=16) == (12, 0)
    assert same_as_fresh(photos, out, size=None, buckets=64, bucket_step=16, image_format="png")


def test_adding_an_encoder_keeps_the_others_and_reads_the_originals(photos, out):
    old, new = Counting(), Counting("other")
    build(photos, out, size=32, quality=5, encoders=[old])
    build(photos, out, update=True, encoders=[old, new])
    assert (old.seen, new.seen) == (12, 12)
    assert all(np.array_equal(sample["mean"], sample["other"]) for sample in stored(out).values())
    with pytest.raises(BuildError, match="--drop other"):
        build(write(photos, {"new.jpg": jpeg(50)}), out, update=True, encoders=[old])
    assert "other" not in build(photos, out, update=True, encoders=[old], drop="other").fields


def test_removal_needs_prune_and_an_empty_source_is_refused_even_then(run, photos, out):
    run()
    before = tree(out)
    (photos / "001.jpg").unlink()
    write(photos, {"new.jpg": jpeg(50)})
    with pytest.raises(BuildError, match=r"remove 1 of.*--prune"):
        run(update=True)
    assert tree(out) == before
    assert run(update=True, prune=True) == (1, 1)
    assert same_as_fresh(photos, out)
    before = tree(out)
    shutil.rmtree(photos)
    with pytest.raises(OptionError, match="does not exist"):
        run(update=True, prune=True)
    photos.mkdir()
    with pytest.raises(BuildError, match="no images"):
        run(update=True, prune=True)
    assert tree(out) == before


def test_a_file_that_went_bad_does_not_silently_leave(run, photos, out):
    run()
    write(photos, {"001.jpg": b"junk"})
    with pytest.raises(BuildError, match="--prune"):
        run(update=True)
    assert len(Dataset(out)) == 12
    run(update=True, prune=True)
    assert (len(stored(out)), list(rejects(out))) == (11, ["001.jpg"])


def test_an_update_tries_rejects_again_and_remakes_a_lost_shard(run, photos, out):
    write(photos, {"001.txt": "café".encode("cp1252")})
    run()
    assert run(update=True, caption_encoding="cp1252") == (1, 1)
    assert (column(out, "caption")["001.jpg"], run.manifest.rejects) == ("café", {})
    min(out.glob("*.tar")).unlink()
    assert run(update=True) == (4, 4)
    assert same_as_fresh(photos, out, caption_encoding="cp1252")


def test_append_leaves_the_rest_alone(run, photos, tmp_path, out):
    run(write(photos, {"bad.jpg": b"junk"}))
    before, more = tree(out), photo_folder(tmp_path / "more", 3, start=20)
    shutil.rmtree(photos)
    assert run(more, append=True) == (3, 3)
    assert run(more, append=True) == (0, 0)
    assert (run.manifest.samples, list(run.manifest.sources), list(rejects(out))) == (
        15,
        ["photos", "more"],
        ["bad.jpg"],
    )
    assert all(tree(out)[name] == data for name, data in before.items() if "shard-" in name)
    with pytest.raises(BuildError, match="other settings"):
        run(more, append=True, size=64)
    same_name = write(tmp_path / "elsewhere" / "more", {"020.jpg": jpeg(99)})
    with pytest.raises(BuildError, match="--source-name"):
        run(same_name, append=True)
    run(same_name, append=True, source_name="second")
    assert run.manifest.samples == 16


def test_an_iterable_is_compared_too(run, out):
    def items(last):
        return ({"id": n, "image": jpeg(n), "caption": last if n == 5 else "same"} for n in range(6))

    run(items("old"))
    assert run(items("old"), size=32, shard_samples=4) == (0, 0)
    with pytest.raises(BuildError, match="1 changed"):
        run(items("new"), size=32, shard_samples=4)
    assert run(items("new"), update=True) == (0, 1)
    assert same_as_fresh(items("new"), out)


def test_classes_keep_their_numbers(tmp_path, out):
    source = write(tmp_path / "in", {"cat/1.jpg": jpeg(0), "dog/2.jpg": jpeg(1)})
    build(source, out)
    assert build(write(source, {"ant/3.jpg": jpeg(2)}), out, update=True).class_names == ["cat", "dog", "ant"]


def test_a_dry_run_estimates_and_writes_nothing(cli, photos, out):
    dry = build(photos, out, size=32, dry_run=True)
    assert not out.exists()
    assert dry.bytes == pytest.approx(build(photos, out, size=32).bytes, rel=0.15)
    before = tree(out)
    write(photos, {"new.jpg": jpeg(50), "001.txt": "edited"}).joinpath("002.jpg").unlink()
    assert "add 1, redo 1, keep 10 and remove 1" in cli("build", photos, out, "--update", "--dry-run").out
    assert tree(out) == before


def test_a_loader_goes_on_with_its_version_after_an_update(photos, out):
    build(photos, out, size=32)
    loader, used = (Loader(out, 4, fields=["caption"], shuffle=False) for _ in range(2))
    before = [batch["caption"] for batch in used]
    build(write(photos, {"001.txt": "edited"}), out, update=True)
    for older in (loader, used):
        assert [batch["caption"] for batch in older] == before


def test_a_config_file_under_the_flags(cli, photos, tmp_path, out):
    config = (
        write(
            tmp_path,
            {"run.toml": '\ufeffbuckets = 64\nimage-format = "png"\nshard_samples = 5\nskip-uncaptioned = true'},
        )
        / "run.toml"
    )
    (photos / "000.txt").unlink()
    assert cli("build", photos, out, "--config", config, "--size", 16, "--no-skip-uncaptioned").status == 0
    assert ({sample["image"].shape for sample in stored(out).values()}, len(list(out.glob("*.tar")))) == (
        {(16, 16, 3)},
        3,
    )
    assert "png" in stored(out)["000.jpg"]["raw"]
    assert (
        "did you mean 'buckets'"
        in cli("build", photos, out, "--config", write(tmp_path, {"b": "bucket = 1"}) / "b").err
    )


def test_resharding_our_own_dataset_decodes_nothing(full, out, monkeypatch):
    monkeypatch.setattr("shardwriter.imaging.formats.open_image", None)
    manifest = build(full, out, shard_samples=20)
    assert (manifest.shards, manifest.encoders) == (3, shardwriter.info(full).encoders)
    assert (column(out, "raw"), column(out, "key")) == (column(full, "raw"), column(full, "key"))
    dropped = [
        next(iter(Loader(one, fields=["clip_text"], transforms=[DropCaption(1)])))["clip_text"] for one in (full, out)
    ]
    assert np.array_equal(*dropped)


def test_a_filtered_latents_only_copy(full, out):
    manifest = build(full, out, image_format="none", drop=["latent_flip", "clip_image"], where="width > height")
    expected = {path: sample for path, sample in stored(full).items() if sample["width"] > sample["height"]}
    assert [name for name in manifest.members if "." in name or name == "png"] == ["latent.npy", "clip_text.npy"]
    assert stored(out).keys() == expected.keys()
    assert all(np.array_equal(latent, expected[path]["latent"]) for path, latent in column(out, "latent").items())
    assert sorted(keys_of(Loader(out, 4))) == sorted(sample["key"] for sample in expected.values())
    with pytest.raises(OptionError, match="holds no images"):
        build(out, out.with_name("again"), size=16)


def test_new_pixels_drop_the_features_of_the_old(full, out):
    manifest = build(full, out, size=24)
    assert list(manifest.encoders) == ["clip_text"]
    sample = stored(out)["003.jpg"]  # 128x64, stored as 96x48 cropped to 80x48
    assert (sample["original_width"], sample["resized_width"], sample["crop_left"]) == (128, 48, 12)


def test_merging_keeps_every_sample_and_refuses_mismatched_features(full, tmp_path, out):
    for name in "ab":
        build(
            [{"image": jpeg(ord(name) + 3 * n), "label": name} for n in range(3)], tmp_path / name
        )  # with the same keys
    manifest = build([tmp_path / "a", tmp_path / "b"], out)
    assert sorted(sample["label_name"] for sample in Dataset(out)) == list("aaabbb")
    assert (len(set(keys_of(Loader(out)))), manifest.rejects) == (6, {})
    with pytest.raises(OptionError, match="--drop latent"):
        build([full, tmp_path / "a"], tmp_path / "mixed")


def test_a_lost_index_or_shard_never_costs_samples_silently(cli, photos, tmp_path, out):
    build(photos, out, shard_samples=4)
    more = photo_folder(tmp_path / "more", 2)
    (out / "shard-000000.index").unlink()
    with pytest.raises(BuildError, match="shardwriter index"):
        build(more, out, append=True)
    cli("index", out)
    os.truncate(out / "shard-000001.tar", 100)
    with pytest.raises(BuildError, match="remove 4 of"):
        build(more, out, append=True)
    (out / "sizes.json").unlink()
    assert build(photos, out, update=True).samples == 12
    assert "in version 1, which `shardwriter clean` deletes" in cli("verify", out).out
    assert cli("verify", out).status == 0


def test_an_update_that_was_refused_or_given_up_leaves_no_strays(cli, run, photos, tmp_path, out):
    run()
    before = tree(out)
    shutil.copytree(photos, tmp_path / "backup")
    write(photos, {"001.jpg": jpeg(1)[:900]})
    with pytest.raises(BuildError, match=r"\(001.jpg\)"):
        run(update=True)
    assert tree(out) == before

    class Interrupted(Counting):
        def encode(self, prepared):
            if self.seen > 6:
                raise KeyboardInterrupt
            return super().encode(prepared)

    shutil.copytree(tmp_path / "backup", photos, dirs_exist_ok=True)
    with pytest.raises(KeyboardInterrupt):
        build(photos, out, update=True, size=16, encoders=[Interrupted(), Counting("length", "captions")])
    assert cli("verify", out).status == 1
    run(update=True)
    assert tree(out) == before


def test_a_users_file_with_a_shards_name_is_not_touched(run, photos, out):
    run()
    write(out, {"shard-000003.tar": "mine", "shard-000009.index": "mine"})
    with pytest.raises(BuildError, match="move it away"):
        run(write(photos, {"new.jpg": jpeg(50)}), update=True)
    (out / "shard-000003.tar").unlink()
    run(update=True)
    assert (out / "shard-000009.index").read_text() == "mine"


def test_what_an_update_carries_over_and_what_it_does_not(photos, tmp_path, out):
    build(photos, out, limit=3, source_name="mine", encoders=[Counting()])
    table = write(tmp_path, {"t.csv": "file_name,score\n000.jpg,4\n"}) / "t.csv"
    manifest = build(photos, out, update=True, captions=table, limit="none", drop="mean")
    assert (list(manifest.sources), manifest.samples, len(Dataset(out, where="score > 2"))) == (["mine"], 12, 1)
    relabelled = Counting()
    for model in "AB":
        relabelled.identity = {"model": model}
        build(photos, out, update=True, encoders=[relabelled])
    assert relabelled.seen == 24


def test_an_appended_source_has_its_own_table_and_no_limit(photos, tmp_path, out):
    tables = write(tmp_path, {"p.csv": "file_name,text\n000.jpg,of p", "m.csv": "file_name,text\n050.jpg,of m"})
    build(photos, out, limit=2, captions=tables / "p.csv")
    more = photo_folder(tmp_path / "more", 4, start=50)
    assert build(more, out, append=True, captions=tables / "m.csv").samples == 6
    build([photos, more], out, update=True, limit="none")
    assert [column(out, "caption")[name] for name in ("000.jpg", "050.jpg")] == ["of p", "of m"]


def test_merged_copies_overlap_once_and_other_images_of_one_key_stay_apart(tmp_path, out):
    for side, start in (("a", 0), ("b", 10)):
        build(
            write(tmp_path / side / "img", {f"{n}.jpg": jpeg(start + n) for n in range(4)}),
            tmp_path / side.upper() / side,
        )
    build(tmp_path / "A/a", tmp_path / "part", limit=2)
    assert build([tmp_path / "part", tmp_path / "A/a"], tmp_path / "overlap").samples == 4
    build([tmp_path / "A/a", tmp_path / "B/b"], out)
    build(write(tmp_path / "b/img", {"4.jpg": jpeg(14)}), tmp_path / "B/b", update=True)
    assert build(tmp_path / "B/b", out, append=True, update=True).samples == 9


def test_a_copy_never_pairs_latents_of_two_models(photos, tiny_vae, tmp_path, out):
    build(photos, out, size=32, vae=tiny_vae, flip=True, latent_std=True)
    slim = build(out, tmp_path / "slim", drop="latent_std")
    assert [name for name in slim.fields if "latent" in name] == ["latent", "latent_flip", "latent_flip_std"]
    assert [name for name in build(out, tmp_path / "other", vae=tiny_vae, vae_scale=3).fields if "latent" in name] == [
        "latent"
    ]
    build(out, tmp_path / "bare", image_format="none")
    with pytest.raises(OptionError, match="--image-format none"):
        build([tmp_path / "bare", out], tmp_path / "mixed")


def test_an_append_does_not_hide_a_deleted_image_from_the_next_update(photos, out):
    build(photos, out)
    write(photos, {"new.jpg": jpeg(50)}).joinpath("001.jpg").unlink()
    assert build(photos, out, append=True).samples == 13
    with pytest.raises(BuildError, match="1 removed"):
        build(photos, out)
    assert build(photos, out, update=True, prune=True).changes == (0, 0, 1)
    assert "001.jpg" not in stored(out)


def test_an_updates_summary_counts_what_it_did(cli, photos, out):
    assert "Changes" not in cli("build", photos, out).out
    write(photos, {"new.jpg": jpeg(50), "001.txt": "edited", "002.jpg": jpeg(51)})
    for n in (3, 4, 5):
        (photos / f"00{n}.jpg").unlink()
    assert "Changes:  1 added, 2 changed, 3 removed" in cli("build", photos, out, "--update", "--prune").out
    assert "Changes:  0 added, 0 changed, 0 removed" in cli("build", photos, out, "--update").out
    assert "Changes:  0 added, 10 changed, 0 removed" in cli("build", photos, out, "--update", "--size", 8).out


def test_exclude_lists_add_up_until_none_clears_them(cli, photos, tmp_path, out):
    write(tmp_path, {"first/bad.txt": "001.jpg", "second/bad.txt": "002.jpg\n003.jpg"})
    update = ["build", photos, out, "--update", "--prune"]
    cli("build", photos, out)
    cli(*update, "--exclude", tmp_path / "first/bad.txt")
    assert "0 added, 0 changed, 2 removed" in cli(*update, "--exclude", tmp_path / "second/bad.txt").out
    assert "up to date" in cli(*update, "--exclude", tmp_path / "second/bad.txt").err
    assert "1 added" in cli(*update, "--exclude", "none", "--exclude", tmp_path / "second/bad.txt").out
    assert "2 added" in cli(*update, "--exclude", "none").out


def test_what_an_append_excluded_stays_out(photos, tmp_path, out):
    write(tmp_path, {"taken.txt": "000.jpg\n001.jpg", "bad.txt": "020.jpg"})
    build(photos, out, include=[tmp_path / "taken.txt", "02*"])
    more = photo_folder(tmp_path / "more", 2, start=20)
    build(more, out, append=True, include="none", exclude=tmp_path / "bad.txt")
    build([photos, more], out, update=True)
    assert sorted(stored(out)) == ["000.jpg", "001.jpg", "021.jpg"]


def test_a_list_that_matches_nothing_is_refused_unless_it_is_a_stored_one(cli, photos, tmp_path, out):
    write(tmp_path, {"wrong.txt": "elsewhere/001.jpg", "right.txt": "001.jpg\nother.jpg"})
    for lists in ([tmp_path / "wrong.txt"], [tmp_path / "right.txt", tmp_path / "wrong.txt"], ["01.jpg"]):
        with pytest.raises(OptionError, match=r"--exclude .*01\.jpg.*leave it out"):
            build(photos, out, exclude=lists)
    build(photos, out, exclude=[tmp_path / "right.txt", "*_thumb.jpg"])
    assert cli("build", photos, out, "--update", "--prune", "--exclude", tmp_path / "wrong.txt").status == 2
    (photos / "001.jpg").unlink()
    assert build(photos, out, update=True).samples == 11


@pytest.mark.parametrize("stream", [False, True])
def test_a_deleted_duplicate_does_not_pass_for_a_rename(photos, out, stream):
    def source():
        files = sorted(photos.glob("*.jpg"))
        return [{"id": one.name, "image": one, "caption": caption} for one in files] if stream else photos

    caption = "old"
    shutil.copy(photos / "001.jpg", photos / "copy.jpg")
    build(source(), out)
    caption = "edited"
    write(photos, {"001.txt": caption, "new.jpg": jpeg(50)}).joinpath("copy.jpg").unlink()
    with pytest.raises(BuildError, match=r"remove 1 of.*copy\.jpg"):
        build(source(), out, update=True)


def test_an_append_goes_without_the_options_that_its_source_cannot_follow(photos, tmp_path, out):
    write(tmp_path, {"first.tar": tarred({"a.jpg": jpeg(50)}), "table.csv": "file_name,text\na.jpg,of a"})
    build(tmp_path / "first.tar", out, source_type="tar", captions=tmp_path / "table.csv")
    assert build(photos, out, append=True).samples == 13
    manifest = build([{"image": jpeg(51)}], out, append=True)
    assert (manifest.samples, manifest.settings["source_type"], manifest.settings["captions"]) == (
        14,
        "tar",
        ["table.csv"],
    )
    assert build(tmp_path / "first.tar", out, append=True, update=True).changes == (0, 0, 0)


def test_an_append_with_its_own_labels_keeps_the_numbers_of_the_classes(tmp_path, out):
    build(write(tmp_path / "a", {"cat/1.jpg": jpeg(0), "dog/2.jpg": jpeg(1)}), out)
    labels = write(tmp_path, {"b/3.jpg": jpeg(2), "labels.txt": "3.jpg ant"}) / "labels.txt"
    assert build(tmp_path / "b", out, append=True, labels=labels).class_names == ["cat", "dog", "ant"]


def test_a_renamed_dataset_goes_on_being_updated_as_a_source(photos, tmp_path, out):
    build(photos, tmp_path / "old")
    build(tmp_path / "old", out)
    renamed = (tmp_path / "old").rename(tmp_path / "new")
    build(renamed, out, update=True)
    build(write(photos, {"001.txt": "edited"}), renamed, update=True)
    assert build(renamed, out, update=True, append=True).changes == (0, 1, 0)


def test_copies_at_two_sizes_are_not_merged_and_load_together(photos, tmp_path, out):
    copies = [tmp_path / "small", tmp_path / "large"]
    for copy, size in zip(copies, (16, 32)):
        build(photos, copy, size=size)
    with pytest.raises(BuildError, match="small and large hold the same images"):
        build(copies, out)
    build(copies[0], out)
    with pytest.raises(BuildError, match="--append --source-name"):
        build(copies[1], out, append=True)
    train, val = (set(keys_of(Loader(copies, split=split, val_share=0.5))) for split in ("train", "val"))
    assert (len(train | val), train & val) == (12, set())
    assert build(copies[1], out, append=True, source_name="other").samples == 24


def test_a_shard_of_another_dataset_is_not_taken_for_a_killed_updates(photos, tmp_path, out):
    build(photos, out)
    shutil.copy(out / "shard-000000.tar", out / "shard-000001.tar")
    build(photos, out, update=True)
    with pytest.raises(BuildError, match="move it away"):
        build(write(photos, {"001.txt": "edited"}), out, update=True)
    (out / "shard-000001.tar").rename(tmp_path / "mine.tar")
    assert build(photos, out, update=True).changes == (0, 1, 0)


def test_an_update_does_not_drop_a_forgotten_encoder_along_with_another_field(out):
    items = [{"image": jpeg(0), "secret": 1}]
    build(items, out, encoders=[Counting()])
    with pytest.raises(BuildError, match="--update --drop secret --drop mean"):
        build(items, out, update=True, drop="secret")
    assert not {"mean", "secret"} & set(build(items, out, update=True, drop=["secret", "mean"]).fields)


def test_declaring_a_field_spatial_is_recorded_without_encoding_again(photos, out):
    build(photos, out, encoders=[Counting()])
    encoder = Counting()
    encoder.spatial = True
    assert build(photos, out, encoders=[encoder], update=True).encoders["mean"]["spatial"] == ["mean"]
    assert encoder.seen == 0


def test_an_update_finds_a_pattern_of_masks_again(tmp_path, out):
    write(tmp_path, {"in/a.jpg": picture(0), "masks/a_seg.png": picture(1), "masks/b_seg.png": picture(2)})
    build(tmp_path / "in", out, mask=f"{tmp_path}/masks/*_seg.png")
    assert build(write(tmp_path / "in", {"b.jpg": picture(3)}), out, update=True).samples == 2


def test_rows_are_appended_to_a_dataset_whose_caption_files_were_read_whole(photos, out):
    build(photos, out, caption_per="file")
    assert build([{"image": picture(99), "caption": "new"}], out, append=True).samples == 13
