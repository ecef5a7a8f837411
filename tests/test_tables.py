"""Captions, labels and metadata from tables, as programs write them and as spreadsheets save them."""

import csv
import gzip
import json
import os
import re
import subprocess
import sys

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
        ("file_name;caption;n\na.jpg;x;1.200\nc.jpg;y;3\n", "'1.200' .* thousands separator"),
        ("file_name,label\na.jpg,cat.\nc.jpg,ｃａｔ\n", "spell a class one way"),
        ('// exported\n{"a.jpg": "x"}', "not valid JSON.*remove those lines"),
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


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a.jpg#0\tone, two\na.jpg#1\tthree\nc.jpg#0\timage", {}),
        ("My photos\n\na.jpg;one, two;\na.jpg;three;\nc.jpg;image;", {}),
        ('a.jpg,"one, two"\na.jpg,three\nfile_name,caption\nc.jpg,image', {}),
        ("7|a.jpg|one, two\n8|a.jpg|three\n9|c.jpg|image", {"caption_column": "3"}),
        ("one, two\ta\nthree\ta\nimage\tc", {"file_column": "2", "caption_column": "1"}),
        ("Bild;Text\na.jpg;one, two\na.jpg;three\nc.jpg;image", {"file_column": "1", "caption_column": "2"}),
        ("0;1\na.jpg;one, two\na.jpg;three\nc.jpg;image", {"file_column": "0", "caption_column": "1"}),
        ('[["a.jpg", "one, two"], ["a.jpg", "three"], ["c.jpg", "image"]]', {}),
        ('{"image": ["a.jpg", "c.jpg"], "text": [["one, two", "three"], "image"]}', {}),
        ('{"file": {"0": "a.jpg", "1": "c.jpg"}, "text": {"0": ["one, two", "three"], "1": "image"}}', {}),
        ('{"v": 1, "data": [{"file": "a", "text": ["one, two", "three"]}, {"file": "c", "text": "image"}]}', {}),
        (
            '{"x": {"y": [{"at": {"p": "a"}, "s": [{"raw": "one, two"}, {"raw": "three"}]}, {"at": {"p": "c"}, '
            '"s": [{"raw": "image"}]}]}}',
            {"rows": "x.y", "file_column": "at.p", "caption_column": "s[].raw"},
        ),
    ],
)
def test_tables_without_a_header_or_with_rows_elsewhere(with_table, out, content, options):
    assert "table rows without an image" not in with_table(content, **options).notes
    assert column(out, "captions") == {"a.jpg": ["one, two", "three"], "c.jpg": ["image"], "sub/é.jpg": [""]}


def as_parquet(rows):
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue().to_pybytes()


