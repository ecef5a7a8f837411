"""Which references each sample gets from folders, tables, rows and shards, and when it is rejected."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from helpers import build, encoded, rejects, stored, write
from PIL import Image
from pyarrow import parquet

import shardwriter
from shardwriter.errors import OptionError
from shardwriter.sources import Content, Record, Source
from shardwriter.storage import open_store
from shardwriter.summary import summarise

OPTIONS = {"size": 32, "image_format": "png", "max_rejects": 1}


def grey(level, size=(32, 32)):
    """A picture that is known by its level."""
    return Image.new("RGB", size, (level,) * 3)


def png(level):
    return encoded(grey(level), "PNG")


def pictures_of(sample):
    with zipfile.ZipFile(io.BytesIO(sample["raw"]["references.zip"])) as archive:
        return [Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist()]


def levels(dataset):
    """Those of each sample's references, by its source."""
    return {path: [one.getpixel((0, 0))[0] for one in pictures_of(sample)] for path, sample in stored(dataset).items()}


def details(dataset):
    return {path: f"{reject['reason']}: {reject['detail']}" for path, reject in rejects(dataset).items()}


def folders(tmp_path, images, references):
    write(tmp_path / "images", {f"{name}.png": grey(200 + at) for at, name in enumerate(images)})
    write(tmp_path / "refs", {name: grey(level) for name, level in references.items()})
    return tmp_path / "images", tmp_path / "refs"


def test_a_folder_gives_one_or_several_in_numeric_order_and_rejects_what_is_missing(tmp_path, out):
    references = {"one.bmp": 1, "two_0.png": 2, "two_01.tif": 3, "gap_0.png": 4, "gap_2.png": 5, "late_1.png": 6}
    references |= {"both.png": 7, "both_0.png": 8, "mispelt.png": 9}
    references |= {f"ten_{n}.png": n for n in range(10)} | {f"many_{n}.png": n for n in range(11)}
    images, refs = folders(tmp_path, "one two gap late both misspelt ten many broken".split(), references)
    write(refs, {"broken.png": png(1)[:50]})
    build(images, out, reference=refs, **OPTIONS)
    assert levels(out) == {"one.png": [1], "two.png": [2, 3], "ten.png": list(range(10))}
    told = details(out)
    assert "its number 2, but not its number 1" in told["gap.png"]
    assert "not its number 0" in told["late.png"]
    assert "one without a number" in told["both.png"]
    assert told["broken.png"].startswith("bad reference: reference 0")
    assert told["many.png"].startswith("too many references")
    assert "--optional-references" in told["misspelt.png"]
    assert str(tmp_path).encode() not in (out / "rejects.jsonl").read_bytes() + (out / "manifest.json").read_bytes()

    manifest = build(images, out, update=True, optional_references=True, max_rejects=1)
    assert levels(out)["misspelt.png"] == []
    assert "gap.png" in rejects(out)
    assert manifest.notes["images without a reference"] == 1


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        ({"a.png": 1, "a_1.png": 2}, {"a.png": [1], "a_1.png": [2]}),
        ({"a_0.png": 1, "a_1.png": 2, "a_1_0.png": 3}, {"a.png": [1, 2], "a_1.png": [3]}),
        ({"a_1.png": 2}, {"a_1.png": [2]}),
        ({"a_0.png": 1, "a_1.png": 2}, {}),
    ],
)
def test_an_image_called_a_1_is_not_confused_with_a_second_reference(tmp_path, out, references, expected):
    images, refs = folders(tmp_path, ["a", "a_1", "b"], references | {"b.png": 9})
    build(images, out, reference=refs, **OPTIONS)
    assert levels(out) == expected | {"b.png": [9]}
    if not expected:
        assert "number the references of a_1 too, from a_1_0" in details(out)["a.png"]


def test_folders_inside_the_source_and_patterns_give_no_samples(tmp_path, out):
    files = {"target/a.png": 200, "first/a_1.png": 1, "first/a_2.png": 2, "target/a_style.png": 3, "first/old.png": 4}
    source = write(tmp_path / "set", {name: grey(level) for name, level in files.items()})
    manifest = build(source, out, reference=[source / "first", "*_style.png"], **OPTIONS)
    assert levels(out) == {"target/a.png": [1, 2, 3]}
    assert not manifest.rejects
    assert manifest.notes["references without an image, such as first/old.png"] == 1


def test_the_summary_names_a_misspelt_last_reference(tmp_path, out):
    images, references = folders(tmp_path, ["a"], {"a_0.png": 1, "a-1.png": 2})
    manifest = build(images, out, reference=references, **OPTIONS)
    assert "1  reference without an image in images, such as a-1.png" in summarise(open_store(out), manifest)


def test_the_summarys_loader_has_the_references(tmp_path, out):
    images, references = folders(tmp_path, ["a"], {"a.png": 1})
    manifest = build(images, out, reference=references, **OPTIONS)
    assert 'fields=["image", "references"]' in summarise(open_store(out), manifest)


@pytest.mark.parametrize("sizes", [{"size": 128}, {"buckets": 128, "bucket_step": 32}])
def test_no_upscale_enlarges_no_reference_of_another_aspect(tmp_path, out, sizes):
    given = {"small": (70, 40), "large": (1000, 250), "tiny": (70, 20)}
    write(tmp_path / "images", {f"{name}.png": grey(200, (128, 128)) for name in given})
    write(tmp_path / "refs", {f"{name}.png": grey(1, size) for name, size in given.items()})
    build(tmp_path / "images", out, reference=tmp_path / "refs", no_upscale=True, **sizes)
    found = {path: pictures_of(sample)[0].size for path, sample in stored(out).items()}
    assert found == {"small.png": (64, 32), "large.png": (256, 64)}
    assert details(out)["tiny.png"].startswith("bad reference: reference 0")


