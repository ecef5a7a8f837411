"""--caption-prefix, --caption-variants, --repeats and --regularisation."""

import os
import random
import shutil
import tomllib
from collections import Counter
from itertools import chain

import pytest
import torch
from added import add
from helpers import Counting, build, is_whole, jpeg, members, photo_folder, picture, stored, tarred, write

import shardwriter
from shardwriter.building.inputs.regularisation import SURPLUS, balanced
from shardwriter.building.inputs.repeats import matching_rules
from shardwriter.errors import BuildError, OptionError
from shardwriter.format.caption_edits import CaptionEdit
from shardwriter.loaders import Affix, Dataset, DropCaption, Loader, RandomCaption, ShuffleTags

TAGS = "fox, snow, night, red, running"


@pytest.fixture
def subject(tmp_path):
    contents = {f"{name}.jpg": picture(n) for n, name in enumerate(["a", "b", "faces/c", "faces/d"])}
    return write(tmp_path / "subject", contents | {"a.txt": TAGS, "b.txt": "ohwx at home", "faces/c.txt": "a face"})


@pytest.fixture
def reg(tmp_path):
    return write(tmp_path / "reg", {f"1_dog/r{n}.jpg": picture(50 + n) for n in range(3)} | {"1_dog/r0.txt": "a pug"})


def captions(dataset):
    return {sample["source"]: sample["captions"] for sample in Dataset(dataset, fields=["source", "captions"])}


def repeats(dataset):
    return {path: sample["repeats"] for path, sample in stored(dataset).items()}


def epoch(dataset, **options):
    """How many training and regularisation images an epoch has."""
    flags = torch.cat([batch["regularisation"] for batch in Loader(dataset, 2, **options)])
    assert flags.dtype == torch.bool
    return int((~flags).sum()), int(flags.sum())


def lengths():
    return Counting("length", reads="captions")


@pytest.mark.parametrize(
    "prefix, caption, expected",
    [
        ("ohwx", "a fox", "ohwx, a fox"),
        ("ohwx,", "a fox", "ohwx, a fox"),
        ("a photo of ", "a fox", "a photo of a fox"),
        ("In ink:", "a fox", "In ink: a fox"),
        ("ohwx, ", "", "ohwx"),
        ("ohwx", "ohwx woman", "ohwx woman"),
        ("cat", "cattle", "cat, cattle"),
        ("<c++>", "<c++>x", "<c++>x"),
    ],
)
def test_how_a_prefix_joins_a_caption(prefix, caption, expected):
    assert CaptionEdit(prefix).apply([caption], "key") == [expected]


def test_an_edit_adds_only_what_is_missing_and_can_be_undone():
    rng = random.Random(0)
    for _ in range(300):
        edit = CaptionEdit(rng.choice(["", "ohwx", "a, b", "of "]), rng.randint(1, 7), rng.randint(0, 2))
        own = [", ".join(f"{letter}{n}" for n in range(rng.randint(1, 5))) for letter in "xy"[: rng.randint(0, 2)]]
        edited = edit.apply(own, "key")
        assert len(set(edited)) == len(edited) and all(one.startswith(edit.prefix.strip()) for one in edited)
        assert edit.apply(edited, "another key") == edited
        assert edit.undo(edited) == own


