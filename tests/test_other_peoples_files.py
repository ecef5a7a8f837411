"""Inputs in which a caption, a label or a position could end up where it does not belong."""

import io
import json
import stat
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from helpers import build, column, encoded, jpeg, picture, rejects, stored, tarred, tree, write
from PIL import ExifTags, Image, PngImagePlugin

from shardwriter.errors import OptionError
from shardwriter.loaders import Dataset


def located(seed):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "SECRET"
    return encoded(picture(seed), exif=exif)


def holds_a_position(dataset):
    return any(b"SECRET" in data for data in tree(dataset).values())


def label_names(dataset):
    return {sample["source"]: sample["label_name"] for sample in Dataset(dataset, fields=["source", "label_name"])}


def parquet(rows, **schema_metadata):
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(schema_metadata)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


EXIF = json.dumps({"GPS GPSLatitude": "SECRET"})
POSITIONS = {
    "second picture": {"0.tar": tarred({"a.jpg": jpeg(0), "a.original.jpg": located(0), "a.cls": "1"})},
    "second column": {"0.parquet": parquet([{"image": jpeg(0), "original": located(0)}])},
    "json as text": {"0.parquet": parquet([{"image": jpeg(0), "json": json.dumps({"exif": EXIF, "n": 1})}])},
    "other members": {"0.tar": tarred({"a.jpg": jpeg(0), "a.meta.json": f'{{"exif": {EXIF}}}', "a.xmp": "SECRET"})},
    "table": {"a.jpg": jpeg(0), "metadata.parquet": parquet([{"file_name": "a.jpg", "text": "a", "exif": EXIF}])},
    "exiftool": {"a.jpg": jpeg(0), "a.json": '{"XMP-exif:GPSLatitude": "SECRET"}'},
    "sidecar": {"a.jpg": jpeg(0), "a.json": '{"location": {"latitude": "SECRET"}}'},
}


@pytest.mark.parametrize("case", POSITIONS)
def test_no_position_is_stored(tmp_path, out, case):
    source = write(tmp_path / "in", POSITIONS[case])
    assert (holds_a_position(source), build(source, out).samples, holds_a_position(out)) == (True, 1, False)


@pytest.mark.parametrize("compression", ["", "gz"])
def test_an_image_that_comes_twice_keeps_its_own_caption(tmp_path, out, compression):
    twice = [("a.jpg", jpeg(0)), ("a.txt", "first"), ("b.jpg", jpeg(2)), ("a.jpg", jpeg(1)), ("a.txt", "second")]
    build(write(tmp_path, {"pack": tarred(twice, compression)}) / "pack", out)
    assert (stored(out)["a.jpg"]["raw"]["jpg"], stored(out)["a.jpg"]["caption"]) == (jpeg(0), "first")
    assert rejects(out)["a.jpg"]["reason"] == "duplicate id"


@pytest.mark.parametrize("names", [["B-52", "F-16", "F-22"], ["class_1", "class_2"]])
def test_tars_whose_numbers_are_part_of_a_class(tmp_path, out, names):
    source = write(tmp_path / "in", {f"{name}.tar": tarred({f"{name}/a.jpg": jpeg(0)}) for name in names})
    assert build(source, out).class_names == names


def labelled_shard(*labels):
    return tarred([pair for n, one in enumerate(labels) for pair in ((f"{n}.jpg", jpeg(n)), (f"{n}.cls", one))])


def test_the_splits_of_shards_number_their_classes_alike(cli, tmp_path, out):
    source = write(
        tmp_path / "in", {"train-0.tar": labelled_shard("red", "7"), "val-0.tar": labelled_shard("blue", "red")}
    )
    for split in ("train", "val"):
        assert build(source, out / split, split=split).class_names == ["7", "blue", "red"]
    assert label_names(out / "train") == {"train-0.tar/0.jpg": "red", "train-0.tar/1.jpg": "7"}
    cli("index", source, "--split", "val")
    assert [(one["label_name"], int(one["label"])) for one in Dataset(source)] == [("blue", 1), ("red", 2)]


