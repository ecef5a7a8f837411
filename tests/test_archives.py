"""Zips and tars, and what the folders in any tree mean."""

import io
import json
import struct
import tarfile
import zipfile
import zlib

import pytest
from helpers import build, column, jpeg, rejects, stored, tarred, write, zipped
from servers import Server

import shardwriter
from shardwriter.errors import BuildError, DamagedError, OptionError
from shardwriter.loaders import Loader

PETS = {
    "pets/dog/b.txt": "a dog",
    "pets/cat/a.one.jpg": jpeg(0),
    "pets/dog/b.JPG": jpeg(1),
    "pets/dog/deep/été.jpg": jpeg(2),
    "pets/cat/a.one.txt": "a cat",
    "pets/cat/._a.one.jpg": b"litter",
    "__MACOSX/pets/._x.jpg": b"litter",
}
PACKERS = {"zip": zipped, "tar": tarred} | {kind: lambda c, kind=kind: tarred(c, kind) for kind in ("gz", "bz2", "xz")}


def labels(dataset):
    names = json.loads((dataset / "manifest.json").read_text())["class_names"]
    return {path: (label, names[label]) if label >= 0 else None for path, label in column(dataset, "label").items()}


@pytest.mark.parametrize("kind", PACKERS)
def test_an_archive_is_known_by_its_content_and_equals_its_folder(tmp_path, out, kind):
    build(write(tmp_path / "data", PETS), tmp_path / "plain")
    manifest = build(write(tmp_path / "packed", {"data": PACKERS[kind](PETS)}) / "data", out)
    assert manifest.sources == {"data": f"{'zip' if kind == 'zip' else 'tar'} of class folders"}
    assert column(out, "raw") == column(tmp_path / "plain", "raw")
    assert labels(out) == {
        "pets/cat/a.one.jpg": (0, "cat"),
        "pets/dog/b.JPG": (1, "dog"),
        "pets/dog/deep/été.jpg": (1, "dog"),
    }
    assert column(out, "caption")["pets/dog/b.JPG"] == "a dog"