def test_prefix_and_variants_are_stored_encoded_and_drawn(subject, out, cli):
    build(subject, out, size=32, caption_prefix="ohwx", caption_variants=4, keep_tags=1, encoders=[lengths()])
    found = captions(out)
    assert found["b.jpg"] == ["ohwx at home"] and found["faces/d.jpg"] == ["ohwx"]
    assert found["a.jpg"][0] == f"ohwx, {TAGS}" and len(set(found["a.jpg"])) == 4
    for variant in found["a.jpg"]:
        assert variant.startswith("ohwx, fox, ") and sorted(variant.split(", ")) == sorted(["ohwx", *TAGS.split(", ")])

    loader = Loader(out, 4, transforms=[RandomCaption(), DropCaption(0.2)])
    batches = [batch for _ in range(40) for batch in loader]
    assert {one for batch in batches for one in batch["caption"]} == {"", *chain(*found.values())}
    assert all(batch["length"].flatten().tolist() == list(map(len, batch["caption"])) for batch in batches)

    flags = ["--size", "32", "--caption-prefix", "ohwx", "--caption-variants", "4", "--keep-tags", "1"]
    cli("build", subject, out.parent / "same", *flags, "--shard-samples", "1")
    cli("build", subject, out.parent / "other", *flags, "--seed", "1")
    assert captions(out.parent / "same") == found != captions(out.parent / "other")


def test_the_refusals_of_caption_transforms_name_options_that_work(subject, out):
    build(subject, out, size=32, encoders=[lengths()])
    with pytest.raises(OptionError, match="build with --caption-prefix TEXT"):
        Loader(out, 4, transforms=[Affix("ohwx, ")])
    with pytest.raises(OptionError, match="--caption-variants N --keep-tags K and use RandomCaption"):
        Loader(out, 4, transforms=[ShuffleTags()])
    build(subject, out, update=True, caption_prefix="ohwx", caption_variants=3, keep_tags=1, encoders=[lengths()])
    (batch,) = Loader(out, 4, transforms=[RandomCaption()])
    assert all(caption.startswith("ohwx") for caption in batch["caption"])
    assert batch["length"].flatten().tolist() == list(map(len, batch["caption"]))


def test_updates_encode_only_what_changes_and_end_as_a_fresh_build(subject, reg, out):
    encoders = pixels, text = Counting(), lengths()
    build(subject, out, size=32, encoders=encoders)
    options = {}
    for number, (change, new_images, new_texts) in enumerate(
        [
            ({"caption_prefix": "ohwx"}, 0, 3),
            ({"caption_prefix": "sks"}, 0, 4),
            ({"caption_variants": 3}, 0, 1),
            ({"regularisation": reg}, 3, 3),
            ({"repeats": {"faces": 4}}, 0, 0),
            ({"caption_prefix": "none", "repeats": "none"}, 0, 4),
            ({"regularisation": "none"}, 0, 0),
        ]
    ):
        options |= change
        pixels.seen = text.seen = 0
        shardwriter.build(None, out, update=True, prune=True, quiet=True, encoders=encoders, **change)
        assert (pixels.seen, text.seen - 1) == (new_images, new_texts), change  # One text is the empty caption.
        fresh = build(subject, out.parent / f"fresh{number}", size=32, encoders=encoders, **options)
        assert members(out) == members(out.parent / f"fresh{number}")
        again = build(subject, out, update=True, encoders=encoders)
        assert again.changes == (0, 0, 0) and again.caption_edits == fresh.caption_edits
        assert again.settings == fresh.settings and is_whole(out)


def test_a_copy_keeps_the_edits_and_never_has_them_twice(subject, reg, out):
    edits = {"caption_prefix": "ohwx", "caption_variants": 3}
    original = build(subject, out, size=32, regularisation=reg, encoders=[lengths()], **edits)
    for name, options in {"plain": {}, "again": edits, "slim": {"drop": ["metadata"]}}.items():
        copy = build(out, out.parent / name, **options)
        assert members(out.parent / name) == members(out) and copy.caption_edits == original.caption_edits
        assert epoch(out.parent / name) == (4, 4)
    with pytest.raises(OptionError, match="have the prefix 'ohwx' already"):
        build(out, out.parent / "other", caption_prefix="sks")
    with pytest.raises(OptionError, match="has regularisation images of its own"):
        build(out, out.parent / "other", regularisation=reg)