def test_a_table_names_one_a_list_or_none(tmp_path, out):
    rows = {
        "one.png": "control/x.png",
        "two.png": ["control/y.png", "control/x.png"],
        "none.png": None,
        "chain.png": "one.png",
        "lost.png": "control/lost.png",
    }
    lines = [json.dumps({"file_name": name, "text": "edit", "control": cell}) for name, cell in rows.items()]
    lines += [json.dumps({"file_name": "twice.png", "control": f"control/{name}.png"}) for name in "xy"]
    files = {name: grey(200 + at) for at, name in enumerate([*rows, "twice.png", "unlisted.png"])}
    files |= {"control/x.png": grey(1), "control/y.png": grey(2), "metadata.jsonl": "\n".join(lines)}
    manifest = build(write(tmp_path / "set", files), out, reference="control", **OPTIONS)
    assert levels(out) == {"one.png": [1], "two.png": [2, 1], "none.png": [], "chain.png": [200]}
    told = details(out)
    assert told.keys() == {"lost.png", "twice.png", "unlisted.png"}
    assert "names 'control/lost.png'" in told["lost.png"]
    assert "several rows" in told["twice.png"]
    assert "control" not in manifest.fields


def test_a_csv_has_a_column_for_each_or_a_list_as_json(tmp_path, out):
    table = 'file_name,first,more\na.png,x.png,"[""y.png"", ""x.png""]"\nb.png,y.png,\n'
    files = {"a.png": grey(200), "b.png": grey(201), "x.png": grey(1), "y.png": grey(2), "metadata.csv": table}
    source = write(tmp_path / "set", files)
    with pytest.raises(OptionError, match="--reference frist is neither a folder of images nor a column"):
        build(source, out, reference="frist", **OPTIONS)
    build(source, out, reference=["first", "more"], **OPTIONS)
    assert levels(out) == {"a.png": [1, 2, 1], "b.png": [2]}


def test_an_iterable_gives_any_kind_of_picture(tmp_path, out):
    path = write(tmp_path, {"r.png": grey(4)}) / "r.png"
    cells = {"list": [png(1), grey(2), np.asarray(grey(3)), path], "one": grey(5), "none": None}
    cells |= {"gap": [None, png(1)], "lost": tmp_path / "lost.png"}
    items = [{"id": name, "image": grey(200), "before": cell} for name, cell in cells.items()]
    build([*items, {"id": "misspelt", "image": grey(200), "befor": "x"}], out, reference="before", **OPTIONS)
    assert levels(out) == {"list": [1, 2, 3, 4], "one": [5], "none": []}
    assert details(out).keys() == {"gap", "lost", "misspelt"}


def test_parquet_rows_hold_one_or_a_list(tmp_path, out):
    def cell(level):
        return {"bytes": png(level), "path": None}

    columns = {"after": [cell(200), cell(201)], "before": [cell(1), None], "more": [[cell(2), cell(3)], []]}
    parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    with pytest.raises(OptionError, match="no such column"):
        build(tmp_path / "rows.parquet", out, reference="befor", **OPTIONS)
    build(tmp_path / "rows.parquet", out, reference=["before", "more"], **OPTIONS)
    assert levels(out) == {"rows.parquet/0": [1, 2, 3], "rows.parquet/1": []}


def test_shards_hold_them_as_members(tmp_path, out):
    members = {"a.png": 200, "a.ref.png": 1, "b.png": 201, "b.ref_1.png": 3, "b.ref_0.png": 2, "c.png": 202}
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for name, level in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(png(level))
            tar.addfile(info, io.BytesIO(png(level)))
    build(tmp_path / "shard.tar", out, source_type="webdataset", reference="ref", **OPTIONS)
    assert levels(out) == {"shard.tar/a.png": [1], "shard.tar/b.png": [2, 3]}
    assert details(out)["shard.tar/c.png"].startswith("no reference")


def test_a_users_source_and_one_that_was_opened_alone_bring_their_own(tmp_path, out):
    class Edits(Source):
        has_references = True

        def records(self):
            return [Record.holding("mine", "1", Content(png(200), references=[grey(7)]))]

    images, refs = folders(tmp_path, ["a"], {"a.png": 1})
    build([Edits("edits"), shardwriter.sources.open_source(images, reference=refs)], out, **OPTIONS)
    assert levels(out) == {"mine": [7], "a.png": [1]}


def test_references_are_turned_upright_and_lose_their_exif(tmp_path, out):
    exif = Image.Exif()
    exif[0x010F] = "a secret camera"
    plain = encoded(grey(9, (64, 64)), exif=exif)
    exif[0x0112] = 6
    turned = encoded(grey(9, (128, 32)), exif=exif)
    build([{"image": grey(200, (64, 64)), "ref": [plain, turned]}], out, reference="ref", size=64, image_format="jpg")
    (sample,) = stored(out).values()
    assert [one.size for one in pictures_of(sample)] == [(64, 64), (32, 128)]
    assert b"secret" not in sample["raw"]["references.zip"]