@pytest.mark.parametrize("kind", ["zip", "tar", "gz"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_remote_archive_equals_the_local_one(tmp_path, out, kind, ranges):
    folder = write(tmp_path / "served", {"data": PACKERS[kind](PETS)})
    build(folder / "data", tmp_path / "local")
    with Server(folder, ranges=ranges) as server:
        build(f"{server.url}/data?signature=SECRET", out)
    assert column(out, "raw") == column(tmp_path / "local", "raw")
    assert not any(b"SECRET" in path.read_bytes() for path in out.rglob("*.*"))


@pytest.mark.parametrize("kind", ["zip", "tar", "gz"])
@pytest.mark.parametrize("share", [0.5, 0.7])
def test_an_archive_cut_short_is_an_error_and_not_a_smaller_dataset(tmp_path, out, kind, share):
    whole = PACKERS[kind]({f"{n}.jpg": jpeg(n) for n in range(40)})
    with pytest.raises((BuildError, DamagedError), match="cut short"):
        build(write(tmp_path, {"cut": whole[: int(len(whole) * share) // 512 * 512]}) / "cut", out)


def test_zips_from_windows_and_macos(tmp_path, out):
    data = bytearray(
        zipped({"cat\\a.jpg": jpeg(0), "cat\\a.txt": "back", "dog/XX.jpg": jpeg(1), "bad.x/c.jpg": jpeg(2)})
    )
    data = data.replace(b"XX", "é".encode())  # UTF-8 without its flag
    data[zipfile.ZipFile(io.BytesIO(data)).getinfo("bad.x/c.jpg").header_offset + 200] ^= 0xFF
    build(write(tmp_path, {"a.zip": bytes(data)}) / "a.zip", out)
    assert column(out, "caption") == {"cat/a.jpg": "back", "dog/é.jpg": ""}
    assert rejects(out)["bad.x/c.jpg"]["reason"] == "truncated or damaged"


@pytest.mark.parametrize("compression", ["", "gz"])
def test_links_in_a_tar(tmp_path, out, compression):
    with tarfile.open(tmp_path / "a.tar", f"w:{compression}") as tar:
        tar.add(write(tmp_path, {"a.jpg": jpeg(0)}) / "a.jpg", "a.jpg")
        for name, kind, target in (
            ("hard.jpg", tarfile.LNKTYPE, "a.jpg"),
            ("soft.jpg", tarfile.SYMTYPE, "a.jpg"),
            ("out.jpg", tarfile.SYMTYPE, "/etc/hostname"),
        ):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    build(tmp_path / "a.tar", out)
    assert {path: raw["jpg"] for path, raw in column(out, "raw").items()} == dict.fromkeys(
        ["a.jpg", "hard.jpg", "soft.jpg"], jpeg(0)
    )
    assert list(rejects(out)) == ["out.jpg"]


def test_limits_on_nesting_and_size(tmp_path, out):
    nested = tarred({"a.jpg": jpeg(0)})
    for _ in range(3):
        nested = tarred({"inner.tar": nested})
    with pytest.raises(BuildError, match="the limit is 3"):
        build(write(tmp_path, {"deep.tar": nested}) / "deep.tar", out)
    with open(write(tmp_path / "in", {"ok.jpg": jpeg(0)}) / "huge.jpg", "wb") as file:
        file.truncate(50 << 30)
    build(tmp_path / "in", out)
    assert rejects(out)["huge.jpg"]["reason"] == "too large"


@pytest.mark.parametrize(
    ("paths", "split", "taken"),
    [
        (["train/a/1", "train/b/2", "val/a/3", "test/4"], None, {"train/a/1": "a", "train/b/2": "b"}),
        (
            ["train/a/1", "train/b/2", "validation/a/3", "validation/b/4"],
            "val",
            {"validation/a/3": "a", "validation/b/4": "b"},
        ),
        (["x/train2017/1", "x/val2017/2"], None, {"x/train2017/1": None}),
        (["a/train/1", "a/test/2", "b/train/3"], None, {"a/train/1": "a", "b/train/3": "b"}),
        (["D_train_HR/1", "D_valid_HR/2"], None, {"D_train_HR/1": None}),
        (["train station/1", "test tube/2"], None, {"train station/1": "train station", "test tube/2": "test tube"}),
        (["train/1", "boat/2"], None, {"train/1": "train", "boat/2": "boat"}),
        (["1", "2023_holiday/2"], None, {"1": None, "2023_holiday/2": None}),
    ],
)
def test_splits_are_never_merged_or_taken_for_classes(tmp_path, out, paths, split, taken):
    manifest = build(write(tmp_path / "in", {f"{path}.jpg": jpeg(0) for path in paths}), out, split=split)
    assert {path[:-4]: label and label[1] for path, label in labels(out).items()} == taken
    assert ("split" in manifest.sources["in"]) == (len(taken) < len(paths))


def test_a_missing_split_names_those_there_are(tmp_path, photos, out):
    with pytest.raises(OptionError, match="one of test, val"):
        build(write(tmp_path / "in", {"val/1.jpg": jpeg(0), "test/2.jpg": jpeg(0)}), out)
    with pytest.raises(OptionError, match="no splits"):
        build(photos, out, split="val")


def test_kohya_repeats_only_when_asked_for(tmp_path, out):
    source = write(
        tmp_path / "img",
        {"3_red fox/a.jpg": jpeg(0), "3_red fox/b.jpg": jpeg(1), "3_red fox/b.caption": "own", "1_fox/c.jpg": jpeg(2)},
    )
    build(source, tmp_path / "plain")
    assert Loader(tmp_path / "plain").samples == 3
    build(source, out, source_type="kohya")
    assert sorted(batch["caption"][0] for batch in Loader(out)) == ["fox"] + ["own"] * 3 + ["red fox"] * 3


def test_the_real_kohya_folder(corpus, out):
    assert build(corpus / "kohya" / "img", out, source_type="kohya", size=32).samples == 8
    assert len(Loader(out, 8)) == 10


@pytest.mark.parametrize("given", [None, [["00000/a.png", 7], ["00001/b.png", 2]]])
def test_stylegans_labels_overrule_its_numbered_folders(tmp_path, out, given):
    contents = {"00000/a.png": jpeg(0), "00001/b.png": jpeg(1), "dataset.json": json.dumps({"labels": given})}
    build(write(tmp_path, {"s.zip": zipped(contents)}) / "s.zip", out)
    assert column(out, "label") == dict(given or [["00000/a.png", -1], ["00001/b.png", -1]])


@pytest.fixture
def imagenet(tmp_path):
    train = {
        f"{synset}.tar": tarred({f"{synset}_{n}.JPEG": jpeg(n) for n in (1, 9591)})
        for synset in ("n06596364", "n02012849", "n03126707")
    }
    return write(
        tmp_path / "imagenet",
        {
            "train.tar": tarred(train),
            "val.tar": tarred({f"ILSVRC2012_val_{n}.JPEG": jpeg(n) for n in range(2)}),
            "val.txt": "ILSVRC2012_val_0.JPEG n06596364\nILSVRC2012_val_1.JPEG n03126707\n",
            "names.txt": "n01440764: tench\nn02012849: crane\nn03126707: crane\nn06596364: comic book\n",
        },
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"n02012849": 0, "n03126707": 1, "n06596364": 2}),
        ({"keep_labels": True}, {"n02012849": 1, "n03126707": 2, "n06596364": 3}),
        ({"classes": "1-2,3"}, {"n02012849": 0, "n06596364": 1}),
        ({"classes": "crane", "keep_labels": True}, {"n02012849": 1, "n03126707": 2}),
    ],
)
def test_imagenets_tar_of_tars(imagenet, out, options, expected):
    manifest = build(imagenet / "train.tar", out, class_names=imagenet / "names.txt", **options)
    assert manifest.sources == {"train": "ImageNet tar"}
    assert {path[:9]: label for path, label in column(out, "label").items()} == expected
    assert column(out, "caption")["n02012849/n02012849_1.JPEG"] == "crane"
    assert "n06596364/n06596364_9591.JPEG" not in stored(out)


def test_a_validation_set_takes_the_training_sets_numbering(imagenet, tmp_path, out):
    build(imagenet / "train.tar", tmp_path / "train", class_names=imagenet / "names.txt")
    build(imagenet / "val.tar", out, labels=imagenet / "val.txt", class_names=tmp_path / "train")
    assert labels(out) == {"ILSVRC2012_val_0.JPEG": (2, "comic book"), "ILSVRC2012_val_1.JPEG": (1, "crane")}
    assert column(out, "caption")["ILSVRC2012_val_0.JPEG"] == "comic book"


def test_real_imagenet_files_are_labelled_by_their_names(corpus, out):
    build(corpus / "imagenet", out, class_names=corpus / "imagenet" / "synsets.tsv", keep_labels=True, limit=2)
    assert labels(out) == {"n01440764_tench.JPEG": (0, "tench"), "n01514859_hen.JPEG": (8, "hen")}


def test_include_and_exclude_lists(photos, tmp_path, out):
    listed = write(tmp_path, {"keep.txt": "\ufeff001.jpg\r\n002\r\n\r\n.\\003.jpg\r\n"}) / "keep.txt"
    build(photos, out, include=[listed, "01?.jpg"], exclude="002.*")
    assert sorted(stored(out)) == ["001.jpg", "003.jpg", "010.jpg", "011.jpg"]
    build(photos, tmp_path / "by-position", positions="2-4,7")
    assert sorted(stored(tmp_path / "by-position")) == ["002.jpg", "003.jpg", "007.jpg"]
    with pytest.raises(OptionError, match="no such file"):
        build(photos, tmp_path / "other", exclude="typo.txt")


def test_single_files_globs_and_files_without_an_extension(photos, tmp_path, out):
    build([photos / "000.jpg", f"{photos}/01*.jpg"], out)
    assert column(out, "caption") == {"000.jpg": "photo 0", "010.jpg": "photo 10", "011.jpg": "photo 11"}
    manifest = build(write(tmp_path / "bare [1]", {"download": jpeg(0), "README": "text"}), tmp_path / "other")
    assert (manifest.samples, manifest.rejects) == (1, {})


def test_a_glob_never_passes_over_a_folder_that_it_matches(tmp_path, out):
    source = write(tmp_path / "in", {"a.jpg": jpeg(0), "cats/b.jpg": jpeg(1)})
    with pytest.raises(OptionError, match="matches the folder cats"):
        build(f"{source}/*", out)
    assert build(f"{source}/*.jpg", out).samples == 1


def test_lists_take_paths_as_the_shell_gives_them_and_count_idle_entries(photos, out, monkeypatch):
    monkeypatch.chdir(photos.parent)
    manifest = build("photos", out, exclude=["photos/000.jpg", photos / "001.jpg", "./photos/01*", "catz"])
    assert sorted(stored(out)) == [f"00{n}.jpg" for n in range(2, 10)]
    assert manifest.notes["entries of --include or --exclude that match no input"] == 1


def test_several_plain_tars_are_folders(tmp_path, out):
    tars = {
        f"{name}.tar": tarred({f"{n}.jpg": jpeg(n) for n in range(70)} | {"69.txt": name}) for name in ("cats", "dogs")
    }
    manifest = build(write(tmp_path / "in", tars), out)
    assert (manifest.class_names, manifest.rejects, column(out, "caption")["dogs/69.jpg"]) == (
        ["cats", "dogs"],
        {},
        "dogs",
    )


def test_files_expanded_by_a_shell_equal_the_glob(tmp_path, out):
    source = write(
        tmp_path / "in",
        {
            "cat/A.JPG": jpeg(0),
            "cat/A.TXT": "loud",
            "dog/b.JPG": jpeg(1),
            "metadata.csv": "file_name,text\ndog/b.JPG,listed",
        },
    )
    build(sorted(source.glob("*/*.JPG")), out)
    build(f"{source}/*/*.JPG", tmp_path / "glob")
    assert column(out, "raw") == column(tmp_path / "glob", "raw")
    assert [(s["caption"], s["label"]) for _, s in sorted(stored(out).items())] == [("loud", 0), ("listed", 1)]


def test_numbered_class_folders_and_a_dated_kohya_project(tmp_path, out):
    source = write(tmp_path / "in", {f"{n}/a.jpg": jpeg(n) for n in (0, 1, 2, 10)})
    names = write(tmp_path, {"names.txt": "\n".join("abcdefghijk")}) / "names.txt"
    assert build(source, out).class_names == ["0", "1", "2", "10"]
    build(source, tmp_path / "named", class_names=names)
    assert labels(tmp_path / "named")["10/a.jpg"] == (10, "k")
    build(write(tmp_path / "k", {"2024_project/10_fox/a.jpg": jpeg(0)}), tmp_path / "kohya", source_type="kohya")
    assert Loader(tmp_path / "kohya").samples == 10


@pytest.mark.parametrize("compression", ["", "gz"])
def test_tars_joined_by_cat_are_read_to_the_end(tmp_path, out, compression):
    joined = tarred({"a.jpg": jpeg(0)}, compression) + tarred({"b.jpg": jpeg(1)}, compression)
    build(write(tmp_path, {"joined": joined}) / "joined", out)
    assert {path: raw["jpg"] for path, raw in column(out, "raw").items()} == {"a.jpg": jpeg(0), "b.jpg": jpeg(1)}


def test_zeros_in_a_tar_do_not_pass_for_its_end(tmp_path, out):
    whole = tarred({f"{n}.jpg": jpeg(n) for n in range(40)})
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        cut = tar.getmembers()[10].offset
    holes = {
        "hole.tar": whole[:cut] + bytes(1024) + whole[cut + 1024 :],
        "unfinished.tar": whole[:cut] + bytes(5 << 20),
    }
    for name in holes:
        with pytest.raises(DamagedError, match=name):
            build(write(tmp_path, holes) / name, out)
    assert build(write(tmp_path, {"old.tar": whole + b"stale bytes"}) / "old.tar", out).samples == 40


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_way_that_a_zip_packs(tmp_path, out, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name, data in {"a.jpg": jpeg(0), "a.txt": "fox " * 50, "b.jpg": jpeg(1), "b.txt": ""}.items():
            archive.writestr(name, data)
    build(tmp_path / "a.zip", out)
    assert column(out, "caption") == {"a.jpg": ("fox " * 50).strip(), "b.jpg": ""}
    assert stored(out)["a.jpg"]["raw"]["jpg"] == jpeg(0)


def in_code_page(kind, contents, unicode_field=False):
    """An archive as Japanese Windows writes it. The second byte of 表 and of ソ is a backslash."""
    if kind == "tar":
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT, encoding="cp932") as tar:
            for name, data in contents.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        return file.getvalue()
    file, raw_names = io.BytesIO(), {}
    with zipfile.ZipFile(file, "w") as archive:
        for number, (name, data) in enumerate(contents.items()):
            raw = name.encode("cp932")
            info = zipfile.ZipInfo(f"~{number}".ljust(len(raw), "~"))
            raw_names[info.filename.encode()] = raw
            if unicode_field:
                info.extra = struct.pack("<HHBI", 0x7075, 5 + len(name.encode()), 1, zlib.crc32(raw)) + name.encode()
            archive.writestr(info, data)
    data = file.getvalue()
    for stand_in, raw in raw_names.items():
        data = data.replace(stand_in, raw)
    return data


JAPANESE = {"表.jpg": jpeg(0), "表.txt": b"a table", "ソファ.jpg": jpeg(1), "plain.jpg": jpeg(2)}


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_names_in_a_legacy_code_page_lose_no_image(tmp_path, out, kind):
    source = write(tmp_path, {f"a.{kind}": in_code_page(kind, JAPANESE)}) / f"a.{kind}"
    manifest = build(source, out)
    assert (sorted(column(out, "caption").values()), manifest.class_names) == (["", "", "a table"], [])
    assert manifest.notes["names that are not UTF-8, which --name-encoding would spell rightly"] == 3
    build(source, tmp_path / "named", name_encoding="cp932")
    assert column(tmp_path / "named", "caption") == {"表.jpg": "a table", "ソファ.jpg": "", "plain.jpg": ""}


def test_a_zips_unicode_names_need_no_option_and_a_wrong_option_is_named(tmp_path, out):
    write(
        tmp_path, {"a.zip": in_code_page("zip", JAPANESE, unicode_field=True), "b.zip": in_code_page("zip", JAPANESE)}
    )
    build(tmp_path / "a.zip", out)
    assert sorted(stored(out)) == ["plain.jpg", "ソファ.jpg", "表.jpg"]
    with pytest.raises(OptionError, match="is not ascii"):
        build(tmp_path / "b.zip", tmp_path / "other", name_encoding="ascii")


@pytest.mark.parametrize("kind", ["folder", "zip", "tar"])
def test_hidden_images_are_counted_and_litter_is_not(tmp_path, out, kind):
    contents = {"a.jpg": jpeg(0), ".b.jpg": jpeg(1), "._a.jpg": b"litter", ".DS_Store": b"litter"}
    source = write(tmp_path / "in", contents if kind == "folder" else {"a": PACKERS[kind](contents)})
    assert build(source if kind == "folder" else source / "a", out).notes["hidden images skipped"] == 1


def test_files_beside_the_archives_of_a_folder_are_counted(tmp_path, out):
    source = write(tmp_path / "in", {"a.tar": tarred({"a.jpg": jpeg(0)}), "more.zip": zipped({"b.jpg": jpeg(1)})})
    assert build(source, out).notes["other files skipped"] == 1


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("need", ["classes", "table", "own table", "folder"])
def test_garbled_names_that_would_matter_stop_the_build(tmp_path, out, kind, need):
    table = "file_name,caption\n猫.jpg,a cat\nplain.jpg,plain"
    contents, options = {"猫.jpg": jpeg(0), "plain.jpg": jpeg(1)}, {}
    if need == "classes":
        contents = {"猫/a.jpg": jpeg(0), "犬/b.jpg": jpeg(1)}
    elif need == "own table":
        contents["metadata.csv"] = table.encode()
    else:
        beside = write(tmp_path / "beside", {"c.csv": table, "猫.txt": "a cat", "plain.txt": "plain"})
        options["captions"] = beside / "c.csv" if need == "table" else beside
    source = write(tmp_path, {f"a.{kind}": in_code_page(kind, contents)}) / f"a.{kind}"
    with pytest.raises(OptionError, match=r"not UTF-8.*--name-encoding"):
        build(source, out, **options)
    manifest = build(source, out, name_encoding="cp932", **options)
    if need == "classes":
        assert manifest.class_names == ["犬", "猫"]
    else:
        assert column(out, "caption") == {"猫.jpg": "a cat", "plain.jpg": "plain"}


def test_numbered_tars_inside_a_tar_are_no_classes(tmp_path, out):
    nested = tarred({f"{n:03d}.tar": tarred({f"{n}.jpg": jpeg(n)}) for n in range(2)})
    manifest = build(write(tmp_path, {"all.tar": nested}) / "all.tar", out)
    assert (manifest.samples, manifest.class_names) == (2, [])


def test_a_glob_of_images_finds_their_json(tmp_path, out):
    source = write(tmp_path / "in", {"a.jpg": jpeg(0), "a.json": '{"caption": "a fox"}'})
    build(f"{source}/*.jpg", out)
    assert column(out, "caption") == {"a.jpg": "a fox"}


def test_excluding_what_is_left_out_anyway_is_no_slip(tmp_path, out):
    source = write(tmp_path / "in", {"train/a.jpg": jpeg(0), "val/b.jpg": jpeg(1)})
    assert build(source, out, exclude="val").samples == 1


def test_the_archives_of_a_pattern_come_in_the_order_of_their_names(tmp_path, out):
    names = ["m", "z", "a", "q", "c", "x"]
    write(tmp_path / "in", {f"{name}.zip": zipped({"0.jpg": jpeg(at)}) for at, name in enumerate(names)})
    assert list(build(str(tmp_path / "in" / "*.zip"), out).sources) == sorted(names)


@pytest.mark.parametrize("sidecars", [[], ["txt"]])
def test_a_table_beside_tars_that_pass_for_shards_is_never_dropped_silently(tmp_path, out, sidecars):
    def tar(n):
        return tarred({f"{n}.jpg": jpeg(n), **{f"{n}.{suffix}": "own" for suffix in sidecars}})

    source = write(tmp_path / "tars", {"000.tar": tar(0), "001.tar": tar(1)})
    build(source, out)
    before = stored(out)
    write(source, {"metadata.csv": "file_name,text\n0.jpg,zero\n1.jpg,one\n"})
    for dest, options in ((tmp_path / "new", {}), (out, {"update": True})):
        with pytest.raises(OptionError, match=r"leave the metadata\.csv beside them unread: pass --source-type tar"):
            build(source, dest, **options)

    build(source, tmp_path / "new", source_type="tar")
    assert {"zero", "one"} <= {
        text for one in shardwriter.ls(tmp_path / "new", fields="captions") for text in one["captions"]
    }
    build(source, out, update=True, source_type="webdataset")
    build(None, out, update=True)
    assert stored(out).keys() == before.keys()


def test_a_table_beside_shards_with_their_own_json_is_counted(tmp_path, out):
    files = {"000.tar": tarred({"0.jpg": jpeg(0), "0.json": "{}"}), "metadata.csv": "file_name,text\n0.jpg,zero\n"}
    notes = build(write(tmp_path / "shards", files), out).notes
    assert notes["tables beside the shards skipped, which --source-type tar would apply"] == 1