TURNS = [{"from": "human", "value": "<image> What is it?"}, {"from": "gpt", "value": "a fox"}]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (json.dumps([{"id": "x1", "image": "a.jpg", "conversations": TURNS}]), {}),
        (json.dumps([{"image": "a.jpg", "conversations": TURNS}]), {"caption_column": "conversations"}),
        (json.dumps({"file": "a.jpg", "Task 2": {"Caption": "a fox"}}), {}),
        (json.dumps([{"file": "a.jpg", "captions": [{"text": "a fox"}]}]), {}),
        (as_parquet([{"file": "a.jpg", "sentences": {"raw": "a fox", "id": 1}}]), {}),
        (json.dumps([{"about": {"name": "a.jpg"}, "text": "a fox"}]), {}),
        (json.dumps({"one": [{"file": "a.jpg", "text": "a fox"}], "two": [{"file": "c.jpg"}]}), {}),
        (
            json.dumps({"images": [{"id": 1, "name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a fox"}]}),
            {},
        ),
        (
            json.dumps({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "say": "a fox"}]}),
            {},
        ),
        ("a.jpg,x1,a fox", {}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_first_column_that_a_message_offers_is_the_right_one(with_table, out, content, options):
    with pytest.raises(OptionError) as error:
        with_table(content, **options)
    flag, value = re.search(r"--([a-z-]+) with one of ([^,]+)", str(error.value)).groups()
    with_table(content, **{flag.replace("-", "_"): value})
    assert column(out, "captions")["a.jpg"] == ["a fox"]


@pytest.mark.parametrize(
    ("content", "told", "mended", "options"),
    [
        ("a,a fox", "or its number from 1", None, {"file_column": "1"}),
        ("Bild,text\na.jpg,a fox", "--file-column with the name", None, {"file_column": "Bild"}),
        ("file,text,prompt\na.jpg,a fox,x", "choose one with --caption-column", None, {"caption_column": "text"}),
        ("a.jpg a fox", "put a tab or a comma after", "a.jpg\ta fox", {}),
        ("file,text\na.jpg,a fox\nc.jpg,x, y", "put quotes around", 'file,text\na.jpg,a fox\nc.jpg,"x, y"', {}),
        ('file,text,n\na.jpg,a fox,"5" x', "double a quote", 'file,text,n\na.jpg,a fox,"""5"" x"', {}),
        ("file,text,n,n\na.jpg,a fox,1,2", "rename one", "file,text,n,m\na.jpg,a fox,1,2", {}),
        ("file,,text\na.jpg,1,a fox", "no name: give it one", "file,n,text\na.jpg,1,a fox", {}),
        ('file,text,n\na.jpg,a fox,"1,234"', "no separators", "file,text,n\na.jpg,a fox,1.234", {}),
        ("file,text,é\na.jpg,a fox,1".encode("cp1252"), "--caption-encoding", None, {"caption_encoding": "cp1252"}),
        (gzip.compress(b"a.jpg,a fox", mtime=0), "unpack it", "a.jpg,a fox", {}),
    ],
)
def test_advice_works(with_table, out, content, told, mended, options):
    with pytest.raises(OptionError, match=told):
        with_table(content)
    with_table(mended or content, **options)
    assert column(out, "caption")["a.jpg"] == "a fox"


@pytest.mark.parametrize(
    ("content", "options", "told"),
    [
        ('[{"file": "a.jpg", "x": {"y": "z"}}]', {"caption_column": "x.q"}, "gives nothing .* has file, x.y"),
        ('{"data": []}', {"rows": "date"}, "leads to no rows .* keys are data"),
        ("a.jpg,x", {"rows": "data"}, "--rows goes with JSON"),
        ("a.jpg,x", {"caption_column": "3"}, "numbered 1 to 2"),
    ],
)
def test_an_option_that_leads_nowhere(with_table, content, options, told):
    with pytest.raises(OptionError, match=told):
        with_table(content, **options)


@pytest.mark.parametrize("name", ["image", "file", "labels", "images"])
@pytest.mark.parametrize("value", ["a fox", {"caption": "a fox"}, ["a fox"]])
def test_an_image_may_be_called_like_a_column(images, with_table, out, name, value):
    write(images, {f"{name}.jpg": jpeg(0)})
    with_table(json.dumps({name: value, "c": value}))
    assert [column(out, "caption")[path] for path in (f"{name}.jpg", "c.jpg")] == ["a fox", "a fox"]


def test_json_gives_the_numbers_that_csv_does(images, with_table, out):
    write(images, {"0.jpg": jpeg(0)})
    rows = [{"file": 0, "text": "12", "score": "6.5", "code": "007", "at": "10,20"}, {"file": "c", "score": 7}]
    with_table("\n".join(map(json.dumps, rows)))
    assert result(out)["0.jpg"] == ("12", {"score": 6.5, "code": "007", "at": "10,20"})


def test_short_rows_are_counted_and_bars_need_no_quoting(with_table, out):
    manifest = with_table('image| n| text\na.jpg| 0| " Blue " is painted\nc.jpg| 1   a lost bar\n')
    assert manifest.notes["table rows that lack their last cells, such as line 3 of table"] == 1
    assert column(out, "caption")["a.jpg"] == '" Blue " is painted'


def test_coco_annotations_of_no_image_are_counted(with_table):
    annotations = [{"image_id": "4", "caption": "x"}, {"image_id": 5, "caption": "lost"}]
    manifest = with_table(json.dumps({"images": [{"id": 4, "file_name": "c.jpg"}], "annotations": annotations}))
    assert (manifest.notes["table rows without an image"], manifest.notes["images without a caption"]) == (1, 2)


@pytest.mark.parametrize("form", ["file,text\na.jpg,{}", 'file,text\na.jpg,"{}"', '{{"file": "a.jpg", "text": "{}"}}'])
def test_a_caption_past_the_limit(with_table, form):
    limit = csv.field_size_limit()
    with pytest.raises(OptionError, match="more than 16,777,216 characters$"):
        with_table(form.format("x" * 17_000_000))
    assert csv.field_size_limit() == limit


def test_json_that_is_nested_too_deep(with_table):
    with pytest.raises(OptionError, match="nested more than 100 deep"):
        with_table("[" * 100_000 + "]" * 100_000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
@pytest.mark.parametrize(
    ("name", "start", "size", "told"),
    [
        ("table", "file,text\na.jpg,", 3 << 30, "a line of more than"),
        ("table", '[{"file": "a.jpg", "text": "', 3 << 30, "write it as JSON Lines"),
        ("images/metadata.csv", "file,text\na.jpg,", 900 << 20, "a line of more than"),
        ("images/a.txt", "", 900 << 20, "a.txt has more than 1,048,576 bytes"),
        ("images/a.json", "", 900 << 20, "a.json has more than 16,777,216 bytes"),
    ],
)
def test_huge_files_are_refused_in_little_memory(images, tmp_path, out, name, start, size, told):
    os.truncate(write(tmp_path, {name: start}) / name, size)
    command = [sys.executable, "-m", "shardwriter", "build", images, out, "--max-rejects", "0", "--workers", "1"]
    command += ["--captions", tmp_path / name] if name == "table" else []
    limited = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh", *command]
    ended = subprocess.run(limited, capture_output=True, text=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert told in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_long_id_that_json_gives_as_text_stays_text(tmp_path, out):
    row = '{"file_name": "a.jpg", "text": "a", "id": "123456789012345678"}'
    assert build(write(tmp_path / "in", {"a.jpg": jpeg(0), "metadata.jsonl": row}), out).metadata == {"id": "string"}