def test_a_copy_that_edits_captions_has_no_stale_text(subject, reg, out, caplog):
    build(subject, out, size=32, regularisation=reg, encoders=[lengths()])
    assert "length" not in build(out, out.parent / "bare", caption_prefix="sks").fields
    assert "Leaving out the length" in caplog.text
    build(out, out.parent / "encoded", caption_prefix="sks", encoders=[lengths()])
    build(out.parent / "encoded", out.parent / "shuffled", caption_variants=5, encoders=[lengths()])
    for path, sample in stored(out.parent / "shuffled").items():
        assert all(one.startswith("sks") != path.startswith("1_dog") for one in sample["captions"])
        assert sample["length"].flatten().tolist() == list(map(len, sample["captions"]))


def test_a_tables_captions_get_their_samples_prefix_and_follow_a_new_one(subject, reg, out, tmp_path):
    build(subject, out, size=32, caption_prefix="ohwx", caption_variants=2, regularisation=reg)
    build(photo_folder(tmp_path / "cats", 1), out, append=True, caption_prefix="sks")
    rows = (
        'source,caption\na.jpg,"x, y"\n000.jpg,a cat\n1_dog/r1.jpg,a collie\nfaces/c.jpg,a smile\nb.jpg,ohwx asleep\n'
    )
    table = write(tmp_path, {"better.csv": rows}) / "better.csv"
    build(out, tmp_path / "copy")
    for dataset in (out, tmp_path / "copy"):
        add(dataset, table=table, on="source", replace_captions=True)
        found = captions(dataset)
        assert found["a.jpg"] == ["ohwx, x, y", "ohwx, y, x"]
        assert (found["000.jpg"], found["1_dog/r1.jpg"]) == (["sks, a cat"], ["a collie"])

    write(subject, {"faces/c.txt": "edited since"})
    shardwriter.build(None, out, update=True, caption_prefix="zwx", caption_variants="none", quiet=True)
    found = captions(out)
    assert (found["a.jpg"], found["000.jpg"], found["1_dog/r1.jpg"]) == (["zwx, x, y"], ["zwx, a cat"], ["a collie"])
    assert found["faces/c.jpg"] == ["zwx, edited since"]
    assert found["b.jpg"] == ["zwx, ohwx asleep"]  # as a sidecar's would be


def test_repeats_by_glob(subject, out, cli):
    cli("build", subject, out, "--size", "32", "--repeats", "faces/*=3", "--repeats", "d.jpg=5")
    assert repeats(out) == {"a.jpg": 1, "b.jpg": 1, "faces/c.jpg": 3, "faces/d.jpg": 5}
    delivered = Counter(path for batch in Loader(out, 2) for path in batch["source"])
    assert delivered == repeats(out)
    build(out, out.parent / "copy", repeats="a.*=2")
    assert repeats(out.parent / "copy") == repeats(out) | {"a.jpg": 2}

    os.remove(subject / "faces/d.jpg")
    build(subject, out, update=True, prune=True)  # A stored glob may have nothing left to match.
    cli("build", out, "--update", "--repeats", "none")
    assert set(repeats(out).values()) == {1}


@pytest.mark.parametrize(
    "glob, expected",
    [
        ("dog*", ["dog/b.jpg", "dog/old/c.jpg"]),
        ("dog/**/*.jpg", ["dog/b.jpg", "dog/old/c.jpg"]),
        ("**/a.jpg", ["a.jpg"]),
        ("./dogs_and_cats/dog/old/", ["dog/old/c.jpg"]),
        ("dogs_and_cats/*.jpg", ["a.jpg", "dog/b.jpg", "dog/old/c.jpg"]),
    ],
)
def test_what_a_glob_matches(glob, expected):
    paths = ["a.jpg", "dog/b.jpg", "dog/old/c.jpg"]
    assert [path for path in paths if matching_rules([f"{glob}=2"], "dogs_and_cats", path)] == expected