def test_a_name_after_bare_numbers_does_not_share_one_of_them(tmp_path, out):
    items = [{"id": str(label), "image": jpeg(0), "label": label} for label in (0, 1, "owl")]
    with pytest.raises(OptionError, match="--class-names"):
        build(items, out)
    build(items, out, class_names=write(tmp_path, {"names.txt": "cat\ndog\nowl"}) / "names.txt")
    assert label_names(out) == {"0": "cat", "1": "dog", "owl": "owl"}


def test_whole_numbers_with_a_point_and_names_in_json(tmp_path, out):
    build(write(tmp_path / "in", {"0.tar": labelled_shard("2.0", "0.0")}), out)
    assert column(out, "label") == {"0.tar/0.jpg": 2, "0.tar/1.jpg": 0}
    source = write(tmp_path / "json", {"0.tar": tarred({"a.jpg": jpeg(0), "a.json": '{"class": "owl"}'})})
    assert (
        "images without a label, for which --label-column class would give one" in build(source, tmp_path / "a").notes
    )
    assert build(source, tmp_path / "b", label_column="class").class_names == ["owl"]


@pytest.mark.parametrize(
    ("line", "field"), [("a.jpg 3 0 0 31 31", 2), ("a.jpg 10,20,30,40,3", 6), ("a.jpg,0,0,3,0,0", 4)]
)
def test_five_numbers_do_not_say_which_is_the_class(tmp_path, out, line, field):
    source = write(tmp_path, {"in/a.jpg": jpeg(0), "labels.txt": line}) / "in"
    with pytest.raises(OptionError, match="--label-column"):
        build(source, out, labels=tmp_path / "labels.txt")
    build(source, out, labels=tmp_path / "labels.txt", label_column=str(field))
    assert column(out, "label") == {"a.jpg": 3}


@pytest.mark.parametrize(
    "listed",
    ['{"0": ["n2", "red"], "1": ["n1", "green"]}', "red 0\ngreen 1\nblue 3", "# colours\nred\ngreen"],
)
def test_a_list_of_classes_shifts_no_name(tmp_path, out, listed):
    write(tmp_path, {"in/a.jpg": jpeg(0), "in/b.jpg": jpeg(1), "labels.txt": "a.jpg 0\nb.jpg 1", "names": listed})
    build(tmp_path / "in", out, labels=tmp_path / "labels.txt", class_names=tmp_path / "names")
    assert label_names(out) == {"a.jpg": "red", "b.jpg": "green"}


def test_links_in_a_zip_are_followed(tmp_path, out):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in {"a.jpg": jpeg(0), "a.txt": "a fox"}.items():
            archive.writestr(name, data)
        for name, target in {"d/b.jpg": "../a.jpg", "d/b.txt": "../c.txt", "c.txt": "a.txt", "e.jpg": "e.jpg"}.items():
            link = zipfile.ZipInfo(name)
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, target)
    build(tmp_path / "a.zip", out)
    assert (column(out, "caption"), list(rejects(out))) == ({"a.jpg": "a fox", "d/b.jpg": "a fox"}, ["e.jpg"])


def test_backslashes_after_accents_need_the_code_page(tmp_path, out):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for n, name in enumerate(["Caf~\\a.jpg", "Tea\\b.jpg"]):
            archive.writestr(name, jpeg(n))
    source = write(tmp_path, {"a.zip": file.getvalue().replace(b"Caf~", "Café".encode("cp850"))}) / "a.zip"
    with pytest.raises(OptionError, match="--name-encoding"):
        build(source, out)
    assert build(source, out, name_encoding="cp850").class_names == ["Café", "Tea"]


def test_quotes_in_two_rows_of_a_tsv_do_not_join_them(tmp_path, out):
    table = 'caption\tfile_name\n"red one\ta.jpg\ngreen 5"\tb.jpg\n'
    write(tmp_path, {"in/a.jpg": jpeg(0), "in/b.jpg": jpeg(1), "t.tsv": table})
    build(tmp_path / "in", out, captions=tmp_path / "t.tsv")
    assert column(out, "caption") == {"a.jpg": '"red one', "b.jpg": 'green 5"'}


