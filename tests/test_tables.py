"""Captions, labels and metadata from tables, as programs write them and as spreadsheets save them."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from helpers import build, column, jpeg, stored, tarred, write

from shardwriter.errors import OptionError
from shardwriter.format.sample import user_metadata
from shardwriter.loaders import Dataset

IMAGES = {"a.jpg": jpeg(0), "sub/é.jpg": jpeg(1), "c.jpg": jpeg(2)}
EXPECTED = {
    "a.jpg": ('say "hi", twice; ok', {"score": 5.5}),
    "sub/é.jpg": ("café", {"score": 7}),
    "c.jpg": ("", {}),
}
CLEAN = 'file_name,caption,score\na.jpg,"say ""hi"", twice; ok",5.5\nsub/é.jpg,café,7\n'
ROWS = [{"file_name": name, "caption": text, **more} for name, (text, more) in list(EXPECTED.items())[:2]]
FORMS = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "semicolons": 'sep=;\nfile_name;caption;score\na.jpg;"say ""hi"", twice; ok";5,5\nsub/é.jpg;café;7\n',
    "tabs": 'image\ttext\tscore\na.jpg\tsay "hi", twice; ok\t5.5\nsub/é.jpg\tcafé\t7\n',
    "title, case and empty rows": "My photos,,\n,,\n"
    + CLEAN.replace("file_name,caption", "File Name , CAPTION")
    + ",,\n\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "Windows paths": CLEAN.replace("sub/", "C:\\photos\\sub\\").replace("a.jpg", ".\\A.JPG"),
    "decomposed, and no extension": CLEAN.replace("é.jpg", "e\u0301"),
    "JSON Lines": "\n".join(map(json.dumps, ROWS)) + "\n\n",
    "JSON": json.dumps(ROWS),
}


def result(dataset):
    return {path: (sample["caption"], user_metadata(sample)) for path, sample in stored(dataset).items()}


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "images", IMAGES)


@pytest.fixture
def with_table(images, tmp_path, out):
    return lambda content, **options: build(
        images, out, captions=write(tmp_path, {"table": content}) / "table", **options
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_dataset(with_table, out, form):
    assert with_table(FORMS[form]).notes["images without a caption"] == 1
    assert result(out) == EXPECTED


def test_parquet(images, tmp_path, out):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    build(images, out, captions=tmp_path / "t.parquet")
    assert result(out) == EXPECTED


def test_parquet_with_text_that_is_not_utf8_is_named(images, tmp_path, out):
    table = pyarrow.table({"file_name": ["a.jpg"], "caption": pyarrow.array([b"\xff"]).view(pyarrow.string())})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(OptionError, match="t.parquet is damaged"):
        build(images, out, captions=tmp_path / "t.parquet")


@pytest.mark.parametrize(("name", "form"), [("metadata.csv", "clean"), ("metadata.jsonl", "JSON Lines")])
def test_hugging_faces_tables_are_found_without_a_flag(tmp_path, out, name, form):
    contents = {f"{split}/{path}": data for split in ("train", "test") for path, data in IMAGES.items()}
    contents |= {f"test/{name}": FORMS[form].replace("5.5", "1"), f"train/{name}": FORMS[form]}
    build(write(tmp_path, {"repo.tgz": tarred(contents, "gz")}) / "repo.tgz", out)
    assert result(out) == {f"train/{path}": value for path, value in EXPECTED.items()}


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("file_name,caption\na.jpg,one, two\n", "line 2 .* 3 cells"),
        ('file_name,caption\na.jpg,"open\nc.jpg,two\n', "line 2 .* stray quote"),
        ('file_name,caption,n\na.jpg,x,"1,234"\n', "'1,234' .* decimal comma or a thousands"),
        ("file_name,text,prompt\na.jpg,x,y\n", "text and prompt.*--caption-column"),
        ("file_name,Beschreibung\na.jpg,x\n", "--caption-column with one of Beschreibung"),
        ("Bild,caption\na.jpg,x\n", "--file-column"),
        ("file_name,caption\nz.jpg,x\n", "matches no image.*'z.jpg'"),
        ("file_name,caption\n", "no rows"),
        ("file_name,label\na.jpg,1\na.jpg,2\n", "two labels"),
        ("file_name,label\na.jpg,Cat\nc.jpg,cat\n", "'Cat' and 'cat'"),
        (CLEAN.encode("cp1252"), "table is not utf-8.*--caption-encoding"),
        ('{"file_name": "a.jpg"}\n{broken\n', "line 2 .* not valid JSON"),
        (b"PK\3\4", "save it as CSV"),
    ],
)
def test_an_ambiguous_table_names_the_cause(with_table, out, content, told):
    with pytest.raises(OptionError, match=told):
        with_table(content)
    assert not out.exists()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("1.200", "4.500.000"), [1200, 4500000]),
        (("1\u00a0200,5", "−3"), [1200.5, -3]),
        (("1,200.5", "#DIV/0!"), [1200.5, None]),
        (("1.234", "2"), [1.234, 2]),
        (("TRUE", "false"), [True, False]),
        (("1,5", "high"), ["1,5", "high"]),
    ],
)
def test_numbers_as_spreadsheets_write_them(with_table, out, cells, values):
    with_table("file_name;n\na.jpg;{}\nc.jpg;{}\n".format(*cells), caption_column="none")
    assert [result(out)[name][1].get("n") for name in ("a.jpg", "c.jpg")] == values


def test_a_name_that_fits_two_images_is_refused(images, with_table):
    write(images, {"other/é.jpg": jpeg(3)})
    with pytest.raises(OptionError, match="could be other/é.jpg or sub/é.jpg"):
        with_table("file_name,caption\né.jpg,which?\n")


def test_several_rows_labels_and_text_that_looks_like_something_else(with_table, out):
    manifest = with_table(
        "Bild,text,class,zip\na.jpg,123,dog,007\na.jpg,NA,dog,007\nc.jpg,x,cat,\nz.jpg,lost,cat,\n", file_column="bild"
    )
    assert (stored(out)["a.jpg"]["captions"], user_metadata(stored(out)["a.jpg"])) == (["123", "NA"], {"zip": "007"})
    assert {sample["source"]: sample["label_name"] for sample in Dataset(out)} == {
        "a.jpg": "dog",
        "c.jpg": "cat",
        "sub/é.jpg": "",
    }
    assert manifest.notes["table rows without an image"] == 1


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"a": {"caption": "a cat", "tags": "fur, ears"}, "/old/images/sub/é.jpg": {"tags": "only, tags"}}),
        '{"image_path": "a.jpg", "caption": "a cat", "tags": "fur, ears"}\n'
        '{"image_path": "sub/é.jpg", "tags": "only, tags"}',
    ],
)
def test_kohyas_metadata(with_table, out, content):
    with_table(content)
    assert column(out, "caption") == {"a.jpg": "a cat, fur, ears", "sub/é.jpg": "only, tags", "c.jpg": ""}


def test_coco(with_table, out):
    annotations = [{"image_id": 4, "caption": "One. "}, {"image_id": 4, "caption": "Two\n"}]
    with_table(json.dumps({"images": [{"id": 4, "file_name": "c.jpg"}], "annotations": annotations}))
    assert stored(out)["c.jpg"]["captions"] == ["One.", "Two"]


def test_real_coco(corpus, out):
    table = corpus / "coco/annotations/captions_train2017.json"
    assert build(corpus / "coco", out, captions=table, size=32).notes["images with several captions"] == 50
    expected = [
        one["caption"].strip() for one in json.loads(table.read_text())["annotations"] if one["image_id"] == 5802
    ]
    assert stored(out)["train2017/000000005802.jpg"]["captions"] == expected


def test_rows_for_another_folder_are_not_taken(tmp_path, out):
    table = write(tmp_path, {"t.csv": "file_name,caption\nval/a.jpg,of val\ntrain/a.jpg,of train\n"}) / "t.csv"
    sources = [write(tmp_path / name, {"a.jpg": jpeg(0)}) for name in ("train", "val", "test", "renamed")]
    assert "table rows without an image" not in build(sources[:2], out, captions=table).notes
    assert sorted(sample["captions"] for sample in Dataset(out, fields=["captions"])) == [["of train"], ["of val"]]
    for source, told in zip(sources[2:], ("matches no image", "could both be a.jpg")):
        with pytest.raises(OptionError, match=told):
            build(source, tmp_path / "other", captions=table)


def test_a_quote_in_a_plain_tsv_swallows_no_row(with_table, out):
    with_table('file_name\tcaption\na.jpg\t"open\nc.jpg\ta screen of 12"\n')
    assert [column(out, "caption")[name] for name in ("a.jpg", "c.jpg")] == ['"open', 'a screen of 12"']


def test_a_folders_own_tables_add_up_or_can_be_ignored(images, with_table, tmp_path, out):
    write(images, {"metadata.csv": "file_name,text\na.jpg,own\n", "dataset.json": '{"labels": ["cat", "dog"]}'})
    with_table("file_name,score,secret\na.jpg,1,2\n", drop="secret")
    assert result(out)["a.jpg"] == ("own", {"score": 1})
    write(images, {"metadata.csv": "id,camera\n1,x\n"})
    with pytest.raises(OptionError, match="--captions none"):
        build(images, tmp_path / "other")
    assert build(images, tmp_path / "other", captions="none").samples == 3


@pytest.mark.parametrize(
    "content", ["a.jpg,red fox\nc.jpg,ant", "a.jpg red fox\nc.jpg\tant", "file,class\na.jpg,red fox\nc.jpg,ant"]
)
def test_label_files(images, tmp_path, out, content):
    assert build(images, out, labels=write(tmp_path, {"l": content}) / "l").class_names == ["ant", "red fox"]
    assert column(out, "label") == {"a.jpg": 1, "c.jpg": 0, "sub/é.jpg": -1}