def test_repeats_overrule_kohyas_folders_and_may_name_a_source(tmp_path, out):
    kohya = write(tmp_path / "img", {"10_fox/a.jpg": picture(0), "4_owl/b.jpg": picture(1)})
    build(kohya, out, source_type="kohya", repeats={"*_fox": 2})
    assert repeats(out) == {"10_fox/a.jpg": 2, "4_owl/b.jpg": 4}
    build([kohya, photo_folder(tmp_path / "cats", 1)], tmp_path / "both", repeats={"cats": 7})
    assert repeats(tmp_path / "both") == {"10_fox/a.jpg": 1, "4_owl/b.jpg": 1, "000.jpg": 7}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"repeats": "hands/*=2"}, r"hands/\*=2 matches no input"),
        ({"repeats": "faces"}, "takes GLOB=N"),
        ({"repeats": {"faces": 0}}, "N from 1 to 1000"),
        ({"keep_tags": 1}, "needs --caption-variants"),
        ({"caption_prefix": " , "}, "takes some words"),
        ({"regularisation": "subject/faces"}, "one lies in the other"),
        ({"regularisation": "nowhere"}, "does not exist"),
        ({"regularisation": "reg.tar"}, "takes a folder of images"),
        ({"regularisation": "reg", "mask": "*_mask.png"}, "every sample needs a mask"),
        ({"regularisation": "reg", "drop": "regularisation"}, "pass --regularisation none"),
    ],
)
def test_slips_are_refused_and_write_nothing(subject, reg, out, monkeypatch, options, message):
    monkeypatch.chdir(write(subject.parent, {"reg.tar": tarred({"a.jpg": jpeg(0)})}))
    with pytest.raises(OptionError, match=message):
        build(subject, out, **options)
    assert not out.exists()


def test_balancing_is_that_of_sd_scripts():
    def one_at_a_time(count, training):
        counts = [0] * count
        for turn in range(training):
            counts[turn % count] += 1
        return counts

    for count in range(1, 6):
        for training in range(20):
            assert balanced([1] * count, training) == one_at_a_time(count, training)
    assert balanced([5, 1], 9) == [7, 2] and balanced([5, 5, 5], 7) == [5, 2, 0]


def test_regularisation_images_are_balanced_flagged_and_captioned(subject, reg, out):
    manifest = build(subject, out, size=32, regularisation=reg, caption_prefix="ohwx", repeats={"faces": 4}, limit=4)
    assert [repeats(out)[f"1_dog/r{n}.jpg"] for n in range(3)] == [4, 3, 3]
    assert [captions(out)[f"1_dog/r{n}.jpg"] for n in range(2)] == [["a pug"], ["dog"]]
    assert epoch(out) == (10, 10)
    assert epoch(out, where="regularisation") == (0, 10) and epoch(out, where="regularisation == False") == (10, 0)
    assert str(out.parent) not in (out / "manifest.json").read_text()
    same = build(subject, out, size=32, regularisation=reg, caption_prefix="ohwx", repeats={"faces": 4}, limit=4)
    assert same == manifest

    build(photo_folder(out.parent / "cats", 2), out.parent / "plain", size=32)
    assert epoch([out, out.parent / "plain"]) == (12, 10)
    assert epoch(out.parent / "plain", fields=["regularisation"]) == (2, 0)


def test_surplus_regularisation_images_are_counted(subject, reg, out):
    assert build(subject, out, size=32, regularisation=reg, limit=2).notes[SURPLUS] == 1
    assert epoch(out) == (2, 2)
    assert SURPLUS not in build(subject, out, update=True, repeats="*=2").notes
    with pytest.raises(BuildError, match="--prune to allow it.*more of them than training images"):
        build(subject, out, update=True, repeats="none")


def test_regularisation_matches_a_stream(reg, out):
    samples = ({"image": picture(n), "caption": "a fox", "label": "fox"} for n in range(7))
    build(samples, out, size=32, regularisation=reg, classes="fox")
    assert epoch(out) == (7, 7)