def test_parquet_files_that_number_their_classes_differently(tmp_path, out):
    def file(names):
        features = json.dumps({"info": {"features": {"label": {"names": names}}}})
        return parquet([{"image": jpeg(0), "label": 0}], huggingface=features)

    build(write(tmp_path / "in", {"0.parquet": file(["red", "blue"]), "1.parquet": file(["blue", "red"])}), out)
    assert label_names(out) == {"0.parquet/0": "red", "1.parquet/0": "blue"}


@pytest.mark.parametrize("flag", ["--caption-column", "--label-column"])
def test_a_misspelt_column_is_refused_by_index(cli, tmp_path, flag):
    source = write(tmp_path / "in", {"0.tar": tarred({"a.jpg": jpeg(0), "a.json": '{"species": "owl"}'})})
    assert "gives nothing for any sample; they have jpg, json, species" in cli("index", source, flag, "specie").err
    assert cli("index", source, flag, "species").status == 0


def test_class_folders_do_not_stand_in_for_a_misspelt_label_column(tmp_path, out):
    source = write(tmp_path / "in", {"x/a.jpg": jpeg(0), "x/a.json": '{"species": "owl"}', "y/b.jpg": jpeg(1)})
    with pytest.raises(OptionError, match="--label-column specie gives no image a label"):
        build(source, out, label_column="specie")
    assert build(source, out, label_column="species").class_names == ["owl"]


def test_a_posts_description_does_not_displace_a_caption(tmp_path, out):
    tags = PngImagePlugin.PngInfo()
    tags.add_text("tags", "a fox")
    sidecar = '{"description": "Suivez-moi à Paris"}'.encode("cp1252")
    source = write(tmp_path / "in", {"a.png": encoded(picture(0), "PNG", pnginfo=tags), "a.json": sidecar})
    build(source, out, caption_encoding="cp1252")
    assert (column(out, "caption"), column(out, "metadata")) == (
        {"a.png": "a fox"},
        {"a.png": {"description": "Suivez-moi à Paris"}},
    )


def test_shards_whose_names_only_look_like_splits(cli, tmp_path, out):
    shard = tarred({"a.jpg": jpeg(0), "a.cls": "0"})
    source = write(tmp_path / "in", {f"{name}-00000-of-00001.tar": shard for name in ("cats", "dogs")})
    assert "--split all takes every file" in cli("index", source).err
    for command in (["index", source], ["build", source, out]):
        assert "2 samples" in cli(*command, "--split", "all").out
    assert cli("verify", source).status == 0


def test_namesakes_in_two_sources_do_not_share_captions(tmp_path, out):
    files = {"a/1.jpg": jpeg(0), "b/1.jpg": jpeg(1), "ca/1.txt": "red", "cb/1.txt": "green"}
    write(tmp_path, files | {"t.csv": "file_name,caption\na/1.jpg,red"})
    sources, folders = [tmp_path / "a", tmp_path / "b"], [tmp_path / "ca", tmp_path / "cb"]
    with pytest.raises(OptionError, match="fit images in both a and b: build one of them, and --append the other"):
        build(sources, out, captions=folders)
    for source, folder in zip(sources, folders):
        build(source, f"{source}-built", captions=folder)
    build([f"{source}-built" for source in sources], out)
    assert sorted(sample["caption"] for sample in Dataset(out)) == ["green", "red"]
    build(sources, tmp_path / "by-table", captions=tmp_path / "t.csv")
    assert sorted(sample["caption"] for sample in Dataset(tmp_path / "by-table")) == ["", "red"]


def test_one_splits_folder_of_captions_does_not_serve_another(tmp_path, out):
    source = write(tmp_path / "in", {"train/1.jpg": jpeg(0), "val/1.jpg": jpeg(1), "train_captions/1.txt": "red"})
    with pytest.raises(OptionError, match=r"could go with train/1\.jpg or val/1\.jpg"):
        build(source, out, captions=source / "train_captions", split="val")
    build(source, out, captions=source / "train_captions")
    assert column(out, "caption") == {"train/1.jpg": "red"}