def test_the_balance_after_an_append_a_removal_and_a_move(subject, reg, out, tmp_path, caplog, cli):
    build(subject, out, size=32, regularisation=reg, caption_prefix="ohwx")
    with pytest.raises(BuildError, match="--regularisation was reg and is now not set"):
        build(photo_folder(tmp_path / "more", 2), out, append=True, regularisation="none")
    build(tmp_path / "more", out, append=True)
    assert epoch(out) == (6, 4) and captions(out)["000.jpg"] == ["ohwx, photo 0"]
    assert f"`shardwriter build {out} --update` repeats them" in caplog.text
    cli("build", out, "--update")
    assert epoch(out) == (6, 6)

    shardwriter.remove(out, where="source in ['a.jpg', '1_dog/r0.jpg']", quiet=True)
    (tmp_path / "moved").mkdir()
    for folder in (subject, reg, out, tmp_path / "more"):
        shutil.move(folder, tmp_path / "moved")
    moved = tmp_path / "moved" / out.name
    cli("build", moved, "--update")
    assert epoch(moved) == (5, 5) and "1_dog/r0.jpg" not in repeats(moved)


def test_the_exports_keep_regularisation_images_apart(subject, reg, out, tmp_path):
    build(subject, out, size=32, regularisation=reg, caption_prefix="ohwx")
    shardwriter.export(out, tmp_path / "kohya", to="kohya")
    (dataset,) = tomllib.loads((tmp_path / "kohya/dataset.toml").read_text())["datasets"]
    counts = Counter()
    for subset in dataset["subsets"]:
        images = [name for name in os.listdir(subset["image_dir"]) if name.endswith(".jpg")]
        counts[subset.get("is_reg", False)] += len(images) * subset["num_repeats"]
    assert counts == {False: 4, True: 4}
    build(tmp_path / "kohya", tmp_path / "back", size=32, source_type="kohya", caption_prefix="ohwx")
    assert epoch(tmp_path / "back") == (4, 4)
    assert sorted(captions(tmp_path / "back").values()) == sorted(captions(out).values())

    shardwriter.export(out, tmp_path / "images", to="images")
    build(tmp_path / "images", tmp_path / "again", size=32, caption_prefix="ohwx")
    assert epoch(tmp_path / "again") == (4, 3)
    assert sorted(captions(tmp_path / "again").values()) == sorted(captions(out).values())


def test_a_bucket_and_a_dry_run(subject, reg, s3):
    s3.fs.put(str(reg), f"{s3.url}/reg", recursive=True)
    options = {"size": 32, "regularisation": f"{s3.url}/reg", "caption_prefix": "ohwx"}
    assert build(subject, f"{s3.url}/out", dry_run=True, **options).new == 7
    build(subject, f"{s3.url}/out", **options)
    shardwriter.build(None, f"{s3.url}/out", update=True, repeats="faces=2", quiet=True)
    assert epoch(f"{s3.url}/out") == (6, 6)


def test_each_resolution_has_the_repeats(subject, reg, out):
    build(subject, out, resolutions=[64, 128], regularisation=reg, repeats="faces=2")
    assert epoch(out) == (12, 12) and epoch(out, resolutions=[64]) == (6, 6)


def test_regularisation_images_need_no_references(subject, reg, out):
    before = write(subject.parent / "before", {f"{name}.jpg": picture(9) for name in ("a", "b", "faces/c", "faces/d")})
    assert not build(subject, out, size=32, regularisation=reg, reference=before).rejects
    for batch in Loader(out, 4):
        assert set(batch["regularisation"].tolist()) == {not batch["references"]}


def test_a_mix_with_shards_that_have_no_json(subject, reg, out):
    build(subject, out, size=32, regularisation=reg)
    theirs = write(out.parent / "theirs", {"0.tar": tarred({"a.jpg": jpeg(0), "a.txt": "a fox"})})
    shardwriter.index(theirs)
    assert epoch([out, theirs], size=32) == (5, 4)
